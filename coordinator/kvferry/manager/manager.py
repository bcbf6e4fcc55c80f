"""The `BaseManager` through which every process reaches the coordinator.

The server registers what it hosts with the standard `register`; see `server/registry.py`. A caller connects, passes the
standard HMAC greeting, and opens one of the registered types. In place of a standard proxy, which can neither time out
nor give anything up when its connection closes, the caller gets a `Link`, and the event loop serves the other end.
"""

import socket
import threading
from collections.abc import Callable
from functools import partial

from kvferry import __version__
from kvferry.errors import Refused
from kvferry.manager.event_loop import EventLoop
from kvferry.manager.stdlib import MsgspecManager, Server
from kvferry.manager.wire import Wire

MAX_CONNECTIONS = 2048
_SPARE_FOR_OPERATORS = 64  # So that status and clear work when engines have taken every other connection.


class CoordinatorManager(MsgspecManager):
    def listen(self, loop: EventLoop) -> Server:
        """Greet connections in the background, and hand each to `loop`."""
        server = self.get_server()
        server.opener = partial(self._admit, loop)
        threading.Thread(target=server.serve_forever, name="kvferry-manager", daemon=True).start()
        return server

    def open(self, typeid: str) -> Wire:
        """Connect to a new object of a registered type."""
        reply, wire = self.call_open(typeid, __version__)
        if reply == __version__:
            return wire
        wire.close()
        reason = reply["refused"] if isinstance(reply, dict) else f"is kvferry {reply} but this is {__version__}"
        raise Refused(f"the coordinator at {self._where} {reason}")

    def _admit(
        self, loop: EventLoop, typeid: str, version: str
    ) -> tuple[object, Callable[[socket.socket], object] | None]:
        """The reply is this version, which a caller of any release can read and report, or else a refusal."""
        if version != __version__:
            return __version__, None
        if (registered := self.registered(typeid)) is None:
            return {"refused": f"hosts no {typeid!r}"}, None
        if len(loop.connections) >= MAX_CONNECTIONS + _SPARE_FOR_OPERATORS * (typeid == "admin"):
            return {"refused": f"has its limit of {MAX_CONNECTIONS} connections; start another coordinator"}, None
        return __version__, lambda connected: loop.post(partial(loop.adopt, connected, *registered))
