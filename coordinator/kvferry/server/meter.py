"""Latencies, and what the counters have done lately."""

import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from kvferry.core.index.misses import REASONS
from kvferry.protocol.status import Period

# The buckets' upper bounds in seconds, from 1 µs to 80 s. Each is at most a third above the one before.
BOUNDS = [float(f"{step}e{power}") for power in range(-6, 2) for step in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)]
_RECENT = 10  # Seconds.
_DEVICE_FLOWS = {"loaded": "load", "stored": "store"}


class Histogram:
    """Only the event loop uses it, so it is faster than prometheus_client's, which must take a lock."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def record(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


def percentiles_ms(counts: Sequence[int]) -> dict[str, float]:
    """Interpolated within a bucket. There must be at least one count."""
    below, edges, found = [0, *accumulate(counts)], [0.0, *BOUNDS, BOUNDS[-1]], {}
    for percent in 50, 90, 99:
        position = below[-1] * percent / 100
        bucket = bisect_left(below, position) - 1
        share = (position - below[bucket]) / counts[bucket]
        found[f"p{percent}"] = (edges[bucket] + share * (edges[bucket + 1] - edges[bucket])) * 1e3
    return found


class Reading(NamedTuple):
    moment: float
    counters: dict[str, int]
    counts: dict[str, list[int]]  # The buckets of each call's histogram.
    seconds: dict[str, float]  # The time that was spent in each call.


class Meter:
    """Keeps the first reading, and one for each of the last few seconds."""

    def __init__(self, counters: Callable[[], dict[str, int]]) -> None:
        self._counters = counters
        self._histograms = {call: Histogram() for call in ("lookup", "load", "store")}
        self.first = self.read()._replace(counters={})
        self.latest = deque([self.first], _RECENT)

    def record_latency(self, call: str, began: float) -> None:
        """A call that began at that time on the monotonic clock has just been answered."""
        self._histograms[call].record(max(time.monotonic() - began, 0.0) if began < math.inf else 0.0)

    def tick(self) -> None:
        if time.monotonic() >= self.latest[-1].moment + 1:
            self.latest.append(self.read())

    def read(self) -> Reading:
        counts = {call: histogram.counts.copy() for call, histogram in self._histograms.items()}
        seconds = {call: histogram.total for call, histogram in self._histograms.items()}
        return Reading(time.monotonic(), self._counters(), counts, seconds)


def between(start: Reading, end: Reading, tiers: Sequence[str]) -> Period:
    seconds = end.moment - start.moment
    moved = {name: count - start.counters.get(name, 0) for name, count in end.counters.items()}
    counts = {call: list(map(int.__sub__, end.counts[call], start.counts[call])) for call in end.counts}
    flows = _DEVICE_FLOWS | {f"{tier}_{way}": f"{tier}_{way}" for tier in tiers[1:] for way in ("read", "written")}
    asked = moved.pop("lookup_blocks", 0)
    return Period(
        seconds=seconds,
        lookup_blocks=asked,
        hit_rate={tier: moved.pop(f"{tier}_hit_blocks", 0) / max(asked, 1) for tier in tiers},
        misses={reason: moved.pop(f"missed: {reason}", 0) for reason in REASONS},
        calls={call: sum(buckets) for call, buckets in counts.items()},
        latency_ms={call: percentiles_ms(buckets) for call, buckets in counts.items() if any(buckets)},
        gb_per_s={flow: moved.pop(f"{counter}_bytes", 0) / seconds / 1e9 for counter, flow in flows.items()},
        events={name: count for name, count in sorted(moved.items()) if count},
    )
