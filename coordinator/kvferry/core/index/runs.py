"""Runs: blocks that follow each other in a prompt and are cached, used and pinned together."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvferry.core.index.pages import Pages, no_pages
from kvferry.core.index.table import KeyTable
from kvferry.protocol.keys import KEY_SIZE

_LONG_RUN = 256  # blocks; a longer run would save little memory, and cost more to cut


class Stamp(msgspec.Struct, eq=False, gc=False):
    """A policy's note on the runs that were last used together. They are evicted by kind, and in a kind by age."""

    tick: int = 0
    kind: int = 0


UNUSED = Stamp()


class Run(msgspec.Struct, eq=False, gc=False):
    """Runs form a tree of prefixes. Only a leaf without pins is evicted, so a pin also holds all before it.

    They are hidden from the garbage collector, which would otherwise walk every key: a second, at ten million.
    """

    namespace: "NamespaceIndex"
    keys: bytes
    pages: Pages
    parent: "Run | None"
    stamp: Stamp
    ready: bool = False  # every rank has written its pages
    stored_at: float = -math.inf
    pins: int = 0
    children: int = 0
    queued: int = 0  # the policy's queues that have an entry for it, one bit a kind

    @property
    def evictable(self) -> bool:
        return not self.pins and not self.children and len(self.pages) > 0


class Match(NamedTuple):
    """Blocks `start` to `stop` of a run."""

    run: Run
    start: int
    stop: int


@dataclass(slots=True, eq=False)
class NamespaceIndex:
    """The runs of one namespace, by each of their keys. Finding a prompt costs one step a run, not one a block."""

    digest: bytes
    page_size: int
    model: str
    runs: KeyTable[Run] = field(default_factory=KeyTable)
    cleared: bool = False

    def match(self, keys: bytes, first: int = 0) -> Match | None:
        """As much as one run holds of `keys`, from key number `first` on."""
        at = first * KEY_SIZE
        key = keys[at : at + KEY_SIZE]
        run = self.runs.get(key)
        if run is None:
            return None
        start = run.keys.index(key)
        while start % KEY_SIZE:
            start = run.keys.index(key, start + 1)
        length = min(len(run.keys) - start, len(keys) - at)
        shared = shared_prefix(run.keys[start : start + length], keys[at : at + length], KEY_SIZE)
        return Match(run, start // KEY_SIZE, start // KEY_SIZE + shared)

    def ready_prefix(self, keys: bytes) -> Iterator[Match]:
        first = 0
        while (match := self.match(keys, first)) and match.run.ready:
            yield match
            first += match.stop - match.start

    def cut(self, run: Run, blocks: int) -> Run:
        """Make a ready run's first `blocks` a run of their own, the parent of the rest, and return it.

        Whoever pinned `run` still holds the rest, and so through it the first part.
        """
        at = blocks * KEY_SIZE
        head = Run(self, run.keys[:at], run.pages[:blocks], run.parent, run.stamp, True, run.stored_at, children=1)
        run.keys, run.pages, run.parent = run.keys[at:], run.pages[blocks:], head
        self.runs.enter(head.keys, head)
        return head

    def join(self, leaf: Run) -> Run:
        """Make one run of an evictable leaf and the short runs that lead only to it, and return that.

        Otherwise a prompt that is stored a block at a time would cost a run for each block.
        """
        head, rest = leaf, deque[Run]()
        while (run := head.parent) and run.stamp is leaf.stamp and run.children == 1 and not run.pins:
            if not (run.ready and leaf.ready) or len(run.pages) >= _LONG_RUN:
                break
            rest.appendleft(head)
            head = run
        for run in rest:
            self.runs.enter(run.keys, head)
            head.stored_at = min(head.stored_at, run.stored_at)
            head.keys, head.pages, head.children = head.keys + run.keys, head.pages + run.pages, 0
            run.keys, run.pages, run.parent, run.children = b"", no_pages(), None, 0
        return head


def shared_prefix(ours: bytes, theirs: bytes, width: int) -> int:
    """How many leading items of `width` bytes two strings of equal length share."""
    low, high = 0, len(ours) // width
    if ours == theirs:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        part = slice(low * width, middle * width)
        low, high = (middle, high) if ours[part] == theirs[part] else (low, middle)
    return low
