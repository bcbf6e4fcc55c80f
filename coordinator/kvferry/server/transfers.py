"""What loads and stores have in common, from a client's call to the release of their pages.

                ┌── held by a pause ◀──┐
    start ──▶ advance ──▶ copying, or waiting for pages ──▶ advance ... ──▶ answered with a count

A count is given only when no rank can touch the blocks. `Unavailable` is given at once, and the pages stay held until
the tasks are settled.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from kvferry.core.index.index import ReadPin
from kvferry.errors import Unavailable
from kvferry.manager.calls import Call
from kvferry.protocol.keys import Keys
from kvferry.protocol.messages import Cancel, Move
from kvferry.server.replicas import HostedReplica


@dataclass(slots=True)
class Leg:
    """One task of a transfer."""

    transfer: "Transfer"
    hold: ReadPin
    start: int  # its first block's position in the transfer

    @property
    def size(self) -> int:
        return len(self.hold.pages) * self.hold.namespace.page_size


class Transfer:
    to_host: bool
    outlasts_pause = False  # or else a long pause makes it a miss

    def __init__(
        self,
        replica: HostedReplica,
        call: Call,
        keys: Keys,
        blocks: bytes,
        submitted: float,
        ended: Callable[[], object],
    ) -> None:
        self.replica, self.hub = replica, replica.hub
        self.keys, self.blocks, self.submitted = keys, blocks, submitted
        self.stopped = False
        self._legs: dict[int, Leg] = {}
        self._call = call
        self._ended = ended
        replica.transfers[self] = None

    def advance(self) -> None:
        """Do what can be done now. It may be called at any time."""
        model = self.replica.terms.model
        if self.stopped or self.submitted < self.hub.cleared_at(model):
            if not self._legs:
                self._finish(0)
        elif self.hub.is_paused(model) and not self._may_finish_in_pause():
            self.replica.held.setdefault(self, self.hub.now)
            self.hub.waiting.pop(self, None)
        else:
            self._plan()

    def stop(self, error: Unavailable | None = None) -> None:
        """Cancel, at any stage."""
        if error:
            self.hub.counters["failed_transfers"] += self in self.replica.transfers
            self._call.fail(error)
            self._leave()
        if not self.stopped:
            self.stopped = True
            self._give_up()
            for task in list(self._legs):
                self.replica.order(Cancel(task))
        self.advance()

    def copied(self, task: int, *, succeeded: bool) -> None:
        """Every rank has answered for one of its tasks."""
        leg = self._legs.pop(task)
        if not self.stopped:
            self.hub.counters["stored_bytes" if self.to_host else "loaded_bytes"] += leg.size * succeeded
            self.hub.counters["failed_transfers"] += not succeeded
        self._leg_ended(leg, succeeded and not self.stopped)
        self.advance()
        self.hub.wake()

    def _plan(self) -> None:
        raise NotImplementedError

    def _leg_ended(self, leg: Leg, succeeded: bool) -> None:
        raise NotImplementedError

    def _may_finish_in_pause(self) -> bool:
        """Whether it has ordered all the copies that it needs."""
        raise NotImplementedError

    def _release(self) -> None:
        """Let go of whatever it holds besides its legs."""
        raise NotImplementedError

    def _give_up(self) -> None:
        """The copies under way will count for nothing."""

    def _copy(self, blocks: bytes, hold: ReadPin, start: int) -> None:
        task = self.replica.tasks.next_id
        self._legs[task] = self.replica.copying[task] = Leg(self, hold, start)
        self.hub.waiting.pop(self, None)
        self.replica.order(Move(self.to_host, blocks, hold.pages.tobytes(), self.submitted))

    def _wait(self, patience: float) -> bool:
        """Be advanced when pages change hands. False once it has waited for `patience` since it last copied."""
        return self.hub.now - self.hub.waiting.setdefault(self, self.hub.now) <= patience

    def _finish(self, count: int) -> None:
        self.stopped = True
        self._call.reply(count)
        self._leave()
        self._release()

    def _leave(self) -> None:
        if self in self.replica.transfers:
            del self.replica.transfers[self]
            self.replica.held.pop(self, None)
            self.hub.waiting.pop(self, None)
            self.hub.meter.transfers[self.to_host].record(time.monotonic() - self.submitted)
            self._ended()
