"""Starts the server process: as a `Coordinator` that ends with its starter, or to be shared by engines."""

import logging

from kvferry.client.admin import Admin
from kvferry.config import Config
from kvferry.errors import AddressInUse, TimedOut
from kvferry.manager.address import parse_address
from kvferry.manager.child import Child
from kvferry.manager.deadline import Deadline
from kvferry.manager.link import Link

log = logging.getLogger(__name__)

_START_TIMEOUT = 30.0
_STOP_TIMEOUT = 300.0  # It may have a whole pool to write to disk.
_SLOWEST_RESERVATION = 100e6  # Bytes of the pool a second.


class Coordinator(Admin):
    """A coordinator in a process of its own, which ends with this one. Use it as a context manager."""

    address: str

    def __init__(self, config: Config | None = None) -> None:
        self.config = config or Config()
        super().__init__(str(parse_address(self.config.coordinator.address)), key=self.config.coordinator.key)
        self._child: Child | None = None

    @property
    def pid(self) -> int:
        if self._child is None:
            raise RuntimeError("the coordinator has not been started")
        return self._child.process.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.process.poll() is None

    def start(self) -> None:
        """Start it unless it is running. When this returns, the pool is reserved and the address answers."""
        if self.running:
            return
        self.stop()
        self._child = Child("the coordinator", "kvferry.server.main:serve_parent")
        try:
            self.address = _configure(self._child, self.config.replace({"coordinator.address": self.address}))
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        if self._child:
            self._child.process.terminate()
            self._child.stop(_STOP_TIMEOUT)

    def __enter__(self) -> "Coordinator":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def ensure_coordinator(config: Config | None = None) -> str:
    """Join the coordinator at the config's address, or start one there. Logs which, and returns the address.

    Any number of processes may race, daemons included: one starts it. A coordinator that is already there keeps its
    own config. One that is started here outlives its starter, so a restarted engine finds the cache warm. It ends on
    SIGTERM, or once nothing has been connected to it for `coordinator.linger` seconds.
    """
    config = config or Config()
    address = str(parse_address(config.coordinator.address))
    deadline, connect_timeout = Deadline(_start_timeout(config)), 0.0
    while not _answers(address, config.coordinator.key, connect_timeout):
        child = Child("the coordinator", "kvferry.server.detached:serve_detached")
        try:
            address = _configure(child, config)
        except AddressInUse:  # The other coordinator is starting, and may yet fail, or it is ending.
            if not deadline.remaining:
                raise
            connect_timeout = 1.0
        else:
            log.info("started a coordinator at %s with %s of host memory", address, config.host.size)
            return address
        finally:
            child.stop()
    log.info("joined the coordinator at %s", address)
    return address


def _answers(address: str, key: str | None, timeout: float) -> bool:
    try:
        Link(address, key, "admin", timeout).close()
    except TimedOut:
        return False
    return True


def _configure(child: Child, config: Config) -> str:
    """Returns the address, once it answers."""
    child.send(config.to_builtins())
    address: str = child.receive(str, _start_timeout(config))
    return address


def _start_timeout(config: Config) -> float:
    return _START_TIMEOUT + config.host.size / _SLOWEST_RESERVATION
