"""A client's connection to one coordinator, and the futures that wait on it."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from kvferry.client.joining import link_on_host
from kvferry.errors import TimedOut, Unavailable
from kvferry.manager.calls import CARRIED_ERRORS
from kvferry.manager.link import PATIENCE, Link
from kvferry.protocol.replica import Replica

LOOKUP_PATIENCE = 1.0
_PING_INTERVAL = 1.0


class TransferFuture(Future[Any]):
    """The outcome of a transfer. It is running from the start, because ranks may already be copying."""

    transfer = True  # false for other slow calls, which closing does not wait for

    def __init__(self, ask_to_stop: Callable[[], object]) -> None:
        super().__init__()
        self._ask_to_stop = ask_to_stop
        self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        """Ask the transfer to stop. Always False: the blocks are safe to reuse only once the future is done."""
        if not self.done():
            with suppress(Unavailable):
                self._ask_to_stop()
        return False


class Connection:
    """Two links to one coordinator, so that a lookup is answered on its caller's thread and not through the reader."""

    def __init__(self, replica: Replica, timeout: float) -> None:
        self.futures: dict[int, TransferFuture] = {}
        self.answering = True
        self._links: list[Link] = []
        try:
            for _ in range(2):
                self._links.append(link_on_host(replica, "client", timeout))
                self._links[-1].call("join", (replica.engine, replica.dp_rank), replica.terms)
        except BaseException:
            self.close()
            raise
        self.queries, self.transfers = self._links

    def ask(self, method: str, *arguments: object, **options: Any) -> Any:
        """Call, and wait on this thread. Losing either link ends the connection, so that the client makes a new one."""
        try:
            return self.queries.call(method, *arguments, **options)
        finally:
            if self.queries.lost:
                self.transfers.wire.hang_up()

    def submit(self, method: str, *arguments: object, transfer: bool = True) -> TransferFuture:
        call_id = next(self.transfers.ids)
        future = self.futures[call_id] = TransferFuture(partial(self.transfers.send, 0, "cancel", call_id))
        future.transfer = transfer
        try:
            self.transfers.send(call_id, method, *arguments)
        except Unavailable as error:
            self.transfers.wire.hang_up()
            self._fail(call_id, error)
        except (TypeError, ValueError, OverflowError):  # it could not be encoded, so no reply will come
            self.futures.pop(call_id, None)
            raise
        return future

    def ping(self) -> None:
        self.transfers.send(next(self.transfers.ids), "ping")

    def read(self) -> None:
        """Resolve futures until the connection fails or is closed, then fail those that are left."""
        silence = 0.0
        try:
            while silence < PATIENCE:
                if reply := self.transfers.receive(_PING_INTERVAL):
                    silence, self.answering = 0.0, True
                    if future := self.futures.pop(reply.id, None):
                        try:
                            future.set_result(reply.result())
                        except CARRIED_ERRORS as error:
                            future.set_exception(error)
                elif self.futures:
                    silence += _PING_INTERVAL
                    self.ping()
            raise TimedOut(f"the coordinator at {self.transfers.address} has stalled: no answer in {PATIENCE:g} s")
        except Unavailable as error:
            self.answering = False
            self.close()
            for call_id in list(self.futures):
                self._fail(call_id, error)
            raise

    def leave(self) -> None:
        """End `read`. If the coordinator is answering, it has let go of this client when this returns."""
        if self.answering:
            self.queries.close()
            wait([self.submit("leave")], LOOKUP_PATIENCE)
        self.transfers.wire.hang_up()

    def close(self) -> None:
        for link in self._links:
            link.close(confirm=False)

    def _fail(self, call_id: int, error: Unavailable) -> None:
        if future := self.futures.pop(call_id, None):
            future.set_exception(type(error)(*error.args))
