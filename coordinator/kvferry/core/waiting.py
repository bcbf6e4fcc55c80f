"""Queues of transfers that wait for one thing."""

from collections import OrderedDict
from typing import Protocol

from kvferry.core.timers import TimerQueue


class Waiter(Protocol):
    def advance(self) -> None:
        """Try again. A waiter that can go on takes itself out of its queue."""


class WaitQueue:
    """For something that lets all its waiters go on at once, such as the end of a pause."""

    def __init__(self, timers: TimerQueue) -> None:
        self._timers = timers
        self._waiters: OrderedDict[Waiter, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiters)

    @property
    def moved_at(self) -> float:
        """When a waiter last got its turn. A waiter's timeout counts from then, if that is after it began to wait."""
        return 0.0

    def add(self, waiter: Waiter, *, first: bool = False) -> None:
        self._waiters[waiter] = None
        if first:
            self._waiters.move_to_end(waiter, last=False)

    def remove(self, waiter: Waiter, *, served: bool) -> None:
        del self._waiters[waiter]

    def wake_all(self) -> None:
        self._timers.in_steps([waiter.advance for waiter in self._waiters])


class RoomQueue:
    """The transfers that need pages of the host pool, in one line for each priority and page size.

    When pages come free, only the first of each line is woken, and the next only once that one has left. So the cost of
    a wake-up does not grow with the number of waiters.
    """

    def __init__(self, timers: TimerQueue) -> None:
        self.moved_at: dict[int, float] = {}  # By priority.
        self._timers = timers
        self._lines: dict[tuple[int, int], _Line] = {}
        self._waking = False

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def line(self, priority: int, page_size: int) -> WaitQueue:
        """The line with the lowest `priority` is served first."""
        if (priority, page_size) not in self._lines:
            self._lines[priority, page_size] = _Line(self._timers, self, priority)
        return self._lines[priority, page_size]

    def wake(self) -> None:
        if self._lines and not self._waking:
            self._waking = True
            self._timers.soon(self._serve)

    def _serve(self) -> None:
        """Each line gets an event of its own, because each waiter may search the pool for room."""
        self._waking = False
        self._lines = {name: line for name, line in self._lines.items() if line}
        self._timers.in_steps([line.wake_first for _, line in sorted(self._lines.items())])


class _Line(WaitQueue):
    def __init__(self, timers: TimerQueue, room: RoomQueue, priority: int) -> None:
        super().__init__(timers)
        self._room, self._priority = room, priority

    @property
    def moved_at(self) -> float:
        return self._room.moved_at.get(self._priority, 0.0)

    def remove(self, waiter: Waiter, *, served: bool) -> None:
        super().remove(waiter, served=served)
        if served:
            self._room.moved_at[self._priority] = self._timers.now
        self._room.wake()

    def wake_first(self) -> None:
        if self._waiters:
            next(iter(self._waiters)).advance()
