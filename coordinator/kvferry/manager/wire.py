"""Length-prefixed msgpack frames on a stream socket. No pickle ever crosses it."""

import os
import select
import socket
import struct
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import msgspec

from kvferry.units import Size

MAX_FRAME = 64 << 20
_MAX_BACKLOG = 4 * MAX_FRAME
_LENGTH = struct.Struct("!I")
_LONGEST_POLL = 3600.0
_encode = msgspec.msgpack.Encoder().encode
_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked child must not keep its parent's connections open, or the parent's death would go unnoticed."""
    for inherited in list(_open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)


class Wire:
    """One connection. Any thread may send, and sending never blocks. One thread at a time may receive.

    Every failure is an `OSError`; a closed connection is a `ConnectionError`.
    """

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _open_sockets.add(connected)
        self.socket = connected
        self.greeting_deadline = 0.0
        self._readable = select.poll()
        self._readable.register(connected, select.POLLIN)
        self._received = bytearray()
        self._receiving = threading.Lock()
        self._sending = threading.Lock()
        self._backlog: deque[memoryview] = deque()
        self._backlog_size = 0
        self._writer: threading.Thread | None = None

    def send(self, message: object) -> None:
        self.send_bytes(_encode(message))

    def send_bytes(self, body: bytes) -> None:
        if len(body) > MAX_FRAME:
            raise ValueError(f"a message of {Size(len(body))} is over the limit of {Size(MAX_FRAME)}")
        frame = _LENGTH.pack(len(body)) + body
        with self._sending:
            sent = 0
            if not self._backlog:
                try:
                    sent = self.socket.send(frame, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                except BlockingIOError:
                    sent = 0
            if sent < len(frame):
                self._send_later(memoryview(frame)[sent:])

    def receive(self, timeout: float | None, limit: int = MAX_FRAME) -> bytes | None:
        """The next frame, or None if the time runs out."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._receiving:
            while (frame := self.next_frame(limit)) is None and self._wait(deadline):
                self.pull()
            return frame

    def pull(self) -> None:
        """Read once. For a receiver that knows that something has arrived."""
        data = self.socket.recv(1 << 16)
        if not data:
            raise ConnectionResetError("the connection closed")
        self._received += data

    def next_frame(self, limit: int = MAX_FRAME) -> bytes | None:
        """The next frame, if it has all been pulled."""
        received = self._received
        if len(received) < _LENGTH.size:
            return None
        size = _LENGTH.unpack_from(received)[0]
        if size > limit:
            raise ConnectionError(f"a frame of {size} bytes is over the limit of {limit}")
        if len(received) < (end := _LENGTH.size + size):
            return None
        frame = bytes(received[_LENGTH.size : end])
        del received[:end]
        return frame

    # `multiprocessing` greets through these two. They give up at `greeting_deadline`.

    def recv_bytes(self, maxlength: int = 4096) -> bytes:
        frame = self.receive(self.greeting_deadline - time.monotonic(), maxlength)
        if frame is None:
            raise TimeoutError("the greeting timed out")
        return frame

    def recv(self) -> Any:
        return msgspec.msgpack.decode(self.recv_bytes())

    def send_descriptor(self, fd: int) -> None:
        socket.send_fds(self.socket, [b"\0"], [fd])

    def receive_descriptor(self, timeout: float) -> int:
        """Only for when nothing else can arrive first."""
        fds = socket.recv_fds(self.socket, 1, 1)[1] if self._wait(time.monotonic() + timeout) else []
        if not fds:
            raise ConnectionError("no descriptor arrived")
        os.set_inheritable(fds[0], False)
        return fds[0]

    @property
    def hung_up(self) -> bool:
        """The other side has closed, though what it sent before may still be unread."""
        return self._polls(select.POLLRDHUP)

    @property
    def in_frame(self) -> bool:
        return bool(self._received)

    @property
    def caught_up(self) -> bool:
        """All that has arrived has been taken as frames."""
        return not self._polls(select.POLLIN) and not self.in_frame

    def hang_up(self) -> None:
        """End the connection and wake its receiver, without waiting for anything."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        if self._writer:
            self._writer.join()
        with self._receiving, self._sending:  # so that no thread uses the descriptor's number after it is reused
            self.socket.close()

    def _polls(self, event: int) -> bool:
        if self.socket.fileno() < 0:
            return True
        poll = select.poll()
        poll.register(self.socket, event)
        return bool(poll.poll(0))

    def _wait(self, deadline: float | None) -> bool:
        if self.socket.fileno() < 0:
            raise ConnectionResetError("the connection closed")
        while True:
            left = _LONGEST_POLL if deadline is None else min(max(deadline - time.monotonic(), 0), _LONGEST_POLL)
            if self._readable.poll(left * 1000):
                return True
            if left < _LONGEST_POLL:
                return False

    def _send_later(self, rest: memoryview) -> None:
        if self._backlog_size > _MAX_BACKLOG:
            raise ConnectionError("the other side is not reading")
        self._backlog.append(rest)
        self._backlog_size += len(rest)
        if len(self._backlog) == 1:
            writer = threading.Thread(target=self._write_backlog, name="kvferry-writer", daemon=True)
            writer.start()
            self._writer = writer

    def _write_backlog(self) -> None:
        with suppress(OSError):  # the receiver sees the same failure, and reports it
            while True:
                self.socket.sendall(self._backlog[0], socket.MSG_NOSIGNAL)
                with self._sending:
                    self._backlog_size -= len(self._backlog.popleft())
                    if not self._backlog:
                        return
