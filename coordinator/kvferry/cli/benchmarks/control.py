"""Tasks through a `Group` of four ranks, each in its own process."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial

from kvferry.cli.benchmarks import (
    OURS,
    Measurement,
    alternate,
    compared,
    load_peer_definitions,
    median_time,
    private_coordinator,
    timed,
)
from kvferry.client.group import Group
from kvferry.errors import Unavailable
from kvferry.manager.child import Child, Parent

_TP = 4
_BATCH = 32
_BATCHES = 500
_ROUNDS = 5
_TASK = (list(range(64)), list(range(64)), 1)  # device blocks, host pages and a number


def measure(arguments: Namespace) -> Iterator[Measurement]:
    """The baseline's `measure(tp)` gives a round trip in seconds, and tasks a second."""
    baselines = {
        name: partial(theirs, _TP) for name, theirs in load_peer_definitions(arguments.baseline, "measure").items()
    }
    with private_coordinator({"host.size": "1MiB"}) as coordinator, ExitStack() as stack:
        for rank in range(_TP):
            child = Child(f"rank {rank}", f"{__name__}:acknowledge_everything")
            stack.callback(child.stop, timeout=0)
            child.send((coordinator.address, rank))
        group = stack.enter_context(Group(coordinator.address, tp_size=_TP))
        _send(group, 1, 1)
        trips, rates = alternate({OURS: partial(_turn, group), **baselines}, _ROUNDS)
    yield from compared(f"Task round trip, TP={_TP}", trips, "µs", lambda seconds: seconds * 1e6)
    yield from compared(f"Tasks, TP={_TP}, batches of {_BATCH}", rates, "tasks/s")


def _turn(group: Group) -> tuple[float, float]:
    rate = _BATCH * _BATCHES / timed(lambda: _send(group, _BATCHES, _BATCH))
    return median_time(lambda: _send(group, 1, 1), 1000), rate


def _send(group: Group, batches: int, size: int) -> None:
    waiting = sum(len(group.put([_TASK] * size)) for _ in range(batches))
    while waiting:
        results = group.results()
        if not results or any(result.failed_mask for result in results):
            raise Unavailable("a rank of the benchmark stopped answering")
        waiting -= len(results)


def acknowledge_everything(parent: Parent) -> None:
    address, rank = parent.receive(tuple[str, int])
    with suppress(Unavailable), Group(address, tp_size=_TP, tp_rank=rank) as group:
        tasks = group.fetch()
        while True:
            tasks = group.fetch(done=[task.id for task in tasks])
