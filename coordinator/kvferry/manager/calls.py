"""The server's side of a connection: calls, and the replies that may come later.

A call that has to wait is parked, and answered by whatever makes it ready. Its connection goes on being read, so the
death of the other side is seen at once.

    request: [id, method, arguments]    an id of 0 asks for no reply
    reply:   [id, [error's class, message] or nil, value]
"""

import inspect
import logging
import math
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, get_type_hints

import msgspec

from kvferry import errors
from kvferry.manager.wire import Wire

log = logging.getLogger(__name__)

Failure = tuple[str, str]
# Subclasses come before their bases.
_CARRIED: list[type[Exception]] = [
    errors.TimedOut,
    errors.Refused,
    errors.Unavailable,
    errors.Overloaded,
    errors.AlreadyRead,
    errors.StaleHandle,
    errors.HandoffFailed,
    errors.AddressInUse,
    errors.ConfigError,
    ValueError,
]
CARRIED_ERRORS = tuple(_CARRIED)
_decode_request = msgspec.msgpack.Decoder(tuple[int, str, msgspec.Raw]).decode


def pack_error(error: Exception) -> Failure:
    return next(kind.__name__ for kind in _CARRIED if isinstance(error, kind)), str(error)


def unpack_error(failure: Failure) -> Exception:
    return next(kind for kind in _CARRIED if kind.__name__ == failure[0])(failure[1])


class Call:
    """One request. The first `reply` or `fail` answers it; any later one does nothing."""

    __slots__ = ("answered", "id", "parked", "session")

    def __init__(self, session: "Session", call_id: int) -> None:
        self.session = session
        self.id = call_id
        self.answered = False
        self.parked = False

    def park(self) -> None:
        """Answer later, not when the method returns."""
        self.parked = True

    def park_until(self, timeout: float, expire: Callable[["Call"], object]) -> None:
        """Answer later. If nothing has after `timeout` seconds, `expire(call)` must."""
        self.parked = True
        if not self.answered:
            self.session.deadlines.add(self, time.monotonic() + (timeout if timeout > 0 else 0), expire)

    def reply(self, value: object = None) -> None:
        self._answer(None, value)

    def fail(self, error: Exception) -> None:
        self._answer(pack_error(error), None)

    def _answer(self, failure: Failure | None, value: object) -> None:
        if self.answered:
            return
        self.answered = True
        self.session.deadlines.calls.pop(self, None)
        try:
            if self.id:
                self.session.wire.send((self.id, failure, value))
            elif failure:
                log.warning("refused a call that expects no reply: %s", failure[1])
        except OSError:
            self.session.wire.hang_up()


class Deadlines:
    """Of the parked calls. Most are answered in time, so they are searched only when one may be due."""

    def __init__(self) -> None:
        self.calls: dict[Call, tuple[float, Callable[[Call], object]]] = {}
        self.soonest = math.inf

    def add(self, call: Call, deadline: float, expire: Callable[[Call], object]) -> None:
        self.calls[call] = deadline, expire
        if deadline < self.soonest:
            self.soonest = deadline

    def expire(self, now: float) -> None:
        if now < self.soonest:
            return
        for call, (deadline, expire) in list(self.calls.items()):
            if deadline <= now and not call.answered:
                expire(call)
        self.soonest = min((deadline for deadline, _ in self.calls.values()), default=math.inf)


class Session:
    """What one connection holds. Each public method that takes a `call` is exposed.

    Its other annotations are the schema for its arguments, and what it returns is the reply unless it parks the call.
    """

    deadlines: Deadlines
    frame_patience = 2.0  # how long half a frame may wait for more

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.ended = False
        self._methods: dict[str, tuple[Callable[..., object], Any]] = {}
        self._silence = 0.0

    @classmethod
    def exposed(cls) -> list[str]:
        return [
            name
            for name in dir(cls)
            if name[0] != "_" and inspect.isfunction(getattr(cls, name)) and _schema(getattr(cls, name))
        ]

    def expose(self, names: Iterable[str]) -> None:
        self._methods = {name: (getattr(self, name), _schema(getattr(type(self), name))) for name in names}

    def ping(self, call: Call) -> None:
        """Shows that the coordinator is answering."""

    def leave(self, call: Call) -> None:
        self.end(orderly=True)

    def end(self, *, orderly: bool) -> None:
        if not self.ended:
            self.ended = True
            self.settle(orderly=orderly)
            self._methods = {}  # they refer back to the session, which would keep it until a collection
            for parked in [parked for parked in self.deadlines.calls if parked.session is self]:
                del self.deadlines.calls[parked]

    def settle(self, *, orderly: bool) -> None:
        """Give up all that the connection holds. `orderly` is false unless it said goodbye."""

    def answer_calls(self) -> None:
        """Read what has arrived. Raises if the connection has closed, or breaks the protocol."""
        self.wire.pull()
        self._silence = 0.0
        while not self.ended and (frame := self.wire.next_frame()) is not None:
            call_id, name, arguments = _decode_request(frame)
            call = Call(self, call_id)
            try:
                if name not in self._methods:
                    raise ValueError(f"this connection may not call {name[:100]!r}")
                method, decode = self._methods[name]
                value = method(call, *decode(arguments))
                if not call.parked:
                    call.reply(value)
            except msgspec.ValidationError as error:
                call.fail(ValueError(f"bad arguments to {name}: {error}"))
            except CARRIED_ERRORS as error:
                call.fail(error)

    def cut_short(self, elapsed: float) -> bool:
        """Whether half a frame has waited too long, now that `elapsed` more seconds have passed."""
        self._silence += elapsed
        return self.wire.in_frame and self._silence > self.frame_patience


@cache
def _schema(method: Callable[..., object]) -> Callable[[msgspec.Raw], Any] | None:
    """The decoder for an exposed method's arguments; None for anything else."""
    if method.__annotations__.get("call") is not Call:
        return None
    types = tuple(hint for argument, hint in get_type_hints(method).items() if argument not in ("call", "return"))
    return msgspec.msgpack.Decoder(tuple.__class_getitem__(types)).decode
