"""Runs a coordinator in this process."""

import errno
import logging
import os
import resource
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from kvferry.config import Config
from kvferry.errors import AddressInUse, ConfigError
from kvferry.manager.address import Address, HostPort, explicit_key, parse_address
from kvferry.manager.child import Parent
from kvferry.manager.event_loop import EventLoop
from kvferry.manager.manager import CoordinatorManager
from kvferry.manager.stdlib import Server
from kvferry.server.assembly import Assembly
from kvferry.server.registry import Host, register_sessions
from kvferry.server.socket_owner import SocketOwner

log = logging.getLogger(__name__)

_TICK = 0.25


def serve(
    config: Config, ready: Callable[[Address], object], dismissed: Callable[[float], bool] = lambda _: False
) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP, or until `dismissed(seconds without a connection)` is true.

    It must run on the main thread. Raises `AddressInUse` if another coordinator has the address, or takes it over.
    """
    loop = EventLoop()
    _prepare_process(loop)
    address = parse_address(config.coordinator.address)
    key = explicit_key(address, config.coordinator.key) or secrets.token_hex(32).encode()
    displaced = False

    def check_ownership(now: float) -> None:
        nonlocal displaced
        if not displaced and not owner.still_owns(now):
            displaced = True
            loop.close()
            loop.stop()

    def tick() -> None:
        assembly.tick()
        if dismissed(0.0 if loop.idle_since is None else loop.timers.now - loop.idle_since):
            loop.stop()
        loop.timers.after(_TICK, tick)

    with ExitStack() as stack:
        if isinstance(address, HostPort):  # Binding the port first gives its number, which names the local socket.
            address = _listen(address, key, loop).listener.address
        local = address.local() if isinstance(address, HostPort) else address
        owner = stack.enter_context(closing(SocketOwner(local, key)))
        assembly = Assembly(config, loop, stack)
        register_sessions(assembly.core, Host(assembly.pool_fd, str(local), assembly.status))
        owner.listen(partial(_listen, local, key, loop))
        loop.before_requests = check_ownership
        loop.timers.after(_TICK, tick)
        ready(address)
        _run(loop, assembly)
    if displaced:
        raise AddressInUse(f"the files of {local} were deleted and another coordinator took over, so this one ends")


def serve_parent(parent: Parent) -> None:
    """The child process of a `Coordinator`."""
    logging.basicConfig(format="kvferry coordinator: %(message)s")
    serve(Config.from_builtins(parent.receive(Any)), lambda at: parent.answer(str(at)), lambda _: parent.wire.hung_up)


def _prepare_process(loop: EventLoop) -> None:
    sys.setswitchinterval(0.0005)  # The tiers' threads must not keep requests waiting for the GIL.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda *_: loop.stop())
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def _run(loop: EventLoop, assembly: Assembly) -> None:
    """Serve, and then finish the writes to the lower tiers."""
    try:
        loop.run()
        loop.close()
        while assembly.core.tiers.writing:
            loop.run_once()
    except Exception:
        # The tables may be half changed, so nothing more may be served or written. Engines see a coordinator that died.
        log.critical("the coordinator ends because of an internal error; please report it", exc_info=True)
        os._exit(os.EX_SOFTWARE)
    for tier in assembly.tiers:
        tier.close()


def _listen(address: Address, key: bytes, loop: EventLoop) -> Server:
    try:
        return CoordinatorManager(address, key).listen(loop)
    except OSError as error:
        kind = AddressInUse if error.errno == errno.EADDRINUSE else ConfigError
        raise kind(f"cannot listen on {address}: {error.strerror}") from None
