"""`WeightWatcher`: says which weights computed the pages in SGLang's cache, or that nobody can know.

SGLang stores pages from a queue, long after computing them, and keeps its cache through some updates. So after an
update the back end neither loads nor stores until that cache has been emptied:

                 an update or sleep begins              it ends, and SGLang has not flushed
    CURRENT ───────────────────────────────▶ UPDATING ──────────────────────────────────────▶ STALE
     ▲ ▲ │                                      │                                              ▲ │
     │ │ └──────────────────────────────────────┼── a check finds an unannounced change ───────┘ │
     │ └── it ends, and SGLang has flushed ─────┘                                                │
     └──────────────────── a flush, by the user or by the watcher when the server is idle ───────┘
"""

import concurrent.futures
import enum
import logging
import secrets
import threading
from collections.abc import Callable
from typing import Protocol

from kvferry.engines.common.settings import settings_digest
from kvferry.engines.common.weights import WeightTracker
from kvferry.engines.sglang.ranks import RankReport, RankReports
from kvferry.engines.sglang.server import Server, model_checkpoints, side_checkpoints
from kvferry.errors import ConfigError

log = logging.getLogger(__name__)

# The first transfer waits this many seconds for the files' hashes, which is enough if they are remembered. Otherwise
# the first pages would be stored under the identity of the weights in memory, which is given up moments later.
_FIRST_WAIT = 0.25


class State(enum.Enum):
    CURRENT = enum.auto()
    UPDATING = enum.auto()
    STALE = enum.auto()


class Backend(Protocol):
    def announce_identity(self, weights: str | None) -> None:
        """Called on any thread with the `known_identity`, when that may have changed."""


class WeightWatcher:
    """One rank's watcher. `identity` may be called on any thread, and all else on the scheduler's."""

    def __init__(self, server: Server, reports: RankReports) -> None:
        if not server.attached_at_start and server.weights_in_flux:
            raise ConfigError("kvferry cannot be attached during a weight update or a sleep; attach it afterwards")
        self.server = server
        self.backends: set[Backend] = set()  # those attached; with none, SGLang's cache is never flushed from here
        self._reports = reports
        self._lock = threading.Lock()  # keeps reports in order, because hashing threads also post them
        self._private = secrets.token_hex(16)
        self._updates = 0
        self._check_failed = False
        self._may_have_written = False  # False if the update in progress is only a sleep
        self._began_at_step = 0
        self._flushed_at_step: int | None = None  # during the update in progress
        # The past of a server that is already running is unknown, including which weights filled its cache.
        self._state = State.CURRENT if server.attached_at_start else State.STALE
        self._wants_flush = not server.attached_at_start

        checkpoints = server.hash_checkpoints(model_checkpoints()) if server.holds_checkpoints() else []
        self._side_files = server.hash_checkpoints(side_checkpoints())
        self._tracker = WeightTracker(server.tensors, checkpoints)
        self._adapters = server.adapter_digests()
        self._hashing = [*checkpoints, *self._side_files]
        self._post()
        for future in self._hashing:
            future.add_done_callback(lambda _: self._post())

    def identity(self) -> str | None:
        """What goes into the keys of a transfer that starts now. None if there must be no transfer."""
        if hashing := self._hashing:
            concurrent.futures.wait(hashing, _FIRST_WAIT)
            self._hashing = []
            self._post()
        return self.known_identity()

    def known_identity(self) -> str | None:
        """`identity`, without its wait for the files' hashes."""
        return self._reports.identity()

    def before_update(self, writes: bool) -> None:
        """SGLang is about to change the weights, or (if not `writes`) to release or restore memory."""
        self._updates += 1
        self._may_have_written |= writes
        self._flushed_at_step = None
        if self._state is not State.UPDATING:
            self._began_at_step = self.server.steps
            self._wants_flush = self._state is State.STALE
        self._enter(State.UPDATING)

    def after_update(self) -> None:
        """A step of an update has ended, whether or not it succeeded."""
        if self._state is not State.UPDATING or self.server.weights_in_flux:
            return
        writes, self._may_have_written = self._may_have_written, False
        changed = self._may_have_changed(lambda: self._tracker.check(after_update=writes))
        adapters = self._adapters | self.server.adapter_digests()
        changed, self._adapters = changed or adapters != self._adapters, adapters
        # Even if this rank's weights are as they were, another's may not be, or a batch may have run halfway through.
        needs_flush = changed or self._wants_flush or self._reports.size > 1 or self._began_at_step != self.server.steps
        self._wants_flush = needs_flush and self._flushed_at_step != self.server.steps
        self._enter(State.STALE if self._wants_flush or self._check_failed else State.CURRENT)
        self._flush_if_wanted()

    def after_flush(self) -> None:
        """SGLang has emptied its cache, and its queues of pages to store."""
        if self._state is State.UPDATING:
            self._flushed_at_step = self.server.steps if self.server.drain_decode_offload() else None
            return
        self._wants_flush = False
        if self._may_have_changed(self._tracker.check):
            self._enter(State.STALE)
        if self._state is State.STALE and not self._check_failed and self.server.drain_decode_offload():
            self._enter(State.CURRENT)

    def before_requests(self, any_arrived: bool) -> None:
        """Called in every turn of the scheduler's loop, at the same point on every rank."""
        leaving_idle = any_arrived and self._state is State.CURRENT and self.server.is_resting
        if leaving_idle and self._may_have_changed(self._tracker.check_sample):
            self._enter(State.STALE)
            self._wants_flush = self._reports.size == 1  # Other ranks may not have noticed, and none may flush alone.
            log.warning("the weights changed outside an update, so kvferry is off until SGLang's cache is flushed")
        # Pipeline stages fall idle at different points, so they try only once, when the update ends.
        if self._wants_flush and not self.server.is_pipelined:
            self._flush_if_wanted()

    def _may_have_changed(self, check: Callable[[], bool]) -> bool:
        """Run a check of the weights. One that fails, for want of device memory for example, counts as a change."""
        self._check_failed = False
        try:
            return check()
        except Exception:
            log.exception("cannot read the weights, so kvferry is off until SGLang's cache is flushed again")
            self._check_failed = True
            return True

    def _flush_if_wanted(self) -> None:
        if self._wants_flush and self._state is State.STALE and self.backends:
            self.server.flush_if_idle()

    def _enter(self, state: State) -> None:
        self._state = state
        self._post()

    def _post(self) -> None:
        with self._lock:
            side_files = [(future.result() if future.done() else None) or self._private for future in self._side_files]
            extras = settings_digest({"adapters": self._adapters, "side_files": side_files})
            weights = self._tracker.state if self._state is State.CURRENT else None
            self._reports.post(RankReport(self._updates, weights, extras))
        for backend in list(self.backends):
            backend.announce_identity(self.known_identity())
