"""Ends a coordinator of any release, in order."""

import fcntl
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from kvferry.errors import NoCoordinator, OtherProtocol, TimedOut, Unavailable
from kvferry.manager.address import Address, SocketPath
from kvferry.manager.deadline import Deadline
from kvferry.manager.link import RETRY_INTERVAL, open_wire
from kvferry.manager.wire import Wire
from kvferry.server.liveness import has_ended, process_of


def open_lifecycle_call(address: Address, key: str | None, name: str) -> Wire:
    """On the coordinator's own host this takes the key from its file, so a new config may have another."""
    with suppress(OSError):
        return open_wire(address.local(), address.local().key_file.read_text(), name, 0)
    return open_wire(address, key, name, 0)


@contextmanager
def holding_off_restarts(address: Address, timeout: float) -> Iterator[bool]:
    """Wait out a restart or a replacement, and allow no other meanwhile. Gives whether engines would restart one."""
    try:
        file = address.local().restart_file.open("rb")
    except (FileNotFoundError, PermissionError):
        yield False
        return
    with file:
        deadline = Deadline(timeout)
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if not deadline.remaining:
                raise TimedOut(f"another process has been starting a coordinator at {address} for {timeout:g} s")
            time.sleep(RETRY_INTERVAL / 5)
        yield True


def stop_for_good(address: Address, timeout: float) -> None:
    """A coordinator that has crashed counts as stopped once the engines will not start it again."""
    with holding_off_restarts(address, timeout) as restartable:
        try:
            stop_coordinator(address, None, timeout)
        except NoCoordinator:
            if not restartable:
                raise
            address.local().restart_file.unlink(missing_ok=True)


def stop_coordinator(address: Address, key: str | None, timeout: float) -> None:
    """Returns when it has finished its writes and ended. Raises `NoCoordinator` if there is none."""
    late = TimedOut(f"the coordinator at {address} was told to stop, but has not ended in {timeout:g} s")
    try:
        wire = open_lifecycle_call(address, key, "stop")
    except NoCoordinator:
        raise NoCoordinator(f"no coordinator is running at {address}") from None
    except (OtherProtocol, TimedOut):  # Release 0.1.0 has no such call, and one that has stalled does not greet.
        process, deadline = _listening_process(address.local()), Deadline(timeout)
        with suppress(psutil.NoSuchProcess):
            process.terminate()
            process.send_signal(signal.SIGCONT)
        while not has_ended(process):
            if not deadline.remaining:
                raise late from None
            time.sleep(RETRY_INTERVAL / 5)
    else:
        with closing(wire), suppress(ConnectionError):  # The connection lasts as long as the process.
            wire.receive(timeout)
            raise late


def _listening_process(address: SocketPath) -> psutil.Process:
    """The process that listens on the socket, if it also holds the coordinator's lock file."""
    with suppress(OSError, psutil.Error), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1.0)
        probe.connect(str(address))
        process = process_of(Wire(probe))
        if process and address.lock_file.resolve() in [Path(file.path) for file in process.open_files()]:
            return process
    raise Unavailable(
        f"cannot find the coordinator's process behind {address}; run this as its user, on its host and in its "
        "container, or send it SIGTERM there"
    )
