"""Locks on single bytes of a file, which the kernel frees when their holder dies, whatever its pid namespace.

A lock belongs to one opening of the file, so a descriptor that another process has passed must be opened anew first.
"""

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi4x")


def try_lock(fd: int, offset: int, *, shared: bool = False) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _request(fcntl.F_RDLCK if shared else fcntl.F_WRLCK, offset))
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(fd: int, offset: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _request(fcntl.F_UNLCK, offset))


def is_locked(fd: int, offset: int) -> bool:
    """Whether another opening of the file holds a lock on this byte."""
    kind: int = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _request(fcntl.F_WRLCK, offset)))[0]
    return kind != fcntl.F_UNLCK


def _request(kind: int, offset: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0)
