"""Deadlines for one tier's operations.

    running ── ends ──▶ done
       └── its deadline passes ──▶ overdue ── ends ──▶ done

While any operation is overdue the tier is unavailable. An overdue operation may still touch its pages. So may one that
the tier itself has given up, but that leaves the tier available. So does a lookup that is late only because it came in
a burst, which shows in that the tier is still ending other operations.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

from kvferry.core.tier import GAVE_UP, Counted, Tier
from kvferry.core.timers import Action, Timer, TimerQueue

IO_TIMEOUT = 5.0
LOOKUP_TIMEOUT = 0.6  # A client waits one second for a lookup.


@dataclass(slots=True, eq=False)
class _Operation:
    timeout: float
    on_end: Counted
    on_overdue: Action
    on_late_end: Action
    is_lookup: bool = False
    timer: Timer | None = None
    is_overdue: bool = False


class TierOperations:
    def __init__(self, timers: TimerQueue, tier: Tier) -> None:
        self._timers = timers
        self._tier = tier
        self._running: OrderedDict[_Operation, None] = OrderedDict()
        self._oldest_since = 0.0  # When the first of those became the first.
        self._last_end = -math.inf

    def watch(self, timeout: float, on_end: Counted, on_overdue: Action, on_late_end: Action = lambda: None) -> Counted:
        """Returns the `then` for a new operation.

        If it ends in time, `on_end` gets its count. If not, `on_overdue` is called, and `on_late_end` when it ends.
        """
        return self._start(_Operation(timeout, on_end, on_overdue, on_late_end))

    def watch_lookup(self, then: Counted) -> Counted:
        """The same for a lookup, which finds nothing if it does not end in time."""
        return self._start(_Operation(LOOKUP_TIMEOUT, then, partial(then, 0), lambda: None, is_lookup=True))

    def _start(self, operation: _Operation) -> Counted:
        if not self._running:
            self._oldest_since = self._timers.now
        self._running[operation] = None
        operation.timer = self._timers.after(operation.timeout, partial(self._expire, operation))
        return partial(self._end, operation)

    def _end(self, operation: _Operation, count: int) -> None:
        self._last_end = self._timers.now
        if operation in self._running:
            self._remove(operation)
            operation.on_overdue() if count == GAVE_UP else operation.on_end(count)
        elif count != GAVE_UP:
            self._tier.overdue -= operation.is_overdue
            operation.on_late_end()

    def _expire(self, operation: _Operation) -> None:
        left = self._oldest_since + operation.timeout - self._timers.now
        if self._tier.waits_when_busy and self._tier.available and left > 1e-6:  # It is only queued behind others.
            operation.timer = self._timers.after(left, partial(self._expire, operation))
            return
        self._remove(operation)
        if not (operation.is_lookup and self._timers.now - self._last_end < operation.timeout / 2):
            operation.is_overdue = True
            self._tier.overdue += 1
            self._tier.on_overdue()
        operation.on_overdue()

    def _remove(self, operation: _Operation) -> None:
        if operation is next(iter(self._running)):
            self._oldest_since = self._timers.now
        del self._running[operation]
        self._timers.cancel(operation.timer)
