"""Resources that the workers of one process open once and share."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedResources(Generic[T]):
    """Opens a resource for its first user, and closes it after its last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Hashable, tuple[T, ExitStack]] = {}
        self._users: Counter[Hashable] = Counter()

    @contextmanager
    def use(self, name: Hashable, open_resource: Callable[[ExitStack], T]) -> Iterator[T]:
        """`open_resource` puts whatever has to be closed on the stack that it is given."""
        key = os.getpid(), name  # A forked child inherits this table, but cannot use what is in it.
        with self._lock:
            if key not in self._open:
                with ExitStack() as stack:
                    self._open[key] = open_resource(stack), stack.pop_all()
            self._users[key] += 1
        try:
            yield self._open[key][0]
        finally:
            with self._lock:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self._open.pop(key)[1].close()
