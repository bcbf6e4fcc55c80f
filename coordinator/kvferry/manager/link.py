"""The caller's side of a connection to the manager."""

import os
import threading
import time
from contextlib import suppress
from functools import cache
from itertools import count
from multiprocessing import AuthenticationError
from multiprocessing.managers import RemoteError
from typing import Any, NamedTuple

import msgspec

from kvferry.errors import Refused, TimedOut, Unavailable
from kvferry.manager.address import Address, SocketPath, explicit_key, parse_address
from kvferry.manager.calls import Failure, unpack_error
from kvferry.manager.manager import Manager
from kvferry.manager.wire import Wire

PATIENCE = 10.0  # a coordinator that says nothing for this long is taken to be stalled
RETRY_INTERVAL = 0.05
_LATENESS = 2.0  # how long after a wait's own deadline its reply may come


class Reply(NamedTuple):
    id: int
    failure: Failure | None
    value: msgspec.Raw

    def result(self, returns: Any = Any) -> Any:
        if self.failure:
            raise unpack_error(self.failure)
        return _decoder(returns).decode(self.value)


_decoder = cache(msgspec.msgpack.Decoder)
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class Link:
    """A session with the coordinator. Any thread may call, and calls may overlap.

    Whichever caller is waiting reads the socket, and hands the others their replies, so there is no extra thread.
    A link never closes itself: its owner may have copies to stop first.
    """

    def __init__(self, address: str | os.PathLike[str] | None, key: str | None, role: str, timeout: float) -> None:
        """Connect, trying again until `timeout` while no coordinator is up."""
        self.address = parse_address(address)
        self.wire = _open(self.address, explicit_key(self.address, key), role, timeout)
        self.ids = count(1)
        self.interrupted = False  # some call gave up, so its effect on the coordinator is unknown
        self.lost = False
        self._replies: dict[int, Reply | None] = {}
        self._lock = threading.Lock()
        self._arrived = threading.Condition(self._lock)
        self._reading = False
        self._followers = 0

    def call(
        self, method: str, *arguments: object, returns: Any = Any, wait: float | None = None, patience: float = PATIENCE
    ) -> Any:
        """Call and wait for the reply. `wait` is the timeout among the arguments, if the method has one."""
        timeout = patience if wait is None else max(wait, 0) + _LATENESS
        call_id = next(self.ids)
        self._replies[call_id] = None
        try:
            self.send(call_id, method, *arguments)
            reply = self._await(call_id, timeout)
        finally:
            with self._lock:
                del self._replies[call_id]
        return reply.result(returns)

    def send(self, call_id: int, method: str, *arguments: object) -> None:
        """Call without waiting. With an id of 0 there is no reply; any other is for `receive`."""
        try:
            self.wire.send((call_id, method, arguments))
        except OSError as error:
            raise self._lost(error) from None

    def receive(self, timeout: float) -> Reply | None:
        """The next reply, for an owner that does its own waiting in place of `call`."""
        try:
            frame = self.wire.receive(timeout)
        except OSError as error:
            raise self._lost(error) from None
        return None if frame is None else _decode_reply(frame)

    def close(self, *, confirm: bool = True) -> None:
        """Say goodbye and hang up. With `confirm`, the coordinator has let go of everything when this returns."""
        with suppress(Unavailable):
            if confirm and not self.interrupted:
                self.call("leave", wait=0)
            else:
                self.send(0, "leave")
        self.wire.close()

    def _await(self, call_id: int, timeout: float) -> Reply:
        deadline, left = time.monotonic() + timeout, timeout
        try:
            with self._lock:
                while (reply := self._replies[call_id]) is None:
                    if left <= 0:
                        raise TimedOut(f"the coordinator at {self.address} did not answer in {timeout:g} s")
                    if self._reading:
                        self._follow(left)
                    else:
                        self._read(left)
                    left = deadline - time.monotonic()
                return reply
        except BaseException:
            self.interrupted = True
            raise

    def _follow(self, timeout: float) -> None:
        self._followers += 1
        try:
            self._arrived.wait(min(timeout, threading.TIMEOUT_MAX))
        finally:
            self._followers -= 1

    def _read(self, timeout: float) -> None:
        self._reading = True
        self._lock.release()
        try:
            reply = self.receive(timeout)
        finally:
            self._lock.acquire()
            self._reading = False
            if self._followers:
                self._arrived.notify_all()
        if reply and reply.id in self._replies:
            self._replies[reply.id] = reply

    def _lost(self, error: OSError) -> Unavailable:
        self.lost = True
        return Unavailable(f"lost the coordinator at {self.address}: {error.strerror or error}")


def _open(address: Address, key: bytes | None, role: str, timeout: float) -> Wire:
    deadline = time.monotonic() + timeout
    while True:
        used = key
        try:
            if used is None and isinstance(address, SocketPath):
                used = address.key_file.read_bytes()
            return Manager(address, used or b"").open(role)
        except PermissionError as error:
            raise Refused(f"the coordinator at {address} belongs to another user: {error}") from None
        except AuthenticationError:
            if key or not _key_has_changed(address, used):
                raise Refused(f"the coordinator at {address} has a different key") from None
        except (AssertionError, RemoteError, msgspec.DecodeError):
            raise Refused(f"{address} is not a kvferry coordinator") from None
        except OSError as error:
            if time.monotonic() >= deadline:
                raise TimedOut(
                    f"no coordinator answers at {address} ({error.strerror or error}); start one with `kvferry serve`"
                ) from None
            time.sleep(RETRY_INTERVAL)


def _key_has_changed(address: Address, used: bytes | None) -> bool:
    """A coordinator that restarts between our reading its key and connecting has a new one."""
    try:
        return isinstance(address, SocketPath) and address.key_file.read_bytes() != used
    except FileNotFoundError:
        return True
