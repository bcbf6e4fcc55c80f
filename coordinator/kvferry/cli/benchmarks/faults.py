"""How soon a death is noticed, and what clearing up after it costs everyone else."""

import os
import signal
import time
from argparse import Namespace
from collections.abc import Iterator

from kvferry.cli.benchmarks import Measurement, timed
from kvferry.cli.benchmarks.harness import KvferryCache, open_kvferry
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.client.client import Client
from kvferry.client.worker import Worker
from kvferry.config import ModelConfig
from kvferry.manager.child import Child, Parent
from kvferry.protocol.keys import Keys
from kvferry.protocol.replica import Replica

_TINY = ModelConfig("tiny", layers=1, kv_heads=1, head_dim=1)  # 64-byte pages
_BLOCKS = 25_000
_IN_FLIGHT = 256


def measure(arguments: Namespace) -> Iterator[Measurement]:
    with open_kvferry(SyntheticKv(_TINY, 1, 0, _BLOCKS), _TINY, {"host.size": "128MiB"}) as ours:
        keys = ours.populate(10**6)
        stall = max(_worst_lookup_around_a_death(ours, keys) for _ in range(3))
        yield Measurement(
            f"Worst lookup as a client dies with {_IN_FLIGHT} transfers, 1M blocks cached", stall * 1e3, "ms"
        )
        os.kill(ours.coordinator.pid, signal.SIGKILL)
        yield Measurement("Coordinator's death to Unavailable", timed(ours.client.load((), ()).exception) * 1e3, "ms")
        ours.coordinator.stop()
        ours.coordinator.start()
        yield Measurement("Its return to serving again", timed(lambda: ours.client.wait_until_serving(60)) * 1e3, "ms")


def _worst_lookup_around_a_death(ours: KvferryCache, keys: Keys) -> float:
    rank, client = (Child(name, f"{__name__}:{name}") for name in ("run_rank", "run_client"))
    try:
        rank.send(ours.coordinator.address)
        rank.receive(None, 120)
        client.send(ours.coordinator.address)
        client.receive(None, 120)
        rank.process.send_signal(signal.SIGSTOP)  # so that the transfers stay in flight
        client.send(None)
        client.receive(None, 120)
        worst, end = 0.0, time.monotonic() + 1
        client.process.kill()
        while time.monotonic() < end:
            worst = max(worst, timed(lambda: ours.client.lookup(keys)))
        return worst
    finally:
        client.stop(timeout=0)
        rank.stop(timeout=0)


def run_rank(parent: Parent) -> None:
    kv = SyntheticKv(_TINY, 1, 0, _BLOCKS)
    with Worker(Replica(parent.receive(str), _TINY.name, dp_rank=1), 0, kv.tensors, kv.block_dim):
        parent.answer()
        parent.receive(None)


def run_client(parent: Parent) -> None:
    with Client(Replica(parent.receive(str), _TINY.name, dp_rank=1)) as client:
        parent.answer()
        parent.receive(None)
        for number in range(_IN_FLIGHT):
            client.store(client.keys([number] * 4096), range(256))
        time.sleep(0.5)  # for the coordinator to take them up
        parent.answer()
        parent.receive(None)
