"""The default policy's hit rate against LRU's, by workload, by the way an engine calls, and by size."""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import cycle

from kvferry.cli.benchmarks import Measurement
from kvferry.cli.benchmarks.call_patterns import ENGINES
from kvferry.cli.benchmarks.workloads import WORKLOADS, drawn, generate
from kvferry.cli.launcher.plan import DryTier, ceiling, hit_rate, prompts_of
from kvferry.cli.launcher.trace import read_trace
from kvferry.core.index.policy import DEFAULT_POLICY
from kvferry.protocol.keys import Keys

_PERCENTS = (1, 2, 10, 50)
_REQUESTS = 2000
_SEEDS = range(1000, 1008)


def measure(arguments: Namespace) -> Iterator[Measurement]:
    if arguments.trace:
        prompts = prompts_of(read_trace(arguments.trace))
        for engine in ENGINES:
            if engine != "two models":  # a trace is one model's
                yield from compare("trace", prompts, engine, _PERCENTS[:2])
        return
    workloads = [(name, generate(workload, 1, _REQUESTS)) for name, workload in WORKLOADS.items()]
    workloads += [(f"drawn {seed}", generate(drawn, seed, _REQUESTS)) for seed in _SEEDS]
    for (name, prompts), engine in zip(workloads, cycle(ENGINES)):
        yield from compare(name, prompts, engine, _PERCENTS)


def compare(name: str, prompts: list[Keys], engine: str, percents: Iterable[float]) -> Iterator[Measurement]:
    """One measurement for each size, which is a percentage of the distinct blocks."""
    _, distinct = ceiling(prompts)
    for percent in percents:
        blocks = int(distinct * percent / 100)
        ours, lru = (hit_rate(prompts, DryTier(blocks, policy), ENGINES[engine]) for policy in (DEFAULT_POLICY, "lru"))
        yield Measurement(
            f"Hits: {name}, {engine}, {percent}%", ours * 100, "%", "LRU", lru * 100, ours / lru if lru else None
        )
