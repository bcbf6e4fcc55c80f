"""The index with the default policy, at ten million blocks against ten thousand."""

import random
import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import psutil

from kvferry.cli.benchmarks import Measurement, timed
from kvferry.cli.launcher.plan import DryTier, keys_of
from kvferry.core.index.policy import DEFAULT_POLICY
from kvferry.protocol.keys import Keys

_SMALL, _LARGE = 10_000, 10_000_000
_PROMPT_BLOCKS = 64  # 1,024 tokens; longer prompts cost less a block
_TURNOVERS = 2  # enough for the history to reach its bound and for every table to be rebuilt
_BATCHES, _BATCH = 10, 1000


def measure(arguments: Namespace) -> Iterator[Measurement]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # In a new process, freed memory cannot hide growth.
        yield from pool.submit(measure_at, _LARGE).result()


def measure_at(blocks: int) -> list[Measurement]:
    small, large, process = _FullIndex(_SMALL), _FullIndex(blocks), psutil.Process()
    small.turn_over()
    empty, longest, resident = process.memory_info().rss, 0.0, []
    for _ in range(1 + _TURNOVERS):
        longest = max(longest, large.turn_over())
        resident.append((process.memory_info().rss - empty) / large.tier.index.blocks)

    def compared(name: str, action: Callable[[_FullIndex], float]) -> Measurement:
        """In alternating batches: each is long enough for the small index to be warm, and both meet the same noise."""
        times: dict[_FullIndex, list[float]] = {small: [], large: []}
        for filled in [small, large] * _BATCHES:
            times[filled] += [action(filled) * 1e6 for _ in range(_BATCH)]
        return Measurement(
            name, statistics.median(times[large]), "µs", "at 10k blocks", statistics.median(times[small])
        )

    return [
        compared("Index lookup at 10M blocks", _FullIndex.lookup),
        compared("Index store at 10M blocks", _FullIndex.store),
        Measurement("Index's longest store at 10M blocks", longest * 1e3, "ms"),
        Measurement("Index memory, just full", resident[0], "bytes a block"),
        Measurement("Index memory, after churn", max(resident), "bytes a block"),
    ]


class _FullIndex:
    """A tier of prompts that never come back, which leaves the most history. Its methods return seconds."""

    def __init__(self, blocks: int) -> None:
        self.tier = DryTier(blocks, DEFAULT_POLICY)
        self._fit, self._stored, self._random = blocks // _PROMPT_BLOCKS, 0, random.Random(0)

    def turn_over(self) -> float:
        return max(self.store() for _ in range(self._fit))

    def store(self) -> float:
        self._stored += 1
        return timed(partial(self.tier.store, _prompt(self._stored)))

    def lookup(self) -> float:
        keys = _prompt(self._stored - self._random.randrange(self._fit))
        seconds = timed(partial(self.tier.lookup, keys))
        assert self.tier.lookup(keys) == len(keys)
        return seconds


def _prompt(number: int) -> Keys:
    return keys_of([number] * _PROMPT_BLOCKS)
