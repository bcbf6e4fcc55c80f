"""The one way in which code outside the core keeps track of a timeout."""

import threading
import time


class Deadline:
    __slots__ = ("_end", "timeout")

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._end = time.monotonic() + timeout

    @property
    def remaining(self) -> float:
        """Seconds that are left. It is 0 once the deadline has passed, and never more than a lock can wait for."""
        left = self._end - time.monotonic()
        return min(left, threading.TIMEOUT_MAX) if left > 0 else 0.0
