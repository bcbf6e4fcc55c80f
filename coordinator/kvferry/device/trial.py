"""The start-up trial: checks and times each way of copying on a GPU, on scratch memory shaped like the real blocks."""

import logging
import mmap
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from kvferry._native import Completions, Copy, CudaStream, Gpu, Memory
from kvferry.device.layout import Fragment

log = logging.getLogger(__name__)

BUFFER_SIZE = 8 << 20  # about 150 µs of a PCIe 5 link, which hides a kernel's launch
_SCRATCH_SIZE = 6 * BUFFER_SIZE  # enough for both buffers to be in use most of the time
_MAX_SPANS = 8192  # keeps the slowest method's trial short
_ALIGNMENT = 256
_TIMINGS = 3
_KERNEL_PENALTY = 1.05  # the kernel takes multiprocessors from the model, so it has to win clearly


class Method(NamedTuple):
    staged: bool  # through the kernel and the staging buffers, or straight between blocks and pool
    batched: bool  # many DMAs in one driver call

    def __str__(self) -> str:
        return f"{'staged' if self.staged else 'direct'}{' batched' if self.batched else ''} DMA"


PLAIN = Method(staged=False, batched=False)


class WrongBytes(RuntimeError):
    """A copy reported success but changed the data."""


def choose_methods(gpu: Gpu, fragments: Sequence[Fragment], methods: Sequence[Method]) -> dict[bool, Method]:
    """The fastest method for stores (True) and for loads (False). Raises `WrongBytes` if any corrupts a pattern."""
    costs: dict[bool, dict[Method, float]] = {False: {}, True: {}}
    with ExitStack() as stack:
        scratch = _Scratch(stack, gpu, fragments, any(method.staged for method in methods))
        for method in methods:
            try:
                seconds = {to_host: scratch.check_and_time(method, to_host) for to_host in costs}
            except RuntimeError as error:
                if method == PLAIN or isinstance(error, WrongBytes):
                    raise
                log.warning("doing without %s, which this driver refuses: %s", method, error)
                continue
            for to_host, cost in costs.items():
                cost[method] = seconds[to_host] * (_KERNEL_PENALTY if method.staged else 1)
    return {to_host: min(cost, key=cost.__getitem__) for to_host, cost in costs.items()}


def _scratch_layout(fragments: Sequence[Fragment]) -> tuple[list[Fragment], int]:
    """The first fragments, laid out from address 0 with their sizes and alignment, and how many blocks fit."""
    kept: list[Fragment] = []
    room, spans = _SCRATCH_SIZE // 2, _MAX_SPANS // 2
    for fragment in fragments:
        if room and spans:
            row_size = min(fragment.row_size, room)
            kept.append(fragment._replace(row_size=row_size, rows=min(fragment.rows, room // row_size, spans)))
            room, spans = room - kept[-1].size, spans - kept[-1].rows
    blocks = min(_SCRATCH_SIZE // sum(one.size for one in kept), _MAX_SPANS // sum(one.rows for one in kept))
    laid_out, end = [], 0
    for address, block_stride, row_size, rows, row_stride, _ in kept:
        # Each row of all the blocks has a region to itself, so that DMA cannot merge rows that are really apart.
        block_stride = row_size + (block_stride - row_size) % 16
        row_stride = blocks * block_stride + (row_stride - blocks * block_stride) % 16
        laid_out.append(Fragment(end + (address - end) % _ALIGNMENT, block_stride, row_size, rows, row_stride))
        end = laid_out[-1].address + rows * row_stride
    return laid_out, blocks


class _Scratch:
    """Blocks on the device, and two sets of pages for them on the host: one to load from and one to store to."""

    def __init__(self, stack: ExitStack, gpu: Gpu, fragments: Sequence[Fragment], staged: bool) -> None:
        self._gpu, self._completions = gpu, Completions()
        scratch_fragments, blocks = _scratch_layout(fragments)
        shard_size = sum(fragment.size for fragment in scratch_fragments)
        self._size = blocks * shard_size
        host = np.frombuffer(mmap.mmap(-1, 2 * self._size), np.uint8)
        self._sent, self._received = host.reshape(2, -1)
        rng = np.random.default_rng(0)
        self._sent[:] = rng.bit_generator.random_raw(self._size // 8 + 1).view(np.uint8)[: self._size]
        self._blocks = rng.permutation(blocks).astype(np.int64).tobytes()
        self._pages = (rng.permutation(blocks).astype(np.int64) * shard_size).tobytes()

        gpu.pin(host.ctypes.data, host.size)
        stack.callback(lambda: gpu.unpin(host.ctypes.data))
        last = scratch_fragments[-1]
        base = gpu.allocate(last.address + last.rows * last.row_stride)
        stack.callback(gpu.free, base)
        placed = [fragment._replace(address=base + fragment.address) for fragment in scratch_fragments]
        self._memory = Memory(placed, 1, blocks, host.ctypes.data, host.size)
        self._stream = stack.enter_context(closing(CudaStream(gpu, self._memory, host.size, BUFFER_SIZE * staged)))

    def check_and_time(self, method: Method, to_host: bool) -> float:
        """Check one direction of `method` and return its best time.

        The other direction is plain DMA, because a method that misplaces bytes both ways would hide it.
        """
        self._sent += 1  # so that nothing left by an earlier trial can pass
        self._copy(PLAIN if to_host else method, to_host=False)
        self._copy(method if to_host else PLAIN, to_host=True)
        if wrong := np.count_nonzero(self._sent != self._received):
            raise WrongBytes(
                f"{method} changed {wrong:,} of {self._size:,} bytes in a test {'store' if to_host else 'load'}, so "
                "this worker will not serve; check the GPU, its driver, and the host's IOMMU settings"
            )
        return min(self._copy(method, to_host) for _ in range(_TIMINGS))

    def _copy(self, method: Method, to_host: bool) -> float:
        self._stream.copy(Copy(self._memory, self._blocks, self._pages, self._size * to_host, to_host), *method)
        self._stream.launch(self._completions, "trial", b"")
        [(_, _, failed)] = self._completions.take()
        if failed:
            raise RuntimeError(self._gpu.failure())
        return self._stream.seconds()  # timed natively, because a busy engine holds the GIL for longer than this takes
