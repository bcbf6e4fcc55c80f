"""Decides what becomes of a connection that has proved the key. It runs on the threads that greet."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvferry.manager.event_loop import EventLoop
from kvferry.manager.wire import Wire
from kvferry.protocol.version import PROTOCOL, Version

MAX_CONNECTIONS = 2048
STARTING = {"refused": "is starting or ending"}

_SPARE_FOR_OPERATORS = 64  # So that status and clear work when engines have taken every other connection.
_REFUSALS_SHOWN_FOR = 60.0  # Seconds. An engine that was refused keeps trying, and so stays on the list.
_MAX_REASONS = 8

Outcome = tuple[object, Callable[[socket.socket], object] | None]  # The reply, and what takes the socket over.


class Admission:
    def __init__(self, loop: EventLoop) -> None:
        self.serving = False
        # The calls by which one release stops or succeeds another, whatever their protocols. Each gets the connection.
        self.lifecycle: dict[str, Callable[[Wire], object]] = {}
        self.refused = 0
        self._loop = loop
        self._refusals: dict[str, float] = {}  # When each reason last applied.
        self._lock = threading.Lock()

    @property
    def problems(self) -> list[str]:
        with self._lock:
            return [reason for reason, at in self._refusals.items() if time.monotonic() - at < _REFUSALS_SHOWN_FOR]

    def admit(self, typeid: str, version: str, registered: tuple[Callable[..., Any], Sequence[str]] | None) -> Outcome:
        """A caller of another protocol gets this version as text, which every release can show."""
        theirs = Version.parse(version)
        if handle := self.lifecycle.get(typeid):
            return None, partial(_call_and_close, handle)
        if theirs.protocol != PROTOCOL:
            mend = "upgrade them" if theirs.protocol < PROTOCOL else "upgrade it with `kvferry serve --replace`"
            self._note(f"processes of kvferry {theirs} are refused, because the coordinator is {Version()}; {mend}")
            return str(Version()), None
        if not self.serving:
            return STARTING, None
        if registered is None:
            return {"refused": f"hosts no {typeid!r}"}, None
        if len(self._loop.connections) >= MAX_CONNECTIONS + _SPARE_FOR_OPERATORS * (typeid == "admin"):
            full = f"has its limit of {MAX_CONNECTIONS} connections; start another coordinator"
            self._note(f"processes are refused, because the coordinator {full}")
            return {"refused": full}, None
        return None, lambda connected: self._loop.post(partial(self._loop.adopt, connected, *registered))

    def note_wrong_key(self) -> None:
        self._note("processes that have another key are refused; give them this coordinator's KVFERRY_KEY")

    def _note(self, reason: str) -> None:
        with self._lock:
            self.refused += 1
            self._refusals.pop(reason, None)
            self._refusals = dict(list(self._refusals.items())[1 - _MAX_REASONS :]) | {reason: time.monotonic()}


def _call_and_close(handle: Callable[[Wire], object], connected: socket.socket) -> None:
    wire = Wire(connected)
    try:
        handle(wire)
    finally:
        wire.close()
