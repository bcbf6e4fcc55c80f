"""`Group`: a replica's task list, barriers and locks, for any payload."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

import msgspec

from kvferry.manager.link import Link
from kvferry.protocol.ranks import check_group

DEFAULT_TIMEOUT = 60.0


class Task(msgspec.Struct):
    id: int
    payload: Any


class Result(msgspec.Struct, array_like=True, frozen=True):
    id: int
    failed_mask: int  # bit r is set if rank r failed the task, or left without answering for it


class Membership:
    """A connection that has joined a group, with the group's barriers and locks. Any thread may use it."""

    def __init__(self, link: Link, *join: object) -> None:
        self._link = link
        try:
            link.call("join", *join)
        except BaseException:
            link.close(confirm=False)
            raise

    def barrier(self, name: str, engines: int = 0) -> "Barrier":
        """A reusable barrier for every rank, and for `engines` members on the engine's side."""
        return Barrier(self, name, engines)

    def lock(self, name: str, timeout: float = DEFAULT_TIMEOUT) -> "Lock":
        return Lock(self, name, timeout)

    def call(self, method: str, *arguments: object, returns: Any = Any, wait: float | None = None) -> Any:
        try:
            return self._link.call(method, *arguments, returns=returns, wait=wait)
        finally:
            if self._link.interrupted:  # a late reply might carry tasks or a lock that nobody would ever see
                self._link.wire.hang_up()

    def close(self) -> None:
        """Leave the group, which frees this member's locks and fails the tasks that it has not answered for."""
        self._link.close()


class Group(Membership):
    """One member of a replica's group: a rank if `tp_rank` is given, else the engine's side.

    Every rank gets every task exactly once, in the same order. A task has a result once every rank has answered for
    it. A payload is anything that msgspec can encode, and arrives as `payload_type`. Every call raises `Unavailable`
    if the coordinator is lost.
    """

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        dp_rank: int = 0,
        tp_size: int = 1,
        tp_rank: int | None = None,
        *,
        engine: str = "",
        payload_type: Any = Any,
        key: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        """Join, waiting up to `timeout` for a coordinator that is not up yet."""
        check_group(dp_rank, tp_size, tp_rank)
        self._fetched = tuple[int, list[payload_type]]
        super().__init__(Link(address, key, "group", timeout), (engine, dp_rank), tp_size, tp_rank)

    def put(self, payloads: Iterable[object]) -> list[int]:
        """Add tasks, all or none, and return their ids."""
        if isinstance(payloads, str | bytes):
            raise ValueError("put takes a list of payloads")
        batch = list(payloads)
        first = self.call("put", batch)
        return list(range(first, first + len(batch)))

    def results(self, timeout: float = DEFAULT_TIMEOUT) -> list[Result]:
        """The results that are ready: at least one, unless the time runs out."""
        results: list[Result] = self.call("results", timeout, returns=list[Result], wait=timeout)
        return results

    def fetch(
        self, done: Iterable[int] = (), failed: Iterable[int] = (), timeout: float = DEFAULT_TIMEOUT
    ) -> list[Task]:
        """Answer for earlier tasks, and take the next: at least one, unless the time runs out."""
        first, payloads = self.call("fetch", list(done), list(failed), timeout, returns=self._fetched, wait=timeout)
        return list(map(Task, count(first), payloads))

    def ack(self, done: Iterable[int] = (), failed: Iterable[int] = ()) -> None:
        self.call("ack", list(done), list(failed))

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class Barrier:
    member: Membership
    name: str
    engines: int

    def wait(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Raises `TimedOut` naming the ranks that are missing, or `Unavailable` naming one that has gone."""
        self.member.call("barrier", self.name, self.engines, timeout, wait=timeout)


@dataclass(frozen=True)
class Lock:
    member: Membership
    name: str
    timeout: float

    def acquire(self, timeout: float | None = None) -> None:
        """Raises `TimedOut` naming the holder, or `Unavailable` if the holder dies meanwhile."""
        timeout = self.timeout if timeout is None else timeout
        self.member.call("acquire", self.name, timeout, wait=timeout)

    def release(self) -> None:
        self.member.call("release", self.name)

    def __enter__(self) -> "Lock":
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
