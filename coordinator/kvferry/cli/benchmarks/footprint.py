"""What a coordinator and its workers cost when nothing is asked of them."""

import time
from argparse import Namespace
from collections.abc import Iterator

import psutil

from kvferry.cli.benchmarks import Measurement, cpu_seconds, private_config, private_coordinator
from kvferry.cli.launcher.cluster import Cluster

_STARTS = 5
_IDLE_SECONDS = 5


def measure(arguments: Namespace) -> Iterator[Measurement]:
    starts = []
    for _ in range(_STARTS):
        started = time.perf_counter()
        with private_coordinator({"host.size": "1MiB"}):
            starts.append(time.perf_counter() - started)
    yield Measurement.of("Coordinator start, pool aside", starts, "s")

    with private_config({"parallel.tp": 4, "parallel.dp": 1}) as config, Cluster(config) as cluster:
        pids = [cluster.coordinator.pid, *(child.process.pid for child in cluster.ranks.values())]
        before = cpu_seconds(pids)
        time.sleep(_IDLE_SECONDS)
        used = cpu_seconds(pids) - before
        resident = psutil.Process(cluster.coordinator.pid).memory_info().rss
    yield Measurement("Coordinator's resident memory, pool aside", resident / 1e6, "MB")
    yield Measurement("Idle CPU, coordinator and four workers", used / _IDLE_SECONDS * 100, "% of a core")
