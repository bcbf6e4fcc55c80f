"""The client's side of a handoff from a prefill replica to a decode replica."""

import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from kvferry.buffers.owner import BufferOwner, is_raw
from kvferry.buffers.reader import copy_of, mapped
from kvferry.buffers.segment import BufferHandle
from kvferry.client.connection import Connection, TransferFuture
from kvferry.errors import Unavailable
from kvferry.protocol.keys import KEY_SIZE, Keys
from kvferry.protocol.replica import Replica

T = TypeVar("T")
_PRODUCER_TIMEOUT = 5.0
_MAX_PAYLOADS = 1 << 16  # The gate is the real limit.


class Handoff(msgspec.Struct, frozen=True):
    """What a decode replica needs to claim a request: small, plain data."""

    id: str
    blocks: int  # A last, partial block counts too.
    payload: BufferHandle | None = None
    encoded: bool = False  # True if the payload is neither bytes nor a tensor, and so travels as msgpack.
    host: str = ""  # In a fleet, the signed address of the producer's host.

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Handoff":
        return msgspec.json.decode(text, type=cls)


@dataclass(frozen=True)
class Ticket:
    """A request's place in the gate. `outcome` gives "delivered", or why it was not."""

    id: str
    outcome: Future[str]
    host: str = ""


class HandoffClient:
    """Makes the handoff calls of one connection, and owns their payloads. The handoffs end with the connection."""

    def __init__(self, connection: Connection, replica: Replica, buffer_size: int | str) -> None:
        self._connection, self._replica, self._buffer_size = connection, replica, buffer_size
        self._owner: BufferOwner | None = None
        self._closed = False
        self._lock = threading.Lock()

    def admit(self, ttl: float) -> Ticket:
        handoff = secrets.token_hex(16)  # Whoever knows the id can claim or abort the handoff.
        host = self._ask("admit", handoff, ttl) or ""
        return Ticket(handoff, self._connection.submit("watch", handoff, is_transfer=False), host)

    def publish(self, ticket: Ticket, keys: Keys, blocks: bytes, count: int, payload: Any) -> Future[Handoff]:
        """`count` is one more than the keys if the last block is partial. That one gets a key that nobody can guess."""
        encoded = payload is not None and not is_raw(payload)
        try:
            buffer = (
                None
                if payload is None
                else self._write(msgspec.msgpack.encode(payload) if encoded else payload, ticket)
            )
            if buffer and ticket.host:
                self._connection.transfers.notify("attach_payload", ticket.id, msgspec.msgpack.encode(buffer))
        except BaseException:
            self.abort(ticket.id)
            raise
        packed = keys.packed + secrets.token_bytes(KEY_SIZE * (count - len(keys)))
        storing = self._connection.submit(
            "publish", ticket.id, packed, keys.parent, blocks, len(keys), self._connection.now(), keys.tenant
        )
        storing.add_done_callback(lambda _: self.abort(ticket.id) if storing.exception() else None)
        return _then(storing, lambda: Handoff(ticket.id, count, buffer, encoded, ticket.host))

    def claim(self, handoff: Handoff, blocks: bytes, start: int) -> Future[Any]:
        # If the producer is on another host, this one's coordinator fetches the payload into a buffer of its own.
        fetched = self._ask("claim_from", handoff.id, handoff.host) if handoff.host else self._ask("claim", handoff.id)
        with ExitStack() as stack:
            stack.callback(self.abort, handoff.id)  # This does nothing once the handoff is delivered.
            payload = None
            if handoff.payload:
                buffer = msgspec.msgpack.decode(fetched, type=BufferHandle) if fetched else handoff.payload
                view = stack.enter_context(mapped(buffer, _PRODUCER_TIMEOUT, confirm=False))
                payload = msgspec.msgpack.decode(bytes(view)) if handoff.encoded else copy_of(view, handoff.payload)
            loading = self._connection.submit("deliver", handoff.id, start, blocks, self._connection.now())
            acknowledge = stack.pop_all().close
        loading.add_done_callback(lambda _: acknowledge())
        return _then(loading, lambda: payload)

    def abort(self, handoff: str) -> None:
        with suppress(Unavailable):  # The handoff has ended with the connection.
            self._connection.transfers.notify("abort", handoff)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._owner:
                self._owner.close()

    def _ask(self, method: str, *arguments: object) -> Any:
        if not self._connection.answering:
            raise Unavailable(f"the coordinator at {self._connection.queries.address} is not answering")
        return self._connection.ask(method, *arguments)

    def _write(self, payload: Any, ticket: Ticket) -> BufferHandle:
        with self._lock:
            address = str(self._connection.queries.address)
            if self._closed:
                raise Unavailable(f"lost the coordinator at {address}, and its handoffs with it")
            if self._owner is None:
                self._owner = BufferOwner(self._buffer_size, _MAX_PAYLOADS, coordinator=address, key=self._replica.key)
            owner, buffer = self._owner, self._owner.write(payload, ttl=float("inf"))
        ticket.outcome.add_done_callback(lambda _: owner.revoke(buffer))
        return buffer


def _then(transfer: TransferFuture, value: Callable[[], T]) -> Future[T]:
    future = TransferFuture()
    future.ask_to_stop = transfer.cancel
    transfer.add_done_callback(
        lambda _: future.set_exception(error) if (error := transfer.exception()) else future.set_result(value())
    )
    return future
