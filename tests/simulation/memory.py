"""A model of the host pool's bytes, in which every access that the core allows is checked."""

from typing import NamedTuple

CELL = 64  # Bytes. Every shard is a whole number of cells.


class KV(NamedTuple):
    """What a block's bytes stand for."""

    key: bytes
    version: int  # Of the weights that computed it. Each clear follows a new version.


class PoolModel:
    """Each cell holds a `KV`, or garbage, or the mark of the write that is under way there."""

    def __init__(self, size):
        self._cells = [None] * (size // CELL)
        self.size = size  # The largest that it has been.
        self.extent = size  # How far it has memory. That is beyond its end, for a while after it has shrunk.
        self.reserved = size

    def resize(self, size):
        self.size, self.extent, self.reserved = max(self.size, size), max(self.extent, size), min(self.reserved, size)
        self._cells += [None] * (self.size // CELL - len(self._cells))

    def give_back(self, start):
        self.extent = start
        self._cells[start // CELL :] = [None] * (len(self._cells) - start // CELL)

    def peek(self, offset, size):
        """What fills the page, or None if it is not all of one block."""
        cells = self._cells[offset // CELL : (offset + size) // CELL]
        return cells[0] if cells.count(cells[0]) == size // CELL and isinstance(cells[0], KV) else None

    def read(self, offset, size, key):
        """The block that is there, which must be all of one block with this key."""
        found = self.peek(offset, size)
        assert found and found.key == key, f"wrong bytes at offset {offset}"  # noqa: PT018
        return found

    def begin_write(self, offset, size):
        """Returns the mark that `end_write` needs."""
        assert 0 <= offset <= len(self._cells) * CELL - size, f"offset {offset} is outside the pool"
        mark = object()
        self._cells[offset // CELL : (offset + size) // CELL] = [mark] * (size // CELL)
        return mark

    def end_write(self, offset, size, mark, content):
        span = slice(offset // CELL, (offset + size) // CELL)
        assert self._cells[span].count(mark) == size // CELL, f"offset {offset} was reused during a copy into it"
        self._cells[span] = [content] * (size // CELL)


class RecordModel:
    """The memory of the pool's record. `before_write` may kill the coordinator."""

    def __init__(self, before_write):
        self._header, self._tables, self._before_write = b"", {}, before_write

    def load_header(self):
        return self._header

    def save_header(self, header):
        self._before_write()
        self._header = header

    def table(self, number, size):
        """A table grows only for a successor, and by then its predecessor writes nothing."""
        if len(table := self._tables.get(number, b"")) < size:
            table = self._tables[number] = bytearray(table).ljust(size, b"\0")
        return memoryview(table)[:size]

    def written_parts(self, number, size):
        yield slice(0, size)
