"""`Admin`: watch, pause, resume and clear a coordinator."""

import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from kvferry.client.group import Membership
from kvferry.errors import Unavailable
from kvferry.manager.link import PATIENCE, RETRY_INTERVAL, Link
from kvferry.protocol.messages import Status

log = logging.getLogger(__name__)

_TIMEOUT = 30.0


class Admin:
    """An operator's handle on the coordinator at `address`. It holds no connection between calls.

    `model` limits a step to one model; without it the step is for all, including those that join later. A step holds
    the lock named `control` in each group that it concerns, so two operators' steps never interleave.
    """

    def __init__(self, address: str | os.PathLike[str] | None = None, *, key: str | None = None) -> None:
        self.address = address
        self._key = key

    def status(self) -> Status:
        status: Status = self._call("status", returns=Status)
        return status

    def pause(self, model: str | None = None, timeout: float = _TIMEOUT) -> None:
        """Hold new transfers, and return when no rank is copying.

        Raises `Unavailable`, naming the rank, if one does not drain in time. The pause is in force all the same.
        """
        deadline = time.monotonic() + timeout
        with self._in_control(model, deadline) as groups:
            self._call("set_paused", model, True)
            _drain(groups, deadline)

    def resume(self, model: str | None = None, timeout: float = _TIMEOUT) -> None:
        with self._in_control(model, time.monotonic() + timeout):
            self._call("set_paused", model, False)

    def clear(self, model: str | None = None, timeout: float = _TIMEOUT) -> None:
        """Forget entries. Once this returns, nothing that was stored or in flight before it is ever served.

        Raises `Unavailable` if a lower tier cannot record it, in which case a restart could undo it.
        """
        deadline = time.monotonic() + timeout
        with self._in_control(model, deadline) as groups:
            self._call("clear", model, patience=max(timeout, PATIENCE))
            try:
                _drain(groups, deadline)
            except Unavailable as error:  # its transfers are void whether or not it ever finishes them
                log.warning("cleared, but some pages are not free yet: %s", error)

    def flush(self, timeout: float = _TIMEOUT) -> None:
        """Return when every finished store has been written to the lower tiers that are available."""
        self._call("flush", patience=timeout)

    def _call(self, method: str, *arguments: object, returns: Any = Any, patience: float = PATIENCE) -> Any:
        with closing(Link(self.address, self._key, "admin", 0)) as link:
            return link.call(method, *arguments, returns=returns, patience=patience)

    @contextmanager
    def _in_control(self, model: str | None, deadline: float) -> Iterator[list[Membership]]:
        groups = []
        with ExitStack() as stack:
            for replica in self.status().replicas:  # sorted, so that operators cannot deadlock
                if model in (None, replica.model):
                    link = Link(self.address, self._key, "operator", 0)
                    with suppress(Unavailable):  # it has just ended
                        groups.append(stack.enter_context(closing(Membership(link, (replica.engine, replica.dp_rank)))))
            for group in groups:
                group.lock("control").acquire(deadline - time.monotonic())  # leaving the group releases it
            yield groups


def _drain(groups: list[Membership], deadline: float) -> None:
    name = f"drained-{secrets.token_hex(4)}"

    def send_to_barrier(group: Membership) -> bool:
        while (sent := group.call("drain", name, deadline - time.monotonic())) is None:
            time.sleep(RETRY_INTERVAL)
        return bool(sent)

    for group in list(filter(send_to_barrier, groups)):
        group.barrier(name, engines=1).wait(deadline - time.monotonic())
