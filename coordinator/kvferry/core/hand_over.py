"""How a coordinator gets its pool ready for a successor, while it goes on serving hits from it.

    FLUSHING ──▶ DRAINING ──▶ READY

It first gives the lower tiers a moment to take what they are owed, and serves as usual. It then freezes the index, so
that new stores end at once, and waits for those that are being copied. At last it lets go of the record and the tiers.
"""

from enum import Enum, auto
from functools import partial

from kvferry.core.core import Core
from kvferry.core.replicas import ReplicaGroup
from kvferry.core.requests import Countdown, Request
from kvferry.core.timers import Action

STEP_TIMEOUT = 1.0  # The longest that flushing takes, and the longest that draining does.


class Stage(Enum):
    FLUSHING = auto()
    DRAINING = auto()
    READY = auto()


class HandOver:
    def __init__(self, core: Core, then: Action) -> None:
        """Calls `then` when the record is final. It lists every store that any client has been told of."""
        self.stage = Stage.FLUSHING
        self._core, self._then = core, then
        self._copying: dict[ReplicaGroup, None] = {}
        flushed = self._soon_or_at_timeout(self._freeze)
        core.tiers.flush(Request(lambda *_: flushed()))

    def _freeze(self) -> None:
        self.stage, self._core.host.index.frozen = Stage.DRAINING, True
        drained = Countdown(self._soon_or_at_timeout(self._let_go))
        self._copying = dict.fromkeys(replica for replica in self._core.replicas.values() if replica.copies)
        for replica in list(self._copying):
            replica.after_copies(partial(self._note_drained, replica, drained.add()))
        drained.done()

    def _note_drained(self, replica: ReplicaGroup, done: Action) -> None:
        del self._copying[replica]
        done()

    def _let_go(self) -> None:
        for replica in self._copying:  # A store that ended later would be reported as cached, and then be lost.
            replica.void_transfers(lambda: None)
        self._core.record.detach()
        for tier in self._core.tiers.tiers:
            tier.retired = True
        self._core.tiers.shed_writes()  # The record says that they are owed, so the successor makes them.
        self.stage = Stage.READY
        self._then()

    def _soon_or_at_timeout(self, step: Action) -> Action:
        """Returns an action that takes the step. It is taken only once, and at the latest when the timeout passes."""
        timers = self._core.timers
        waiter = Request(lambda *_: timers.soon(step))
        waiter.expire_after(timers, STEP_TIMEOUT, waiter.reply)
        return waiter.reply
