"""The adaptive policy's ghost cache: what was used when, even if it is evicted, and the tier's score against LRU.

Each visit takes one tick. The newest visits, up to the tier's capacity, are what LRU would hold.
"""

from bisect import bisect_right
from collections.abc import Iterator

from kvferry.core.index.odds import AGES, Odds
from kvferry.core.index.runs import UNUSED, Stamp, shared_prefix
from kvferry.core.index.sizing import Sizing
from kvferry.core.index.table import SHARDS, TickTable, untracked
from kvferry.core.index.visits import FINGERPRINT_SIZE, Visit
from kvferry.protocol.keys import KEY_SIZE

_VISIT_SIZE = 512  # About how many bytes a visit and its table entries take.
_BUDGET_PER_BLOCK = 16  # Bytes of history beyond what LRU would hold, for each block that it would hold.
_LEAST_BUDGET = 8 << 20

_ALLOWANCE = 0.005  # The share of LRU's hits that may be lost in trying to beat it.
_CAUTION_CREDIT = 0.2  # The share of a hit that is credited when it was lost only by falling back to LRU's order.
_RESERVE = 0.125  # The most that such credit adds up to, as a share of the capacity, until gains repay it.
_REFILL = 0.02  # This share of such a hit is credited even then, so the policy always gets another try.
_CHECKPOINTS = [int(4 * 1.5**step) for step in range(40)]  # A visit's age is counted after so many ticks.


