"""Ranks whose connection ended without a goodbye, while they had tasks."""

import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from kvferry.manager.wire import Wire

# A worker hangs up only after its copies have stopped. So if its process is still there this long after, or cannot
# be seen at all, it was not dying with a device still at work: it had drained.
_DYING_TIME = 10.0


def process_of(wire: Wire) -> psutil.Process | None:
    """The process at the other end, as the kernel reports it; None if its pid namespace is hidden from ours.

    psutil notes when it started, so a later process with the same pid is not taken for it.
    """
    pid, _, _ = struct.unpack("3i", wire.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        return psutil.Process(pid) if pid else None
    except psutil.Error:
        return None


@dataclass(slots=True)
class Ghost:
    """Keeps a lost rank's tasks open, and so their pages out of use, until it cannot be copying."""

    process: psutil.Process | None
    hung_up_at: float | None  # None if it was the coordinator that ended the connection
    fail_tasks: Callable[[], None]

    def lay_to_rest(self, now: float) -> bool:
        if self._is_dead() or (self.hung_up_at is not None and now >= self.hung_up_at + _DYING_TIME):
            self.fail_tasks()
            return True
        return False

    def _is_dead(self) -> bool:
        if self.process is None:
            return False
        try:
            return not self.process.is_running() or self.process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
