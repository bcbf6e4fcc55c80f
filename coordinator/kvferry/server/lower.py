"""The tiers below the host pool, as transfers see them: with deadlines, and with writes queued behind stores."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvferry.core.index.index import Index, WriteReservation
from kvferry.core.index.pages import Pages, no_pages
from kvferry.core.index.runs import NamespaceIndex
from kvferry.core.tier import Counted
from kvferry.core.tier import Flushed as Cleared
from kvferry.protocol.keys import KEY_SIZE, Keys
from kvferry.server.meter import Histogram
from kvferry.tiers.base import ThreadedTier as Tier
from kvferry.tiers.base import TierContext

_CHUNK_SIZE = 8 << 20
_CHUNK_BLOCKS = 512
_COUNT_PATIENCE = 0.4  # with the tick, within a client's patience for a lookup
_IO_PATIENCE = 5.0

_Action = Callable[[], object]


@dataclass(slots=True, eq=False)
class _Behind:
    """A finished store, whose pages stay pinned until its last chunk is written."""

    claim: WriteReservation
    keys: Keys
    pages: Pages
    since: float
    chunks: int = 1


@dataclass(slots=True, eq=False)
class _Queue:
    waiting: deque[tuple[_Behind, slice]] = field(default_factory=deque)
    running: int = 0
    oldest: Counted | None = None  # of the tier's reads and writes
    oldest_since: float = 0.0


def chunk_blocks(shelf: NamespaceIndex) -> int:
    return min(max(_CHUNK_SIZE // shelf.page_size, 1), _CHUNK_BLOCKS)


class Lower:
    """`changed` is called when pages may have come free."""

    def __init__(self, tiers: list[Tier], site: TierContext, index: Index, changed: _Action) -> None:
        self.tiers = tiers
        self.lookups = Histogram()
        self._site, self._index, self._changed = site, index, changed
        self._queues = {tier: _Queue() for tier in tiers}
        self._watched: dict[Counted, tuple[Tier, float, _Action]] = {}  # operations, their deadlines, and what then
        self._flushes: list[_Action] = []
        self._pumping = False

    @property
    def writing(self) -> bool:
        """Whether pages are pinned by writes that can be expected to end."""
        return any(tier.available and (queue.running or queue.waiting) for tier, queue in self._queues.items())

    def known(self, shelf: NamespaceIndex, keys: bytes) -> dict[str, int]:
        """The leading blocks that are known to be cached, counted by the tier that would serve them."""
        found = {"host": self._index.lookup(shelf, keys)}
        keys = keys[found["host"] * KEY_SIZE :]
        while keys and (tier := self.source(shelf, keys)) and tier.indexed:
            below = tier.holds(shelf, keys)
            above = self._index.lookup(shelf, keys[below * KEY_SIZE :])
            found[tier.name] = found.get(tier.name, 0) + below
            found["host"] += above
            keys = keys[(below + above) * KEY_SIZE :]
        return found

    def kept(self, shelf: NamespaceIndex, keys: bytes) -> int:
        """How many leading blocks are known to be safe in a lower tier."""
        return max((tier.holds(shelf, keys) for tier in self.tiers if tier.indexed and tier.available), default=0)

    def source(self, shelf: NamespaceIndex, keys: bytes) -> Tier | None:
        """The nearest tier that may have the first of `keys`."""
        return next((tier for tier in self.tiers if tier.available and tier.holds(shelf, keys[:KEY_SIZE])), None)

    def lookup(self, shelf: NamespaceIndex, keys: bytes, then: Counted) -> None:
        started = time.monotonic()
        found = self.known(shelf, keys)
        rest = keys[sum(found.values()) * KEY_SIZE :]

        def answer(tier: str, more: int) -> None:
            counters = self._site.counters
            found[tier] = found.get(tier, 0) + more
            for name, blocks in found.items():
                counters[f"{name}_hit_blocks"] += blocks
            counters["lookup_blocks"] += len(keys) // KEY_SIZE
            if missing := rest[more * KEY_SIZE :]:
                reason = self._site.misses.explain(missing)
                counters[f"missed: {reason if all(t.available for t in self.tiers) else 'tier unavailable'}"] += 1
            then(sum(found.values()))
            self.lookups.record(time.monotonic() - started)

        if rest and (tier := self.source(shelf, rest)):
            counted = partial(answer, tier.name)
            tier.count(shelf, rest, self._watch(tier, _COUNT_PATIENCE, counted, partial(counted, 0)))
        else:
            answer("host", 0)

    def promote(self, tier: Tier, claim: WriteReservation, keys: bytes, then: Counted) -> None:
        """Fill a claim on the leading `keys`. `then` learns how many pages were good.

        If they all were, the claim is committed and the caller releases it. If not, it is dealt with here.
        """

        def landed(good: int) -> None:
            if good == len(claim.pages):
                self._site.counters[f"{tier.name}_read_bytes"] += good * claim.namespace.page_size
                self._index.commit(claim)
            else:
                self._index.release(claim)
            then(good)
            self._changed()

        def give_up() -> None:
            self._index.abandon(claim)
            then(0)

        ended = self._watch(tier, _IO_PATIENCE, landed, give_up, late=partial(self._index.release, claim))
        tier.read(claim.namespace, keys, claim.pages, ended)

    def write_behind(self, claim: WriteReservation, keys: Keys, since: float) -> None:
        """Take over a store's claim on `keys`, and release it when every tier has what it lacks."""
        # Not the claim's own runs: one that it rode on may have been abandoned, and stored again by someone else.
        pages = self._index.pin_more(claim, keys.packed) if self.tiers else no_pages()
        behind = _Behind(claim, keys, pages, since)
        step, whole = chunk_blocks(claim.namespace), range(len(pages))
        for tier, queue in self._queues.items():
            # A tier that cannot tell what it has gets the new blocks only: older ones may predate another host's clear.
            for span in [whole] if tier.indexed else [whole[gap.start : gap.stop] for gap in claim.gaps]:
                chunks = [slice(start, min(start + step, span.stop)) for start in span[::step]]
                behind.chunks += len(chunks)
                queue.waiting.extend((behind, chunk) for chunk in chunks)
        self._chunk_ended(behind)
        self._pump()

    def shed(self) -> None:
        """Drop the writes that have not started, because transfers need their pages."""
        for tier in self.tiers:
            self._drop_waiting(tier)

    def flush(self, then: Cleared) -> None:
        """Say when no write is left, and the tiers have made them durable."""
        self._flushes.append(lambda: self._ask_all(lambda tier, done: tier.flush(done), then))
        self._pump()

    def clear(self, model: str | None, then: Cleared) -> None:
        self._ask_all(
            lambda tier, done: tier.clear(model, lambda got: done(got if isinstance(got, Exception) else None)), then
        )

    def tick(self) -> None:
        now = time.monotonic()
        moving = [tier for tier in self.tiers if tier.waits_when_busy and self._is_moving(tier, now)]
        for ended, (tier, deadline, give_up) in list(self._watched.items()):
            if now > deadline and tier not in moving and ended in self._watched:
                del self._watched[ended]
                tier.overdue += 1
                tier.on_overdue()
                give_up()
        for tier in self.tiers:
            tier.tick()
        self._pump()

    def _is_moving(self, tier: Tier, now: float) -> bool:
        """Whether late operations are only queued. The oldest is always running, so it alone is timed."""
        queue = self._queues[tier]
        oldest = next((ended for ended, (owner, *_) in self._watched.items() if owner is tier), None)
        if oldest is not queue.oldest:
            queue.oldest, queue.oldest_since = oldest, now
        return tier.available and now - queue.oldest_since <= _IO_PATIENCE

    def _ask_all(self, ask: Callable[[Tier, Cleared], None], then: Cleared) -> None:
        answers: list[Exception | None] = []

        def answered(error: Exception | None) -> None:
            answers.append(error)
            if len(answers) > len(self.tiers):
                then(next(filter(None, answers), None))

        for tier in self.tiers:
            ask(tier, answered)
        answered(None)

    def _watch(
        self, tier: Tier, patience: float, then: Counted, give_up: _Action = bool, late: _Action = bool
    ) -> Counted:
        """The callback for an operation: `then` if it ends in time, else `give_up` at the deadline and `late` later."""

        def ended(count: int) -> None:
            if self._watched.pop(ended, None):
                then(count)
            else:
                tier.overdue -= 1
                late()

        self._watched[ended] = tier, time.monotonic() + patience, give_up
        return ended

    def _pump(self) -> None:
        if self._pumping:  # a write with nothing to do ends at once, and must not recurse
            return
        self._pumping = True
        for tier, queue in self._queues.items():
            if not tier.available:
                self._drop_waiting(tier)
            while queue.waiting and queue.running < tier.max_writes:
                self._write(tier, *queue.waiting.popleft())
        self._pumping = False
        while self._flushes and not self.writing:
            self._flushes.pop()()

    def _write(self, tier: Tier, behind: _Behind, chunk: slice) -> None:
        shelf, keys, queue = behind.claim.namespace, behind.keys[chunk], self._queues[tier]

        def written(count: int = 0) -> None:
            self._site.counters[f"{tier.name}_written_bytes"] += count * shelf.page_size
            queue.running -= 1
            self._chunk_ended(behind)
            self._pump()

        queue.running += 1
        if shelf.cleared:
            written()
        else:
            ended = self._watch(tier, _IO_PATIENCE, written, late=written)
            tier.write(shelf, keys.packed, behind.pages[chunk], keys.parent, behind.since, ended)

    def _drop_waiting(self, tier: Tier) -> None:
        waiting = self._queues[tier].waiting
        while waiting:
            behind, chunk = waiting.popleft()
            self._site.counters[f"{tier.name}_shed_blocks"] += chunk.stop - chunk.start
            self._chunk_ended(behind)

    def _chunk_ended(self, behind: _Behind) -> None:
        behind.chunks -= 1
        if not behind.chunks:
            self._index.release(behind.claim)
            self._changed()
