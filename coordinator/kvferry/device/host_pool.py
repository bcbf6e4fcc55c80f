"""The host pool's memory: one anonymous shared file, which lives only as long as a process has it open or mapped."""

import ctypes
import fcntl
import mmap
import os
import threading
from collections.abc import Callable

PIECE = 128 << 20  # The pool is reserved, and pinned, this much at a time.

_HUGE_PAGE = 2 << 20
_FOLLOW_INTERVAL = 0.05
# These are missing from `mmap`, which also cannot choose an address.
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25
# The Pythons of uv and conda are built for old systems, so they lack these, and `os.memfd_create` too.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK = 1033, 1, 2

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def create_memory_file(name: str) -> int:
    """The descriptor of an empty file that has no path, and lies in memory."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def create_pool(size: int) -> int:
    """The descriptor of a pool that has no memory yet. It can never be truncated under a process that maps it."""
    fd = create_memory_file("kvferry-pool")
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_SEAL)
    return fd


class PoolMapping:
    """The pool in this process, aligned for huge pages."""

    def __init__(self, fd: int, size: int | None = None, reserved: Callable[[], int] | None = None) -> None:
        """Map the first `size` bytes. `reserved` says how many of them have their memory so far; by default, all."""
        self.size = os.fstat(fd).st_size if size is None else size
        self.reserved = reserved or (lambda: self.size)
        self._range = mmap.mmap(-1, self.size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._range))
        skipped = -start % _HUGE_PAGE
        self.address = start + skipped
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(self.address, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0) != self.address:
            raise OSError(ctypes.get_errno(), f"cannot map the pool: {os.strerror(ctypes.get_errno())}")
        self._range.madvise(mmap.MADV_DONTFORK)
        self._range.madvise(mmap.MADV_DONTDUMP)
        self.buffer = memoryview(self._range)[skipped : skipped + self.size]
        self._closing = threading.Event()
        self._populating: threading.Thread | None = None

    def reserve(self, fd: int, start: int, end: int) -> None:
        """Give a part of the pool its memory, so that no later write can fail. What it holds is kept.

        It uses huge pages where Linux allows it, which from 6.1 needs no setting. The pool then maps 300 times as fast.
        """
        first, stop = start + -start % _HUGE_PAGE, end - end % _HUGE_PAGE
        for offset in range(first, stop, _HUGE_PAGE):
            os.posix_fallocate(fd, offset, 1)  # The kernel collapses only around a page that exists.
        if first < stop:
            _libc.madvise(self.address + first, stop - first, _MADV_COLLAPSE)
        os.posix_fallocate(fd, start, end - start)

    def give_back(self, start: int) -> None:
        """Free the memory from `start` to the end, in every process."""
        start += -start % mmap.PAGESIZE
        if start < self.size and _libc.madvise(self.address + start, self.size - start, mmap.MADV_REMOVE):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def populate(self) -> None:
        """Fill the page tables, so that no copy waits for a fault: a piece now, and the rest in the background."""
        done = self._populate_piece(0)
        if done < self.size:
            self._populating = threading.Thread(target=self._populate_rest, args=(done,), name="kvferry-map")
            self._populating.daemon = True
            self._populating.start()

    def close(self) -> None:
        self._closing.set()
        if self._populating:
            self._populating.join()
        self.buffer.release()
        self._range.close()

    def _populate_piece(self, start: int) -> int:
        """Returns where it ended. Memory that is not reserved yet is left alone, or this process would pay for it."""
        end = max(min(start + PIECE, self.reserved(), self.size), start)
        _libc.madvise(self.address + start, end - start, _MADV_POPULATE_WRITE)
        return end

    def _populate_rest(self, done: int) -> None:
        while done < self.size and not self._closing.wait(_FOLLOW_INTERVAL if self.reserved() <= done else 0):
            done = self._populate_piece(done)
