"""The producer's side of a shared buffer: writes a payload, and keeps it until a reader is done with it."""

import hmac
import mmap
import os
import secrets
import sys
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import numpy

from kvferry.buffers.listener import Listener
from kvferry.buffers.segment import ACKNOWLEDGED, HEADER, MAGIC, BufferHandle, Segment, fill
from kvferry.errors import AlreadyRead, Overloaded, StaleHandle
from kvferry.manager.address import SocketPath
from kvferry.units import Size

SPARE_LIFETIME = 3.0
_MAX_SPARES = 32  # Each holds two descriptors.
_HANDSHAKE_TIMEOUT = 2.0
_SOCKET_CHECK_INTERVAL = 0.25  # Seconds between checks that the socket is there, while a reader may need it.
_ACKNOWLEDGEMENTS_KEPT = 1 << 14


@dataclass(slots=True)
class _Buffer:
    segment: Segment
    expires: float
    reading: bool = False


class BufferOwner:
    """Holds each payload until it is acknowledged, revoked or expired, or its reader dies. Any thread may use it.

    It never holds more than `max_bytes` of memory, headers included, nor more than `max_count` payloads. Within that
    it keeps memory for a few seconds for reuse, which is what makes it fast. With a `coordinator`'s address,
    `max_bytes` is charged to its ledger. Readers connect to a socket in `folder`, which by default is that of the
    coordinator's socket, as containers already share that one.
    """

    def __init__(
        self,
        max_bytes: int | str = "1GiB",
        max_count: int = 64,
        *,
        coordinator: str | os.PathLike[str] | None = None,
        key: str | None = None,
        folder: Path | None = None,
    ) -> None:
        self.max_bytes, self.max_count = Size.parse(max_bytes), max_count
        self._ledger_connection = None
        if coordinator is not None:
            from kvferry.buffers.charge import charge_memory  # Not at the top, because coordinators need Linux.

            self._ledger_connection = charge_memory(coordinator, key, f"buffers of pid {os.getpid()}", self.max_bytes)
            if isinstance(address := self._ledger_connection.address, SocketPath):
                folder = folder or address.path.parent
        self._secret = secrets.token_hex(16)
        self._generations = count(1)
        self._buffers: dict[int, _Buffer] = {}
        self._spare: dict[Segment, float] = {}  # Segments kept for reuse, with their expiry times, soonest first.
        self._acknowledged: OrderedDict[int, None] = OrderedDict()
        self._changed = threading.Condition()
        self._closed = False
        self._listener = Listener(folder)
        self._threads = [
            threading.Thread(target=loop, name="kvferry-buffers", daemon=True) for loop in (self._accept, self._expire)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def held_count(self) -> int:
        return len(self._buffers)

    @property
    def held_bytes(self) -> int:
        """The memory in use, including what is kept for reuse."""
        with self._changed:
            return sum(len(one.memory) for one in [*self._spare, *(held.segment for held in self._buffers.values())])

    def write(self, payload: Any, ttl: float = 60.0) -> BufferHandle:
        """Copy bytes or a tensor into a buffer. Raises `Overloaded` if that would exceed a limit.

        The buffer expires after `ttl` seconds if no reader has come by then.
        """
        data, dtype, shape = _flatten(payload)
        with self._changed:
            if self._closed:
                raise RuntimeError("the owner is closed")
            self._listener.restore()
            generation = next(self._generations)
            segment = self._find_segment(HEADER.size + len(data), generation)
            HEADER.pack_into(segment.memory, 0, MAGIC, generation, len(data))
            fill(numpy.frombuffer(segment.memory, numpy.uint8, len(data), HEADER.size), data)
            self._buffers[generation] = _Buffer(segment, time.monotonic() + ttl)
            self._changed.notify_all()
        return BufferHandle(self._listener.address, self._secret, generation, len(data), dtype, shape)

    def wait(self, handle: BufferHandle, timeout: float = 60.0) -> bool:
        """True as soon as the reader acknowledges; False if the buffer ends in another way, or the time runs out."""
        with self._changed:
            self._changed.wait_for(lambda: handle.generation not in self._buffers, timeout)
            return handle.generation in self._acknowledged

    def revoke(self, handle: BufferHandle) -> None:
        """Free the buffer, unless a reader has it: then it stays charged until that reader is done."""
        with self._changed:
            buffer = self._buffers.get(handle.generation)
            if buffer and not buffer.reading and handle.secret == self._secret:
                self._free(handle.generation, reusable=True)

    def close(self) -> None:
        """Free everything. A reader that has a view keeps it."""
        with self._changed:
            if self._closed:
                return
            self._closed = True
            for generation in list(self._buffers):
                self._free(generation, reusable=False)
            while self._spare:
                self._drop_spare()
            self._changed.notify_all()
        self._listener.close()
        if self._ledger_connection:
            self._ledger_connection.close()

    def __enter__(self) -> "BufferOwner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find_segment(self, size: int, generation: int) -> Segment:
        size += -size % mmap.PAGESIZE
        if len(self._buffers) >= self.max_count:
            raise Overloaded(f"max_count is {self.max_count}, and that many buffers are still to be acknowledged")
        room = self.max_bytes - sum(len(buffer.segment.memory) for buffer in self._buffers.values())
        if size > room:
            raise Overloaded(f"a buffer of {Size(size)} would pass max_bytes: {Size(room)} of {self.max_bytes} is left")
        for segment in self._spare:
            if size <= len(segment.memory) <= size + size // 4:
                del self._spare[segment]
                return segment
        while self._spare and (self.held_bytes + size > self.max_bytes or len(self._spare) >= self.max_count):
            self._drop_spare()
        return Segment(size, f"kvferry-{self._secret}-{generation}")

    def _free(self, generation: int, *, reusable: bool) -> None:
        segment = self._buffers.pop(generation).segment
        if reusable:
            self._spare[segment] = time.monotonic() + SPARE_LIFETIME
            if len(self._spare) > _MAX_SPARES:
                self._drop_spare()
        else:
            segment.close()
        self._changed.notify_all()

    def _drop_spare(self) -> None:
        oldest = next(iter(self._spare))
        del self._spare[oldest]
        oldest.close()

    def _expire(self) -> None:
        with self._changed:
            while not self._closed:
                now = time.monotonic()
                unread = {generation: one.expires for generation, one in self._buffers.items() if not one.reading}
                for generation in [generation for generation, expires in unread.items() if expires <= now]:
                    self._free(generation, reusable=False)
                while self._spare and next(iter(self._spare.values())) <= now:
                    self._drop_spare()
                if unread:
                    self._listener.restore()
                next_check = now + (_SOCKET_CHECK_INTERVAL if unread else 60)
                self._changed.wait(min([next_check, *unread.values(), *self._spare.values()]) - now)

    def _accept(self) -> None:
        while not self._closed:
            try:
                reader = self._listener.accept()
            except OSError:  # The socket has been made again, or the process is out of descriptors for now.
                time.sleep(0.05)
            else:
                threading.Thread(target=self._serve, args=(reader,), name="kvferry-buffer-reader", daemon=True).start()

    def _serve(self, reader: Connection) -> None:
        with reader, suppress(OSError, EOFError, msgspec.DecodeError):
            if not reader.poll(_HANDSHAKE_TIMEOUT):
                return
            secret, generation = msgspec.msgpack.decode(reader.recv_bytes(256), type=tuple[bytes, int])
            with self._changed:
                ours = hmac.compare_digest(secret, self._secret.encode())
                buffer = self._buffers.get(generation) if ours else None
                if buffer is None or buffer.reading:
                    read = buffer or (ours and generation in self._acknowledged)
                    reader.send_bytes((AlreadyRead if read else StaleHandle).__name__.encode())
                    return
                reader.send_bytes(b"")
                buffer.segment.share(reader)
                buffer.reading = True
            answer = b""
            try:
                answer = reader.recv_bytes(256)
            finally:
                self._end_read(generation, answer)
            reader.send_bytes(b"")

    def _end_read(self, generation: int, answer: bytes) -> None:
        with self._changed:
            if answer:
                self._acknowledged[generation] = None
                if len(self._acknowledged) > _ACKNOWLEDGEMENTS_KEPT:
                    self._acknowledged.popitem(last=False)
            if generation in self._buffers:
                self._free(generation, reusable=answer == ACKNOWLEDGED)


def is_raw(payload: object) -> bool:
    """Whether the payload is bytes or a tensor, which a buffer carries without encoding."""
    return isinstance(payload, bytes | bytearray | memoryview) or _is_tensor(payload)


def _is_tensor(payload: object) -> bool:
    return "torch" in sys.modules and isinstance(payload, sys.modules["torch"].Tensor)


def _flatten(payload: Any) -> tuple[Any, str | None, tuple[int, ...]]:
    """The payload's bytes as an array, and for a tensor its dtype and shape."""
    if not is_raw(payload):
        raise ValueError(f"a payload is bytes or a tensor, not {type(payload).__name__}")
    if not _is_tensor(payload):
        return numpy.frombuffer(payload, numpy.uint8), None, ()
    flat = payload.detach().cpu().resolve_conj().reshape(-1).contiguous().view(sys.modules["torch"].uint8)
    return flat.numpy(), str(payload.dtype).removeprefix("torch."), tuple(payload.shape)
