"""A load of one block, from the client's call to its result: alone, and while large stores run."""

import statistics
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

from kvferry.cli.benchmarks import LLAMA_3_8B, OURS, Measurement, alternate, compared, load_peer_definitions, p99, timed
from kvferry.cli.benchmarks.traffic import Request, Traffic, load, store, traffic

_STORE_TOKENS = 4096
_ROUNDS, _LOADS = 5, 200
_PAUSE = 0.001  # between loads for the p99, so that they meet the stores at every stage


def measure(arguments: Namespace) -> Iterator[Measurement]:
    baselines = load_peer_definitions(arguments.baseline, "measure")
    model = {f"model.{key}": value for key, value in msgspec.structs.asdict(LLAMA_3_8B).items()}
    size = _STORE_TOKENS // LLAMA_3_8B.block_tokens * LLAMA_3_8B.shard_size(1)
    for tp in 1, 4:
        with traffic({**model, "parallel.tp": tp, "device.size": 2 * size // tp, "host.size": 3 * size}) as ours:
            ours.fill_pool()
            if tp > 1:
                sides = {name: partial(lambda them, tp: them(tp)[:1], them, tp) for name, them in baselines.items()}
                [medians] = alternate({OURS: partial(_back_to_back, ours), **sides}, _ROUNDS)
                yield from compared(f"One-block load, TP={tp}", medians, "µs", lambda seconds: seconds * 1e6)
            [tails] = alternate({OURS: partial(_beside_stores, ours), "idle": partial(_idle, ours)}, _ROUNDS)
            name = f"p99 of a one-block load beside stores, TP={tp}"
            yield from compared(name, tails, "µs", lambda seconds: seconds * 1e6)


def _requests(ours: Traffic) -> tuple[Request, Request]:
    """A cached request of one block, and a large request in other device blocks."""
    other, large = ours.requests(_STORE_TOKENS, 2)
    [small] = ours.requests(LLAMA_3_8B.block_tokens)
    small = small._replace(blocks=other.blocks[:1])
    ours.fill([small])
    store([small])
    ours.scrub([small])
    return small, large


def _time_loads(ours: Traffic, small: Request, pause: float) -> list[float]:
    times = []
    for _ in range(_LOADS):
        if pause:
            time.sleep(pause)
        times.append(timed(partial(load, [small])))
    ours.check([small])
    return times


def _back_to_back(ours: Traffic) -> list[float]:
    return [statistics.median(_time_loads(ours, _requests(ours)[0], 0))]


def _idle(ours: Traffic) -> list[float]:
    return [p99(_time_loads(ours, _requests(ours)[0], _PAUSE))]


def _beside_stores(ours: Traffic) -> list[float]:
    (small, large), stop = _requests(ours), threading.Event()

    def keep_storing() -> None:
        while not stop.is_set():
            store([ours.with_new_keys(large)])

    with ThreadPoolExecutor(1) as thread:
        storing = thread.submit(keep_storing)
        try:
            times = _time_loads(ours, small, _PAUSE)
        finally:
            stop.set()
        storing.result()
    return [p99(times)]
