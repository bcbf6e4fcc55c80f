"""A store: copies the blocks that are neither cached nor on their way, and rides on the stores that bring the rest."""

from kvferry.core.index.index import WriteReservation
from kvferry.protocol.messages import ID_SIZE
from kvferry.server.transfers import Leg, Transfer

_RIDER_PATIENCE = 2.0  # for blocks that another store is copying, whose replica may have stalled
_ROOM_PATIENCE = 5.0  # for a pool that is full of pages which a lower tier has yet to take


class Store(Transfer):
    """Works in rounds, of one claim each. One is enough, unless the pool is full or a store that it rode on fails."""

    to_host = True
    _claim: WriteReservation | None = None
    _start = 0  # blocks before this are left to the disk, because the prompt is larger than the pool
    _failed = False

    def _plan(self) -> None:
        if self._legs:
            return
        claim = self._claim or self._begin_round()
        unready = [run for run in claim.awaited if not run.ready]
        coming = any(run.keys for run in unready)  # an abandoned run has no keys
        if self._legs or (coming and not self._failed and self._wait(_RIDER_PATIENCE)):
            return

        lower, keys = self.hub.lower, self.keys[self._start :]
        whole = self.hub.index.lookup(claim.namespace, keys.packed) == len(keys)
        self._claim = None
        if not self._failed and (whole or claim.pages or not lower.writing):
            lower.write_behind(claim, keys, self.submitted)
        else:
            self.hub.index.release(claim)
        cached = sum(lower.known(claim.namespace, self.keys.packed).values())
        if whole or coming or self._failed:
            self._finish_with(cached)
        elif unready:
            self.advance()  # to copy what the failed store did not
        elif lower.writing and self._wait(_ROOM_PATIENCE):
            if not self._wait(_ROOM_PATIENCE - 1):
                lower.shed()
        elif (on_disk := lower.kept(claim.namespace, self.keys.packed)) > self._start:
            self._start = on_disk
            self.advance()
        else:
            self._finish_with(cached)

    def _begin_round(self) -> WriteReservation:
        keys, blocks = self.keys[self._start :], self.blocks[self._start * ID_SIZE :]
        parent = b"" if self._start else keys.parent  # a parent would keep all the blocks before it in the pool
        self._claim = claim = self.hub.index.reserve(self.replica.shelf, keys.packed, parent, self.replica.label)
        if claim.pages:
            self._copy(b"".join(blocks[gap.start * ID_SIZE : gap.stop * ID_SIZE] for gap in claim.gaps), claim, 0)
        return claim

    def _leg_ended(self, leg: Leg, succeeded: bool) -> None:
        assert self._claim
        self._failed = not succeeded
        (self.hub.index.commit if succeeded else self.hub.index.abandon)(self._claim)

    def _may_finish_in_pause(self) -> bool:
        return self._claim is not None

    def _give_up(self) -> None:
        if self._claim:
            self.hub.index.abandon(self._claim)

    def _finish_with(self, cached: int) -> None:
        self.hub.counters["unstored_blocks"] += len(self.keys) - cached
        self._finish(cached)

    def _release(self) -> None:
        if self._claim:
            self.hub.index.release(self._claim)
            self._claim = None
