"""Polls the directory, and keeps the roster of the fleet's hosts.

    member ── stops in order, or an operator says that it is gone ──▶ left
       └── is not seen for its lease ──▶ lapsed

A clear must be confirmed by every member. It need not wait for a host that has left or lapsed, because such a host
serves nothing until it has polled again. The directory may lose the roster, so every host keeps a copy to put back.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvferry.core.fleet.ports import Directory, Registry, Update, View
from kvferry.core.timers import Action, Timer, TimerQueue
from kvferry.protocol.fleet import Member

POLL_INTERVAL = 0.25
_SHORTEST_INTERVAL = 0.02  # Between polls that have something to say, or that somebody is waiting for.
_REFRESH_INTERVAL = 60.0  # The registry is read at least this often, and whenever its version has changed.
_ABSENCE = 1.0  # Seconds between two polls of a host, from which it counts as having been away.
_CLOCK_MARGIN = 1.05  # For a host's clock that runs slower than the directory's.

Polled = Callable[[Exception | None], object]


class Poll(NamedTuple):
    number: int
    began: float  # In `TimerQueue.real_time`.
    absence: float  # `TimerQueue.absence` when it began.
    checks_hints: bool


class Membership:
    def __init__(
        self,
        timers: TimerQueue,
        directory: Directory,
        member: Member,
        before_poll: Action,
        on_poll_end: Callable[[Poll, View | Exception], object],
    ) -> None:
        self.member = member  # This host's entry.
        self.registry = Registry({}, {}, [])  # As it was last read.
        self.identity = ""  # The directory's, at the last poll that succeeded.
        self.identity_since = timers.now
        self.polls = 0  # That have begun.
        self.clears_to_write: dict[str, int] = {}
        self.check_hints = False
        self._timers, self._directory = timers, directory
        self._before_poll, self._on_poll_end = before_poll, on_poll_end
        self._members_to_write: list[Member] = []
        self._waiting: list[tuple[int, Polled]] = []  # Each waits for a poll with a higher number.
        self._version: str | None = None  # None makes the next poll read the registry.
        self._read_at = 0  # When the registry was read, on the directory's clock.
        self._next_refresh = 0.0
        self._last_success = -math.inf  # When that poll began.
        self._timer: Timer | None = None  # None while a poll is under way.
        self._hurried = self._stopped = False

    def start(self) -> None:
        self._timer = self._timers.after(0, self._poll)

    def stop(self) -> None:
        self._stopped = True

    def hurry(self) -> None:
        """Have the next poll begin soon, and read the registry."""
        if not self._hurried and self._timer:
            self._timers.cancel(self._timer)
            self._timer = self._timers.after(_SHORTEST_INTERVAL, self._poll, for_caller=True)
        self._hurried = True

    def after_next_poll(self, then: Polled) -> None:
        """Call `then` when a poll that has yet to begin has read the registry, or has failed."""
        self._waiting.append((self.polls, then))
        self.hurry()

    def dismiss(self, member: Member, then: Polled) -> None:
        """Record that another host has left, until it polls again. Call this between two of this host's polls."""
        self._members_to_write.append(replace(member, left=True))
        self.after_next_poll(then)

    def members(self) -> list[Member]:
        """The hosts that may be serving entries, this one included."""
        return [one for one in self.registry.members.values() if not one.left and self.lease_left(one) > 0]

    def shared_addresses(self) -> list[str]:
        """Those that several hosts have. The roster cannot tell such hosts apart, so it vouches for none of them."""
        return [member.address for member in self.members() if member.has_twin]

    def silence(self, member: Member) -> float:
        """Seconds for which the directory had not seen the member, when the registry was read."""
        return max(self._read_at - member.seen_at, 0) / 1e6

    def lease_left(self, member: Member) -> float:
        return member.lease * _CLOCK_MARGIN - self.silence(member)

    def farewell(self) -> Update:
        return Update([replace(self.member, left=True)], {}, True, None)

    def _poll(self) -> None:
        if self._stopped:
            return
        self._before_poll()
        self.polls += 1
        poll = Poll(self.polls, self._timers.real_time, self._timers.absence, self.check_hints)
        has_news = bool(self.clears_to_write or self._members_to_write) or poll.began > self._last_success + _ABSENCE
        version = None if self._hurried or self._timers.now >= self._next_refresh else self._version
        members = [self.member, *self._members_to_write]
        update = Update(members, self.clears_to_write, has_news, version, self.check_hints)
        self._timer, self._hurried, self.clears_to_write = None, False, {}
        self._directory.poll(update, partial(self._on_view, poll))

    def _on_view(self, poll: Poll, view: View | Exception) -> None:
        if self._stopped:
            return
        if isinstance(view, Exception):
            self._version = None
            self._members_to_write = [member for member in self._members_to_write if not member.left]
        else:
            self._version, self._last_success, self._members_to_write = view.version, poll.began, []
            if view.registry:
                self._take(view, view.registry)
        self._on_poll_end(poll, view)
        ready = [then for after, then in self._waiting if after < poll.number]
        self._waiting = self._waiting[len(ready) :]
        for then in ready:
            then(view if isinstance(view, Exception) else None)
        is_urgent = self._hurried or self.clears_to_write or self._members_to_write
        interval = _SHORTEST_INTERVAL if is_urgent and not isinstance(view, Exception) else POLL_INTERVAL
        self._timer = self._timers.after(interval, self._poll, for_caller=True)

    def _take(self, view: View, registry: Registry) -> None:
        if view.identity != self.identity:
            self.identity, self.identity_since = view.identity, self._timers.now
            for member in self.members():
                found = registry.members.get(member.address)
                if found is None or found.seen_at < view.time - _ABSENCE * 1e6:  # It may be from an old snapshot.
                    self._members_to_write.append(member)
                    registry.members[member.address] = replace(member, seen_at=view.time)
        self.registry, self._read_at = registry, view.time
        self._next_refresh = self._timers.now + _REFRESH_INTERVAL
