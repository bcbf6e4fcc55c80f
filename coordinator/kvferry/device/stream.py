"""The contract of a back end."""

from typing import Protocol

from kvferry._native import Completions, ComputeFence, Copy


class Stream(Protocol):
    """A queue of work. `copy` and `launch` do not wait for it. One thread uses it at a time."""

    def copy(self, copy: Copy, /) -> None:
        """Move the blocks, after `copy.after`, but perhaps beside earlier copies. It may first wait for the pool."""

    def launch(self, completions: Completions, kind: str, payload: bytes, /) -> None:
        """Add one completion behind the stream's earlier work, without the GIL, marked failed if that work failed.

        If this raises, nothing was added and the earlier work no longer touches memory.
        """

    def close(self) -> None:
        """Wait for the work given so far, and refuse any more."""


class Backend(Protocol):
    """Moves bytes between one rank's device and its mapping of the host pool."""

    cpus: set[int]  # The CPUs near the device, on which its threads should run.
    staging_size: int  # The bytes of device memory that were allocated for these streams' staging.

    def open_stream(self, to_host: bool) -> Stream:
        """A stream for stores, or for loads. Streams run at the same time."""

    def record_fence(self) -> ComputeFence | None:
        """A fence behind the work that the engine has given the device so far. None on a CPU, which has no queue."""

    def wait_until_pinned(self, timeout: float) -> bool:
        """Whether the whole pool is pinned, after waiting for that for at most `timeout`. A CPU pins nothing."""

    def failure(self) -> str:
        """Why a completion was last marked failed."""

    def close(self) -> None:
        """Unpin the pool and free the device's resources. The caller has closed every stream."""
