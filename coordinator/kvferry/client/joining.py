"""How clients and workers reach their coordinator, at first and after losing it."""

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kvferry.errors import Refused, TimedOut
from kvferry.logs import Tagged
from kvferry.manager.link import RETRY_INTERVAL, Link
from kvferry.protocol.replica import Replica

T = TypeVar("T")


def link_on_host(replica: Replica, role: str, timeout: float) -> Link:
    """Connect through the Unix socket, as workers and clients must: they share the host's memory and its clock."""
    link = Link(replica.address, replica.key, role, timeout)
    try:
        before = time.monotonic()
        path, clock = link.call("whereabouts", returns=tuple[str | None, float])
        if not before <= clock <= time.monotonic():
            raise Refused(f"the coordinator at {link.address} is on another host, or in another time namespace")
    except BaseException:
        link.close(confirm=False)
        raise
    if path is None:
        return link
    link.close()
    return Link(path, replica.key, role, 0)


def keep_trying(connect: Callable[[], T], closing: threading.Event, log: Tagged) -> T | None:
    """Connect again, however long the coordinator takes to return. None if `closing` is set first."""
    reported = ""
    while not closing.wait(RETRY_INTERVAL):
        try:
            return connect()
        except Exception as error:
            if str(error) != reported and not isinstance(error, TimedOut):
                log.warning("cannot reconnect yet: %s", reported := str(error))
    return None


def charge_memory(address: str | os.PathLike[str], key: str | None, owner: str, size: int) -> Link:
    """Reserve main memory in a coordinator's ledger, for as long as the link is open."""
    link = Link(address, key, "admin", 0)
    try:
        link.call("charge", owner, int(size))
    except BaseException:
        link.close(confirm=False)
        raise
    return link
