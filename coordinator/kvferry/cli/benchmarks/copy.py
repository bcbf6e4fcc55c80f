"""Stores and loads of scattered blocks, against one contiguous copy on the same cores."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import torch

from kvferry.cli.benchmarks import LLAMA_3_8B, Measurement, alternate, throughput, timed_from_rest
from kvferry.cli.benchmarks.harness import Cache, open_caches
from kvferry.cli.launcher.synthetic import SyntheticKv

CEILING = "contiguous copy"
_CASES = {1: (4096, 256), 8: (32768,)}  # tokens, by the TP size of which one rank's shard is moved
_ROUNDS, _WARM_UP = 9, 2


def measure(arguments: Namespace) -> Iterator[Measurement]:
    for tp, lengths in _CASES.items():
        blocks, block_size = max(lengths) // LLAMA_3_8B.block_tokens, LLAMA_3_8B.shard_size(tp)
        kv = SyntheticKv(LLAMA_3_8B, tp, 0, 2 * blocks)
        with open_caches(arguments.peer, kv, LLAMA_3_8B, {"host.size": 2 * blocks * block_size}) as caches:
            for tokens in lengths:
                size = tokens // LLAMA_3_8B.block_tokens * block_size
                sides = {name: partial(_turn, cache, tokens, count(tokens)) for name, cache in caches.items()}
                stores, loads = alternate({**sides, CEILING: partial(_twice, contiguous_copy(size))}, _ROUNDS, _WARM_UP)
                what = f"{tokens:,} tokens" + (f" of a TP={tp} shard" if tp > 1 else "")
                yield from throughput(f"Store {what}", stores, size)
                yield from throughput(f"Load {what}", loads, size)


def contiguous_copy(size: int) -> Callable[[], float]:
    """Gives the seconds that one `copy_` of `size` bytes takes, on all of torch's threads."""
    source, target = torch.ones(size // 2, dtype=torch.bfloat16), torch.ones(size // 2, dtype=torch.bfloat16)
    return partial(timed_from_rest, partial(target.copy_, source))


def _turn(cache: Cache, tokens: int, seeds: Iterator[int]) -> tuple[float, float]:
    """Stores a new prompt, and loads it into other blocks."""
    prompt, other = cache.prompts(next(seeds), 2, tokens)
    return cache.time_stores([prompt]), cache.time_loads([prompt._replace(blocks=other.blocks)])


def _twice(copy: Callable[[], float]) -> tuple[float, float]:
    return copy(), copy()
