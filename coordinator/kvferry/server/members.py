"""What every connection to a replica's group has in common."""

import socket
import time

from kvferry.manager.calls import Call
from kvferry.manager.wire import Wire
from kvferry.protocol.replica import KVSpec
from kvferry.server.hosting import GroupName, Member
from kvferry.server.hub import Hub
from kvferry.server.replicas import HostedReplica


class ReplicaMember(Member[HostedReplica]):
    def __init__(self, hub: Hub, wire: Wire) -> None:
        super().__init__(hub.replicas, wire)
        self.hub = hub

    def whereabouts(self, call: Call) -> tuple[str | None, float]:
        """The Unix socket to use in place of this connection, if it is not one, and the host's clock."""
        return None if self.wire.socket.family == socket.AF_UNIX else self.hub.socket_path, time.monotonic()

    def _find(self, name: GroupName, terms: KVSpec, rank: int | None) -> HostedReplica:
        replica = self.find(name, terms.tp_size, rank, lambda: HostedReplica(self.hub, name, terms))
        if replica.terms != terms:
            raise ValueError(
                f"{replica.label} serves {replica.terms}, not {terms}; another server needs its own engine"
            )
        return replica
