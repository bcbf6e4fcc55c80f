"""kvferry: a KV-cache offload coordinator for LLM serving.

Names are imported on first use, so that the coordinator and the light commands start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from kvferry.buffers.owner import BufferOwner as BufferOwner
    from kvferry.buffers.reader import borrow_buffer as borrow_buffer
    from kvferry.buffers.reader import read_buffer as read_buffer
    from kvferry.buffers.segment import BufferHandle as BufferHandle
    from kvferry.client.admin import Admin as Admin
    from kvferry.client.autostart import ensure_coordinator as ensure_coordinator
    from kvferry.client.client import Client as Client
    from kvferry.client.coordinator import Coordinator as Coordinator
    from kvferry.client.group import Group as Group
    from kvferry.client.handoff import Handoff as Handoff
    from kvferry.client.handoff import Ticket as Ticket
    from kvferry.client.worker import Worker as Worker
    from kvferry.config import Config as Config
    from kvferry.core.gate import Gate as Gate
    from kvferry.core.ledger import Ledger as Ledger
    from kvferry.device.affinity import AffinityPool as AffinityPool
    from kvferry.device.dispatcher import Dispatcher as Dispatcher
    from kvferry.errors import AddressInUse as AddressInUse
    from kvferry.errors import AlreadyRead as AlreadyRead
    from kvferry.errors import ConfigError as ConfigError
    from kvferry.errors import DamagedBuffer as DamagedBuffer
    from kvferry.errors import HandoffFailed as HandoffFailed
    from kvferry.errors import Overloaded as Overloaded
    from kvferry.errors import Refused as Refused
    from kvferry.errors import StaleHandle as StaleHandle
    from kvferry.errors import TimedOut as TimedOut
    from kvferry.errors import Unavailable as Unavailable
    from kvferry.errors import UnknownModel as UnknownModel
    from kvferry.protocol.keys import Keys as Keys
    from kvferry.protocol.replica import Replica as Replica

_HOMES = {
    "AddressInUse": "errors",
    "Admin": "client.admin",
    "AffinityPool": "device.affinity",
    "AlreadyRead": "errors",
    "BufferHandle": "buffers.segment",
    "BufferOwner": "buffers.owner",
    "Client": "client.client",
    "Config": "config",
    "ConfigError": "errors",
    "Coordinator": "client.coordinator",
    "DamagedBuffer": "errors",
    "Dispatcher": "device.dispatcher",
    "Gate": "core.gate",
    "Group": "client.group",
    "Handoff": "client.handoff",
    "HandoffFailed": "errors",
    "Keys": "protocol.keys",
    "Ledger": "core.ledger",
    "Overloaded": "errors",
    "Refused": "errors",
    "Replica": "protocol.replica",
    "StaleHandle": "errors",
    "Ticket": "client.handoff",
    "TimedOut": "errors",
    "Unavailable": "errors",
    "UnknownModel": "errors",
    "Worker": "client.worker",
    "borrow_buffer": "buffers.reader",
    "ensure_coordinator": "client.autostart",
    "read_buffer": "buffers.reader",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'kvferry' has no attribute {name!r}")
        return getattr(import_module(f"kvferry.{_HOMES[name]}"), name)
