"""Learns how likely each kind of visit is to come back at each age, and from that what its room is worth."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import mul

# Where each step of age begins, in ticks. Steps widen geometrically, so no time scale is built in.
AGES = [0, *(int(4 * 1.5**step) for step in range(40))]
_WIDTHS = [later - age for age, later in zip(AGES, [*AGES[1:], 2 * AGES[-1]], strict=True)]
_MEMORY = 1024  # Visits behind each count. That gives a rate to within a few percent, and older ones fade.

STRAY = 0  # The kind of blocks whose prefix is not cached, which no lookup can reach.
_COLUMNS = 16


def kind_of(turns: int, added: int, shared: bool) -> int:
    """Kinds form a grid: a row for each doubling of `turns`, and a column for each of `added` or for `shared`."""
    row = 1 + min(turns.bit_length(), 5)
    return row * _COLUMNS + (0 if shared else min(1 + added.bit_length(), _COLUMNS - 1))


@dataclass(slots=True)
class _Tally:
    """For each step of age, how many visits reached it, and how many of those came back during it."""

    reached: list[float] = field(default_factory=lambda: [0.0] * len(AGES))
    returned: list[float] = field(default_factory=lambda: [0.0] * len(AGES))


class Odds:
    """A life table for each kind. A visit of which only some blocks come back counts as that share of one."""

    def __init__(self) -> None:
        self._tallies: defaultdict[int, _Tally] = defaultdict(_Tally)
        self._worths = {STRAY: [-1.0] * len(AGES)}
        self._next_fit = 0

    def worth(self, kind: int, age: int) -> float:
        """Hits to expect for each block and tick that a visit is kept. It never rises with age."""
        return self._worths[kind][bisect_right(AGES, age) - 1]

    def began(self, kind: int, now: int) -> None:
        self.reached(kind, 0, 1.0)
        if now >= self._next_fit or kind not in self._worths:
            self._next_fit = now + min(32 + now // 16, _MEMORY)
            self._fit(bisect_right(AGES, now))

    def reached(self, kind: int, step: int, share: float) -> None:
        reached = self._tallies[kind].reached
        reached[step] = total = reached[step] + share
        if total > _MEMORY:
            reached[step] /= 2
            self._tallies[kind].returned[step] /= 2

    def returned(self, kind: int, age: int, share: float) -> None:
        self._tallies[kind].returned[bisect_right(AGES, age) - 1] += share

    def _fit(self, steps: int) -> None:
        # Shared prefixes are fitted apart, because any request brings one back, but only one user a conversation.
        families: defaultdict[bool, dict[int, _Tally]] = defaultdict(dict)
        for kind, tally in self._tallies.items():
            if kind != STRAY:
                families[kind % _COLUMNS == 0][kind] = tally
        for family in families.values():
            self._worths.update({kind: _worths(hazards) for kind, hazards in _hazards(family, steps).items()})


def _hazards(family: dict[int, _Tally], steps: int) -> dict[int, list[float]]:
    """For each kind and step, the chance that a visit that reaches the step comes back during it.

    It starts as the whole family's, and is corrected in turn for the row, the column, the kind and the step.
    """
    reached = map(sum, zip(*(tally.reached[:steps] for tally in family.values()), strict=True))
    returned = map(sum, zip(*(tally.returned[:steps] for tally in family.values()), strict=True))
    common = [back / (total + 1) for back, total in zip(returned, reached, strict=True)]
    seen = {kind: sum(tally.returned) for kind, tally in family.items()}
    expected = {kind: sum(map(mul, tally.reached, common)) for kind, tally in family.items()}
    scales = dict.fromkeys(family, 1.0)
    for labels in zip(*((kind // _COLUMNS, kind % _COLUMNS, kind) for kind in family), strict=True):
        groups = dict.fromkeys(labels, (0.0, 0.0))
        for label, kind in zip(labels, family, strict=True):
            groups[label] = groups[label][0] + seen[kind], groups[label][1] + expected[kind] * scales[kind]
        corrections = dict(zip(groups, _corrections(list(groups.values())), strict=True))
        for label, kind in zip(labels, family, strict=True):
            scales[kind] *= corrections[label]
    cells = [
        (back, total * hazard * scales[kind])
        for kind, tally in family.items()
        for back, total, hazard in zip(tally.returned, tally.reached, common, strict=False)
    ]
    each = iter(_corrections(cells))
    return {kind: [min(hazard * scale * next(each), 0.99) for hazard in common] for kind, scale in scales.items()}


def _corrections(groups: list[tuple[float, float]]) -> Iterable[float]:
    """For each group's returns, seen and expected, the ratio to believe: the mean of a gamma-Poisson posterior.

    The prior's variance is how much more the groups differ than chance explains. If they do not, every ratio is 1.
    """
    excess = sum([(seen - expected) ** 2 - expected for seen, expected in groups])
    variance = max(excess, 0) / (sum([expected * expected for _, expected in groups]) + 1)
    return [(seen * variance + 1) / (expected * variance + 1) for seen, expected in groups]


def _worths(hazards: list[float]) -> list[float]:
    """The hit density at each step of age. A step is pooled with later, better ones, since waiting reaches those."""
    spans: list[tuple[float, float, int]] = []
    waiting = 1.0
    for hazard, width in zip(hazards, _WIDTHS, strict=False):
        hits, time, steps = waiting * hazard, waiting * width * (1 - hazard / 2), 1
        waiting -= hits
        while spans and spans[-1][0] * time <= hits * spans[-1][1]:
            earlier = spans.pop()
            hits, time, steps = hits + earlier[0], time + earlier[1], steps + earlier[2]
        spans.append((hits, time, steps))
    return [hits / time for hits, time, steps in spans for _ in range(steps)] + [0.0] * (len(AGES) - len(hazards))
