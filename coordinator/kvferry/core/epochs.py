"""Epochs, which tell the transfers that were submitted before some moment from those that were submitted after it.

A transfer can sit in a socket, or in a stopped process, for any length of time, so its arrival proves nothing. The core
therefore announces a new epoch to the replica's clients, and each confirms it on the connection that carries its
transfers. That connection keeps its order, so whatever arrives before the confirmation belongs to the old epoch.

A clear, a rank's `drain` and a rank's joining each begin an epoch, and then refuse what is older.
"""

from functools import partial

from kvferry.core.requests import Request
from kvferry.core.timers import Action, TimerQueue
from kvferry.errors import BadRequest
from kvferry.protocol.messages import EPOCH_TIMEOUT


class Epochs:
    """One replica's epoch, and the last one that each of its clients has confirmed."""

    def __init__(self, timers: TimerQueue) -> None:
        self.current = 0
        self.confirmed: dict[object, int] = {}  # By client.
        self._timers = timers
        self._watching: dict[object, Request] = {}  # By client: its call that the next epoch will answer.
        self._waiting: dict[Request, int] = {}  # Who waits for every client to confirm which epoch, oldest first.

    def add_client(self, client: object) -> None:
        self.confirmed[client] = self.current

    def remove_client(self, client: object) -> None:
        self.confirmed.pop(client, None)
        self._watching.pop(client, None)
        self._wake()

    def confirm(self, request: Request, client: object, epoch: int) -> None:
        """Note that the client knows of `epoch`, and reply with a later one as soon as there is one."""
        if client not in self.confirmed or not self.confirmed[client] <= epoch <= self.current:
            raise BadRequest(f"this connection was not told of an epoch {epoch}")
        self.confirmed[client] = epoch
        if epoch < self.current:
            request.reply(self.current)
        else:
            self._watching[client] = request
        self._wake()

    def begin(self, then: Action) -> None:
        """Begin a new epoch, and call `then` when every client has confirmed it.

        A client that has not done so in time is not waited for. Its transfers stay in the old epoch until it does.
        """
        self.current += 1
        watching, self._watching = self._watching, {}
        for request in watching.values():
            request.reply(self.current)
        waiter = Request(lambda *_: self._timers.soon(then))
        self._waiting[waiter] = self.current
        waiter.expire_after(self._timers, EPOCH_TIMEOUT, partial(self._stop_waiting, waiter))
        self._wake()

    def _wake(self) -> None:
        oldest = min(self.confirmed.values(), default=self.current) if self._waiting else 0
        for waiter in [waiter for waiter, epoch in self._waiting.items() if epoch <= oldest]:
            self._stop_waiting(waiter)

    def _stop_waiting(self, waiter: Request) -> None:
        del self._waiting[waiter]
        waiter.reply()
