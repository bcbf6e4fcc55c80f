"""One connection between two hosts. It begins with the manager's greeting, in which each side proves the fleet's key.

It then carries one call at a time: length-prefixed msgpack frames, between which pages and payloads travel as they are.
Every wait ends when the other side has been silent for most of a second, or at the call's deadline.
"""

import os
import select
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from kvferry.manager.address import HostPort
from kvferry.manager.deadline import Deadline
from kvferry.manager.replies import decode_reply, make_reply
from kvferry.manager.stdlib import MsgspecManager
from kvferry.protocol.fleet import FLEET_VERSION
from kvferry.protocol.keys import KEY_SIZE
from kvferry.protocol.messages import MAX_KEYS

SILENCE_LIMIT = 0.7
_TICK = 0.1  # Silence is counted in ticks, so a process that was itself stopped does not blame the other side.
_LENGTH = struct.Struct("!I")
_LARGEST_REPLY = MAX_KEYS * KEY_SIZE + 4096  # The keys of a handoff.
_encode = msgspec.msgpack.Encoder().encode


class Channel:
    """Every failure is an `OSError`. Only `hang_up` may be called while another thread is using it."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(_TICK * 1e6)))
        self.socket = connected
        self.deadline = Deadline(SILENCE_LIMIT)  # Its user sets one for each call.

    @classmethod
    def open(cls, address: HostPort, key: bytes) -> "Channel":
        """Raises `multiprocessing.AuthenticationError` if the other side has another key."""
        refusal, wire = MsgspecManager(address, key).call_open(FLEET_VERSION, timeout=SILENCE_LIMIT)
        if refusal is not None:
            wire.close()
            raise ConnectionRefusedError(f"it {str(refusal)[:200]}")
        return cls(socket.socket(fileno=wire.socket.detach()))

    def send(self, message: object) -> None:
        body = _encode(message)
        self.send_bytes(memoryview(_LENGTH.pack(len(body)) + body))

    def send_reply(self, outcome: object) -> None:
        self.send(make_reply(1, outcome) if isinstance(outcome, Exception) else make_reply(1, None, outcome))

    def send_keep_alive(self) -> None:
        self.send_bytes(memoryview(_LENGTH.pack(0)))

    def send_bytes(self, data: memoryview) -> None:
        while data:
            data = data[self._patiently(self.socket.send, data, socket.MSG_NOSIGNAL) :]

    def send_from_file(self, fd: int, start: int, end: int) -> None:
        """Without a copy. The kernel may go on reading that memory after this has returned."""
        while start < end:
            start += self._patiently(os.sendfile, self.socket.fileno(), fd, start, end - start)

    def receive(self, limit: int) -> bytearray:
        """The next frame that is not a keep-alive."""
        size = 0
        while not size:
            [size] = _LENGTH.unpack(self.receive_bytes(_LENGTH.size))
        if size > limit:
            raise ConnectionError(f"a frame of {size} bytes is over the limit of {limit}")
        return self.receive_bytes(size)

    def receive_keep_alive(self) -> None:
        if any(self.receive_bytes(_LENGTH.size)):
            raise ConnectionError("it sent something out of turn")

    def receive_reply(self, returns: Any) -> Any:
        """Raises the error that the reply carries, if it has one."""
        try:
            return decode_reply(self.receive(_LARGEST_REPLY)).result(returns)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ConnectionError(f"its reply makes no sense: {error}") from None

    def receive_bytes(self, size: int) -> bytearray:
        data = bytearray(size)
        self.receive_into([memoryview(data)] if size else [])
        return data

    def receive_into(self, targets: Sequence[memoryview]) -> None:
        """Fill at most 1,024 buffers, none of which is empty."""
        rest = list(targets)
        while rest:
            size, filled = self._patiently(self._receive_some, rest), 0
            while filled < len(rest) and size >= len(rest[filled]):
                size -= len(rest[filled])
                filled += 1
            rest = rest[filled:]
            if size:
                rest[0] = rest[0][size:]

    def wait_for_input(self, timeout: float) -> bool:
        """Also true if the other side has closed."""
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(timeout * 1000))

    def hang_up(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Whatever has not been sent is dropped, so that the kernel lets go of the pool's pages."""
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def _receive_some(self, targets: Sequence[memoryview]) -> int:
        return self.socket.recvmsg_into(targets, 0, socket.MSG_WAITALL)[0]

    def _patiently(self, move: Callable[..., int], *arguments: object) -> int:
        """Call `move` until it has moved some bytes, and return how many."""
        for _ in range(round(SILENCE_LIMIT / _TICK)):
            if not self.deadline.remaining:
                raise TimeoutError(f"the call took over {self.deadline.timeout:g} s")
            try:
                moved = move(*arguments)
            except BlockingIOError:
                continue
            if not moved:
                raise ConnectionResetError("the connection closed")
            return moved
        raise TimeoutError(f"it was silent for {SILENCE_LIMIT:g} s")
