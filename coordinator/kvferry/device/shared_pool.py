"""The two files that outlive a coordinator while any process holds them: the host pool, and the record of its contents.

The record's file is sparse, so only what is written takes memory.

| Offset          | Holds                                                                           |
| --------------- | ------------------------------------------------------------------------------- |
| 0               | The class's fields. The coordinator that may write the record locks the first byte |
| 4 KiB           | The leases, which say who may still be writing pages                            |
| 1 GiB and 2 GiB | The header, twice, so that a crash while one is written leaves the other        |
| n times 16 TiB  | Table n - 1, as `core/index/record.py` describes it                             |
"""

import errno
import mmap
import os
import resource
import secrets
import struct
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager

from kvferry.device import byte_locks
from kvferry.device.host_pool import create_memory_file, create_pool
from kvferry.errors import ConfigError, Overloaded
from kvferry.manager.wire import Wire

RECORD_FORMAT = 1  # Raise it when a coordinator of an earlier release could misread the record.

_WORD = struct.Struct("<Q")
_LEASES, _MAX_LEASES = 4096, 8192
_HEADER_SIZE, _TABLE_SIZE, _FILE_SIZE = 1 << 30, 1 << 44, 1 << 62


class _Field:
    """A word at the start of the record's file."""

    def __init__(self, offset: int) -> None:
        self._offset = offset

    def __get__(self, pool: "SharedPool", _: object) -> int:
        return pool.read_word(self._offset)

    def __set__(self, pool: "SharedPool", value: int) -> None:
        pool.write_word(self._offset, value)


_open_pools: "weakref.WeakSet[SharedPool]" = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked child must keep neither the pool's memory nor its parent's locks."""
    for pool in list(_open_pools):
        pool.close()


os.register_at_fork(after_in_child=_close_inherited)


class SharedPool:
    """One process's descriptors of the two files."""

    format = _Field(0)  # This and the next stay where they are in every format.
    id = _Field(8)
    size = _Field(16)  # The part of the pool's file that is in use. The file keeps the largest size that it has had.
    reserved = _Field(24)  # How many leading bytes have their memory.
    reserved_beyond_size = _Field(32)  # Whether the pool has shrunk, and has yet to give that memory back.
    resizes = _Field(40)
    in_use = _Field(48)  # A coordinator that finds this set knows that the last one crashed.
    _header_place = _Field(56)

    def __init__(self, pool_fd: int, record_fd: int) -> None:
        """It takes the descriptors over."""
        try:
            self.fds = [os.dup(pool_fd), os.open(f"/proc/self/fd/{record_fd}", os.O_RDWR)]  # For locks of its own.
        finally:
            os.close(pool_fd)
            os.close(record_fd)
        self.pool_fd, self._record_fd = self.fds
        _open_pools.add(self)

    @classmethod
    def create(cls, size: int) -> "SharedPool":
        if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
            raise ConfigError("the pool's record is a large sparse file in memory, so it needs `ulimit -f unlimited`")
        pool = cls(create_pool(size), create_memory_file("kvferry-record"))
        os.ftruncate(pool._record_fd, _FILE_SIZE)
        pool.format, pool.id, pool.size = RECORD_FORMAT, secrets.randbits(62), size
        return pool

    @classmethod
    def receive(cls, wire: Wire, timeout: float) -> "SharedPool":
        return cls(*wire.receive_descriptors(2, timeout))

    def send(self, wire: Wire) -> None:
        """This process's own descriptor would carry its locks along, for as long as it lay unread in the socket."""
        with closing(self.duplicate()) as copy:
            wire.send_descriptors(copy.fds)

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())
        self.pool_fd = self._record_fd = -1

    def duplicate(self) -> "SharedPool":
        return SharedPool(*map(os.dup, self.fds))

    # For the coordinator

    def try_to_own(self) -> bool:
        """Become the only process that writes the record."""
        return byte_locks.try_lock(self._record_fd, 0)

    def disown(self) -> None:
        byte_locks.unlock(self._record_fd, 0)

    def resize(self, size: int) -> None:
        """The memory beyond a smaller size is still there, until it is given back through a mapping."""
        if size != self.size:
            os.ftruncate(self.pool_fd, max(size, os.fstat(self.pool_fd).st_size))
            self.reserved_beyond_size |= size < self.size
            self.reserved = min(self.reserved, size)
            self.resizes += 1
            self.size = size

    def load_header(self) -> bytes:
        place = self._header_place
        return os.pread(self._record_fd, self.read_word(place), place + _WORD.size) if place else b""

    def save_header(self, header: bytes) -> None:
        place = 2 * _HEADER_SIZE if self._header_place == _HEADER_SIZE else _HEADER_SIZE
        with mmap.mmap(self._record_fd, _WORD.size + len(header), offset=place) as memory:
            memory.write(_WORD.pack(len(header)) + header)
        self._header_place = place

    def table(self, number: int, size: int) -> memoryview:
        return memoryview(mmap.mmap(self._record_fd, size, offset=(number + 1) * _TABLE_SIZE))

    def written_parts(self, number: int, size: int) -> Iterator[slice]:
        """Reading a hole through a mapping would fill it."""
        position = start = (number + 1) * _TABLE_SIZE
        while True:
            try:
                first = os.lseek(self._record_fd, position, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return
            if first >= start + size:
                return
            position = os.lseek(self._record_fd, first, os.SEEK_HOLE)
            yield slice(first - start, min(position - start, size))

    # Leases. Each is a random word, and a lock on that word's first byte.

    @contextmanager
    def lease(self) -> Iterator[None]:
        """Hold this for as long as copies that one coordinator has ordered may be running."""
        taken = self.leases()
        for place in range(_LEASES, _LEASES + _MAX_LEASES * _WORD.size, _WORD.size):
            if place not in taken and byte_locks.try_lock(self._record_fd, place):
                if not self.read_word(place):
                    break
                byte_locks.unlock(self._record_fd, place)
        else:
            raise Overloaded(f"the pool has its limit of {_MAX_LEASES} workers")
        self.write_word(place, secrets.randbits(63) + 1)
        try:
            yield
        finally:
            self.end_lease(place)
            byte_locks.unlock(self._record_fd, place)

    def leases(self) -> dict[int, int]:
        """The word of each lease that has not been ended, by its place."""
        used = os.pread(self._record_fd, _MAX_LEASES * _WORD.size, _LEASES).rstrip(b"\0")
        words = memoryview(used + bytes(-len(used) % _WORD.size)).cast("Q")
        return {_LEASES + number * _WORD.size: word for number, word in enumerate(words) if word}

    def is_lease_held(self, place: int) -> bool:
        """False if its holder has died."""
        return byte_locks.is_locked(self._record_fd, place)

    def end_lease(self, place: int) -> None:
        self.write_word(place, 0)

    def read_word(self, offset: int) -> int:
        value: int = _WORD.unpack(os.pread(self._record_fd, _WORD.size, offset))[0]
        return value

    def write_word(self, offset: int, value: int) -> None:
        os.pwrite(self._record_fd, _WORD.pack(value), offset)
