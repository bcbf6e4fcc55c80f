"""Fills an empty index in bulk. Reserving each run in turn would take half a minute for a million."""

import gc
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple, cast

import numpy
from numpy.typing import NDArray

from kvferry.core.index.forest import Forest, Integers
from kvferry.core.index.pages import OFFSET_SIZE, USED, PageAllocator
from kvferry.core.index.policy import Lru
from kvferry.core.index.runs import UNUSED, NamespaceIndex, Run
from kvferry.core.index.table import SHARDS, untracked
from kvferry.core.index.tree import RunTree
from kvferry.protocol.keys import KEY_SIZE


class Contents(NamedTuple):
    """What a tier held before this process started. No two of its pages overlap."""

    forest: Forest
    keys: NDArray[numpy.void]  # For each of the forest's blocks, as are the offsets.
    offsets: Integers
    namespaces: list[NamespaceIndex]
    namespace_of: Integers  # For each run, a position in `namespaces`.
    tenants: NDArray[numpy.uint64]  # For each run.

    def restore(self, tree: RunTree, allocator: PageAllocator, policy: Lru) -> None:
        collecting = gc.isenabled()
        gc.disable()  # It would pass over the new lists again and again, and find nothing.
        try:
            is_leaf = numpy.bincount(self.forest.parents + 1, minlength=len(self.forest.parents) + 1)[1:] == 0
            runs = self._make_runs(is_leaf)
            tree.by_number += runs.tolist()
            run_of_block = numpy.repeat(numpy.arange(len(runs)), self.forest.lengths)
            self._enter_keys(runs, run_of_block)
            self._take_slots(allocator, run_of_block)
            leaves = runs[is_leaf]
            for _, positions in groups(self.namespace_of[is_leaf]):
                policy.offer_unused(leaves[positions].tolist())
        finally:
            if collecting:
                gc.enable()

    def sizes_by_tenant(self) -> dict[int, int]:
        page_sizes = numpy.array([one.page_size for one in self.namespaces], numpy.int64)
        tenants = numpy.unique(self.tenants)
        sizes = numpy.zeros(len(tenants), numpy.int64)
        numpy.add.at(sizes, tenants.searchsorted(self.tenants), page_sizes[self.namespace_of] * self.forest.lengths)
        return dict(zip(tenants.tolist(), sizes.tolist(), strict=True))

    def blocks_by_page_size(self) -> Iterator[tuple[int, Integers]]:
        sizes = sorted({one.page_size for one in self.namespaces})
        size_of_namespace = numpy.searchsorted(sizes, [one.page_size for one in self.namespaces])
        for which, blocks in groups(numpy.repeat(size_of_namespace[self.namespace_of], self.forest.lengths)):
            yield sizes[which], blocks

    def _make_runs(self, is_leaf: NDArray[numpy.bool_]) -> NDArray[numpy.object_]:
        """The runs, numbered from 1 and linked to their parents. The leaves are marked as queued."""
        _, lengths, parents = self.forest
        made = map(
            Run,
            numpy.fromiter(self.namespaces, object).take(self.namespace_of).tolist(),
            range(1, len(lengths) + 1),
            _pack(self.keys, lengths),
            _pack(self.offsets.view(f"V{OFFSET_SIZE}"), lengths),
            repeat(UNUSED),
            repeat(True),
            is_leaf.tolist(),
            self.tenants.tolist(),
        )
        runs = numpy.fromiter(made, object, len(lengths))
        linked = numpy.flatnonzero(parents >= 0)
        for run, parent in zip(runs.take(linked).tolist(), runs.take(parents[linked]).tolist(), strict=True):
            if parent.children is None:
                parent.children = untracked({})
            parent.children[run] = None
            run.parent = parent
        return runs

    def _enter_keys(self, runs: NDArray[numpy.object_], run_of_block: Integers) -> None:
        first_bytes = self.keys.view(numpy.uint8)[::KEY_SIZE]
        for shard, blocks in groups(self.namespace_of[run_of_block] * SHARDS + first_bytes):
            table = self.namespaces[shard // SHARDS].runs.shards[shard % SHARDS]
            table.update(zip(self.keys.take(blocks).tolist(), runs.take(run_of_block[blocks]).tolist(), strict=True))

    def _take_slots(self, allocator: PageAllocator, run_of_block: Integers) -> None:
        for size, blocks in self.blocks_by_page_size():
            slots, numbers = allocator.slots(size), self.offsets[blocks] // size
            numpy.frombuffer(slots.states, numpy.uint8)[numbers] = ord(USED)
            numpy.asarray(slots.owners)[numbers] = run_of_block[blocks] + 1
            slots.used += len(numbers)
            allocator.free -= len(numbers) * size


def _pack(items: NDArray[numpy.void], lengths: Integers) -> list[bytes]:
    """For each run, a string of its blocks' items. Where runs are many, most have one block and need no slicing."""
    stops = numpy.cumsum(lengths)
    strings = cast(list[bytes], items.take(stops - 1).tolist())
    longer = numpy.flatnonzero(lengths > 1)
    whole, stops, lengths = items.tobytes(), stops[longer] * items.itemsize, lengths[longer] * items.itemsize
    for run, start, stop in zip(longer.data, (stops - lengths).data, stops.data, strict=True):
        strings[run] = whole[start:stop]
    return strings


def groups(labels: Integers) -> Iterator[tuple[int, Integers]]:
    """Each label that occurs, with the positions that have it, in order."""
    # Narrow integers are sorted by radix, which is several times as fast.
    order = numpy.argsort(labels.astype(numpy.min_scalar_type(labels.max())), kind="stable")
    for positions in numpy.split(order, numpy.flatnonzero(numpy.diff(labels[order])) + 1):
        yield int(labels[positions[0]]), positions
