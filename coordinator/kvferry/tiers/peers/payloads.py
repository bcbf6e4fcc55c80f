"""Carries a handoff's payload between hosts.

The producer's coordinator is the one reader of the producer's buffer, and streams it. The consumer's coordinator writes
it into a buffer of its own, which the consumer then reads exactly as it would read the producer's.
"""

import threading
from contextlib import ExitStack
from pathlib import Path

import msgspec

from kvferry.buffers.owner import BufferOwner
from kvferry.buffers.reader import mapped
from kvferry.buffers.segment import BufferHandle
from kvferry.errors import AlreadyRead, DamagedBuffer, HandoffFailed, Overloaded, StaleHandle, TimedOut
from kvferry.tiers.base import checksum
from kvferry.tiers.peers.channel import SILENCE_LIMIT, Channel
from kvferry.units import Size

PAYLOAD_TIMEOUT = 7.0  # A client waits a little longer than this for its claim.
MAX_BYTES = Size(1 << 30)  # For all payloads that have arrived, or are arriving, and have yet to be read.
_MAX_COUNT = 1 << 12


class Payloads:
    """Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        """`folder` is that of the coordinator's socket, which its clients can reach."""
        self._folder = folder
        self._owner: BufferOwner | None = None
        self._arriving = 0  # Bytes.
        self._lock = threading.Lock()

    def send(self, channel: Channel, encoded_handle: bytes) -> None:
        with ExitStack() as stack:
            try:
                handle = msgspec.msgpack.decode(encoded_handle, type=BufferHandle)
                view = stack.enter_context(mapped(handle, SILENCE_LIMIT - 0.2, confirm=False))
            except (AlreadyRead, StaleHandle, DamagedBuffer, TimedOut, msgspec.DecodeError) as error:
                channel.send_reply(HandoffFailed(f"cannot read the payload from its producer: {error}"))
                return
            channel.send_reply((len(view), checksum(b"payload", view)))
            channel.send_bytes(view)

    def receive(self, channel: Channel) -> bytes:
        """Returns the encoded handle of the new buffer."""
        size, expected = channel.receive_reply(tuple[int, int])
        with self._lock:
            owner = self._owner = self._owner or BufferOwner(MAX_BYTES, _MAX_COUNT, folder=self._folder)
            if not 0 <= size <= MAX_BYTES - self._arriving:
                raise Overloaded(
                    f"a payload of {Size(size)} does not fit in the {MAX_BYTES} for those from other hosts"
                )
            self._arriving += size
        try:
            payload = channel.receive_bytes(size)
            if checksum(b"payload", memoryview(payload)) != expected:
                raise HandoffFailed("the payload failed its checksum")
            return msgspec.msgpack.encode(owner.write(payload))
        finally:
            with self._lock:
                self._arriving -= size

    def drop(self, encoded_handle: bytes) -> None:
        if encoded_handle and self._owner:
            self._owner.revoke(msgspec.msgpack.decode(encoded_handle, type=BufferHandle))

    def close(self) -> None:
        if self._owner:
            self._owner.close()
