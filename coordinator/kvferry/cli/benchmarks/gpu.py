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
from msgspec.structs import replace

from kvferry._native import Completions, Copy, CudaScheduler, CudaStream, Gpu, PipelineSizes
from kvferry.cli.benchmarks import LLAMA_3_8B, Measurement, median_time, p99, private_coordinator, timed
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.client.client import Client
from kvferry.config import ModelConfig
from kvferry.device.gpu import DRIVER
from kvferry.device.layout import HeadSplit, Layout
from kvferry.device.methods import preferred_methods
from kvferry.errors import Unavailable
from kvferry.protocol.replica import Replica

_SIZE = 1 << 30  # of one transfer
_PORTABLE = 512  # The worst case of a page that suits any tensor-parallel size: a fragment is one token of one head.
_FRAGMENT_SIZES = (_PORTABLE, *(kib << 10 for kib in (1, 4, 8, 16, 32, 64)))
_BESIDE_ENGINE = (_PORTABLE, 4 << 10, 32 << 10)
_ROUNDS = 7
_DIRECTIONS = {"Store": [True], "Load": [False], "Store and load": [True, False]}  # values of to_host

# On an H100 the first leaves some multiprocessors idle as it ends, and the second fills them all to its end.
_PRODUCT_ROWS, _MATRIX_SIDE = (8192, 8448), 8192
_TIMED_PRODUCTS, _FILLING_PRODUCTS = 64, 24
_SMALL_COPY, _SMALL_COPIES, _SMALL_COPY_ROUNDS = 4096, 50, 10


def measure(arguments: Namespace) -> Iterator[Measurement]:
    if not torch.cuda.is_available():
        print("torch finds no GPU, so there is nothing to measure.", file=sys.stderr)
        return
    reference = _ReferenceCopies()
    for fragment_size in _FRAGMENT_SIZES:
        with ExitStack() as stack:
            gpu_replica = _GpuReplica(stack, fragment_size)
            print(f"{gpu_replica.name} go by the method {gpu_replica.method()}.", file=sys.stderr)
            parts = [_when_idle] + [_beside_products, _engine_copies] * (fragment_size in _BESIDE_ENGINE)
            for measurement in (one for part in parts for one in part(gpu_replica, reference)):
                print(*measurement.row(), sep=" | ", file=sys.stderr)  # at once, in case a later part hangs
                yield measurement
            gpu_replica.verify()


class _GpuReplica:
    """A replica that stores from one half of its blocks and loads into the other, with both halves scattered."""

    def __init__(self, stack: ExitStack, fragment_size: int) -> None:
        if fragment_size == _PORTABLE:
            model, self.name = replace(LLAMA_3_8B, portable=True), "portable pages"
        else:
            model = ModelConfig("bench", layers=32, kv_heads=fragment_size >> 10, head_dim=32, dtype="bfloat16")
            self.name = f"{fragment_size >> 10} KiB fragments"
        count = _SIZE // model.shard_size(1)
        self._rng, self._tokens = random.Random(0), list(range(count * model.block_tokens))
        blocks = self._rng.sample(range(2 * count), 2 * count)
        self.sources, self._targets = blocks[:count], blocks[count:]
        self.kv = SyntheticKv(model, 1, 0, 2 * count, "cuda", heads_first=False)
        coordinator = stack.enter_context(private_coordinator({"host.size": 4 * _SIZE}))
        replica = Replica(coordinator.address, model.name, block_tokens=model.block_tokens)
        split = HeadSplit(replica.spec, self.kv.heads_dim) if self.kv.heads_dim else None
        self.layout = Layout(self.kv.tensors, self.kv.block_dim, split)
        stack.enter_context(self.kv.worker(replica, 0)).wait_until_pinned()
        self._client = stack.enter_context(Client(replica))
        self._first = self._cached = self._client.keys(self._tokens)
        self.kv.fill(self._first.packed, self.sources)
        self._finish([self._client.store(self._first, self.sources)])
        for _ in range(4):  # fills the pool, so that every timed store has to evict
            self.prepare([True])()

    def method(self) -> str:
        with closing(Gpu(DRIVER, self.layout.device.index)) as gpu:
            return str(preferred_methods(self.layout.fragments, gpu.can_batch())[0])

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

    def speed(self, directions: Sequence[bool]) -> float:
        """Of one contiguous copy in each of the directions at once, in GB/s."""
        return len(directions) * _SIZE / 1e9 / median_time(partial(self._copy, directions), _ROUNDS)

    def _copy(self, directions: Sequence[bool]) -> None:
        for number, to_host in enumerate(directions):
            target, source = (self._host, self._device) if to_host else (self._device, self._host)
            with torch.cuda.stream(self._streams[number]):
                target[number].copy_(source[number], non_blocking=True)
        torch.cuda.synchronize()

    def time_batched(self, gpu_replica: _GpuReplica, to_host: bool) -> float | None:
        """Seconds for `cuMemcpyBatchAsync` to move the replica's source fragments; None if it is not tried."""
        layout, done = gpu_replica.layout, Completions()
        memory = layout.memory(self._host.data_ptr(), _SIZE)
        blocks = numpy.array(gpu_replica.sources, numpy.int64).tobytes()
        pages = numpy.arange(0, _SIZE, layout.geometry.shard_size, dtype=numpy.int64).tobytes()

        def time_direction(to_host: bool, times: int) -> float:
            def run() -> None:
                stream.copy(Copy(memory, blocks, pages, 0, to_host))
                stream.launch(done, "reference", b"")
                if done.take()[0][2]:
                    raise Unavailable(f"the reference copy failed: {gpu.failure()}")

            with (
                closing(CudaScheduler(gpu, to_host, PipelineSizes(_SIZE, _SIZE, 16))) as without_gaps,
                closing(CudaStream(without_gaps, memory, _SIZE, False, True)) as stream,
            ):
                return median_time(run, times)

        with closing(Gpu(DRIVER, layout.device.index)) as gpu:
            if not gpu.can_batch() or layout.heads > 1:  # Millions of DMAs would take too long.
                return None
            time_direction(True, 1)  # warms up, and gives a load the blocks' own bytes to write back
            return time_direction(to_host, 3)


