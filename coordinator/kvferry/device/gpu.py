"""One GPU's schedulers, staging buffers and kernel, which all the workers of a process share."""

import threading
from contextlib import AbstractContextManager, ExitStack, closing

from kvferry._native import CudaScheduler, CudaStream, Gpu, Memory, PipelineSizes
from kvferry.device.methods import Method
from kvferry.device.numa import confined, cpus_near
from kvferry.device.nvrtc import compile_kernel
from kvferry.device.shared import SharedResources

DRIVER = "libcuda.so.1"

# These are for each direction. docs/cuda.md gives the reasons for them.
CHUNK_SIZE = 32 << 20
DMA_PIECE_SIZE = 8 << 20
STAGING_BUFFERS = 3


class SharedGpu:
    """Its calls raise `RuntimeError` when the driver refuses."""

    def __init__(self, stack: ExitStack, index: int) -> None:
        self.name = DRIVER, index
        self.native = stack.enter_context(closing(Gpu(DRIVER, index)))
        self.cpus = cpus_near(self.native.bus_id())
        sizes = PipelineSizes(CHUNK_SIZE, DMA_PIECE_SIZE, STAGING_BUFFERS)
        with confined(self.cpus):
            self._schedulers = {
                to_host: stack.enter_context(closing(CudaScheduler(self.native, to_host, sizes)))
                for to_host in (False, True)
            }
        self._lock = threading.Lock()
        self._has_kernel = False
        self._unclaimed_staging = 0

    def open_stream(self, memory: Memory, pin_size: int, method: Method, to_host: bool) -> CudaStream:
        """The first staged stream loads the kernel, and the first of each direction allocates the staging buffers."""
        with self._lock:
            if method.batched and not self.native.can_batch():
                raise RuntimeError("this driver or GPU cannot batch copies to pinned memory")
            if method.staged and not self._has_kernel:
                self.native.load_kernel(compile_kernel(self.native.architecture()))
                self._has_kernel = True
            stream = CudaStream(self._schedulers[to_host], memory, pin_size, *method)
            self._unclaimed_staging += stream.staging_size
            return stream

    def claim_staging(self) -> int:
        """The bytes of staging that no worker has claimed yet, so that the ledger is charged for them once."""
        with self._lock:
            size, self._unclaimed_staging = self._unclaimed_staging, 0
            return size


_gpus: SharedResources[SharedGpu] = SharedResources()


def shared_gpu(index: int) -> AbstractContextManager[SharedGpu]:
    return _gpus.use((DRIVER, index), lambda stack: SharedGpu(stack, index))


def cpus_near_gpu(index: int) -> set[int]:
    with closing(Gpu(DRIVER, index)) as gpu:
        return cpus_near(gpu.bus_id())
