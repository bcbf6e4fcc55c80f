"""How clients and workers reach their coordinator, at first and after losing it."""

import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from kvferry.errors import Refused, TimedOut
from kvferry.logs import Tagged
from kvferry.manager.link import RETRY_INTERVAL, Link
from kvferry.protocol.replica import Replica

T = TypeVar("T")


class HostLink(NamedTuple):
    link: Link
    clock_offset: float  # Add it to this process's monotonic clock to get the coordinator's.


def connect_on_host(replica: Replica, typeid: str, timeout: float) -> HostLink:
    """Connect through the Unix socket, as workers and clients must, because they share the host's memory."""
    link = Link(replica.address, replica.key, typeid, timeout)
    with link.closing_on_error():
        before = time.monotonic()
        path, clock = link.call("locate", returns=tuple[str | None, float])
        # The clocks differ only across time namespaces. Take the least offset that explains the reply.
        offset = min(max(0.0, clock - time.monotonic()), clock - before)
    if path is None:
        return HostLink(link, offset)
    link.close()
    try:
        return HostLink(Link(path, replica.key, typeid, 0), offset)
    except TimedOut:
        raise Refused(f"the coordinator at {link.address} is on another host: {path} is not served here") from None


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
    link = Link(address, key, "memory", 0)
    with link.closing_on_error():
        link.call("charge", owner, int(size))
    return link
