"""Limits how many requests are in a pipeline."""

import threading
from collections.abc import Hashable, Iterable
from itertools import count

from kvferry.errors import Overloaded


class Gate:
    """Admits up to `capacity` requests and refuses the rest before they are queued. Any thread may use it.

    A ticket is held until its last consumer acknowledges. Control calls, such as `abort`, need no ticket. Tickets are
    never reused, so a stale one changes nothing.
    """

    def __init__(self, capacity: int = 1) -> None:
        if capacity < 1:
            raise ValueError(f"capacity must be at least 1, got {capacity}")
        self.capacity = capacity
        self._awaited: dict[int, set[Hashable]] = {}
        self._tickets = count(1)
        self._lock = threading.Lock()

    @property
    def held(self) -> int:
        return len(self._awaited)

    def admit(self, consumers: Iterable[Hashable] = (None,)) -> int:
        """A ticket, or `Overloaded`."""
        awaited = set(consumers)
        if not awaited:
            raise ValueError("a request needs at least one consumer")
        with self._lock:
            if len(self._awaited) >= self.capacity:
                raise Overloaded(f"the gate is full, with {self.capacity} requests; try again when one has finished")
            ticket = next(self._tickets)
            self._awaited[ticket] = awaited
            return ticket

    def acknowledge(self, ticket: int, consumer: Hashable = None) -> bool:
        """True if this was the last consumer, so that the ticket is now free."""
        with self._lock:
            awaited = self._awaited.get(ticket)
            if awaited is None:
                return False
            awaited.discard(consumer)
            if not awaited:
                del self._awaited[ticket]
            return not awaited

    def abort(self, ticket: int) -> bool:
        """Free a ticket whatever its consumers have said. False if it was stale."""
        with self._lock:
            return self._awaited.pop(ticket, None) is not None
