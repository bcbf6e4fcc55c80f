"""The back end for KV tensors on an NVIDIA GPU."""

import logging
from contextlib import ExitStack, closing

from kvferry._native import Completions, ComputeFence, Copy, CudaStream, Gpu, Memory
from kvferry.device import pinning, trial
from kvferry.device.compute import followed_streams
from kvferry.device.host_pool import PoolMapping
from kvferry.device.layout import Layout
from kvferry.device.numa import confined, cpus_near
from kvferry.device.nvrtc import compile_kernel
from kvferry.device.trial import Method
from kvferry.errors import Unavailable

log = logging.getLogger(__name__)

DRIVER = "libcuda.so.1"


def cpus_near_gpu(index: int) -> set[int]:
    with closing(Gpu(DRIVER, index)) as gpu:
        return cpus_near(gpu.bus_id())


class _Stream:
    def __init__(self, native: CudaStream, method: Method, pool: pinning.PinnedPool) -> None:
        self._native, self._method, self._pool = native, method, pool

    def copy(self, copy: Copy) -> None:
        self._pool.wait_for(copy)
        self._native.copy(copy, *self._method)

    def launch(self, completions: Completions, kind: str, payload: bytes) -> None:
        self._native.launch(completions, kind, payload)

    def close(self) -> None:
        self._native.close()


class CudaBackend:
    """Raises `Unavailable` if the GPU cannot be used, or corrupts a test pattern."""

    def __init__(self, layout: Layout, memory: Memory, pool: PoolMapping) -> None:
        self._device, self._memory = layout.device, memory
        self._streams: list[CudaStream] = []
        self.staging_size = 0
        try:
            with ExitStack() as stack:
                self._gpu = stack.enter_context(closing(Gpu(DRIVER, self._device.index)))
                self.cpus = cpus_near(self._gpu.bus_id())
                with confined(self.cpus):
                    self._methods = trial.choose_methods(self._gpu, layout.fragments, self._candidates())
                    self._pool = pinning.PinnedPool(self._gpu, pool, layout.geometry.shard_size, self._close_streams)
                stack.callback(self._pool.close)
                self._stack = stack.pop_all()
        except RuntimeError as error:
            raise Unavailable(f"cannot serve from {self._device}: {error}") from error
        log.info("%s stores by %s and loads by %s", self._device, self._methods[True], self._methods[False])

    def open_stream(self, to_host: bool) -> _Stream:
        method = self._methods[to_host]
        buffer_size = trial.BUFFER_SIZE * method.staged
        try:
            self._streams.append(CudaStream(self._gpu, self._memory, pinning.PIN_SIZE, buffer_size))
        except RuntimeError as error:
            raise Unavailable(f"cannot open a stream on {self._device}: {error}; leave it more free memory") from error
        self.staging_size += 2 * buffer_size
        return _Stream(self._streams[-1], method, self._pool)

    def record_fence(self) -> ComputeFence:
        return ComputeFence(self._gpu, followed_streams(self._device.index))

    def failure(self) -> str:
        return self._gpu.failure() or "the stream is closed"

    def close(self) -> None:
        self._stack.close()

    def _candidates(self) -> list[Method]:
        staging = [False, True]
        try:
            self._gpu.load_kernel(compile_kernel(self._gpu.architecture()))
        except RuntimeError as error:
            log.warning("small fragments will be slow on %s without the gather/scatter kernel: %s", self._device, error)
            staging = [False]
        batching = [False, True] if self._gpu.can_batch() else [False]
        return [Method(staged, batched) for staged in staging for batched in batching]

    def _close_streams(self) -> None:
        for stream in self._streams:
            stream.close()
