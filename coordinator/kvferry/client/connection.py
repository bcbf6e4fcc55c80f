"""A client's connection to one coordinator, and the futures that wait on it."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from kvferry.client.group import GroupProxy
from kvferry.client.joining import connect_on_host
from kvferry.errors import TimedOut, Unavailable
from kvferry.manager.link import REPLY_TIMEOUT
from kvferry.manager.replies import CARRIED_ERRORS, Reply
from kvferry.protocol.replica import Replica

LOOKUP_TIMEOUT = 1.0
_PING_INTERVAL = 1.0


class TransferFuture(Future[Any]):
    """The outcome of a transfer. It is running from the start, because ranks may already be copying."""

    is_transfer = True  # False for other slow calls, which closing does not wait for.
    ask_to_stop: Callable[[], object]

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        """Ask the transfer to stop. Always False: the blocks are safe to reuse only once the future is done."""
        if not self.done():
            with suppress(Unavailable):
                self.ask_to_stop()
        return False


class Connection:
    """Two links to one coordinator.

    `queries` is for calls that their own thread waits for, so a lookup needs no thread switch. `transfers` is for
    calls that give a future. The client's thread reads that one, in `read`.
    """

    def __init__(self, replica: Replica, timeout: float) -> None:
        self.futures: set[TransferFuture] = set()
        self.answering = True
        join = "join", (replica.engine, replica.dp_rank), replica.spec, replica.aliases
        with ExitStack() as stack:
            self.queries, self._clock_offset = connect_on_host(replica, "client", timeout)
            stack.enter_context(self.queries.closing_on_error())
            self.queries.call(*join, False)
            self.transfers = connect_on_host(replica, "client", timeout).link
            stack.enter_context(self.transfers.closing_on_error())
            self._confirm_epoch(self.transfers.call(*join, True))
        self.group = GroupProxy(self.queries)

    def now(self) -> float:
        """The time on the coordinator's clock."""
        return time.monotonic() + self._clock_offset

    def ask(self, method: str, *arguments: object, **options: Any) -> Any:
        """Call, and wait on this thread. Losing either link ends the connection, so that the client makes a new one."""
        try:
            return self.queries.call(method, *arguments, **options)
        finally:
            if self.queries.lost:
                self.transfers.wire.hang_up()

    def submit(self, method: str, *arguments: object, is_transfer: bool = True) -> TransferFuture:
        future = TransferFuture()
        future.is_transfer = is_transfer
        self.futures.add(future)
        try:
            request_id = self.transfers.submit(partial(self._resolve, future), method, *arguments)
        except BaseException as error:
            self.futures.discard(future)
            if not isinstance(error, Unavailable):
                raise
            self.transfers.wire.hang_up()
            future.set_exception(error)
        else:
            future.ask_to_stop = partial(self.transfers.notify, "cancel", request_id)
        return future

    def ping(self) -> None:
        self.transfers.submit(self._note_answer, "ping")

    def read(self) -> None:
        """Resolve futures until the connection fails or is closed, and then fail those that are left."""
        silence = 0.0
        try:
            while silence < REPLY_TIMEOUT:
                if self.transfers.dispatch(_PING_INTERVAL):
                    silence = 0.0
                elif self.futures:
                    silence += _PING_INTERVAL
                    self.ping()
            address = self.transfers.address
            raise TimedOut(f"the coordinator at {address} has stalled: no answer in {REPLY_TIMEOUT:g} s")
        except Unavailable as error:
            self.answering = False
            self.close()
            self.transfers.fail_pending(error)
            raise

    def leave(self) -> None:
        """End `read`. If the coordinator is answering, it has let go of this client when this returns."""
        if self.answering:
            self.queries.close()
            wait([self.submit("leave")], LOOKUP_TIMEOUT)
        self.transfers.wire.hang_up()

    def close(self) -> None:
        self.queries.close(confirm=False)
        self.transfers.close(confirm=False)

    def _confirm_epoch(self, epoch: int) -> None:
        """All that is sent after this belongs to `epoch`. The reply comes when there is a later one."""

        def on_new_epoch(reply: Reply) -> None:
            if not reply.failure:
                self._confirm_epoch(reply.result())

        self.transfers.submit(on_new_epoch, "confirm_epoch", epoch)

    def _note_answer(self, reply: Reply) -> None:
        if not reply.failure:
            self.answering = True

    def _resolve(self, future: TransferFuture, reply: Reply) -> None:
        self._note_answer(reply)
        self.futures.discard(future)
        try:
            future.set_result(reply.result())
        except CARRIED_ERRORS as error:
            future.set_exception(error)
