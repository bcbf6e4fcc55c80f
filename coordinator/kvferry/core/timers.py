"""The core's sense of time, and its one queue of things to do later."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count

Action = Callable[[], object]

_FEW_TIMERS = 256  # A heap of this size is not worth compacting.


class Timer:
    __slots__ = ("action", "for_caller")

    def __init__(self, action: Action, for_caller: bool) -> None:
        self.for_caller = for_caller
        self.action: Action | None = action  # None once it has run or been cancelled.


class TimerQueue:
    """Runs each action as an event of its own: after a delay, or as soon as the actions before it have run.

    `now` is in seconds, and moves only when the owner calls `advance`. The server leaves out any time for which its
    process was stopped, so that it never blames a rank for its own absence.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.absence = 0.0  # In all, how long the process has been stopped.
        self._ready: deque[Action] = deque()
        self._heap: list[tuple[float, int, Timer]] = []
        self._sequence = count()
        self._cancelled = 0  # Timers that are cancelled but still in the heap.

    @property
    def real_time(self) -> float:
        """Like `now`, with the time for which the process was stopped."""
        return self.now + self.absence

    def soon(self, action: Action) -> None:
        self._ready.append(action)

    def in_steps(self, steps: Iterable[Action]) -> None:
        """Run a long job one step at a time, taking turns with everything else that is ready."""
        remaining = iter(steps)
        if step := next(remaining, None):
            self.soon(step)
            self.soon(partial(self.in_steps, remaining))

    def after(self, delay: float, action: Action, *, for_caller: bool = False) -> Timer:
        """A delay that is negative, or not a number, counts as 0. `for_caller` marks a timeout that a caller chose."""
        timer = Timer(action, for_caller)
        heapq.heappush(self._heap, (self.now + delay if delay > 0 else self.now, next(self._sequence), timer))
        return timer

    def cancel(self, timer: Timer | None) -> None:
        """Does nothing if the timer has already run."""
        if timer is None or timer.action is None:
            return
        timer.action = None
        self._cancelled += 1
        if self._cancelled > _FEW_TIMERS and 2 * self._cancelled > len(self._heap):
            self._heap = [entry for entry in self._heap if entry[2].action]
            heapq.heapify(self._heap)
            self._cancelled = 0

    def advance(self, seconds: float) -> None:
        self.now += seconds

    def note_absence(self, seconds: float) -> None:
        """The process was stopped for this long. That counts only against the timeouts that callers chose."""
        self.absence += seconds
        self._heap = [(due - seconds * timer.for_caller, sequence, timer) for due, sequence, timer in self._heap]
        heapq.heapify(self._heap)

    def time_to_next(self) -> float:
        """Seconds until `run_next` may have something to do."""
        if self._ready:
            return 0.0
        return max(self._heap[0][0] - self.now, 0.0) if self._heap else math.inf

    def run_next(self) -> bool:
        """Run one action that is due. Returns False if there is none."""
        while self._heap and self._heap[0][0] <= self.now:
            timer = heapq.heappop(self._heap)[2]
            action, timer.action = timer.action, None
            if action:
                action()
                return True
            self._cancelled -= 1
        if not self._ready:
            return False
        self._ready.popleft()()
        return True
