"""A request to the core, which may be answered at once or by a later event."""

from collections.abc import Callable

from kvferry.core.timers import Action, Timer, TimerQueue

Answer = Callable[[Exception | None, object], object]


class Request:
    """The first `reply` or `fail` passes its outcome to `answer`, and any later one does nothing."""

    __slots__ = ("_answer", "_timer", "_timers", "answered", "id", "received_at")

    def __init__(self, answer: Answer, request_id: int = 0, received_at: float = 0.0) -> None:
        self.id = request_id  # It is unique among the open requests of one connection.
        self.received_at = received_at  # On the server's clock. The core only hands it back, to measure latency.
        self.answered = False
        self._answer = answer
        self._timer: Timer | None = None

    def reply(self, value: object = None) -> None:
        self._finish(None, value)

    def fail(self, error: Exception) -> None:
        self._finish(error, None)

    def expire_after(self, timers: TimerQueue, timeout: float, on_expiry: Action) -> None:
        """Call `on_expiry`, which must answer, unless something else has answered within `timeout` seconds."""
        if not self.answered:
            self._timers, self._timer = timers, timers.after(timeout, on_expiry, for_caller=True)

    def _finish(self, error: Exception | None, value: object) -> None:
        if not self.answered:
            self.answered = True
            if self._timer:
                self._timers.cancel(self._timer)
            self._answer(error, value)


class Countdown:
    """Calls `then` when every part of a job has ended. The job itself is a part, until it calls `done`."""

    def __init__(self, then: Action) -> None:
        self._then = then
        self._unfinished = 1

    def add(self) -> Action:
        """Count one more part, and return what that part calls when it ends."""
        self._unfinished += 1
        return self.done

    def done(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._then()
