"""What to evict first. Each index has a policy object to itself; docs/eviction.md explains the method."""

import heapq
from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby, repeat
from operator import attrgetter

from kvferry.core.index.history import History, Visit
from kvferry.core.index.runs import UNUSED, NamespaceIndex, Run, Stamp
from kvferry.core.index.table import untracked
from kvferry.protocol.keys import KEY_SIZE

QueueEntry = tuple[int, Run]  # A run, after the tick that its stamp had when it was offered.
_Queue = list[QueueEntry]  # A heap. Lists compare by their first items, so the least of several has the oldest run.


class Use(Enum):
    """Why runs are pinned."""

    LOAD = auto()
    STORE = auto()  # A store from the start of a prompt.
    EXTEND = auto()  # A store of a slice. The first run is only what the slice follows.
    STRAY = auto()  # A store of a slice that follows nothing cached.


class Lru:
    """Least recently used first. The index offers leaves only, so a prompt goes from its end."""

    def __init__(self) -> None:
        self._now = 0
        # Every evictable run, and some that no longer are, by kind and page size and then by namespace. None is empty.
        self._queues: dict[tuple[int, int], dict[NamespaceIndex, _Queue]] = {}

    def start(self, capacity: int) -> None:
        """The tier holds `capacity` bytes."""

    def recall(self, namespace: NamespaceIndex, keys: bytes) -> Iterator[tuple[int, int, Stamp]]:
        """Divide keys that are about to be stored into ranges, each with the stamp that it had when it was evicted."""
        yield 0, len(keys) // KEY_SIZE, UNUSED

    def use(self, runs: list[Run], use: Use) -> None:
        """A load or a store has pinned `runs`, which are consecutive parts of one prompt."""
        self._now += 1
        stamp = Stamp(self._now)
        for run in _with_ancestors(runs):
            run.stamp = stamp

    def age(self, run: Run) -> int:
        """How many ticks ago `run` was last used. It is at least 1."""
        return self._now - run.stamp.tick + 1

    def offer(self, run: Run) -> None:
        """`run` has become evictable."""
        stamp = run.stamp
        if not run.queued >> stamp.kind & 1:
            run.queued |= 1 << stamp.kind
            heapq.heappush(self._queue(stamp.kind, run.namespace), (stamp.tick, run))

    def offer_unused(self, leaves: list[Run]) -> None:
        """Offer all the leaves of a restored namespace. They are in order, and already marked as queued."""
        self._queue(UNUSED.kind, leaves[0].namespace).extend(zip(repeat(UNUSED.tick), leaves))

    def victim(self, size: int, page_size: int | None = None) -> Run | None:
        """The run from whose end to free up to `size` bytes, among those of one `page_size` if that is given.

        Offer again what is left of it.
        """
        while oldest := [
            (kind, min(queues.values()))
            for (kind, their_size), queues in self._queues.items()
            if page_size in (None, their_size)
        ]:
            kind, queue = self._choose(oldest, size)
            tick, run = queue[0]
            if run.evictable and run.stamp.tick == tick:
                self._pop(kind, queue)
                return run
            while queue and not (queue[0][1].evictable and queue[0][1].stamp.tick == queue[0][0]):
                if (outdated := self._pop(kind, queue)).evictable:
                    self.offer(outdated)
        return None

    def peek(self, count: int, page_size: int | None = None) -> list[Run]:
        """The next `count` victims, which stay on offer."""
        runs: list[Run] = []
        while len(runs) < count and (run := self.victim(0, page_size)):
            runs.append(run)
        for run in runs:
            self.offer(run)
        return runs

    def evicted(self, run: Run, blocks: int) -> None:
        """The last `blocks` of a run are about to go."""

    def withdraw(self, namespace: NamespaceIndex) -> list[list[QueueEntry]]:
        """Hand over the queues of a namespace that has been cleared."""
        kinds = [kind for (kind, _), queues in self._queues.items() if namespace in queues]
        return [self._remove_queue(kind, namespace) for kind in kinds]

    def _queue(self, kind: int, namespace: NamespaceIndex) -> _Queue:
        queues = self._queues.setdefault((kind, namespace.page_size), {})
        if namespace not in queues:
            queues[namespace] = untracked([])
        return queues[namespace]

    def _remove_queue(self, kind: int, namespace: NamespaceIndex) -> _Queue:
        queues = self._queues[kind, namespace.page_size]
        if len(queues) == 1:
            del self._queues[kind, namespace.page_size]
        return queues.pop(namespace)

    def _pop(self, kind: int, queue: _Queue) -> Run:
        _, run = heapq.heappop(queue)
        run.queued ^= 1 << kind
        if not queue:
            self._remove_queue(kind, run.namespace)
        return run

    def _choose(self, oldest: list[tuple[int, _Queue]], size: int) -> tuple[int, _Queue]:
        """The kind and the queue whose first run goes next."""
        return min([(queue[0][0], kind, queue) for kind, queue in oldest])[1:]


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
        path = _with_ancestors(runs)
        before = path[0].parent.stamp if path[0].parent else None
        last = before if isinstance(before, Visit) else None
        visits: dict[Visit, None] = {}
        for old, group in [(old, list(group)) for old, group in groupby(path, attrgetter("stamp"))]:
            blocks = sum([run.blocks for run in group])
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
        for visit in reversed(visits):  # LRU would keep the start of a prompt longest.
            self._history.record(visit)
        self._now = self._history.now

    def evicted(self, run: Run, blocks: int) -> None:
        if isinstance(run.stamp, Visit):
            self._history.note_evicted(run.stamp, run.keys[-blocks * KEY_SIZE :])

    def _choose(self, oldest: list[tuple[int, _Queue]], size: int) -> tuple[int, _Queue]:
        worth, now = self._history.odds.worth, self._now
        least, _, kind, queue = min([(worth(kind, now - heap[0][0]), heap[0][0], kind, heap) for kind, heap in oldest])
        _, run = queue[0]
        if self._history.affords(min(size, run.blocks * run.namespace.page_size), least):
            return kind, queue
        return super()._choose(oldest, size)


def _with_ancestors(runs: list[Run]) -> list[Run]:
    """`runs`, after the ancestors that share the first one's stamp. Whoever uses a slice has its prefix too."""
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
    """Whether one request left both, of one kind. They are merged, or a loop that keeps forking would pile up."""
    return head is not None and head.kind == rest.kind and head.tick == rest.tick + 1


POLICIES = {"adaptive": Adaptive, "lru": Lru}
DEFAULT_POLICY = "adaptive"
