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

    def read(self, offset, size, key):
        """The block that is there, which must be all of one block with this key."""
        cells = self._cells[offset // CELL : (offset + size) // CELL]
        found = cells[0]
        whole = cells.count(found) == size // CELL
        assert whole and isinstance(found, KV) and found.key == key, f"wrong bytes at offset {offset}"  # noqa: PT018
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
