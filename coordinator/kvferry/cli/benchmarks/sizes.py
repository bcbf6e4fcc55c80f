"""Pages that do not depend on the tensor-parallel size: loading another size's, and what their layout costs."""

import random
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import count

from msgspec.structs import replace

from kvferry.cli.benchmarks import (
    MODELS_BY_PAGE_SIZE,
    OURS,
    Measurement,
    alternate,
    private_coordinator,
    throughput,
    timed_from_rest,
)
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.client.client import Client
from kvferry.client.worker import Worker
from kvferry.config import ModelConfig
from kvferry.errors import Unavailable
from kvferry.protocol.keys import KEY_SIZE, Keys
from kvferry.protocol.replica import Replica

SAME_SIZE, UNNAMED_HEADS = "stored at the same size", "heads not named"
_CROSSINGS = (1, 2), (8, 2), (2, 1), (1, 8)  # the size that stores, and the size that loads
_LAYOUTS = {"heads first": True, "tokens first": False}  # vLLM's LBHNC and LBNHC
_SIZE = 128 << 20  # of a prompt
_ROUNDS, _WARM_UP = 9, 3  # The first rounds fill the pool.
_prompt_numbers = count()


class _Engine:
    """A replica whose ranks are all in this process. Every prompt has the same contents, under keys of its own."""

    def __init__(
        self, stack: ExitStack, address: str, model: ModelConfig, tp: int, heads_first: bool, names_heads: bool = True
    ) -> None:
        replica = Replica(address, model.name, 0, tp, model.block_tokens, engine=f"{tp} {heads_first} {names_heads}")
        blocks = _SIZE // model.shard_size(1)
        self._blocks = random.Random(tp).sample(range(blocks), blocks)
        self._contents = random.Random(0).randbytes(blocks * KEY_SIZE)
        self._ranks = [SyntheticKv(model, tp, rank, blocks, heads_first=heads_first) for rank in range(tp)]
        for rank, kv in enumerate(self._ranks):
            kv.fill(self._contents, self._blocks)
            worker = kv.worker(replica, rank) if names_heads else Worker(replica, rank, kv.tensors, kv.block_dim)
            stack.enter_context(worker)
        self._client = stack.enter_context(Client(replica))

    def new_prompt(self) -> Keys:
        return self._client.keys_from_hashes([str(block) for block in self._blocks], salt=str(next(_prompt_numbers)))

    def time_store(self, keys: Keys) -> float:
        return self._time(partial(self._client.store, keys, self._blocks))

    def time_load(self, keys: Keys) -> float:
        return self._time(partial(self._client.load, keys, self._blocks))

    def time_both(self) -> tuple[float, float]:
        return self.time_store(keys := self.new_prompt()), self.time_load(keys)

    def check(self, keys: Keys) -> None:
        for kv in self._ranks:
            kv.scrub(self._blocks)
        self.time_load(keys)
        if any(kv.count_wrong(self._contents, self._blocks) for kv in self._ranks):
            raise Unavailable("the benchmark's load was wrong")

    def _time(self, start: Callable[[], Future[int]]) -> float:
        counts: list[int] = []
        seconds = timed_from_rest(lambda: counts.append(start().result()))
        if counts != [len(self._blocks)]:
            raise Unavailable("the benchmark's transfer was short")
        return seconds


def measure(arguments: Namespace) -> Iterator[Measurement]:
    for page, plain in MODELS_BY_PAGE_SIZE.items():
        model = replace(plain, portable=True)
        with private_coordinator({"host.size": 4 * _SIZE}) as coordinator:
            yield from _across_sizes(coordinator.address, page, model)
            for layout, heads_first in _LAYOUTS.items():
                yield from _cost(coordinator.address, f"{page} pages at TP=2, {layout}", model, heads_first)


def _across_sizes(address: str, page: str, model: ModelConfig) -> Iterator[Measurement]:
    """The tensors have their tokens first, as vLLM's do by default."""
    with ExitStack() as stack:
        engines = {tp: _Engine(stack, address, model, tp, heads_first=False) for tp in (1, 2, 8)}
        prompts = {tp: engine.new_prompt() for tp, engine in engines.items()}
        for tp, engine in engines.items():
            engine.time_store(prompts[tp])
        for stored, loaded in _CROSSINGS:
            engines[loaded].check(prompts[stored])
            sides = {OURS: prompts[stored], SAME_SIZE: prompts[loaded]}
            turns = {side: partial(_load, engines[loaded], keys) for side, keys in sides.items()}
            [loads] = alternate(turns, _ROUNDS, _WARM_UP)
            yield from throughput(f"Load {page} pages of TP={stored} at TP={loaded}", loads, _SIZE)


def _cost(address: str, what: str, model: ModelConfig, heads_first: bool) -> Iterator[Measurement]:
    with ExitStack() as stack:
        engines = {side: _Engine(stack, address, model, 2, heads_first, side == OURS) for side in (OURS, UNNAMED_HEADS)}
        stores, loads = alternate({side: engine.time_both for side, engine in engines.items()}, _ROUNDS, _WARM_UP)
    yield from throughput(f"Store {what}", stores, _SIZE)
    yield from throughput(f"Load {what}", loads, _SIZE)


def _load(engine: _Engine, keys: Keys) -> list[float]:
    return [engine.time_load(keys)]
