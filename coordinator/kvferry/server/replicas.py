"""A group whose ranks hold KV: its geometry, its transfers, and the health of its ranks."""

import logging
from typing import TYPE_CHECKING

import msgspec

from kvferry.core.index.runs import NamespaceIndex
from kvferry.core.task_list import Settled
from kvferry.errors import TimedOut, Unavailable
from kvferry.manager.calls import Call
from kvferry.protocol.messages import Order
from kvferry.protocol.ranks import describe
from kvferry.protocol.replica import Geometry, KVSpec
from kvferry.server.hosting import GroupName, HostedGroup
from kvferry.server.hub import Hub

if TYPE_CHECKING:
    from kvferry.server.transfers import Leg, Transfer

log = logging.getLogger(__name__)

_SLOWEST_COPY = 200e6  # bytes a second; a large transfer gets this much longer than the stall timeout
_encode = msgspec.msgpack.Encoder().encode


class HostedReplica(HostedGroup):
    def __init__(self, hub: Hub, name: GroupName, terms: KVSpec) -> None:
        super().__init__(name, terms.tp_size)
        if hub.timeline:
            self.tasks = hub.timeline.task_list(self)
        self.hub = hub
        self.terms = terms
        self.geometry: Geometry | None = None  # of the ranks that are attached, or were last
        self.namespace = b""
        self.page_size = 0
        self.transfers: dict[Transfer, None] = {}  # those whose client still waits, oldest first
        self.held: dict[Transfer, float] = {}  # by a pause, and since when
        self.copying: dict[int, Leg] = {}  # by task, until no rank can touch its memory
        self.awaiting_ranks: set[Call] = set()
        self._oldest: tuple[int | None, float] = None, 0.0  # of the tasks that a client waits for, and since when
        self._stalled_task = -1

    @property
    def shelf(self) -> NamespaceIndex:
        return self.hub.index.namespace(self.namespace, self.page_size, self.terms.model)

    @property
    def absent(self) -> int:
        return self.tasks.everyone & ~sum(1 << rank for rank in self.ranks)

    @property
    def stalled(self) -> int:
        return self.tasks.unanswered.get(self._stalled_task, 0) & ~self.absent

    def check_serving(self) -> Geometry:
        if len(self.ranks) < self.size or self.geometry is None:
            raise Unavailable(f"{self.label} is without {describe(self.absent)}")
        if self._stalled_task in self.tasks.unanswered:
            raise Unavailable(f"{describe(self.stalled)} of {self.label} has stalled")
        return self.geometry

    def adopt(self, rank: int, geometry: Geometry) -> None:
        """Take a joining rank's geometry, which must be that of any rank already here."""
        if self.ranks and geometry != self.geometry:
            raise ValueError(
                f"the ranks of {self.label} disagree on geometry: rank {rank} has {geometry} "
                f"but rank {min(self.ranks)} has {self.geometry}"
            )
        self.geometry = geometry
        self.namespace = self.terms.namespace(geometry)
        self.page_size = self.terms.page_size(geometry)

    def announce(self) -> None:
        while self.awaiting_ranks and not self.absent:
            self.awaiting_ranks.pop().reply(self.geometry)

    def stop_awaiting(self, call: Call) -> None:
        self.awaiting_ranks.discard(call)
        call.fail(TimedOut(f"timed out waiting for a Worker as {describe(self.absent)} of {self.label}"))

    def order(self, order: Order) -> None:
        self.put([msgspec.Raw(_encode(order))])

    def settled(self, tasks: Settled) -> None:
        for task, failed in tasks:
            if leg := self.copying.pop(task, None):
                leg.transfer.copied(task, succeeded=not failed)

    def start_held(self) -> None:
        if not self.hub.is_paused(self.terms.model):
            held, self.held = self.held, {}
            for transfer in held:
                transfer.advance()

    def stop_transfers(self, error: Unavailable | None = None) -> None:
        """End every transfer: with `error` at once, or else with a count of 0 as soon as it is at rest."""
        for transfer in list(self.transfers):
            transfer.stop(error)

    def lose_rank(self, rank: int, *, orderly: bool) -> list[int]:
        """Returns the tasks that it may still be working on."""
        error = Unavailable(f"rank {rank} of {self.label} {'left' if orderly else 'died'}")
        log.log(logging.INFO if orderly else logging.WARNING, "%s", error)
        if self.stalled == 1 << rank:
            self._stalled_task = -1
        self.fetching = {call: other for call, other in self.fetching.items() if other != rank}
        self.stop_transfers(error)
        return self.rank_left(rank)

    def check_deadlines(self) -> None:
        now, timeout = self.hub.now, self.hub.stall_timeout
        for transfer, since in list(self.held.items()):
            if now - since > timeout and not transfer.outlasts_pause:
                transfer.stop()
        task = next((task for task, leg in self.copying.items() if leg.transfer in self.transfers), None)
        if task is None or task != self._oldest[0]:
            self._oldest = task, now
        elif now - self._oldest[1] >= timeout + self.copying[task].size / _SLOWEST_COPY:
            self._stalled_task = task
            error = TimedOut(f"{describe(self.stalled)} of {self.label} has stalled: no answer in {timeout:g} s")
            log.warning("%s", error)
            self.stop_transfers(error)
