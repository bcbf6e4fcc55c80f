"""Registers the host pool with the CUDA driver, in pieces and in the background."""

import logging
import threading
from collections import Counter
from collections.abc import Callable

from kvferry._native import Copy, Gpu
from kvferry.device.host_pool import PIECE, PoolMapping
from kvferry.units import Size

log = logging.getLogger(__name__)

# Pinning is reported to take 0.1 s a GB, and may hold up the engine's own driver calls meanwhile.
PIN_SIZE = PIECE
_RESERVATION_POLL = 0.02

# A process's workers share their mapping of the pool, and the driver refuses to pin an address twice.
_pin_counts: Counter[int] = Counter()
_pin_counts_lock = threading.Lock()


class PinnedPool:
    """Pins every piece of `pool`, starting with those that a copy is waiting for.

    The first piece is pinned at once, so that a machine which cannot pin refuses to start. If a later one fails,
    `stop_copies` is called and every piece is unpinned.
    """

    def __init__(self, gpu: Gpu, pool: PoolMapping, shard_size: int, stop_copies: Callable[[], None]) -> None:
        self._gpu, self._pool, self._shard_size, self._stop_copies = gpu, pool, shard_size, stop_copies
        self._count = -(-pool.size // PIN_SIZE)
        self._pinned: set[int] = set()
        self._wanted: set[int] = set()
        self._failure = ""
        self._changed = threading.Condition()
        self._pin(0)
        self._thread = threading.Thread(target=self._pin_rest, name="kvferry-pin", daemon=True)
        self._thread.start()

    def wait_for(self, copy: Copy) -> None:
        """Return once the pieces that `copy` touches are pinned. Raises `RuntimeError` if they never will be."""
        if len(self._pinned) == self._count:
            return
        ends = {(shard // PIN_SIZE, (shard + self._shard_size - 1) // PIN_SIZE) for shard in copy.shards}
        pieces = {piece for first, last in ends for piece in range(first, last + 1)}
        with self._changed:
            self._wanted |= pieces - self._pinned
            self._changed.wait_for(lambda: self._failure or pieces <= self._pinned)
            if self._failure:
                raise RuntimeError(self._failure)

    def wait_for_all(self, timeout: float) -> bool:
        """Whether the whole pool is pinned, after waiting for that for at most `timeout`."""
        self._thread.join(timeout)
        return len(self._pinned) == self._count

    def close(self) -> None:
        """Unpin the pool. The caller must have stopped every copy."""
        self._fail_waiters("the pool is closed")
        self._thread.join()
        self._unpin()

    def _pin_rest(self) -> None:
        try:
            for piece in range(self._count):
                while not self._failure and piece not in self._pinned:
                    with self._changed:
                        urgent = min(self._wanted, default=piece)
                        if self._pool.reserved() < min((urgent + 1) * PIN_SIZE, self._pool.size):
                            self._changed.wait(_RESERVATION_POLL)  # The coordinator has yet to reserve this piece.
                            continue
                    self._pin(urgent)
        except RuntimeError as error:
            log.error("this rank's transfers will all fail: %s", error)
            self._fail_waiters(str(error))
            self._stop_copies()
            self._unpin()

    def _pin(self, piece: int) -> None:
        address = self._pool.address + piece * PIN_SIZE
        try:
            with _pin_counts_lock:
                if not _pin_counts[address]:
                    self._gpu.pin(address, min(PIN_SIZE, self._pool.size - piece * PIN_SIZE))
                _pin_counts[address] += 1
        except RuntimeError as error:
            raise RuntimeError(
                f"cannot pin more than {Size(len(self._pinned) * PIN_SIZE)} of the host pool's "
                f"{Size(self._pool.size)}: {error}; lower host.size"
            ) from None
        with self._changed:
            self._pinned.add(piece)
            self._wanted.discard(piece)
            self._changed.notify_all()

    def _fail_waiters(self, reason: str) -> None:
        with self._changed:
            self._failure = reason
            self._changed.notify_all()

    def _unpin(self) -> None:
        while self._pinned:
            address = self._pool.address + self._pinned.pop() * PIN_SIZE
            with _pin_counts_lock:
                _pin_counts[address] -= 1
                if not _pin_counts[address]:
                    del _pin_counts[address]
                    self._gpu.unpin(address)
