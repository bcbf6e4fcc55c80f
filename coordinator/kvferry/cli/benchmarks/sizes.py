"""Pages that do not depend on the tensor-parallel size: loading another size's, and what their layout costs."""

import random
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count

from msgspec.structs import replace

from kvferry.cli.benchmarks import (
    LLAMA_3_8B,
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
from kvferry.protocol.replica import Replica

SAME_SIZE, UNNAMED_HEADS = "stored at the same size", "heads not named"
_MODELS = {
    "2 MiB": replace(LLAMA_3_8B, portable=True),
    "64 KiB": replace(LLAMA_3_8B, portable=True, layers=2, head_dim=64),
}
_CROSSINGS = (1, 2), (8, 2), (2, 1), (1, 8)  # the size that stores, and the size that loads
_LAYOUTS = {"heads first": True, "tokens first": False}  # vLLM's LBHNC and LBNHC
_SIZE = 128 << 20  # of a prompt
_ROUNDS, _WARM_UP = 11, 1
_prompt_numbers = count()


class _Engine:
    """A replica whose ranks are all in this process."""

    def __init__(
        self, stack: ExitStack, address: str, model: ModelConfig, tp: int, heads_first: bool, names_heads: bool = True
    ) -> None:
        replica = Replica(address, model.name, 0, tp, model.block_tokens, engine=f"{tp} {heads_first} {names_heads}")
        blocks = _SIZE // model.shard_size(1)
        self._blocks = random.Random(tp).sample(range(blocks), blocks)
        self._ranks = [SyntheticKv(model, tp, rank, blocks, heads_first=heads_first) for rank in range(tp)]
        for rank, kv in enumerate(self._ranks):
            worker = kv.worker(replica, rank) if names_heads else Worker(replica, rank, kv.tensors, kv.block_dim)
            stack.enter_context(worker)
        self._client = stack.enter_context(Client(replica))

    def time_store(self, prompt: list[bytes]) -> float:
        keys = self._client.keys_from_hashes(prompt)
        for kv in self._ranks:
            kv.fill(keys.packed, self._blocks)
        return timed_from_rest(lambda: self._client.store(keys, self._blocks).result())

    def time_load(self, prompt: list[bytes]) -> float:
        keys = self._client.keys_from_hashes(prompt)
        for kv in self._ranks:
            kv.scrub(self._blocks)
        seconds = timed_from_rest(lambda: self._client.load(keys, self._blocks).result())
        if any(kv.count_wrong(keys.packed, self._blocks) for kv in self._ranks):
            raise Unavailable("the benchmark's load was short or wrong")
        return seconds

    def new_prompt(self) -> list[bytes]:
        number = next(_prompt_numbers)
        return [f"{number} {block}".encode() for block in self._blocks]


def measure(arguments: Namespace) -> Iterator[Measurement]:
    for page, model in _MODELS.items():
        with private_coordinator({"host.size": 3 * _SIZE}) as coordinator:
            yield from _across_sizes(coordinator.address, page, model)
            for layout, heads_first in _LAYOUTS.items():
                for tp in 1, 2:
                    yield from _cost(coordinator.address, f"{page} pages, TP={tp}, {layout}", model, tp, heads_first)


def _across_sizes(address: str, page: str, model: ModelConfig) -> Iterator[Measurement]:
    """The tensors have their tokens first, as vLLM's do by default."""
    with ExitStack() as stack:
        engines = {tp: _Engine(stack, address, model, tp, heads_first=False) for tp in (1, 2, 8)}
        for stored, loaded in _CROSSINGS:
            writers = {OURS: engines[stored], SAME_SIZE: engines[loaded]}
            sides = {side: partial(_turn, writer, engines[loaded]) for side, writer in writers.items()}
            _, loads = alternate(sides, _ROUNDS, _WARM_UP)
            yield from throughput(f"Load {page} pages of TP={stored} at TP={loaded}", loads, _SIZE)


def _cost(address: str, what: str, model: ModelConfig, tp: int, heads_first: bool) -> Iterator[Measurement]:
    with ExitStack() as stack:
        engines = {
            side: _Engine(stack, address, model, tp, heads_first, side == OURS) for side in (OURS, UNNAMED_HEADS)
        }
        stores, loads = alternate({side: partial(_turn, one, one) for side, one in engines.items()}, _ROUNDS, _WARM_UP)
    yield from throughput(f"Store {what}", stores, _SIZE)
    yield from throughput(f"Load {what}", loads, _SIZE)


def _turn(writer: _Engine, reader: _Engine) -> tuple[float, float]:
    prompt = writer.new_prompt()
    return writer.time_store(prompt), reader.time_load(prompt)
