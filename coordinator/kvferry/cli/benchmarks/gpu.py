"""`Client.store` and `Client.load` of scattered blocks on a GPU, against what the PCIe link and the driver can do."""

import random
import statistics
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import numpy
import torch

from kvferry._native import Completions, Copy, CudaStream, Gpu
from kvferry.cli.benchmarks import Measurement, median_time, private_coordinator, timed
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.client.client import Client
from kvferry.client.worker import Worker
from kvferry.config import ModelConfig
from kvferry.device import cuda
from kvferry.device.layout import Layout
from kvferry.errors import Unavailable
from kvferry.protocol.replica import Replica

_SIZE = 1 << 30  # of one transfer
_FRAGMENT_KIB = (1, 4, 8, 16, 32, 64)
_ROUNDS = 7
_MATRIX_SIDE, _PRODUCTS = 8192, 100
_DIRECTIONS = {"Store": [True], "Load": [False], "Store and load": [True, False]}  # values of to_host


def measure(arguments: Namespace) -> Iterator[Measurement]:
    if not torch.cuda.is_available():
        print("torch finds no GPU, so there is nothing to measure.", file=sys.stderr)
        return
    reference = _ReferenceCopies()
    for kib in _FRAGMENT_KIB:
        with ExitStack() as stack:
            gpu_replica = _GpuReplica(stack, kib)
            for name, directions in _DIRECTIONS.items():
                what, size = f"{name}, {kib} KiB fragments", len(directions) * _SIZE / 1e9
                speed = size / statistics.median(timed(gpu_replica.prepare(directions)) for _ in range(_ROUNDS))
                ceiling = size / median_time(partial(reference.copy, directions), _ROUNDS)
                yield Measurement(what, speed, "GB/s", "contiguous pinned copy", ceiling)
                if len(directions) == 1 and (seconds := reference.time_batched(gpu_replica, *directions)):
                    yield Measurement(what, speed, "GB/s", "batched DMA", size / seconds)
            gpu_replica.verify()
            if kib in (4, 32):
                busy, alone = _time_products(gpu_replica)
                yield Measurement(f"bf16 matrix product beside both, {kib} KiB fragments", busy, "ms", "alone", alone)


class _GpuReplica:
    """A replica that stores from one half of its blocks and loads into the other, with both halves scattered."""

    def __init__(self, stack: ExitStack, kib: int) -> None:
        model = ModelConfig("bench", layers=32, kv_heads=kib, head_dim=32, dtype="bfloat16", block_tokens=16)
        count = _SIZE // model.shard_size(1)
        self._rng, self._tokens = random.Random(0), list(range(count * model.block_tokens))
        blocks = self._rng.sample(range(2 * count), 2 * count)
        self.sources, self._targets = blocks[:count], blocks[count:]
        self.kv = SyntheticKv(model, 1, 0, 2 * count, "cuda")
        coordinator = stack.enter_context(private_coordinator({"host.size": 4 * _SIZE}))
        replica = Replica(coordinator.address, model.name, block_tokens=model.block_tokens)
        stack.enter_context(Worker(replica, 0, self.kv.tensors, self.kv.block_dim))
        self._client = stack.enter_context(Client(replica))
        self._first = self._cached = self._client.keys(self._tokens)
        self.kv.fill(self._first.packed, self.sources)
        self._finish([self._client.store(self._first, self.sources)])
        for _ in range(4):  # fills the pool, and so waits until it is pinned
            self.prepare([True])()

    def prepare(self, directions: Sequence[bool]) -> Callable[[], None]:
        """One round, to be timed: a store of a new prompt, a load of the last one, or both at once."""
        calls = [] if all(directions) else [partial(self._client.load, self._cached, self._targets)]
        if any(directions):
            self._cached = self._client.keys(self._tokens, salt=str(self._rng.random()))
            calls.append(partial(self._client.store, self._cached, self.sources))
        return lambda: self._finish([call() for call in calls])

    def verify(self) -> None:
        if self.kv.count_wrong(self._first.packed, self._targets):  # every prompt was stored from the same bytes
            raise Unavailable("the benchmark loaded wrong bytes")

    def _finish(self, futures: list[Future[int]]) -> None:
        if any(future.result() != len(self.sources) for future in futures):
            raise Unavailable("a transfer of the benchmark fell short")


class _ReferenceCopies:
    """The references, which copy to and from pinned memory with no coordinator."""

    def __init__(self) -> None:
        self._host = torch.zeros(2, _SIZE, dtype=torch.uint8, pin_memory=True)
        self._device = torch.zeros(2, _SIZE, dtype=torch.uint8, device="cuda")
        self._streams = [torch.cuda.Stream() for _ in range(2)]  # type: ignore[no-untyped-call]

    def copy(self, directions: Sequence[bool]) -> None:
        for number, to_host in enumerate(directions):
            target, source = (self._host, self._device) if to_host else (self._device, self._host)
            with torch.cuda.stream(self._streams[number]):
                target[number].copy_(source[number], non_blocking=True)
        torch.cuda.synchronize()

    def time_batched(self, gpu_replica: _GpuReplica, to_host: bool) -> float | None:
        """Seconds for `cuMemcpyBatchAsync` to move the replica's source fragments; None if the driver lacks it."""
        layout, done = Layout(gpu_replica.kv.tensors, gpu_replica.kv.block_dim), Completions()
        memory = layout.memory(self._host.data_ptr(), _SIZE)
        blocks = numpy.array(gpu_replica.sources, numpy.int64).tobytes()
        pages = numpy.arange(0, _SIZE, layout.geometry.shard_size, dtype=numpy.int64).tobytes()
        with (
            closing(Gpu(cuda.DRIVER, layout.device.index)) as gpu,
            closing(CudaStream(gpu, memory, _SIZE, 0)) as stream,
        ):

            def run(to_host: bool) -> float:
                stream.copy(Copy(memory, blocks, pages, 0, to_host), False, True)
                stream.launch(done, "reference", b"")
                if done.take()[0][2]:
                    raise Unavailable(f"the reference copy failed: {gpu.failure()}")
                return stream.seconds()

            if not gpu.can_batch():
                return None
            run(True)  # warms up, and gives a load the blocks' own bytes to write back
            return statistics.median(run(to_host) for _ in range(3))


def _time_products(gpu_replica: _GpuReplica) -> tuple[float, float]:
    """Median milliseconds for one product beside transfers in both directions, and alone. The two alternate."""
    matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    # No client call is made under this stream, so transfers run beside the products instead of waiting for them.
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def multiply() -> None:
        with torch.cuda.stream(stream):
            for _ in range(_PRODUCTS):
                torch.mm(matrix, matrix)
        stream.synchronize()

    def transfer(stop: threading.Event) -> None:
        while not stop.is_set():
            gpu_replica.prepare([True, False])()

    multiply()
    busy, alone = [], []
    with ThreadPoolExecutor(1) as thread:
        for _ in range(_ROUNDS):
            alone.append(timed(multiply))
            traffic = thread.submit(transfer, stop := threading.Event())
            try:
                busy.append(timed(multiply))
            finally:
                stop.set()
            traffic.result()
    return statistics.median(busy) / _PRODUCTS * 1e3, statistics.median(alone) / _PRODUCTS * 1e3
