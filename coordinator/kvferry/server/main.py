"""Runs a coordinator in this process."""

import errno
import logging
import os
import resource
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from filelock import FileLock, Timeout

from kvferry.config import Config
from kvferry.errors import AddressInUse, ConfigError
from kvferry.manager.address import Address, HostPort, SocketPath, explicit_key, parse_address, sweep_buffer_sockets
from kvferry.manager.child import Parent
from kvferry.manager.event_loop import EventLoop
from kvferry.manager.manager import Manager
from kvferry.server.clients import ClientSession
from kvferry.server.hosting import PlainMember
from kvferry.server.hub import TICK, Hub
from kvferry.server.sessions import AdminSession, OperatorSession, WorkerSession

_ROLES: dict[str, Any] = {
    "client": ClientSession,
    "worker": WorkerSession,
    "operator": OperatorSession,
    "admin": AdminSession,
}


def serve(
    config: Config, ready: Callable[[Address], object], dismissed: Callable[[float], bool] = lambda _: False
) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP, or until `dismissed(idle_time)`. For the main thread of its process."""
    switchboard = EventLoop()
    sys.setswitchinterval(0.0005)  # the tiers' threads must not keep calls waiting for the GIL
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: switchboard.interrupt())
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    address = parse_address(config.coordinator.address)
    chosen_key = explicit_key(address, config.coordinator.key)
    key = chosen_key or secrets.token_hex(32).encode()

    with ExitStack() as stack:
        if isinstance(address, HostPort):
            address = _listen(address, key, switchboard)
        local = address.local() if isinstance(address, HostPort) else address
        stack.enter_context(_owning(local, key))
        hub = Hub(config, switchboard.post)
        _watch(hub, config, switchboard, stack)
        Manager.register_role("group", PlainMember, partial(PlainMember, hub.groups))
        for role, session in _ROLES.items():
            Manager.register_role(role, session, partial(session, hub))
        hub.socket_path = str(_listen(local, key, switchboard))
        ready(address)
        while not switchboard.interrupted and not dismissed(switchboard.idle_time):
            switchboard.serve(TICK)
            hub.tick()
        switchboard.close()
        while hub.lower.writing:
            switchboard.serve(TICK / 10)
            hub.lower.tick()
        for tier in hub.lower.tiers:
            tier.close()


def serve_parent(parent: Parent) -> None:
    """The child process of a `Coordinator`."""
    logging.basicConfig(format="kvferry coordinator: %(message)s")
    serve(Config.from_builtins(parent.receive(Any)), lambda at: parent.answer(str(at)), lambda _: parent.wire.hung_up)


def _watch(hub: Hub, config: Config, switchboard: EventLoop, stack: ExitStack) -> None:
    """Their modules are imported only when they are asked for, which keeps the start quick."""
    if config.metrics.port is not None:
        from kvferry.server.endpoint import serving_metrics

        hub.metrics_url = stack.enter_context(serving_metrics(hub, config.metrics, switchboard.post))
    if config.coordinator.timeline:
        from kvferry.server.timeline import Timeline

        hub.timeline = stack.enter_context(closing(Timeline(config.coordinator.timeline)))


def _listen(address: Address, key: bytes, switchboard: EventLoop) -> Address:
    try:
        return Manager(address, key).listen(switchboard)
    except OSError as error:
        kind = AddressInUse if error.errno == errno.EADDRINUSE else ConfigError
        raise kind(f"cannot listen on {address}: {error.strerror}") from None


@contextmanager
def _owning(socket: SocketPath, key: bytes) -> Iterator[None]:
    """Be the one server of a socket path: replace what a killed one left, and leave nothing but the lock file."""
    if socket.path.exists() and not socket.path.is_socket():
        raise ConfigError(f"{socket} is not a socket; choose another coordinator.address")
    with ExitStack() as stack:
        try:
            socket.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(socket.lock_file, timeout=0, mode=0o600))
            stack.callback(sweep_buffer_sockets, socket.path.parent)
            for leftover in socket.path, socket.key_file:
                leftover.unlink(missing_ok=True)
                stack.callback(leftover.unlink, missing_ok=True)
            with open(socket.key_file, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(key)
        except Timeout:
            raise AddressInUse(f"another coordinator already serves {socket}; stop it, or choose another") from None
        except OSError as error:
            raise ConfigError(f"cannot listen on {socket}: {error}") from None
        yield
