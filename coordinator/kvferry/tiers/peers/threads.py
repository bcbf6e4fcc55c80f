"""Threads for work that waits for other machines."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from kvferry.errors import Unavailable

T = TypeVar("T")
Post = Callable[[Callable[[], object]], None]


class Threads:
    """Any free thread takes the next piece of work, so a silent host holds up only the work that is for it."""

    def __init__(self, most: int, name: str, post: Post) -> None:
        self._executor = ThreadPoolExecutor(most, f"kvferry-{name}")
        self._executor.submit(int)  # With one thread running, work is done even if no other can be started.
        self._post = post
        self.closed = False

    def run(self, work: Callable[[], T], then: Callable[[T | Exception], object]) -> None:
        """Call `then` on the core's thread, with the result of `work` or its exception."""
        if self.closed:
            self._do(work, then)
            return
        with suppress(RuntimeError):  # A further thread could not be started. The work is queued all the same.
            self._executor.submit(self._do, work, then)

    def drain(self) -> None:
        """Close, once the work that has been queued is done."""
        self._executor.shutdown()
        self.closed = True

    def close(self, *, wait: bool) -> None:
        self.closed = True
        self._executor.shutdown(wait)

    def _do(self, work: Callable[[], T], then: Callable[[T | Exception], object]) -> None:
        outcome: T | Exception
        try:
            outcome = Unavailable("this coordinator is stopping") if self.closed else work()
        except Exception as error:
            outcome = error
        self._post(partial(then, outcome))
