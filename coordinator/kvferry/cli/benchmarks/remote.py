"""A load from the remote tier, against the client library's bare pipelined reads of the same bytes."""

import statistics
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from kvferry.cli.benchmarks import LLAMA_3_8B, OURS, Measurement, throughput, timed
from kvferry.cli.benchmarks.harness import open_kvferry
from kvferry.cli.launcher.redis_server import REQUIREMENTS, find_program, redis_server
from kvferry.cli.launcher.synthetic import SyntheticKv

_SIZE = 512 << 20
_ROUNDS = 5
_PIPELINE_DEPTHS = (4, 32, 256)  # the fastest is the reference


def measure(arguments: Namespace) -> Iterator[Measurement]:
    if not (program := find_program()):
        print(f"Skipped: it needs {REQUIREMENTS}.", file=sys.stderr)
        return
    kv, rounds = SyntheticKv(LLAMA_3_8B, 1, 0, _SIZE // LLAMA_3_8B.shard_size(1)), []
    with redis_server(program) as (url, client):
        settings = {"host.size": _SIZE, "remote.url": url}
        with open_kvferry(kv, LLAMA_3_8B, settings) as writer:
            writer.time_stores(prompts := writer.prompts(0, 1))
        names = [name for name in client.scan_iter() if b"token" not in name]
        for _ in range(_ROUNDS):
            with open_kvferry(kv, LLAMA_3_8B, settings) as reader:
                rounds.append(
                    [reader.time_loads(prompts, cold=True), *(_bare(client, names, n) for n in _PIPELINE_DEPTHS)]
                )
    load, *bare = zip(*rounds, strict=True)
    seconds = {OURS: load, "bare pipelined GETs": min(bare, key=statistics.median)}
    yield from throughput("Remote to device blocks", seconds, _SIZE)


def _bare(client: Any, names: list[bytes], depth: int) -> float:
    def read() -> None:
        for start in range(0, len(names), depth):
            pipeline = client.pipeline(transaction=False)
            for name in names[start : start + depth]:
                pipeline.get(name)
            pipeline.execute()

    return timed(read)
