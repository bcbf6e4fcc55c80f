"""The commands that people type, from starting each one's process until it ends."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kvferry.cli.benchmarks import Measurement, private_coordinator, timed
from kvferry.cli.launcher.trace import TRACE_BLOCK_TOKENS, TraceRequest
from kvferry.errors import Unavailable

_TURNS = 16  # of each conversation in the trace, which grows by a block a turn


def measure(arguments: Namespace) -> Iterator[Measurement]:
    yield _time("kvferry --help", 5, "--help")
    with private_coordinator({"host.size": "1MiB"}) as coordinator:
        yield _time("kvferry status", 5, "status", "--address", coordinator.address)
    with tempfile.TemporaryDirectory(prefix="kvferry-") as folder:
        for requests in 1000, 10_000:
            trace = _write_trace(Path(folder, "trace.jsonl"), requests)
            yield _time(f"kvferry plan, one size, {requests:,} requests", 3, "plan", trace, "--blocks", "200")
        for requests in 20, 200:
            options = "--address", f"{folder}/run.sock", "--set", f"workload.requests={requests}", "--set=remote.url="
            yield _time(f"kvferry run, TP=2, DP=2, {requests} requests", 1, "run", *options)


def _time(name: str, times: int, *words: str) -> Measurement:
    def run() -> None:
        ended = subprocess.run([sys.executable, "-m", "kvferry", *words], capture_output=True, text=True)
        if ended.returncode:
            raise Unavailable(f"{name} failed: {ended.stderr.strip()}")

    return Measurement.of(name, [timed(run) for _ in range(times)], "s")


def _write_trace(path: Path, requests: int) -> str:
    chains = (range(number - number % _TURNS, number + 1) for number in range(requests))
    lines = [TraceRequest(len(chain) * TRACE_BLOCK_TOKENS, list(chain)) for chain in chains]
    path.write_bytes(msgspec.json.Encoder().encode_lines(lines))
    return str(path)
