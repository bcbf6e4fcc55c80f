"""The disk tier's index, rebuilt from its tables at start."""

from array import array
from collections.abc import Iterator

import numpy
from numpy.typing import NDArray

from kvferry.core.index.index import Index
from kvferry.core.index.misses import Misses
from kvferry.core.index.pages import PageAllocator, Pages
from kvferry.core.index.policy import Lru
from kvferry.core.index.runs import NamespaceIndex
from kvferry.core.ledger import Ledger
from kvferry.protocol.keys import KEY_SIZE
from kvferry.tiers.files import ENTRY, Entries, Files

_NO_PARENT = bytes(KEY_SIZE)
Integers = NDArray[numpy.int64]


class Catalogue(Index):
    """An index whose pages are slots on disk. A shelf's name is 8 bytes of its namespace and 8 of its model's tag."""

    def __init__(self, files: Files, ledger: Ledger, policy: Lru, misses: Misses) -> None:
        super().__init__("disk", ledger, policy, misses)
        self._checksums: dict[int, NDArray[numpy.uint64]] = {}  # by slot size, then by slot
        self._serial = 1
        self._restore(files)

    def shelf_named(self, name: bytes, slot_size: int) -> NamespaceIndex:
        return self.namespace(name + slot_size.to_bytes(8, "little"), slot_size, name[8:].hex())

    def checksums(self, slot_size: int) -> NDArray[numpy.uint64]:
        if slot_size not in self._checksums:
            self._checksums[slot_size] = numpy.zeros(self.capacity // slot_size, numpy.uint64)
        return self._checksums[slot_size]

    def new_entries(self, shelf: NamespaceIndex, keys: bytes, parents: bytes) -> Entries:
        """All but the checksums. Serials rise, so the tables keep the order in which blocks came."""
        entries = numpy.zeros(len(keys) // KEY_SIZE, ENTRY)
        entries["key"], entries["parent"] = numpy.frombuffer(keys, "V16"), numpy.frombuffer(parents, "V16")
        entries["shelf"] = numpy.frombuffer(shelf.digest, "<u8", 2)
        entries["serial"] = numpy.arange(self._serial, self._serial + len(entries))
        self._serial += len(entries)
        return entries

    def forget(self, shelf: NamespaceIndex, keys: bytes) -> Pages:
        """Stop finding the leading run of `keys`, and return its slots. They are reused when they are evicted."""
        slots = array("q")
        while (match := shelf.match(keys, len(slots))) and match.run.ready:
            run = self._used_part(match)
            if match.start:
                shelf.cut(run, match.start)
            shelf.runs.remove(run.keys)
            run.keys, run.ready = b"", False
            slots += run.pages
        return slots

    def _restore(self, files: Files) -> None:
        tables = {size: files.read_table(size) for size in files.slot_sizes}
        if not any(len(offsets) for offsets, _ in tables.values()):
            return
        offsets, entries = (numpy.concatenate(column) for column in zip(*tables.values(), strict=True))
        sizes = numpy.repeat(list(tables), [len(table[0]) for table in tables.values()])
        kept = _sound(offsets, sizes, entries)
        offsets, sizes, entries = offsets[kept], sizes[kept], entries.take(kept)
        self._serial = int(numpy.where(entries["serial"] < 1 << 62, entries["serial"], 0).max(initial=0)) + 1
        for size in tables:
            self.checksums(size)[offsets[sizes == size] // size] = entries["checksum"][sizes == size]

        self._allocator = PageAllocator(0)  # so that each claim gets just the slots that it is given
        for run in _runs(sizes, entries):
            size, head = int(sizes[run.start]), entries[run.start]
            self._allocator.give(size, array("q", offsets[run].tobytes()))
            shelf, parent = self.shelf_named(head["shelf"].tobytes(), size), head["parent"].tobytes()
            claim = self.reserve(shelf, entries["key"][run].tobytes(), b"" if parent == _NO_PARENT else parent, "disk")
            self.commit(claim)
            self.release(claim)
        starts = numpy.append(0, numpy.sort(offsets + sizes))
        ends = numpy.append(numpy.sort(offsets), self.capacity)
        for hole in numpy.flatnonzero(starts < ends):
            self._allocator.add(int(starts[hole]), int(ends[hole]))


def _sound(offsets: Integers, sizes: Integers, entries: Entries) -> Integers:
    """The positions, oldest first, of the entries that overlap no earlier slot and are the newest for their key."""
    order = numpy.argsort(offsets, kind="stable")
    reached = numpy.maximum.accumulate((offsets + sizes)[order])
    order = order[numpy.append(True, offsets[order][1:] >= reached[:-1])]
    order = order[numpy.argsort(entries["serial"][order], kind="stable")]
    keys = numpy.ascontiguousarray(entries["key"]).view("<u8").reshape(-1, 2)
    names = (keys[:, 0] ^ keys[:, 1] * numpy.uint64(0x9E3779B97F4A7C15) ^ entries["shelf"][:, 0])[order]
    ranked = numpy.sort(names)
    repeated = numpy.flatnonzero(numpy.isin(names, ranked[1:][ranked[1:] == ranked[:-1]]))
    newest = dict(zip(names[repeated].tolist(), repeated.tolist(), strict=True))
    return numpy.delete(order, numpy.setdiff1d(repeated, list(newest.values())))


def _runs(sizes: Integers, entries: Entries) -> Iterator[slice]:
    words = entries.view("<u8").reshape(-1, 8)  # key, parent and shelf are two words each
    follows = (words[1:, 2:4] == words[:-1, 0:2]).all(1) & (words[1:, 4:6] == words[:-1, 4:6]).all(1)
    breaks = (numpy.flatnonzero(~follows | (sizes[1:] != sizes[:-1])) + 1).tolist()
    return map(slice, [0, *breaks], [*breaks, len(entries)])
