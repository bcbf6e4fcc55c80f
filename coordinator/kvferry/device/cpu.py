"""The back end for KV tensors in main memory."""

import os

from kvferry._native import CopyThreadPool, CpuStream, instruction_sets

_MAX_COPY_THREADS = 8  # About this many threads saturate the memory bandwidth of one socket.


class CpuBackend:
    def __init__(self) -> None:
        self.cpus, self.staging_size = os.sched_getaffinity(0), 0
        threads = min(len(self.cpus), _MAX_COPY_THREADS)
        self._copy_threads = CopyThreadPool(threads - 1, instruction_sets()[0])  # A stream's own thread also copies.

    def open_stream(self, to_host: bool) -> CpuStream:
        return CpuStream(self._copy_threads)

    def record_fence(self) -> None:
        return None

    def wait_until_pinned(self, timeout: float) -> bool:
        return True

    def failure(self) -> str:
        return "the stream is closed"

    def close(self) -> None:
        del self._copy_threads
