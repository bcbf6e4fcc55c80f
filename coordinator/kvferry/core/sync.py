"""One group's barriers and locks. One that nobody holds or waits at takes no memory."""

from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from kvferry.core.requests import Request
from kvferry.core.timers import TimerQueue
from kvferry.errors import BadRequest, TimedOut, Unavailable
from kvferry.protocol.ranks import describe


class Party(Protocol):
    """Whoever waits at a barrier or takes a lock."""

    @property
    def bit(self) -> int:
        """The bit of its rank, or 0 if it is not a rank."""

    @property
    def label(self) -> str: ...


@dataclass(slots=True)
class _Barrier:
    engines: int
    waiting: dict[Request, Party] = field(default_factory=dict)

    @property
    def arrived(self) -> int:
        return sum(party.bit for party in self.waiting.values())


class Barriers:
    """Named, reusable barriers. One opens when every rank, and a given number of other members, wait at it."""

    def __init__(self, timers: TimerQueue, everyone: int) -> None:
        self._timers = timers
        self._everyone = everyone
        self._barriers: dict[str, _Barrier] = {}

    def wait(self, request: Request, party: Party, name: str, engines: int, timeout: float) -> None:
        barrier = self._barriers.setdefault(name, _Barrier(engines))
        if barrier.engines != engines:
            raise BadRequest(f"others wait at barrier {name!r} with engines={barrier.engines}, not {engines}")
        if party.bit & barrier.arrived:
            raise BadRequest(f"{party.label} already waits at barrier {name!r}")
        barrier.waiting[request] = party
        if barrier.arrived == self._everyone and len(barrier.waiting) >= self._everyone.bit_count() + engines:
            for waiting in self._barriers.pop(name).waiting:
                waiting.reply()
        request.expire_after(self._timers, timeout, partial(self._expire, name, request))

    def leave(self, party: Party, how: str) -> None:
        """Fail the waits that cannot end without this party. No barrier can open without a rank."""
        for name, barrier in list(self._barriers.items()):
            broken = party.bit or (barrier.engines and party in barrier.waiting.values())
            for request in [request for request, waiter in barrier.waiting.items() if broken or waiter is party]:
                self._fail(name, request, Unavailable(f"barrier {name!r} cannot open: {party.label} {how}"))

    def _expire(self, name: str, request: Request) -> None:
        missing = describe(self._everyone & ~self._barriers[name].arrived) or "the engine"
        self._fail(name, request, TimedOut(f"barrier {name!r} timed out waiting for {missing}"))

    def _fail(self, name: str, request: Request, error: Exception) -> None:
        del self._barriers[name].waiting[request]
        if not self._barriers[name].waiting:
            del self._barriers[name]
        request.fail(error)


class JoinBarrier:
    """The barrier at which a group's ranks meet when they join. It is open for as long as all of them are there.

    A rank counts as arrived until it leaves, and need not block meanwhile, so one thread can start several ranks.
    """

    def __init__(self, timers: TimerQueue, everyone: int, group_label: str) -> None:
        self.missing = everyone  # The mask of the ranks that have not arrived, or have left.
        self._timers = timers
        self._group_label = group_label
        self._waiting: dict[Request, Party] = {}

    def arrive(self, party: Party) -> None:
        self.missing &= ~party.bit
        if not self.missing:
            waiting, self._waiting = self._waiting, {}
            for request in waiting:
                request.reply()

    def wait(self, request: Request, party: Party, timeout: float) -> None:
        if self.missing:
            self._waiting[request] = party
            request.expire_after(self._timers, timeout, partial(self._expire, request))
        else:
            request.reply()

    def leave(self, party: Party) -> None:
        """The others go on waiting, because a rank that has left may join again."""
        self.missing |= party.bit
        for request in [request for request, waiter in self._waiting.items() if waiter is party]:
            self._expire(request)

    def _expire(self, request: Request) -> None:
        del self._waiting[request]
        request.fail(TimedOut(f"timed out waiting for a Worker as {describe(self.missing)} of {self._group_label}"))


@dataclass(slots=True)
class _Lock:
    holder: Party
    queue: dict[Request, Party] = field(default_factory=dict)


class Locks:
    """Named locks, granted in the order in which they were asked for. They are not reentrant."""

    def __init__(self, timers: TimerQueue) -> None:
        self._timers = timers
        self._locks: dict[str, _Lock] = {}

    def acquire(self, request: Request, party: Party, name: str, timeout: float) -> None:
        if name in self._locks:
            self._locks[name].queue[request] = party
            request.expire_after(self._timers, timeout, partial(self._expire, name, request))
        else:
            self._locks[name] = _Lock(party)
            request.reply()

    def release(self, party: Party, name: str) -> None:
        lock = self._locks.get(name)
        if lock is None or lock.holder is not party:
            raise BadRequest(f"{party.label} does not hold lock {name!r}")
        if lock.queue:
            request = next(iter(lock.queue))
            lock.holder = lock.queue.pop(request)
            request.reply()
        else:
            del self._locks[name]

    def leave(self, party: Party, *, orderly: bool) -> None:
        """Free the party's locks. If it died, what they guard may be half changed, so their waiters get an error."""
        for name, lock in list(self._locks.items()):
            died_holding = lock.holder is party and not orderly
            for request in [request for request, waiter in lock.queue.items() if died_holding or waiter is party]:
                del lock.queue[request]
                request.fail(Unavailable(f"{party.label} died holding lock {name!r}"))
            if lock.holder is party:
                self.release(party, name)

    def _expire(self, name: str, request: Request) -> None:
        lock = self._locks[name]
        del lock.queue[request]
        request.fail(TimedOut(f"lock {name!r} timed out: {lock.holder.label} holds it"))
