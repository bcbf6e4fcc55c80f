"""From a list of token ids to the length of its cached prefix, hashing included. Every block hits."""

import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from kvferry.cli.benchmarks import Measurement, alternate, compared
from kvferry.cli.benchmarks.harness import Cache, Prompt, open_caches
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.config import ModelConfig
from kvferry.errors import Unavailable

_MODEL = ModelConfig("small", layers=2, kv_heads=2, head_dim=32)  # a lookup touches no KV
_LENGTHS = (4096, 32768)
_ROUNDS, _LOOKUPS = 9, 30


def measure(arguments: Namespace) -> Iterator[Measurement]:
    kv = SyntheticKv(_MODEL, 1, 0, max(_LENGTHS) // _MODEL.block_tokens)
    with open_caches(arguments.peer, kv, _MODEL, {"host.size": 128 << 20}) as caches:
        for tokens in _LENGTHS:
            sides = {}
            for name, cache in caches.items():
                cache.time_stores(prompts := cache.prompts(tokens, 1, tokens))
                sides[name] = partial(_turn, cache, *prompts)
            [times] = alternate(sides, _ROUNDS, 1)
            yield from compared(f"Lookup of {tokens:,} tokens", times, "µs")


def _turn(cache: Cache, prompt: Prompt) -> list[float]:
    times = []
    for _ in range(_LOOKUPS):
        started = time.perf_counter()
        found = cache.lookup(prompt)
        times.append((time.perf_counter() - started) * 1e6)
        cache.finish_requests()
        if found != len(prompt.blocks):
            raise Unavailable("the benchmark's lookup missed")
    return [statistics.median(times)]
