"""Visits, which are what the adaptive policy judges, and how a conversation's past passes from one to the next."""

from kvferry.core.index.odds import AGES, Kind
from kvferry.core.index.runs import Stamp

FINGERPRINT_SIZE = 4  # Bytes kept of an evicted key. A false match misleads the policy, but never a lookup.
_PACE_WEIGHT = 0.2  # The share that the latest gap has in a pace.


class Visit(Stamp):
    """Consecutive blocks of a prompt that were last used together. The end of them may have been evicted."""

    time: float = 0.0  # When they were last used.
    page_size: int = 0
    turns: int = 0  # How often they have come back.
    pace: float = 0.0  # The seconds between their turns, as a moving geometric mean.
    gap: float = 0.0  # The seconds between their last two turns.
    added: int = 0  # How many were new.
    shared: bool = False  # Prompts fork at their end.
    stray: bool = False  # Their prefix was not cached.
    kind: Kind | None = None  # It follows from the six fields above. None for a stray, which no lookup can reach.
    counted_steps: int = 0  # The steps of age that its kind knows it to have reached.
    loaded: bool = False  # Their last use was a load, so the next store belongs to the same request.
    source: "Visit | None" = None  # The visit that they came back from, until new blocks follow.
    began_with: int = 0  # How many there were when the visit was recorded.
    blocks: int = 0  # How many have not come back since.
    held: int = 0  # How many of those LRU would hold.
    evicted: bytes = b""  # The fingerprints of those that are evicted.
    level: int = 0  # Where `Sizing` counts them, and as how many bytes.
    level_bytes: int = 0
    spared_until: tuple[float, int] | None = None  # A time, and a number of bytes stored. The first to pass counts.

    @property
    def at_risk(self) -> int:
        """The bytes that LRU would hold and the tier does not."""
        blocks = self.held - self.blocks + len(self.evicted) // FINGERPRINT_SIZE
        return blocks * self.page_size if blocks > 0 else 0


def visit_for_new(last: Visit | None, page_size: int, stray: bool) -> Visit:
    """New blocks go on with the conversation before them. At a fork, only the first branch inherits its turns."""
    if last is None:
        return Visit(page_size=page_size, stray=stray)
    source, last.source = last.source, None
    if not last.shared:
        return last
    if source and not source.shared:
        return Visit(page_size=page_size, turns=last.turns, pace=last.pace, gap=last.gap)
    return Visit(page_size=page_size)


def visit_for_known(last: Visit | None, old: Visit, returned_at: float | None) -> Visit:
    """Blocks taken from `old` rejoin those that were taken just before them. If some stay behind, here is a fork.

    `returned_at` is None if the request that used them last is still going on.
    """
    if last and (last.source is old or (old.stray and not last.shared) or _were_left_together(last.source, old)):
        visit = last
    else:
        visit = Visit(page_size=old.page_size, turns=old.turns, pace=old.pace, gap=old.gap)
        visit.spared_until = old.spared_until
        if returned_at is not None:
            visit.turns, visit.gap = old.turns + 1, max(returned_at - old.time, AGES[1])
            weight = max(_PACE_WEIGHT, 1 / visit.turns)
            visit.pace = old.pace ** (1 - weight) * visit.gap**weight
    visit.source, old.source = old, None
    visit.shared = old.shared or old.blocks > 0
    return visit


def _were_left_together(head: Visit | None, rest: Visit) -> bool:
    """Whether one request left both, and no other has used the first since. The fork between them is then forgotten."""
    return head is not None and head.tick == rest.tick + 1
