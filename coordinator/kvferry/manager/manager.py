"""The `BaseManager` that hosts the groups.

It keeps the standard library's registry, accept loop and mutual HMAC greeting, and gives it a msgspec serializer with
deadlines. A greeted connection becomes a session on the switchboard, in place of a standard proxy, which can neither
time out nor give anything up when its connection closes.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import connection, managers
from typing import Any, cast

from kvferry import __version__
from kvferry.errors import Refused
from kvferry.manager.address import Address, HostPort
from kvferry.manager.calls import Session
from kvferry.manager.event_loop import EventLoop
from kvferry.manager.wire import Wire

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048
GREETING_TIMEOUT = 2.0
_SERIALIZER = "kvferry"
_standard: Any = managers  # the serializer table and `dispatch` are missing from its type stubs


class _Guest(Wire):
    def send(self, message: Any) -> None:
        """The standard greeting answers a stranger with a traceback."""
        super().send(("#TRACEBACK", "refused") if message[0] == "#TRACEBACK" else message)


class _Listener:
    def __init__(self, address: Address, backlog: int) -> None:
        if isinstance(address, HostPort):
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            self._socket = socket.create_server((address.host, address.port), family=family, backlog=MAX_CONNECTIONS)
            address = HostPort(address.host, self._socket.getsockname()[1])
        else:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(str(address))
            address.path.chmod(0o600)
            self._socket.listen(MAX_CONNECTIONS)
        self.address = address

    def accept(self) -> Wire:
        guest = _Guest(self._socket.accept()[0])
        guest.greeting_deadline = time.monotonic() + GREETING_TIMEOUT
        return guest


def _dial(address: Address) -> socket.socket:
    if isinstance(address, HostPort):
        return socket.create_connection((address.host, address.port), GREETING_TIMEOUT)
    with socket.socket(socket.AF_UNIX) as local:
        local.settimeout(GREETING_TIMEOUT)
        local.connect(str(address))
        return socket.socket(fileno=local.detach())


def _connect(address: Address, authkey: bytes) -> Wire:
    wire: Any = Wire(_dial(address))
    wire.greeting_deadline = time.monotonic() + GREETING_TIMEOUT
    try:
        connection.answer_challenge(wire, authkey)
        connection.deliver_challenge(wire, authkey)
    except BaseException:
        wire.close()
        raise
    return wire  # type: ignore[no-any-return]


_standard.listener_client[_SERIALIZER] = _Listener, _connect


class _Server(managers.Server):
    public = ["open"]  # noqa: RUF012
    registry: dict[str, Any]
    switchboard: EventLoop
    _greeters = threading.BoundedSemaphore(MAX_CONNECTIONS)

    def handle_request(self, conn: Any) -> None:
        if len(self.switchboard.sessions) >= MAX_CONNECTIONS or not self._greeters.acquire(blocking=False):
            log.warning("refused a connection: the limit is %d", MAX_CONNECTIONS)
            conn.close()
            return
        try:
            super().handle_request(conn)
        finally:
            self._greeters.release()

    def open(self, guest: Wire, role: str, version: str) -> None:
        """Turn the connection into a session of a registered role."""
        guest.send(("#RETURN", __version__))
        if version == __version__:
            self.switchboard.post(partial(self._seat, role, Wire(socket.socket(fileno=guest.socket.detach()))))
        raise SystemExit  # the standard server's way to finish with a connection without a further reply

    def _seat(self, role: str, wire: Wire) -> None:
        if not isinstance(role, str) or role not in self.registry:
            wire.close()
            return
        create, exposed, *_ = self.registry[role]
        session = create(wire)
        session.expose(exposed)
        self.switchboard.adopt(session)


class Manager(managers.BaseManager):
    """Both ends: `listen` in the coordinator, `open` in whatever joins it."""

    _registry: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, address: Address, key: bytes) -> None:
        super().__init__(address, key, _SERIALIZER)  # type: ignore[arg-type]
        self._where, self._key = address, key

    @classmethod
    def register_role(cls, role: str, session: type[Session], create: Callable[[Wire], Session]) -> None:
        cls.register(role, create, exposed=session.exposed(), create_method=False)

    def listen(self, switchboard: EventLoop) -> Address:
        """Greet connections in the background, for `switchboard` to serve. Returns the address, with its real port."""
        server = _Server(self._registry, self._where, self._key, _SERIALIZER)  # type: ignore[arg-type]
        server.switchboard = switchboard
        threading.Thread(target=server.serve_forever, name="kvferry-manager", daemon=True).start()
        return cast(Address, server.address)

    def open(self, role: str) -> Wire:
        wire = _connect(self._where, self._key)
        try:
            version = _standard.dispatch(wire, None, "open", (role, __version__))
            if version != __version__:
                raise Refused(f"the coordinator at {self._where} is kvferry {version} but this is {__version__}")
        except BaseException:
            wire.close()
            raise
        return wire
