"""The server's side of one connection: it turns frames into calls of the connection's session, and answers into frames.

A call that has to wait does not block. The core keeps its `Request`, and a later event answers it. The connection goes
on being read meanwhile, so the death of the other side is seen at once.
"""

import inspect
import logging
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Protocol, get_type_hints, runtime_checkable

import msgspec

from kvferry.core.requests import Request
from kvferry.errors import BadRequest, Overloaded
from kvferry.manager.replies import CARRIED_ERRORS, make_reply
from kvferry.manager.wire import PolledWire

log = logging.getLogger(__name__)

_decode_request = msgspec.msgpack.Decoder(tuple[int, str, msgspec.Raw]).decode
_DECODING_ERRORS = msgspec.DecodeError, UnicodeDecodeError, RecursionError


class Session(Protocol):
    """An object that the manager hosts for one connection.

    An exposed method takes a `Request`, which it must answer now or later. The annotations of its other parameters
    are the schema for the call's arguments. A caller may leave out those that have defaults.
    """

    def close(self, *, orderly: bool) -> None:
        """Give up all that the connection holds. `orderly` is False unless the other side said goodbye."""


@runtime_checkable
class WatchedSession(Session, Protocol):
    """A session that needs to know when the other side has closed, even after the server has ended the session."""

    def on_hang_up(self) -> None: ...


class ProtocolViolation(Exception):
    """The other side sent something that is not a request, so its connection must end."""


class Connection:
    def __init__(self, wire: PolledWire, session: Session, exposed: Iterable[str], on_broken: Callable[[], object]):
        """`on_broken` is called, in the middle of some event, when an answer cannot be sent."""
        self.wire = wire
        self.session = session
        self.ended = False
        self._on_broken = on_broken
        self._methods = {name: (getattr(session, name), _schema(getattr(type(session), name))) for name in exposed}
        self._methods |= {name: (getattr(self, name), _schema(getattr(Connection, name))) for name in ("ping", "leave")}

    def ping(self, request: Request) -> None:
        """Shows that the coordinator is answering."""
        request.reply()

    def leave(self, request: Request) -> None:
        self.end(orderly=True)
        self._send(request.id, None, None)  # An ended connection sends no other answer.

    def end(self, *, orderly: bool) -> None:
        if not self.ended:
            self.ended = True
            self._methods = {}
            self.session.close(orderly=orderly)

    def handle_next(self, now: float, *, hung_up: bool = False) -> bool:
        """Handle one request that has been pulled. Returns False if there is none.

        If the other side has `hung_up`, a request that is only made for its answer is skipped. Nobody would get that.
        """
        try:
            if self.ended or (frame := self.wire.next_frame()) is None:
                return False
            request_id, name, arguments = _decode_request(frame)
        except (*_DECODING_ERRORS, ConnectionError) as error:
            raise ProtocolViolation(str(error)) from None
        if not (hung_up and request_id and name != "leave"):
            request = Request(partial(self._answer, request_id), request_id, now)
            try:
                method, values = self._decode_call(name, arguments)
                method(request, *values)
            except CARRIED_ERRORS as error:
                request.fail(error)
        return True

    def _decode_call(self, name: str, arguments: msgspec.Raw) -> tuple[Callable[..., None], tuple[Any, ...]]:
        if name not in self._methods:
            raise BadRequest(f"this connection may not call {name[:100]!r}")
        method, decode = self._methods[name]
        try:
            return method, decode(arguments)
        except _DECODING_ERRORS as error:
            raise BadRequest(f"bad arguments to {name}: {error}") from None

    def _answer(self, request_id: int, error: Exception | None, value: object) -> None:
        if not self.ended:
            self._send(request_id, error, value)

    def _send(self, request_id: int, error: Exception | None, value: object) -> None:
        if not request_id:
            if error:
                log.warning("refused a call that expects no reply: %s", error)
            return
        try:
            self.wire.send(make_reply(request_id, error, value))
        except OSError:
            self._on_broken()
        except ValueError as too_large:
            self._send(request_id, Overloaded(f"cannot send the reply: {too_large}"), None)


@cache
def _schema(method: Callable[..., None]) -> Callable[[msgspec.Raw], tuple[Any, ...]]:
    parameters = inspect.signature(method).parameters
    fields = [
        (name, hint) if parameters[name].default is inspect.Parameter.empty else (name, hint, parameters[name].default)
        for name, hint in get_type_hints(method, include_extras=True).items()
        if name not in ("request", "return")
    ]
    arguments = msgspec.defstruct("Arguments", fields, array_like=True, forbid_unknown_fields=True, gc=False)
    decode = msgspec.msgpack.Decoder(arguments).decode
    return lambda raw: msgspec.structs.astuple(decode(raw))
