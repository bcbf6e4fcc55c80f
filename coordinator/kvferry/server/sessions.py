"""What workers and operators may ask of the coordinator."""

import logging
import math
from functools import partial, reduce
from operator import or_

import psutil

from kvferry.core.ledger import Token
from kvferry.errors import Overloaded, TimedOut, Unavailable
from kvferry.manager.calls import Call, Session
from kvferry.manager.wire import Wire
from kvferry.protocol.messages import Drain, Status
from kvferry.protocol.ranks import describe
from kvferry.protocol.replica import Geometry, KVSpec
from kvferry.server.clients import ClientSession
from kvferry.server.ghosts import Ghost, process_of
from kvferry.server.hosting import GroupName
from kvferry.server.hub import Hub
from kvferry.server.members import ReplicaMember
from kvferry.server.status import status_of
from kvferry.units import Size

log = logging.getLogger(__name__)


class WorkerSession(ReplicaMember):
    _process: psutil.Process | None = None
    _staging: Token | None = None

    def pool(self, call: Call) -> None:
        self.wire.send_descriptor(self.hub.pool)

    def join(self, call: Call, name: GroupName, terms: KVSpec, rank: int, geometry: Geometry, staging: int = 0) -> int:
        """Returns the id of the last task that is not for this connection."""
        if geometry.shard_size < 1 or geometry.blocks < 1:
            raise ValueError(f"a rank cannot serve {geometry}")
        replica = self._find(name, terms, rank)
        if not 0 <= staging <= self.hub.ledger.free("staging"):
            raise ValueError("the ledger has no room for this rank's staging buffers; start another coordinator for it")
        replica.adopt(rank, geometry)
        self._process = process_of(self.wire)
        self.frame_patience = math.inf  # a stalled rank keeps its connection, which tells us when it has drained
        self.enter(replica, rank)
        if staging:
            self._staging = self.hub.ledger.reserve(f"rank {rank} of {replica.label}", {"staging": staging})
        log.info("%s joined, for %r", self.label, terms.model)
        replica.announce()
        return replica.tasks.next_id - 1

    def last_task(self, call: Call) -> int | None:
        """The id of the newest task; None while the replica's clients have sent calls that are still unread."""
        clients = (member for member in self.group.members if isinstance(member, ClientSession))
        return self.group.tasks.next_id - 1 if all(client.wire.caught_up for client in clients) else None

    def let_go(self, *, orderly: bool) -> None:
        assert self.rank is not None
        if self._staging:
            self.hub.ledger.release(self._staging)
        held = self.group.lose_rank(self.rank, orderly=orderly)
        fail_tasks = partial(self.group.acknowledge, self.rank, (), held)
        if orderly or not held:
            fail_tasks()
        else:
            self.hub.ghosts.append(Ghost(self._process, self.hub.now if self.wire.hung_up else None, fail_tasks))
        self.hub.wake()


class OperatorSession(ReplicaMember):
    """An `Admin`'s seat in one replica's group, for its barriers and locks."""

    def join(self, call: Call, name: GroupName) -> None:
        if name not in self.hub.replicas:
            raise Unavailable("the replica has ended")
        self.enter(self._find(name, self.hub.replicas[name].terms, None), None)

    def drain(self, call: Call, barrier: str, timeout: float) -> bool | None:
        """Send the ranks to a barrier, behind their work, and return True.

        With a rank absent there can be no barrier, and no new copy: None while old ones are running, and then False.
        """
        group = self.group
        if not group.absent:
            group.order(Drain(barrier, timeout))
            return True
        copying = reduce(or_, (group.tasks.unanswered[task] for task in group.copying), 0)
        if copying and timeout <= 0:
            raise TimedOut(f"timed out waiting for {describe(copying)} of {group.label}")
        return None if copying else False

    @property
    def label(self) -> str:
        return "an operator"


class AdminSession(Session):
    def __init__(self, hub: Hub, wire: Wire) -> None:
        super().__init__(wire)
        self.hub = hub
        self._charges: list[Token] = []

    def charge(self, call: Call, owner: str, size: int) -> None:
        """Reserve main memory until this connection ends."""
        if (token := self.hub.ledger.reserve(owner, {"memory": size})) is None:
            raise Overloaded(f"the ledger has {Size(self.hub.ledger.free('memory'))} of memory left, not {Size(size)}")
        self._charges.append(token)

    def settle(self, *, orderly: bool) -> None:
        for token in self._charges:
            self.hub.ledger.release(token)

    def status(self, call: Call) -> Status:
        return status_of(self.hub)

    def set_paused(self, call: Call, model: str | None, paused: bool) -> None:
        self.hub.set_paused(model, paused)

    def clear(self, call: Call, model: str | None) -> None:
        call.park()
        self.hub.clear(model, partial(_confirm, call, "cleared on this host, but not durably; clear again"))

    def flush(self, call: Call) -> None:
        call.park()
        self.hub.lower.flush(partial(_confirm, call, "could not flush"))


def _confirm(call: Call, complaint: str, error: Exception | None) -> None:
    if error:
        call.fail(Unavailable(f"{complaint}: {error}"))
    call.reply()
