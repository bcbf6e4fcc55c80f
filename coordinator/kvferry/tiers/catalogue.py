"""The disk tier's index, which is rebuilt from its tables at start."""

import gc
import hashlib
import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import repeat

import numpy
from numpy.typing import NDArray

from kvferry.core.index.index import Index
from kvferry.core.index.misses import Misses
from kvferry.core.index.pages import OFFSET_SIZE, USED, Pages, no_pages
from kvferry.core.index.policy import Lru
from kvferry.core.index.runs import UNUSED, NamespaceIndex, Run
from kvferry.core.index.table import SHARDS, untracked
from kvferry.core.ledger import Ledger
from kvferry.protocol.keys import KEY_SIZE
from kvferry.tiers.recovery import Recovered, recover
from kvferry.tiers.tables import ENTRY, SECTOR, Entries, Integers, Tables

_DIGEST = struct.Struct("<QQQ")  # The start of the host's digest, the model's tag, and the slot size.


@lru_cache(maxsize=256)
def model_tag(model: str) -> int:
    """What stands for a model's name in the tables."""
    return int.from_bytes(hashlib.sha256(model.encode()).digest()[:8], "little")


class Catalogue(Index):
    """An index whose pages are slots on disk, and whose models are known only by their tags."""

    def __init__(self, tables: Tables, ledger: Ledger, policy: Lru, misses: Misses) -> None:
        super().__init__("disk", ledger, policy, misses)
        self._checksums: dict[int, NDArray[numpy.uint64]] = {}  # By slot size, then by slot.
        self._serial = 1
        if recovered := recover(tables):
            collecting = gc.isenabled()
            gc.disable()  # It would pass over the new lists again and again, and find nothing.
            try:
                self._restore(recovered)
            finally:
                if collecting:
                    gc.enable()

    @property
    def limit(self) -> int:
        """The offset beyond which no slot is handed out. It is below the capacity while the file system is full."""
        return self._allocator.limit

    @limit.setter
    def limit(self, offset: int) -> None:
        self._allocator.limit = offset

    def namespace_for(self, host: NamespaceIndex) -> NamespaceIndex:
        """The disk's counterpart of a namespace of the host pool."""
        slot_size = -(-host.page_size // SECTOR) * SECTOR
        return self._namespace(int.from_bytes(host.digest[:8], "little"), model_tag(host.model), slot_size)

    def clear_tag(self, tag: int | None) -> int:
        return self.clear(None if tag is None else str(tag))

    def checksums(self, slot_size: int) -> NDArray[numpy.uint64]:
        """The checksums of the pages in the slots of one size, by slot number."""
        if slot_size not in self._checksums:
            self._checksums[slot_size] = numpy.zeros(self.capacity // slot_size, numpy.uint64)
        return self._checksums[slot_size]

    def new_entries(self, namespace: NamespaceIndex, keys: bytes, parents: bytes) -> Entries:
        """Table entries that lack only their checksums. Serials rise, so they keep the order in which blocks came."""
        entries = numpy.zeros(len(keys) // KEY_SIZE, ENTRY)
        entries["key"], entries["parent"] = numpy.frombuffer(keys, "V16"), numpy.frombuffer(parents, "V16")
        entries["namespace"], entries["model"], _ = _DIGEST.unpack(namespace.digest)
        entries["serial"] = numpy.arange(self._serial, self._serial + len(entries))
        self._serial += len(entries)
        return entries

    def forget(self, namespace: NamespaceIndex, keys: bytes) -> Pages:
        """Stop finding the leading ready blocks of `keys`, and return their slots, which are reused when evicted."""
        slots = no_pages()
        while (match := namespace.match(keys, len(slots))) and match.run.ready:
            run = self._cut_after(match)
            if match.start:
                self._tree.cut(run, match.start)
            namespace.runs.remove(run.keys)
            run.keys, run.ready = b"", False
            slots += run.pages()
        return slots

    def _namespace(self, start: int, tag: int, slot_size: int) -> NamespaceIndex:
        return self.namespace(_DIGEST.pack(start, tag, slot_size), slot_size, str(tag))

    def _restore(self, disk: Recovered) -> None:
        """Fill the empty index in bulk. Reserving each run in turn would take half a minute for a million."""
        namespaces = [NamespaceIndex(_DIGEST.pack(*name), name[2], str(name[1])) for name in disk.namespaces]
        self._namespaces.update({namespace.digest: namespace for namespace in namespaces})
        self._serial = disk.last_serial + 1
        is_leaf = numpy.bincount(disk.parents + 1, minlength=len(disk.parents) + 1)[1:] == 0
        runs = _make_runs(disk, namespaces, is_leaf)
        self._tree.by_number += runs.tolist()

        run_of_block = numpy.repeat(numpy.arange(len(runs)), disk.lengths)
        namespace_of_block = disk.namespace_of[run_of_block]
        first_bytes = disk.keys.view(numpy.uint8)[::KEY_SIZE]
        for shard, blocks in _groups(namespace_of_block * SHARDS + first_bytes):
            table = namespaces[shard // SHARDS].runs.shards[shard % SHARDS]
            table.update(zip(disk.keys.take(blocks).tolist(), runs.take(run_of_block[blocks]).tolist(), strict=True))

        sizes, size_of_namespace = numpy.unique([one.page_size for one in namespaces], return_inverse=True)
        for which, blocks in _groups(size_of_namespace[namespace_of_block]):
            size = int(sizes[which])
            self._restore_slots(size, disk.offsets[blocks] // size, run_of_block[blocks] + 1, disk.checksums[blocks])

        leaves = runs[is_leaf]
        for _, positions in _groups(disk.namespace_of[is_leaf]):
            self._policy.offer_unused(leaves[positions].tolist())

    def _restore_slots(self, size: int, numbers: Integers, owners: Integers, checksums: NDArray[numpy.uint64]) -> None:
        slots = self._allocator.slots(size)
        numpy.frombuffer(slots.states, numpy.uint8)[numbers] = ord(USED)
        numpy.asarray(slots.owners)[numbers] = owners
        slots.used += len(numbers)
        self._allocator.free -= len(numbers) * size
        self.checksums(size)[numbers] = checksums
        token = self._ledger.reserve("disk", {self.tier: len(numbers) * size})
        assert token is not None
        self._ledger.keep(token)


def _make_runs(
    disk: Recovered, namespaces: list[NamespaceIndex], is_leaf: NDArray[numpy.bool_]
) -> NDArray[numpy.object_]:
    """The runs, numbered from 1 and linked to their parents. The leaves are marked as queued."""
    made = map(
        Run,
        numpy.fromiter(namespaces, object).take(disk.namespace_of).tolist(),
        range(1, len(disk.lengths) + 1),
        _pack(disk.keys, disk.lengths),
        _pack(disk.offsets.view(f"V{OFFSET_SIZE}"), disk.lengths),
        repeat(UNUSED),
        repeat(True),
        (is_leaf.astype(numpy.int64) << UNUSED.kind).tolist(),
    )
    runs = numpy.fromiter(made, object, len(disk.lengths))
    linked = numpy.flatnonzero(disk.parents >= 0)
    for run, parent in zip(runs.take(linked).tolist(), runs.take(disk.parents[linked]).tolist(), strict=True):
        if parent.children is None:
            parent.children = untracked({})
        parent.children[run] = None
        run.parent = parent
    return runs


def _pack(items: NDArray[numpy.void], lengths: Integers) -> list[bytes]:
    """For each run, a string of its blocks' items. Where runs are many, most have one block and need no slicing."""
    stops = numpy.cumsum(lengths)
    strings: list[bytes] = items.take(stops - 1).tolist()
    longer = numpy.flatnonzero(lengths > 1)
    whole, stops, lengths = items.tobytes(), stops[longer] * items.itemsize, lengths[longer] * items.itemsize
    for run, start, stop in zip(longer.data, (stops - lengths).data, stops.data, strict=True):
        strings[run] = whole[start:stop]
    return strings


def _groups(labels: Integers) -> Iterator[tuple[int, Integers]]:
    """Each label that occurs, with the positions that have it, in order."""
    # Narrow integers are sorted by radix, which is several times as fast.
    order = numpy.argsort(labels.astype(numpy.min_scalar_type(labels.max())), kind="stable")
    for positions in numpy.split(order, numpy.flatnonzero(numpy.diff(labels[order])) + 1):
        yield int(labels[positions[0]]), positions
