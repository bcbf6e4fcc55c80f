"""Whether the process at the other end of a connection is still there."""

import socket
import struct

import psutil

from kvferry.manager.wire import Wire


def process_of(wire: Wire) -> psutil.Process | None:
    """The process at the other end, as the kernel reports it. None if its pid namespace is hidden from this one.

    psutil notes when it started, so a later process with the same pid is not taken for it.
    """
    pid, _, _ = struct.unpack("3i", wire.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        return psutil.Process(pid) if pid > 0 else None
    except (psutil.Error, OSError):
        return None


def has_ended(process: psutil.Process) -> bool:
    """False also when it cannot be known, as when this process has run out of descriptors."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, OSError):
        return False
