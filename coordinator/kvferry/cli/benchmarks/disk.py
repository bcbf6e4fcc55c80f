"""The disk tier, checksums on, against raw direct I/O in the same folder."""

import mmap
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from kvferry.cli.benchmarks import LLAMA_3_8B, Measurement, alternate, private_coordinator, throughput, timed
from kvferry.cli.benchmarks.harness import Cache, open_caches, open_kvferry
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.config import ModelConfig

_SIZE = 512 << 20
_PROMPTS = 2
_ROUNDS = 5
_RAW_REQUEST, _RAW_THREADS = 4 << 20, 4
_TINY = ModelConfig("tiny", layers=1, kv_heads=1, head_dim=64)  # 4 KiB pages
_TINY_BLOCKS = 25_000


def measure(arguments: Namespace) -> Iterator[Measurement]:
    kv = SyntheticKv(LLAMA_3_8B, 1, 0, _SIZE // LLAMA_3_8B.shard_size(1))
    with tempfile.TemporaryDirectory(prefix="kvferry-", dir=arguments.folder) as folder:
        settings = {"host.size": 2 * _SIZE, "disk.path": f"{folder}/kvferry", "disk.size": (_ROUNDS + 2) * _SIZE}
        with open_caches(arguments.peer, kv, LLAMA_3_8B, settings) as caches:
            sides = {name: partial(_turn, cache, count()) for name, cache in caches.items()}
            raw = partial(_raw_turn, Path(folder), _raw_memory(), count())
            stores, loads = alternate({**sides, "raw direct I/O": raw}, _ROUNDS, 1)
    yield from throughput("Store to disk", stores, _SIZE)
    yield from throughput("Cold load from disk", loads, _SIZE)
    yield Measurement("Ready after a restart with a million pages", _restart(arguments.folder), "s")


def _turn(cache: Cache, seeds: Iterator[int]) -> tuple[float, float]:
    store = cache.time_stores(prompts := cache.prompts(next(seeds), _PROMPTS))
    cache.drop_from_memory()
    return store, cache.time_loads(prompts, cold=True)


def _raw_memory() -> memoryview:
    """In huge pages where there are any, as the pool is: direct I/O pins every page that it touches."""
    memory = mmap.mmap(-1, _SIZE, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    for _ in range(_SIZE // _RAW_REQUEST):
        memory.write(os.urandom(4096) * (_RAW_REQUEST // 4096))
    return memoryview(memory)


def _raw_turn(folder: Path, memory: memoryview, numbers: Iterator[int]) -> tuple[float, float]:
    """Like the caches, it writes to a part of the disk that it has not written before."""
    fd = os.open(folder / f"raw-{next(numbers)}", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    try:
        os.posix_fallocate(fd, 0, _SIZE)
        return timed(partial(_raw, fd, memory, write=True)), timed(partial(_raw, fd, memory, write=False))
    finally:
        os.close(fd)


def _raw(fd: int, memory: memoryview, *, write: bool) -> None:
    move = os.pwritev if write else os.preadv
    with ThreadPoolExecutor(_RAW_THREADS) as threads:
        list(threads.map(lambda at: move(fd, [memory[at : at + _RAW_REQUEST]], at), range(0, _SIZE, _RAW_REQUEST)))
    if write:
        os.fsync(fd)


def _restart(parent: str) -> float:
    with tempfile.TemporaryDirectory(prefix="kvferry-", dir=parent) as folder:
        settings = {"host.size": "256MiB", "disk.path": folder, "disk.size": "5GiB"}
        with open_kvferry(SyntheticKv(_TINY, 1, 0, _TINY_BLOCKS), _TINY, settings) as filling:
            filling.populate(10**6)
        restarted = private_coordinator(settings | {"host.size": "1MiB"})
        seconds = timed(restarted.__enter__)
        restarted.__exit__(None, None, None)
        return seconds
