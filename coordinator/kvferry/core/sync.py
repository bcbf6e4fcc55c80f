"""One group's named barriers and locks. One that nobody holds or waits at takes no memory."""

from dataclasses import dataclass, field
from typing import Protocol

from kvferry.errors import TimedOut, Unavailable
from kvferry.manager.calls import Call
from kvferry.protocol.ranks import describe


class Party(Protocol):
    """A member of a group."""

    @property
    def bit(self) -> int:
        """Its rank's bit; 0 on the engine's side."""

    @property
    def label(self) -> str: ...


@dataclass(slots=True)
class _Barrier:
    engines: int
    seats: dict[Call, Party] = field(default_factory=dict)

    @property
    def arrived(self) -> int:
        return sum(party.bit for party in self.seats.values())


class Barriers:
    """A barrier opens when every rank, and a given number of members on the engine's side, wait at it."""

    def __init__(self, everyone: int) -> None:
        self._everyone = everyone
        self._barriers: dict[str, _Barrier] = {}

    def arrive(self, name: str, engines: int, party: Party, call: Call) -> None:
        barrier = self._barriers.setdefault(name, _Barrier(engines))
        if barrier.engines != engines:
            raise ValueError(f"others wait at barrier {name!r} with engines={barrier.engines}, not {engines}")
        if party.bit & barrier.arrived:
            raise ValueError(f"{party.label} already waits at barrier {name!r}")
        barrier.seats[call] = party
        if barrier.arrived == self._everyone and len(barrier.seats) >= self._everyone.bit_count() + engines:
            for waiting in self._barriers.pop(name).seats:
                waiting.reply()

    def expire(self, name: str, call: Call) -> None:
        missing = describe(self._everyone & ~self._barriers[name].arrived) or "the engine"
        call.fail(TimedOut(f"barrier {name!r} timed out waiting for {missing}"))
        self._unseat(name, call)

    def leave(self, party: Party, how: str) -> None:
        """No barrier can open without a rank, so one's leaving fails them all."""
        for name, barrier in list(self._barriers.items()):
            broken = party.bit or (barrier.engines and party in barrier.seats.values())
            for call in [call for call, seated in barrier.seats.items() if broken or seated is party]:
                call.fail(Unavailable(f"barrier {name!r} cannot open: {party.label} {how}"))
                self._unseat(name, call)

    def _unseat(self, name: str, call: Call) -> None:
        del self._barriers[name].seats[call]
        if not self._barriers[name].seats:
            del self._barriers[name]


@dataclass(slots=True)
class _Lock:
    holder: Party
    queue: dict[Call, Party] = field(default_factory=dict)


class Locks:
    """First come, first served; not reentrant."""

    def __init__(self) -> None:
        self._locks: dict[str, _Lock] = {}

    def acquire(self, name: str, party: Party, call: Call) -> None:
        if name in self._locks:
            self._locks[name].queue[call] = party
        else:
            self._locks[name] = _Lock(party)
            call.reply()

    def release(self, name: str, party: Party) -> None:
        lock = self._locks.get(name)
        if lock is None or lock.holder is not party:
            raise ValueError(f"{party.label} does not hold lock {name!r}")
        if lock.queue:
            call = next(iter(lock.queue))
            lock.holder = lock.queue.pop(call)
            call.reply()
        else:
            del self._locks[name]

    def expire(self, name: str, call: Call) -> None:
        lock = self._locks[name]
        del lock.queue[call]
        call.fail(TimedOut(f"lock {name!r} timed out: {lock.holder.label} holds it"))

    def leave(self, party: Party, *, orderly: bool) -> None:
        """Free its locks. If it died, what they guard may be half changed, so those who were waiting are told."""
        for name, lock in list(self._locks.items()):
            lock.queue = {call: waiting for call, waiting in lock.queue.items() if waiting is not party}
            if lock.holder is party:
                while lock.queue and not orderly:
                    lock.queue.popitem()[0].fail(Unavailable(f"{party.label} died holding lock {name!r}"))
                self.release(name, party)
