"""Lookups, stores and loads away from the usual case, one axis at a time, and what they cost the coordinator.

The usual case is one prompt of 4,096 tokens at a time, on one rank of the default model, with a full pool.
"""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import psutil

from kvferry.cli.benchmarks import OURS, Measurement, cpu_seconds, throughput, timed, timed_from_rest
from kvferry.cli.benchmarks.copy import CEILING, contiguous_copy
from kvferry.cli.benchmarks.traffic import Traffic, load, look_up, store, traffic

_TOKENS = 4096
_POOL = 384 << 20
_USUAL = {"host.size": _POOL, "device.size": "64MiB"}
_ROUNDS, _LARGE_ROUNDS, _LARGE = 7, 3, 256 << 20

# What eight GPUs ask for: each prefills 25,000 tokens a second, and half of every prompt is a hit.
_HOST_REQUESTS = 8 * 25_000 * 2 / _TOKENS


class _Point(NamedTuple):
    name: str
    tokens: int = _TOKENS
    in_flight: int = 1  # on each replica
    whole_host: bool = False


def _fragments(name: str, **model: object) -> tuple[dict[str, object], list[_Point]]:
    """A fragment is one layer's K or V of a block. The layers keep a prompt near its usual size."""
    return {f"model.{key}": value for key, value in model.items()}, [_Point(f"Fragments of {name}")]


_COLD = [_Point("Cold pool")]
_CLUSTERS: list[tuple[Mapping[str, object], list[_Point]]] = [
    ({}, [_Point("Usual"), _Point("16 tokens", 16), _Point("256 tokens", 256)]),
    (
        {"host.size": "1280MiB", "device.size": "1GiB"},
        [_Point(f"{tokens:,} tokens", tokens) for tokens in (10 * _TOKENS, 131_072)]
        + [_Point(f"{count} of 256 tokens in flight", 256, count) for count in (16, 256)],
    ),
    _fragments("1 KiB", head_dim=4, layers=64),
    _fragments("1,665 bytes", kv_heads=3, head_dim=37, dtype="uint8", block_tokens=15, layers=37),
    _fragments("4 KiB", head_dim=16, layers=16),
    _fragments("12,800 bytes", kv_heads=5, head_dim=80, layers=5),
    _fragments("128 KiB", head_dim=512, layers=1),
    *(({"parallel.tp": tp}, [_Point(f"TP={tp}", whole_host=tp == 8)]) for tp in (2, 4, 8)),
    *(({"parallel.dp": dp}, [_Point(f"DP={dp}", whole_host=dp == 8)]) for dp in (2, 8, 10)),
    ({}, _COLD),
    ({"host.size": 10 * _POOL}, [_Point("Ten times the pool")]),
]


def measure(arguments: Namespace) -> Iterator[Measurement]:
    for overrides, points in _CLUSTERS:
        with traffic({**_USUAL, **overrides}) as ours:
            if points is not _COLD:
                ours.fill_pool()
            for point in points:
                yield from _measure(ours, point)


def _measure(ours: Traffic, point: _Point) -> Iterator[Measurement]:
    model, parallel, pid = ours.config.model, ours.config.parallel, ours.cluster.coordinator.pid
    count = point.in_flight * parallel.dp
    size = count * (point.tokens // model.block_tokens) * model.shard_size(1)
    copy, rounds = contiguous_copy(size), []
    for _ in range(_LARGE_ROUNDS if size >= _LARGE else _ROUNDS):
        ours.fill(requests := ours.requests(point.tokens, point.in_flight))
        before = cpu_seconds([pid])
        storing, looking = timed_from_rest(partial(store, requests)), timed(partial(look_up, requests))
        ours.scrub(requests)
        loading = timed_from_rest(partial(load, requests))
        ours.check(requests)
        rounds.append((looking / count * 1e6, (cpu_seconds([pid]) - before) / count * 1e6, storing, loading, copy()))
    lookups, costs, stores, loads, copies = zip(*rounds, strict=True)
    yield Measurement.of(f"{point.name}: lookup", lookups, "µs")
    yield from throughput(f"{point.name}: store", {OURS: stores, CEILING: copies}, size)
    yield from throughput(f"{point.name}: load", {OURS: loads, CEILING: copies}, size)
    yield Measurement.of(f"{point.name}: coordinator CPU a request", costs, "µs")
    yield Measurement(f"{point.name}: coordinator memory", psutil.Process(pid).memory_info().rss / 1e6, "MB")
    if point.whole_host:
        name, rates = f"One coordinator's capacity at {point.name}", [1e6 / cost for cost in costs]
        yield Measurement.of(name, rates, "requests/s", "assumed need of eight GPUs", [_HOST_REQUESTS])
