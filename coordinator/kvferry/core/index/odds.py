"""Learns how likely each kind of visit is to come back at each age, and from that what its room is worth."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, cycle
from operator import mul

# Where each step of age begins, in seconds. They widen from a millisecond to a week, so no time scale is built in.
AGES = [0.0, *(0.001 * 2 ** (step / 2) for step in range(60))]
_WIDTHS = [later - age for age, later in zip(AGES, [*AGES[1:], 2 * AGES[-1]], strict=True)]

_HALF_LIFE = 16384  # Ticks after which all counts are halved, so that they follow a changing workload.
_LONGEST_FIT_INTERVAL = 2048  # Ticks.
_PASSES = 2  # Features are fitted in turn, so the first takes credit for the others until it is fitted again.
_FADED = 0.05  # A kind of which fewer visits than this are left in the counts is left out of a fit.
_HIGHEST_HAZARD = 0.95

LEVELS = 192  # Worths are rounded to this many levels, four for each doubling. The lowest is for a worth of 0.
_level_of = partial(bisect_left, [0.0, *(2 ** (level / 4 - 35) for level in range(2, LEVELS))])

Features = tuple[int, ...]
_ByStep = list[float]


def step_of(age: float) -> int:
    return bisect_right(AGES, age) - 1


@dataclass(slots=True, eq=False)
class Kind:
    """The visits that have the same features. One of which only some blocks come back counts as that share of one."""

    table: "LifeTable"
    features: Features
    reached: _ByStep = field(default_factory=lambda: [0.0] * len(AGES))  # How many visits reached each step of age.
    returned: _ByStep = field(default_factory=lambda: [0.0] * len(AGES))  # How many of those came back during it.
    worths: _ByStep | None = None  # None until it is asked for after a fit, as is the next.
    levels: list[int] | None = None

    def worth(self, age: float) -> float:
        """The hit density: the hits to expect for each block and second that a visit of this age is still kept."""
        return (self.worths or self._find_worths())[bisect_right(AGES, age) - 1]

    def find_levels(self) -> list[int]:
        """For each step of age, the level of the least worth that a visit has on its way there."""
        self.levels = list(map(_level_of, accumulate(self.worths or self._find_worths(), min)))
        return self.levels

    def _find_worths(self) -> _ByStep:
        self.worths = _hit_densities(self.table.hazards(self.features), self.table.least_stay)
        return self.worths


class LifeTable:
    """The hazards of a family of kinds: the chance that a visit which reaches a step of age comes back during it.

    A kind's hazard is the whole family's, times a factor for each of its features. So a rare kind learns from all the
    kinds that have a feature in common with it.
    """

    def __init__(self) -> None:
        self.kinds: dict[Features, Kind] = {}
        self.has_returns = False
        self.least_stay = 0.0  # The usual seconds from one use of the tier to the next.
        self._first_step = 0  # Nothing has come back earlier. The lists below begin here.
        self._common: _ByStep = []
        self._factors: list[dict[int, _ByStep]] = []  # For each pass and feature in turn, by the feature's value.

    def kind(self, features: Features) -> Kind:
        if features not in self.kinds:
            self.kinds[features] = Kind(self, features)
        return self.kinds[features]

    def hazards(self, features: Features) -> _ByStep:
        """For each step up to the last at which anything has come back."""
        hazards: Iterable[float] = self._common
        for factors, value in zip(self._factors, cycle(features)):
            if value in factors:
                hazards = map(mul, hazards, factors[value])
        return [0.0] * self._first_step + [min(hazard, _HIGHEST_HAZARD) for hazard in hazards]

    def fit(self, least_stay: float, *, fade: bool) -> Iterator[None]:
        """Work out the hazards anew, and then halve the counts if asked to. It yields after each part of the work."""
        kinds = [kind for kind in self.kinds.values() if max(kind.reached) >= _FADED]
        all_returned = _totals([kind.returned for kind in kinds])
        steps = [step for step, count in enumerate(all_returned) if count >= _FADED]
        span = slice(steps[0], steps[-1] + 1) if steps else slice(0, 0)
        returned, reached = [kind.returned[span] for kind in kinds], [kind.reached[span] for kind in kinds]
        common = [back / (total + 1) for back, total in zip(all_returned[span], _totals(reached), strict=True)]
        yield
        expected = [list(map(mul, counts, common)) for counts in reached]
        all_factors = []
        for values in [*zip(*(kind.features for kind in kinds), strict=True)] * _PASSES if steps else ():
            yield
            all_factors.append(factors := _factors(values, returned, expected))
            expected = [list(map(mul, counts, factors[value])) for counts, value in zip(expected, values, strict=True)]
        self._first_step, self._common, self._factors = span.start, common, all_factors
        self.has_returns, self.least_stay = bool(steps), least_stay
        for kind in self.kinds.values():
            kind.worths = kind.levels = None
        yield
        for kind in kinds if fade else ():
            kind.reached, kind.returned = ([count / 2 for count in counts] for counts in (kind.reached, kind.returned))


class Odds:
    """Shared prefixes are fitted apart, because any request brings one back, but only one user a conversation."""

    def __init__(self) -> None:
        self._conversations, self._shared_prefixes = LifeTable(), LifeTable()
        self._fitting: Iterator[None] = iter(())
        self._next_fit, self._next_fade = 0, _HALF_LIFE
        self._last_time = math.inf
        self._pauses: deque[float] = deque(maxlen=64)  # The latest times between two uses.

    @property
    def has_learnt(self) -> bool:
        """False until something has come back, and so while every visit is worth 0."""
        return self._conversations.has_returns or self._shared_prefixes.has_returns

    def kind_of(self, turns: int, pace: float, gap: float, added: int, shared: bool) -> Kind:
        """The arguments are a `Visit`'s fields. Each is told apart by its doublings."""
        features = (step_of(pace) // 2, step_of(gap) // 2, min(turns.bit_length(), 5)) if turns else (-1, -1, 0)
        if shared:
            return self._shared_prefixes.kind(features)
        return self._conversations.kind((*features, min(added.bit_length(), 15)))

    def learn(self, tick: int, time: float) -> None:
        """Call at each tick. A fit is spread over several, and fits grow rarer as the counts grow."""
        if time > self._last_time:
            self._pauses.append(time - self._last_time)
        self._last_time = time
        if next(self._fitting, True) and tick >= self._next_fit:
            self._next_fit = tick + min(32 + tick // 8, _LONGEST_FIT_INTERVAL)
            if fade := tick >= self._next_fade:
                self._next_fade = tick + _HALF_LIFE
            usual = sorted(self._pauses)[: len(self._pauses) * 7 // 8]  # A lull must not count.
            least_stay = sum(usual) / max(len(usual), 1)
            tables = self._conversations, self._shared_prefixes
            self._fitting = chain(*(table.fit(least_stay, fade=fade) for table in tables))


def _totals(rows: Iterable[_ByStep]) -> _ByStep:
    return list(map(sum, zip(*rows, strict=True)))


def _factors(values: Features, returned: list[_ByStep], expected: list[_ByStep]) -> dict[int, _ByStep]:
    """For each value of one feature, how many times as often its visits came back at each step as was expected.

    The arguments have an item for each kind. A value first gets one factor for all ages, and then a correction for each
    step. Both are means of gamma-Poisson posteriors, so they are 1 unless the counts differ by more than chance.
    """
    rows = defaultdict[int, list[int]](list)
    for row, value in enumerate(values):
        rows[value].append(row)
    seen = [_totals(map(returned.__getitem__, group)) for group in rows.values()]
    due = [_totals(map(expected.__getitem__, group)) for group in rows.values()]

    all_seen, all_due = list(map(sum, seen)), list(map(sum, due))
    scales = _posteriors(all_seen, all_due, _prior_variance([all_seen], [all_due]))
    due = [[count * scale for count in counts] for counts, scale in zip(due, scales, strict=True)]

    seen, due = list(map(_smoothed, seen)), list(map(_smoothed, due))
    variance = _prior_variance(seen, due)
    return {
        value: [scale * correction for correction in _posteriors(its_seen, its_due, variance)]
        for value, scale, its_seen, its_due in zip(rows, scales, seen, due, strict=True)
    }


def _prior_variance(seen: list[list[float]], due: list[list[float]]) -> float:
    """How much more the ratios of seen to expected counts vary than chance explains.

    Each count is weighed by its noise, as in Pearson's statistic, or the largest would decide alone.
    """
    pairs = [pair for rows in zip(seen, due, strict=True) for pair in zip(*rows, strict=True)]
    excess = sum([((count - mean) ** 2 - mean) / (mean + 1) for count, mean in pairs])
    return max(excess, 0) / (sum([mean * mean / (mean + 1) for _, mean in pairs]) + 1)


def _posteriors(seen: list[float], due: list[float], variance: float) -> list[float]:
    return [(count * variance + 1) / (mean * variance + 1) for count, mean in zip(seen, due, strict=True)]


def _smoothed(counts: _ByStep) -> _ByStep:
    """Each step also counts half of what its neighbours saw."""
    neighbours = zip([0.0, *counts], counts, [*counts[1:], 0.0], strict=False)
    return [count + (before + after) / 2 for before, count, after in neighbours]


def _hit_densities(hazards: _ByStep, least_stay: float) -> _ByStep:
    """For each step, the most hits for each second of keeping, over all the later ages at which to give up.

    This is a Gittins index. It can rise with age, as the time nears at which such visits usually come back. Every
    choice is also charged `least_stay` seconds, because a visit that is kept now stays until the next eviction.
    """
    waiting, steps = 1.0, []
    for hazard, width in zip(hazards, _WIDTHS, strict=False):
        steps.append((waiting * hazard, waiting * width * (1 - hazard / 2), waiting * least_stay))
        waiting *= 1 - hazard
    spans: list[tuple[float, float]] = []  # Hits and seconds from here on. The nearest is last, and is the densest.
    densities = [0.0] * (len(AGES) - len(steps))
    for hits, seconds, charge in reversed(steps):
        while spans and spans[-1][0] * seconds >= hits * spans[-1][1]:
            later = spans.pop()
            hits, seconds = hits + later[0], seconds + later[1]
        all_hits, all_seconds = hits, seconds + charge
        for later_hits, later_seconds in reversed(spans):
            if later_hits * all_seconds < all_hits * later_seconds:
                break
            all_hits, all_seconds = all_hits + later_hits, all_seconds + later_seconds
        spans.append((hits, seconds))
        densities.append(all_hits / all_seconds)
    return densities[::-1]
