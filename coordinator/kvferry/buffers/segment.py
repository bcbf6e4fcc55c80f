"""A buffer's memory and header, the handle that names it, and the connection to its owner."""

import mmap
import os
import socket
import struct
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

import msgspec
import numpy

from kvferry.errors import Overloaded
from kvferry.units import Size

MAGIC = b"kvferry1"
HEADER = struct.Struct("<8sQQ40x")  # magic, generation, payload length; padded so that tensors are aligned
ACKNOWLEDGED, STILL_MAPPED = b"done", b"done, but still mapped"
_BYTES_PER_THREAD = 8 << 20
_ZEROS = bytes(1 << 20)


class BufferHandle(msgspec.Struct, frozen=True):
    """Names one buffer, and can be sent to another process. Whoever has it can read the payload, once."""

    address: str
    secret: str
    generation: int
    length: int
    dtype: str | None = None  # with `shape`, for a tensor
    shape: tuple[int, ...] = ()


def fill(target: Any, source: Any) -> None:
    """Copy bytes. A large copy uses several threads, because most of its time goes to page faults."""
    pair = numpy.frombuffer(target, numpy.uint8), numpy.frombuffer(source, numpy.uint8)
    thread_count = min(len(pair[0]) // _BYTES_PER_THREAD, os.cpu_count() or 1)
    if thread_count < 2:
        numpy.copyto(*pair)
        return
    with ThreadPoolExecutor(thread_count) as threads:
        list(threads.map(numpy.copyto, *(numpy.array_split(side, thread_count) for side in pair)))


def connect(address: str, timeout: float) -> Connection:
    """Reach an owner. Raises `BlockingIOError` if it has stalled for so long that its backlog is full."""
    if sys.platform == "win32":
        return Client(address)  # which has a deadline of its own
    with socket.socket(socket.AF_UNIX) as owner:
        owner.setblocking(True)
        owner.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(min(timeout, 1e9)) + 1, 0))
        owner.connect(address)
        return Connection(owner.detach())


class Segment:
    """Shared memory that ends with the last process that has it, so a kill leaks nothing.

    That is Windows' rule for a named mapping. Elsewhere it is a file without a name, and readers get its descriptor.
    """

    if sys.platform == "win32":

        def __init__(self, size: int, name: str) -> None:
            self.name = name  # unique: opening a name that exists would give the old mapping, at its old size
            self.memory = mmap.mmap(-1, size, name)

        def share(self, reader: Connection) -> None:
            reader.send_bytes(msgspec.msgpack.encode((len(self.memory), self.name)))

        @staticmethod
        def receive(owner: Connection) -> mmap.mmap:
            return mmap.mmap(-1, *msgspec.msgpack.decode(owner.recv_bytes()))

        def close(self) -> None:
            self.memory.close()

    else:

        def __init__(self, size: int, name: str) -> None:
            folder = "/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir()
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            try:
                for start in range(0, size, len(_ZEROS)):  # Now a full disk is an error here, not SIGBUS later.
                    self._file.write(_ZEROS[: size - start])
                self._file.flush()
            except OSError as error:
                self._file.raw.close()
                raise Overloaded(f"{folder} has no room for a buffer of {Size(size)}: {error.strerror}") from None
            self.memory = mmap.mmap(self._file.fileno(), size)

        def share(self, reader: Connection) -> None:
            send_handle(reader, self._file.fileno(), 0)

        @staticmethod
        def receive(owner: Connection) -> mmap.mmap:
            fd = recv_handle(owner)
            try:
                return mmap.mmap(fd, 0)
            finally:
                os.close(fd)

        def close(self) -> None:
            self.memory.close()
            self._file.close()
