"""From submitting a callback to an idle stream until its handler runs."""

import random
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from kvferry.cli.benchmarks import OURS, Measurement, alternate, compared, load_peer_definitions, p99
from kvferry.device.cpu import CpuBackend
from kvferry.device.dispatcher import Dispatcher
from kvferry.errors import Unavailable

Handlers = Mapping[str, Callable[[float], object]]  # by kind
Submit = Callable[[str, Any], object]

_ROUNDS, _SINGLES, _BULK = 5, 150, 200_000
_PAUSES = 0.0005, 0.0055  # long enough for every thread to sleep, and out of step with a peer that polls


def measure(arguments: Namespace) -> Iterator[Measurement]:
    openers = {OURS: _dispatcher, **load_peer_definitions(arguments.peer, "DISPATCHERS")}
    medians, tails, rates = alternate({name: partial(_turn, opener) for name, opener in openers.items()}, _ROUNDS)
    yield from compared("Stream callback to handler", medians, "µs")
    yield from compared("Stream callback to handler, p99", tails, "µs")
    yield from compared("Stream callbacks in bulk", rates, "callbacks/s")


@contextmanager
def _dispatcher(handlers: Handlers) -> Iterator[Submit]:
    with Dispatcher() as dispatcher, closing(CpuBackend().open_stream(to_host=False)) as stream:
        for kind, handler in handlers.items():
            dispatcher.register(kind, float, handler)
        yield partial(dispatcher.submit_callback_to_stream, stream)


def _turn(opener: Callable[[Handlers], AbstractContextManager[Submit]]) -> tuple[float, float, float]:
    delays: SimpleQueue[float] = SimpleQueue()
    singles, handled = [], list[float]()
    with opener({"timed": lambda sent: delays.put(time.perf_counter() - sent), "bulk": handled.append}) as submit:
        for _ in range(_SINGLES):
            time.sleep(random.uniform(*_PAUSES))
            submit("timed", time.perf_counter())
            singles.append(delays.get(timeout=10) * 1e6)
        started = time.perf_counter()
        for _ in range(_BULK):
            submit("bulk", started)
        submit("timed", started)
        rate = _BULK / delays.get(timeout=60)
        if len(handled) != _BULK:
            raise Unavailable("the benchmark lost callbacks")
    return statistics.median(singles), p99(singles), rate
