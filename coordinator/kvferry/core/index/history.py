"""The adaptive policy's ghost cache: what was used when, even if it is evicted, and the tier's score against LRU.

Time is counted in ticks, one for each visit. The newest visits, up to the tier's capacity, are what LRU would hold.
"""

from collections.abc import Iterator

from kvferry.core.index.odds import AGES, STRAY, Odds, kind_of
from kvferry.core.index.runs import UNUSED, Stamp, shared_prefix
from kvferry.core.index.table import SHARDS, TickTable, untracked
from kvferry.protocol.keys import KEY_SIZE

_FINGERPRINT_SIZE = 4  # Bytes kept of an evicted key. A false match misleads the policy, but never a lookup.
_VISIT_SIZE = 448  # About how many bytes a visit and its table entries take.
_BUDGET_PER_BLOCK = 16  # Bytes of history beyond what LRU would hold, for each block that it would hold.
_LEAST_BUDGET = 8 << 20

_ALLOWANCE = 0.005  # The share of LRU's hits that may be lost in trying to beat it.
_CAUTION_CREDIT = 0.2  # The share of a hit that is credited when it was lost only by falling back to LRU's order.
_RESERVE = 0.125  # The most that such credit adds up to, as a share of the capacity, until gains repay it.
_STEPS = list(enumerate(AGES))[1:]


class Visit(Stamp):
    """Consecutive blocks of a prompt that were last used together. The end of them may have been evicted."""

    page_size: int = 0
    turns: int = 0  # How often they have come back.
    added: int = 0  # How many were new.
    shared: bool = False  # Prompts fork at their end.
    stray: bool = False  # Their prefix was not cached.
    loaded: bool = False  # Their last use was a load, so the next store belongs to the same request.
    source: "Visit | None" = None  # The visit that they came back from, until new blocks follow.
    began_with: int = 0  # How many there were when the visit was recorded.
    blocks: int = 0  # How many have not come back since.
    held: int = 0  # How many of those LRU would hold.
    evicted: bytes = b""  # The fingerprints of those that are evicted.

    @property
    def at_risk(self) -> int:
        """The bytes that LRU would hold and the tier does not."""
        blocks = self.held - self.blocks + len(self.evicted) // _FINGERPRINT_SIZE
        return blocks * self.page_size if blocks > 0 else 0


class History:
    def __init__(self, capacity: int) -> None:
        self.now = 0
        self.odds = Odds()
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
            blocks = shared_prefix(fingerprints[:length], visit.evicted[:length], _FINGERPRINT_SIZE)
            self._set_evicted(visit, visit.evicted[blocks * _FINGERPRINT_SIZE :])
            visit.loaded = False
            self._lead -= blocks * page_size
            if not visit.held and self.odds.worth(visit.kind, self.now - visit.tick) > self._victim_worth:
                # The policy would have kept these, but for its fallback to LRU's order. Without some credit for that,
                # an unlucky start would keep it in that order, in which it can never win a lead.
                credit = min(blocks * page_size * _CAUTION_CREDIT, self._reserve)
                self._lead, self._reserve = self._lead + credit, self._reserve - credit
            yield start, start + blocks, visit
            start, fingerprints = start + blocks, fingerprints[blocks * _FINGERPRINT_SIZE :]
        if fingerprints:
            yield start, start + len(fingerprints) // _FINGERPRINT_SIZE, UNUSED

    def take(self, visit: Visit, blocks: int, returned: bool) -> None:
        """Move the first `blocks` out of a visit. If they `returned` they count as hits, less `recall`'s misses."""
        held = min(blocks, visit.held)
        if returned:
            self._lead += (blocks - held * (1 - _ALLOWANCE)) * visit.page_size
            self._lru_hit += held * visit.page_size
            if self._remembers(visit):
                self.odds.returned(visit.kind, self.now - visit.tick, blocks / visit.began_with)
        self._change(visit, -held, -blocks)
        if visit.blocks <= 0:
            self.lift(visit)
            self._set_evicted(visit, b"")

    def lift(self, visit: Visit) -> None:
        """Take a visit out of the record, so that it can be changed."""
        if self._recent.pop(visit.tick, None):
            self._change(visit, -visit.held)
        else:
            self._older.pop(visit.tick, None)

    def record(self, visit: Visit) -> None:
        """Make a new or lifted visit the latest."""
        visit.tick = self.now = now = self.now + 1
        visit.kind = STRAY if visit.stray else kind_of(visit.turns, visit.added, visit.shared)
        visit.began_with = visit.blocks = max(visit.blocks, 1)
        self._recent[now] = visit
        self._change(visit, visit.blocks)
        recent, older, reached = self._recent.get, self._older.get, self.odds.reached
        for step, age in _STEPS:
            if age >= now:
                break
            if aged := recent(now - age) or older(now - age):
                reached(aged.kind, step, aged.blocks / aged.began_with)
        self.odds.began(visit.kind, now)
        self._forget()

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
            self._set_evicted(self._older.pop(self._older.oldest().tick), b"")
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
        return self._evicted[fingerprints[0]].get(fingerprints[:_FINGERPRINT_SIZE]) if fingerprints else None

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
                del self._evicted[visit.evicted[0]][visit.evicted[:_FINGERPRINT_SIZE]]
        self._fingerprint_bytes += len(fingerprints) - len(visit.evicted)
        visit.evicted = fingerprints
        if fingerprints:
            self._at_risk += visit.at_risk
            self._evicted[fingerprints[0]][fingerprints[:_FINGERPRINT_SIZE]] = visit


def _fingerprints(keys: bytes) -> bytes:
    return memoryview(keys).cast("I")[:: KEY_SIZE // _FINGERPRINT_SIZE].tobytes()
