"""What to evict first. Each index has a policy object to itself; docs/eviction.md explains the method."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import count, groupby
from operator import attrgetter

from kvferry.core.index.history import History, Visit
from kvferry.core.index.runs import UNUSED, NamespaceIndex, Run, Stamp
from kvferry.protocol.keys import KEY_SIZE


class Use(Enum):
    """Why runs are pinned."""

    LOAD = auto()
    STORE = auto()  # from the start of a prompt
    EXTEND = auto()  # a store of a slice; the first run is only what it follows
    STRAY = auto()  # a store of a slice that follows nothing cached


class Lru:
    """Least recently used first. The index offers leaves only, so a prompt goes from its end."""

    def __init__(self) -> None:
        self._ticks = count(1)
        self._offers = count()  # Breaks ties between runs of one age.
        # For each kind a heap, by age, of every evictable run and of some that no longer are.
        self._queues: defaultdict[int, list[tuple[int, int, Run]]] = defaultdict(list)

    def start(self, capacity: int) -> None:
        """The tier holds `capacity` bytes."""

    def recall(self, namespace: NamespaceIndex, keys: bytes) -> Iterator[tuple[int, int, Stamp]]:
        """Divide keys that are about to be stored into ranges, each with the stamp that it had when it was evicted."""
        yield 0, len(keys) // KEY_SIZE, UNUSED

    def use(self, runs: list[Run], use: Use) -> None:
        """A load or a store has pinned `runs`, which are consecutive parts of one prompt."""
        stamp = Stamp(next(self._ticks))
        for run in _with_forerunners(runs):
            run.stamp = stamp

    def offer(self, run: Run) -> None:
        """`run` has become evictable."""
        stamp = run.stamp
        if not run.queued >> stamp.kind & 1:
            run.queued |= 1 << stamp.kind
            heapq.heappush(self._queues[stamp.kind], (stamp.tick, next(self._offers), run))

    def victim(self, size: int) -> Run | None:
        """The run from whose end to free up to `size` bytes. Offer again what is left of it."""
        while self._queues:
            kind = self._choose(size)
            tick, _, run = heapq.heappop(self._queues[kind])
            if not self._queues[kind]:
                del self._queues[kind]
            run.queued ^= 1 << kind
            if run.evictable:
                if run.stamp.tick == tick:
                    return run
                self.offer(run)
        return None

    def evicted(self, run: Run, blocks: int) -> None:
        """The last `blocks` of a victim are about to go."""

    def withdraw(self) -> list[Run]:
        """Take back every offer."""
        runs = [run for queue in self._queues.values() for _, _, run in queue]
        self._queues.clear()
        for run in runs:
            run.queued = 0
        return runs

    def _choose(self, size: int) -> int:
        """The kind whose oldest run goes next."""
        return min([(queue[0][0], kind) for kind, queue in self._queues.items()])[1]


class Adaptive(Lru):
    """Evicts what is least likely to come back for the room that it takes, while that keeps it level with LRU."""

    def start(self, capacity: int) -> None:
        self._history = History(capacity)

    def recall(self, namespace: NamespaceIndex, keys: bytes) -> Iterator[tuple[int, int, Stamp]]:
        return self._history.recall(keys, namespace.page_size)

    def use(self, runs: list[Run], use: Use) -> None:
        """One request gives its blocks one more turn, in however many loads and stores it comes."""
        if not runs:
            return
        path = _with_forerunners(runs)
        last = path[0].parent.stamp if path[0].parent else None
        assert last is None or isinstance(last, Visit)
        visits: dict[Visit, None] = {}
        for old, group in [(old, list(group)) for old, group in groupby(path, attrgetter("stamp"))]:
            blocks = sum([len(run.pages) for run in group])
            if not isinstance(old, Visit):
                visit = _visit_for_new(last, group[0].namespace.page_size, use is Use.STRAY)
                visit.added += blocks
            else:
                ongoing = use is not Use.LOAD and (old.loaded or (use is Use.EXTEND and group[-1] is runs[0]))
                if ongoing and blocks == old.blocks:
                    visit, blocks = old, 0
                else:
                    self._history.take(old, blocks, returned=not ongoing)
                    visit = _visit_for_known(last, old, returned=not ongoing)
                    if last and last in visits and visit is not last:
                        last.shared = True
            self._history.lift(visit)
            visit.blocks += blocks
            visit.loaded = use is Use.LOAD
            for run in group:
                run.stamp = visit
            visits[visit], last = None, visit
        for visit in reversed(visits):  # LRU would keep the start of a prompt longest
            self._history.record(visit)

    def evicted(self, run: Run, blocks: int) -> None:
        assert isinstance(run.stamp, Visit)
        self._history.bury(run.stamp, run.keys[-blocks * KEY_SIZE :])

    def _choose(self, size: int) -> int:
        worth, now = self._history.odds.worth, self._history.now
        least, _, kind = min([(worth(kind, now - heap[0][0]), heap[0][0], kind) for kind, heap in self._queues.items()])
        run = self._queues[kind][0][2]
        if self._history.affords(min(size, len(run.pages) * run.namespace.page_size), least):
            return kind
        return super()._choose(size)


def _with_forerunners(runs: list[Run]) -> list[Run]:
    """`runs`, after those that lead to the first and share its stamp: whoever uses a slice has what is before it."""
    before: list[Run] = []
    run = runs[0] if runs else None
    while run and run.parent and run.parent.stamp is run.stamp:
        run = run.parent
        before.append(run)
    return before[::-1] + runs


def _visit_for_new(last: Visit | None, page_size: int, stray: bool) -> Visit:
    """New blocks go on with the conversation before them. At a fork, only the first branch inherits its turns."""
    if last is None:
        return Visit(page_size=page_size, stray=stray)
    source, last.source = last.source, None
    if not last.shared:
        return last
    return Visit(page_size=page_size, turns=last.turns if source and not source.shared else 0)


def _visit_for_known(last: Visit | None, old: Visit, returned: bool) -> Visit:
    """Blocks taken from `old` rejoin those that were taken just before them. If some stay behind, here is a fork."""
    if last and (last.source is old or (old.stray and not last.shared) or _alike(last.source, old)):
        visit = last
    else:
        visit = Visit(page_size=old.page_size, turns=old.turns + returned)
    visit.source, old.source = old, None
    visit.shared = old.shared or old.blocks > 0
    return visit


def _alike(head: Visit | None, rest: Visit) -> bool:
    """Whether one request left both, of one kind. A loop that forks at every turn would cost a visit for each."""
    return head is not None and head.kind == rest.kind and head.tick == rest.tick + 1


POLICIES = {"adaptive": Adaptive, "lru": Lru}
DEFAULT_POLICY = "adaptive"
