"""Charges an owner's memory to a coordinator's ledger."""

import os

from kvferry.manager.link import Link


def charge_memory(address: str | os.PathLike[str], key: str | None, owner: str, size: int) -> Link:
    """Reserve main memory in a coordinator's ledger, for as long as the link is open."""
    link = Link(address, key, "memory", 0)
    with link.closing_on_error():
        link.call("charge", owner, int(size))
    return link
