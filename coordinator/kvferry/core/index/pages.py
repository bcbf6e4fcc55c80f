"""Divides a range of bytes into pages of several sizes."""

from array import array
from collections import defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Pages = array[int]
else:
    Pages = array


def no_pages() -> Pages:
    return array("q")


class PageAllocator:
    """Hands out pages as offsets, in bulk.

    A page that is given back waits for the next taker of its size, so a steady workload only slices arrays. Spare
    pages are melted into holes, and recut, only when another size runs short. A page starts at a multiple of its size,
    so whatever has gone before, one size can come to fill the whole range.
    """

    def __init__(self, capacity: int) -> None:
        self._spare: defaultdict[int, Pages] = defaultdict(no_pages)
        self._ends: dict[int, int] = {}  # holes, by start
        self._starts: dict[int, int] = {}  # the same, by end
        self._uncut: dict[int, set[int]] = {}  # for each size, the starts of the holes that may still fit it
        self.add(0, int(capacity))

    def take(self, size: int, count: int) -> Pages:
        """`count` pages, or as many as there are."""
        spare = self._spare[size]
        if len(spare) < count:
            self._cut(size, count)
        if len(spare) < count:
            self._melt(keep=size)
            self._cut(size, count)
        start = max(len(spare) - count, 0)
        pages = spare[start:]
        del spare[start:]
        return pages

    def give(self, size: int, pages: Pages) -> None:
        self._spare[size].extend(pages)

    def _cut(self, size: int, count: int) -> None:
        if size not in self._uncut:
            self._uncut[size] = set(self._ends)
        spare, uncut = self._spare[size], self._uncut[size]
        while uncut and len(spare) < count:
            start = uncut.pop()
            end = self._ends[start]
            first = start + -start % size
            pages = range(first, end - size + 1, size)[: count - len(spare)]
            if pages:
                spare.extend(pages)
                self._close(start)
                self.add(start, first)
                self.add(pages[-1] + size, end)

    def _melt(self, keep: int) -> None:
        for size in [size for size in self._spare if size != keep]:
            for page in self._spare.pop(size):
                start, end = page, page + size
                if end in self._ends:
                    end = self._close(end)
                if start in self._starts:
                    start = self._starts[start]
                    self._close(start)
                self.add(start, end)

    def add(self, start: int, end: int) -> None:
        """Make a hole of a range that touches no other."""
        if start < end:
            self._ends[start], self._starts[end] = end, start
            for size, uncut in self._uncut.items():
                if end - start >= size:
                    uncut.add(start)

    def _close(self, start: int) -> int:
        end = self._ends.pop(start)
        del self._starts[end]
        for uncut in self._uncut.values():
            uncut.discard(start)
        return end
