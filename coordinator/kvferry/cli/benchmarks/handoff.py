"""Owned buffers against a fresh shared-memory segment, and a handoff against a store followed by a load."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory

import numpy
import torch

from kvferry.buffers.owner import BufferOwner
from kvferry.buffers.reader import read_buffer
from kvferry.buffers.segment import BufferHandle
from kvferry.cli.benchmarks import LLAMA_3_8B, Measurement, timed
from kvferry.cli.benchmarks.harness import open_kvferry
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.client.client import Client
from kvferry.manager.child import Child, Parent
from kvferry.protocol.keys import Keys

_PAYLOAD = 64 << 20
_BLOCKS = 256
_ROUNDS = 11


def measure(arguments: Namespace) -> Iterator[Measurement]:
    yield from _buffers()
    kv, rounds = SyntheticKv(LLAMA_3_8B, 1, 0, 2 * _BLOCKS), []
    with open_kvferry(kv, LLAMA_3_8B, {"host.size": 2 * _BLOCKS * LLAMA_3_8B.shard_size(1)}) as ours:
        for seed in range(2 * _ROUNDS):
            first, second = ours.prompts(seed, 2)
            ways = [(_hand_off, ours.client.keys(first.tokens)), (_store_and_load, ours.client.keys(second.tokens))]
            here, there = first.blocks, second.blocks
            rounds.append([timed(partial(way, ours.client, keys, here, there)) * 1e3 for way, keys in ways])
    handoff, plain = zip(*rounds, strict=True)
    yield Measurement.of(f"Handoff of 4,096 tokens of {LLAMA_3_8B.name}", handoff, "ms", "store, then load", plain)


def _hand_off(client: Client, keys: Keys, here: list[int], there: list[int]) -> None:
    client.claim(client.publish(keys, here, b"first token").result(), there).result()


def _store_and_load(client: Client, keys: Keys, here: list[int], there: list[int]) -> None:
    client.store(keys, here).result()
    client.load(keys, there).result()


def _buffers() -> Iterator[Measurement]:
    """Both ways copy in, and copy out in another process."""
    data, reader = os.urandom(_PAYLOAD), Child("the reader", f"{__name__}:read_all")
    tensor = torch.from_numpy(numpy.frombuffer(data, numpy.uint8).copy())

    def owned(payload: object) -> None:
        reader.send(handle := owner.write(payload))
        owner.wait(handle)
        reader.receive(None, 60)

    def fresh() -> None:
        with closing(SharedMemory(create=True, size=_PAYLOAD)) as segment:
            assert segment.buf
            segment.buf[:] = data
            reader.send(segment.name)
            reader.receive(None, 60)
            segment.unlink()

    try:
        with BufferOwner() as owner:
            ways = partial(owned, data), partial(owned, tensor), fresh
            rounds = [[timed(way) * 1e3 for way in ways] for _ in range(_ROUNDS)]
    finally:
        reader.stop()
    as_bytes, as_tensor, reference = zip(*rounds, strict=True)
    yield Measurement.of("64 MiB of bytes through an owned buffer", as_bytes, "ms", "fresh SharedMemory", reference)
    yield Measurement.of("64 MiB tensor through an owned buffer", as_tensor, "ms", "fresh SharedMemory", reference)


def read_all(parent: Parent) -> None:
    while True:
        source = parent.receive(BufferHandle | str)
        if isinstance(source, BufferHandle):
            read_buffer(source)
        else:
            with closing(SharedMemory(source)) as segment:
                resource_tracker.unregister(f"/{source}", "shared_memory")  # the writer unlinks it
                bytes(segment.buf or b"")
        parent.answer()