class History:
    def __init__(self, capacity: int) -> None:
        self.tick = 0
        self.time = 0.0  # In seconds. The policy sets it before each call.
        self.odds = Odds()
        self.sizing = Sizing(capacity)
        self._capacity = capacity
        # The visits by tick: those of which LRU would hold something, and those before them.
        self._recent: TickTable[Visit] = untracked(TickTable())
        self._older: TickTable[Visit] = untracked(TickTable())
        # The visits by the fingerprint of their first evicted block, in a dict for each first byte.
        self._evicted: list[dict[bytes, Visit]] = [untracked({}) for _ in range(SHARDS)]
        self._fingerprint_bytes = self._held_bytes = self._held_blocks = self._at_risk = 0
        self._lead = 0.0  # The bytes that hit, less those that would have under LRU, plus allowances.
        self._lru_hit = self._lru_evicted = 0.0
        self._reserve = _RESERVE * capacity
        self._victim_worth = 0.0  # The worth of what the policy last wanted to evict.

    def affords(self, size: int, worth: float) -> bool:
        """Whether the lead covers the hits that LRU may yet get and the tier miss, if `size` more bytes go early."""
        self._victim_worth = worth
        return (self._at_risk + size) * self._lru_hit <= self._lead * (self._lru_hit + self._lru_evicted)

    def note_evicted(self, visit: Visit, keys: bytes) -> None:
        """Remember the keys that are evicted from the end of what is cached of `visit`."""
        if self._remembers(visit):
            self._set_evicted(visit, _fingerprints(keys) + visit.evicted)

    def recall(self, keys: bytes, page_size: int) -> Iterator[tuple[int, int, Stamp]]:
        """Count keys that are not cached as missed, and divide them by the visit that they were evicted from."""
        fingerprints, start = _fingerprints(keys), 0
        while (visit := self._evicted_at(fingerprints)) and visit.page_size == page_size:
            length = min(len(fingerprints), len(visit.evicted))
            blocks = shared_prefix(fingerprints[:length], visit.evicted[:length], FINGERPRINT_SIZE)
            self._set_evicted(visit, visit.evicted[blocks * FINGERPRINT_SIZE :])
            visit.loaded = False
            self._lead -= blocks * page_size
            if not visit.held and self._would_have_kept(visit):
                # The policy would have kept these, but for its fallback to LRU's order. Without some credit for that,
                # an unlucky start would keep it in that order, in which it can never win a lead.
                self._reserve = min(self._reserve + blocks * page_size * _REFILL, _RESERVE * self._capacity)
                credit = min(blocks * page_size * _CAUTION_CREDIT, self._reserve)
                self._lead, self._reserve = self._lead + credit, self._reserve - credit
            yield start, start + blocks, visit
            start, fingerprints = start + blocks, fingerprints[blocks * FINGERPRINT_SIZE :]
        if fingerprints:
            yield start, start + len(fingerprints) // FINGERPRINT_SIZE, UNUSED

    def take(self, visit: Visit, blocks: int, returned: bool) -> None:
        """Move the first `blocks` out of a visit. If they `returned` they count as hits, less `recall`'s misses."""
        held = min(blocks, visit.held)
        if returned:
            self._lead += (blocks - held * (1 - _ALLOWANCE)) * visit.page_size
            self._lru_hit += held * visit.page_size
            if visit.kind and self._remembers(visit):
                self._count_age(visit)
                visit.kind.returned[visit.counted_steps - 1] += blocks / visit.began_with
                self.sizing.note_return(visit, blocks)
        self._change(visit, -held, -blocks)
        if visit.blocks <= 0:
            self.lift(visit)
            self._set_evicted(visit, b"")
        elif visit.level_bytes:
            self.sizing.place(visit, visit.level, visit.blocks)

    def lift(self, visit: Visit) -> None:
        """Take a visit out of the record, so that it can be changed."""
        if visit.level_bytes:
            self.sizing.place(visit, 0, 0)
        if self._recent.pop(visit.tick, None):
            self._change(visit, -visit.held)
        else:
            self._older.pop(visit.tick, None)

    def record(self, visit: Visit) -> None:
        """Make a new or lifted visit the latest."""
        visit.tick = self.tick = tick = self.tick + 1
        visit.time, visit.counted_steps = self.time, 0
        if not visit.stray:
            visit.kind = self.odds.kind_of(visit.turns, visit.pace, visit.gap, visit.added, visit.shared)
        visit.began_with = visit.blocks = max(visit.blocks, 1)
        self._recent[tick] = visit
        self._change(visit, visit.blocks)
        self.sizing.place(visit, (visit.kind.levels or visit.kind.find_levels())[0] if visit.kind else 0, visit.blocks)
        recent, older = self._recent.get, self._older.get
        for ticks in _CHECKPOINTS:
            if ticks >= tick:
                break
            if aged := recent(tick - ticks) or older(tick - ticks):
                self._count_age(aged)
        self.odds.learn(tick, self.time)
        self._forget()

    def _count_age(self, visit: Visit) -> None:
        """Tell a visit's kind of the steps of age that it has reached since the last call."""
        kind, steps = visit.kind, bisect_right(AGES, self.time - visit.time)
        if kind and steps > visit.counted_steps:
            reached, share = kind.reached, visit.blocks / visit.began_with
            for step in range(visit.counted_steps, steps):
                reached[step] += share
            visit.counted_steps = steps
            if (level := (kind.levels or kind.find_levels())[steps - 1]) != visit.level:
                self.sizing.place(visit, level, visit.blocks)

    def _would_have_kept(self, visit: Visit) -> bool:
        kind = visit.kind
        return kind is not None and min(kind.worth(0), kind.worth(self.time - visit.time)) > self._victim_worth

    def _forget(self) -> None:
        """Evict as LRU would, keep within the budget, and let old gains and hit rates fade."""
        while self._held_bytes > self._capacity:
            oldest = self._recent.oldest()
            blocks = min(-((self._capacity - self._held_bytes) // oldest.page_size), oldest.held)
            self._change(oldest, -blocks)
            self._lru_evicted += blocks * oldest.page_size
            if not oldest.held:
                self._older[oldest.tick] = self._recent.pop(oldest.tick)
                oldest.source = None
        budget = max(_LEAST_BUDGET, _BUDGET_PER_BLOCK * self._held_blocks)
        while self._older and self._fingerprint_bytes + _VISIT_SIZE * len(self._older) > budget:
            forgotten = self._older.pop(self._older.oldest().tick)
            self._set_evicted(forgotten, b"")
            self.sizing.forget(forgotten)
        if (surplus := self._lead - 2 * self._capacity) > 0:
            self._lead -= surplus
            self._reserve = min(self._reserve + surplus, _RESERVE * self._capacity)
        if self._lru_hit + self._lru_evicted > 4 * self._capacity:
            self._lru_hit /= 2
            self._lru_evicted /= 2

    def _remembers(self, visit: Visit) -> bool:
        return visit.tick in self._recent or visit.tick in self._older

    def _evicted_at(self, fingerprints: bytes) -> Visit | None:
        """The visit whose evicted blocks begin with the first of `fingerprints`."""
        return self._evicted[fingerprints[0]].get(fingerprints[:FINGERPRINT_SIZE]) if fingerprints else None

    def _change(self, visit: Visit, held: int, blocks: int = 0) -> None:
        before = visit.at_risk if visit.evicted else 0
        visit.held += held
        visit.blocks += blocks
        self._held_bytes += held * visit.page_size
        self._held_blocks += held
        if visit.evicted:
            self._at_risk += visit.at_risk - before

    def _set_evicted(self, visit: Visit, fingerprints: bytes) -> None:
        if visit.evicted:
            self._at_risk -= visit.at_risk
            if self._evicted_at(visit.evicted) is visit:
                del self._evicted[visit.evicted[0]][visit.evicted[:FINGERPRINT_SIZE]]
        self._fingerprint_bytes += len(fingerprints) - len(visit.evicted)
        visit.evicted = fingerprints
        if fingerprints:
            self._at_risk += visit.at_risk
            self._evicted[fingerprints[0]][fingerprints[:FINGERPRINT_SIZE]] = visit


def _fingerprints(keys: bytes) -> bytes:
    return memoryview(keys).cast("I")[:: KEY_SIZE // FINGERPRINT_SIZE].tobytes()
