"""The default policy's hit rate against LRU's, by workload, by the way an engine calls, and by size."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import cycle
from pathlib import Path

from kvferry.cli.benchmarks import Measurement
from kvferry.cli.benchmarks.call_patterns import ENGINES
from kvferry.cli.benchmarks.workloads import WORKLOADS, drawn, generate
from kvferry.cli.launcher.plan import DryTier, ceiling, hit_rate
from kvferry.cli.launcher.replay import Replay
from kvferry.cli.launcher.trace import trace_lines
from kvferry.core.index.policy import DEFAULT_POLICY
from kvferry.protocol.keys import Keys

_PERCENTS = (1, 2, 10, 50)
_TRACE_PERCENTS = {"whole prompts": (1, 2, 5, 20), "slices": (1,), "behind a device": (2,)}
_REQUESTS = 2000
_SEEDS = range(1000, 1008)


def measure(arguments: Namespace) -> Iterator[Measurement]:
    if arguments.trace:
        for path in arguments.trace:
            yield from _measure_trace(path)
        return
    workloads = [(name, generate(workload, 1, _REQUESTS)) for name, workload in WORKLOADS.items()]
    workloads += [(f"drawn {seed}", generate(drawn, seed, _REQUESTS)) for seed in _SEEDS]
    for (name, prompts), engine in zip(workloads, cycle(ENGINES)):
        yield from compare(name, prompts, engine, _PERCENTS)


def _measure_trace(path: str) -> Iterator[Measurement]:
    replay = Replay.of(line for line in trace_lines(path) if line.kind == "request")
    for engine, percents in _TRACE_PERCENTS.items():
        yield from compare(Path(path).name, replay.requests, engine, percents, replay.times)


def compare(
    name: str, prompts: list[Keys], engine: str, percents: Iterable[float], times: list[float] | None = None
) -> Iterator[Measurement]:
    """One measurement for each size, which is a percentage of the distinct blocks."""
    _, distinct = ceiling(prompts)
    for percent in percents:
        tiers = (DryTier(int(distinct * percent / 100), policy) for policy in (DEFAULT_POLICY, "lru"))
        ours, lru = (hit_rate(prompts, tier, ENGINES[engine], times) for tier in tiers)
        yield Measurement(
            f"Hits: {name}, {engine}, {percent}%", ours * 100, "%", "LRU", lru * 100, ours / lru if lru else None
        )