def _when_idle(gpu_replica: _GpuReplica, reference: _ReferenceCopies) -> Iterator[Measurement]:
    for name, directions in _DIRECTIONS.items():
        what, size = f"{name}, {gpu_replica.name}", len(directions) * _SIZE / 1e9
        speed = size / statistics.median(timed(gpu_replica.prepare(directions)) for _ in range(_ROUNDS))
        yield Measurement(what, speed, "GB/s", "contiguous pinned copy", reference.speed(directions))
        if len(directions) == 1 and (seconds := reference.time_batched(gpu_replica, *directions)):
            yield Measurement(what, speed, "GB/s", "batched DMA", size / seconds)


class _Span:
    """Times, on the device, the work that `enqueue` gives the current stream."""

    def __init__(self, enqueue: Callable[[], object]) -> None:
        self._start, self.end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        self._start.record()
        enqueue()
        self.end.record()

    def milliseconds(self) -> float:
        self.end.synchronize()
        return float(self._start.elapsed_time(self.end))


def _engine_stream() -> torch.cuda.Stream:
    """No client call is made under this stream, so transfers run beside its work instead of waiting for it."""
    torch.cuda.synchronize()
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


def _beside_products(gpu_replica: _GpuReplica, reference: _ReferenceCopies) -> Iterator[Measurement]:
    """The products never stop, so the GPU's clock stays level. Spans of them with and without transfers alternate."""
    matrix = torch.randn(max(_PRODUCT_ROWS), _MATRIX_SIDE, dtype=torch.bfloat16, device="cuda")
    stream = _engine_stream()

    def multiply(rows: int, times: int) -> None:
        for _ in range(times):
            torch.mm(matrix[:rows], matrix[:_MATRIX_SIDE])

    def run_span(rows: int, directions: Sequence[bool], seconds: list[float]) -> float:
        with torch.cuda.stream(stream):
            span = _Span(partial(multiply, rows, _TIMED_PRODUCTS))
            multiply(rows, _FILLING_PRODUCTS)  # These run until the last transfer has ended.
        while directions and not span.end.query():  # type: ignore[no-untyped-call]
            seconds.append(timed(gpu_replica.prepare(directions)))
        return span.milliseconds() / _TIMED_PRODUCTS

    for rows in _PRODUCT_ROWS:
        for name in "Store", "Load":
            directions, seconds = _DIRECTIONS[name], list[float]()
            ceiling = reference.speed(directions)
            spans = [run_span(rows, now, seconds) for _ in range(2 + _ROUNDS) for now in ([], directions)]
            what = f"{name} beside a product of {rows:,} rows, {gpu_replica.name}"
            speeds = [_SIZE / 1e9 / taken for taken in seconds]
            yield Measurement.of(what, speeds, "GB/s", "contiguous pinned copy, idle", [ceiling])
            yield Measurement.of(f"{what}: the product", spans[5::2], "ms", "alone", spans[4::2])  # once it is warm
            torch.cuda.synchronize()


def _engine_copies(gpu_replica: _GpuReplica, _: _ReferenceCopies) -> Iterator[Measurement]:
    """How long the engine's own small copies take while kvferry fills the link in both directions."""
    host, stream = torch.zeros(_SMALL_COPY, dtype=torch.uint8, pin_memory=True), _engine_stream()
    device = host.cuda()

    def time_copies(target: torch.Tensor, source: torch.Tensor) -> list[float]:
        """The copies are queued behind a pause on the device, so that waits for the GIL are not in their times."""
        spans, rng = [], random.Random(0)
        with torch.cuda.stream(stream):
            for _ in range(_SMALL_COPY_ROUNDS):
                for number in range(_SMALL_COPIES):
                    cycles = rng.randrange(1_000_000) if number else 40_000_000
                    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]
                    spans.append(_Span(partial(target.copy_, source, non_blocking=True)))
                stream.synchronize()
        return [span.milliseconds() for span in spans]

    def transfer(stop: threading.Event) -> None:
        while not stop.is_set():
            gpu_replica.prepare([True, False])()

    for name, tensors in {"to": (host, device), "from": (device, host)}.items():
        alone = time_copies(*tensors)
        with ThreadPoolExecutor(1) as thread:
            traffic = thread.submit(transfer, stop := threading.Event())
            try:
                beside = time_copies(*tensors)
            finally:
                stop.set()
            traffic.result()
        what = f"The engine's 4 KiB copy {name} the host, p99, beside {gpu_replica.name}"
        yield Measurement(what, p99(beside), "ms", "alone", p99(alone))
