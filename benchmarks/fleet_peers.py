"""Mooncake Store over TCP, and LMCache through Valkey or Redis, as a `--peer` of `kvferry bench peers`.

Mooncake listens on every address, so this runs only under `benchmarks/isolated`.
"""

import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR", GLOG_minloglevel="2")
sys.path.append(str(Path(__file__).parent))

import lmcache_peer
import mooncake
import psutil
import torch
from mooncake.store import MooncakeDistributedStore

from kvferry.cli.benchmarks import timed_from_rest
from kvferry.cli.benchmarks.peers import SIZE, Turn
from kvferry.cli.launcher.redis_server import find_program, free_port, redis_server
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.config import ModelConfig
from kvferry.errors import ConfigError, Unavailable
from kvferry.manager.child import Child, Parent

MOONCAKE_BATCH = 512  # Keys in one call. Its TCP transport fails a call with 4,096.

if any(link.isup for name, link in psutil.net_if_stats().items() if name != "lo"):
    raise ConfigError("Mooncake listens on every address; run this under benchmarks/isolated")


@contextmanager
def lmcache_through_redis(kv: SyntheticKv, model: ModelConfig) -> Iterator[Turn]:
    """Its native connector. A server whose own pool has been emptied stands for the second host."""
    with ExitStack() as stack:
        url, client = stack.enter_context(redis_server(find_program()))
        adapter = {"type": "resp", "host": "127.0.0.1", "port": urlsplit(url).port}
        cache = stack.enter_context(lmcache_peer.open_lmcache(kv, model, 2 * SIZE, adapter))
        cache.time_stores(prompts := cache.prompts(0, 1))
        lmcache_peer.wait_for(lambda: client.dbsize() >= cache.chunks, "get LMCache's pages to the server")

        def turn() -> float:
            time.sleep(0.05)  # until its writer has unlocked what it wrote
            cache.drop_from_memory()
            read = client.info("stats")["total_net_output_bytes"]
            seconds = cache.time_loads(prompts, cold=True)
            if client.info("stats")["total_net_output_bytes"] - read < SIZE:
                raise Unavailable("LMCache did not read the whole prompt from the server")
            return seconds

        yield turn


@contextmanager
def mooncake_store(kv: SyntheticKv, model: ModelConfig) -> Iterator[Turn]:
    """It reads whole pages into host memory, and is spared the copy from there into the layers' tensors."""
    size = model.shard_size(1)
    keys, sizes = [str(number) for number in range(SIZE // size)], [size] * (SIZE // size)
    source, target = torch.randint(256, (2, len(keys), size), dtype=torch.uint8)
    places = random.Random(0).sample(range(len(keys)), len(keys))
    addresses = [target[place].data_ptr() for place in places]

    def in_batches(call: Callable[..., list[int]], pointers: list[int]) -> list[int]:
        parts = (slice(start, start + MOONCAKE_BATCH) for start in range(0, len(keys), MOONCAKE_BATCH))
        return [result for part in parts for result in call(keys[part], pointers[part], sizes[part])]

    def turn() -> float:
        target.zero_()
        seconds = timed_from_rest(lambda: in_batches(reader.batch_get_into, addresses))
        if not torch.equal(target[places], source):
            raise Unavailable("the benchmark's load through Mooncake was short or wrong")
        return seconds

    with ExitStack() as stack:
        master = stack.enter_context(mooncake_master())
        stack.callback((holder := Child("Mooncake's holder", "fleet_peers:hold_pages")).stop)
        holder.send(master)
        holder.receive(None, 120)
        stack.callback((reader := mooncake_client(master, 0)).close)
        reader.register_buffer(source.data_ptr(), 2 * SIZE)
        if any(in_batches(reader.batch_put_from, [page.data_ptr() for page in source])):
            raise Unavailable("Mooncake refused a store")
        yield turn


def hold_pages(parent: Parent) -> None:
    """The other host, whose memory is the only segment of the store."""
    holder = mooncake_client(parent.receive(str), 2 * SIZE)
    parent.answer()
    try:
        parent.receive(None)
    finally:
        holder.close()


def mooncake_client(master: str, segment_size: int) -> MooncakeDistributedStore:
    store = MooncakeDistributedStore()
    if store.setup("127.0.0.1", "P2PHANDSHAKE", segment_size, 16 << 20, "tcp", "", master):
        raise Unavailable("Mooncake's client did not start")
    return store


@contextmanager
def mooncake_master() -> Iterator[str]:
    port = free_port()
    command = [str(Path(mooncake.__file__).with_name("mooncake_master")), "--enable_metric_reporting=false"]
    command += ["--rpc_address=127.0.0.1", f"--rpc_port={port}", "--metrics_host=127.0.0.1"]
    command += [f"--metrics_port={free_port()}"]

    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            lmcache_peer.wait_for(listens, "start Mooncake's master")
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


FLEETS = {"Mooncake Store": mooncake_store, "LMCache through Redis": lmcache_through_redis}
