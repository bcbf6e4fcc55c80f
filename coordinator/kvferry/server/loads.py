"""A load: blocks go to the device as soon as they are in the host pool, while later ones are brought there."""

from functools import partial
from typing import Any

from kvferry.core.index.index import WriteReservation
from kvferry.core.index.runs import NamespaceIndex
from kvferry.protocol.keys import KEY_SIZE
from kvferry.protocol.messages import ID_SIZE
from kvferry.server.lower import chunk_blocks
from kvferry.server.transfers import Leg, Transfer

_WINDOW = 16  # chunks on their way from a lower tier to the device
_PATIENCE = 6.0  # for room in the pool, or for blocks that another transfer is bringing


class Load(Transfer):
    to_host = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ordered = 0  # blocks that the ranks have been told to copy
        self._limit = len(self.keys)  # no more than this many can be valid
        self._reading = 0
        self._landed: list[tuple[int, WriteReservation]] = []

    def _plan(self) -> None:
        shelf, lower = self.replica.shelf, self.hub.lower
        if self._ordered < self._limit:
            self._order_ready(shelf)
        more = self._ordered < self._limit and lower.source(shelf, self._rest(self._ordered)) is not None
        if lower.tiers:
            self._promote_ahead(shelf)
        if self._legs or (self._reading and self._ordered < self._limit):
            return
        if more and self._wait(_PATIENCE) and (lower.writing or self.hub.index.pins):
            if not self._wait(_PATIENCE / 2):
                lower.shed()
            return
        self._finish(min(self._ordered, self._limit))

    def _order_ready(self, shelf: NamespaceIndex) -> None:
        keys, start = self._rest(self._ordered), self._ordered
        if (match := shelf.match(keys)) and match.run.ready:
            hold = self.hub.index.pin(shelf, keys)
            self._ordered += len(hold.pages)
            self._copy(self.blocks[start * ID_SIZE : self._ordered * ID_SIZE], hold, start)
            self._release(before=self._ordered)

    def _promote_ahead(self, shelf: NamespaceIndex) -> None:
        index, position = self.hub.index, self._ordered
        while position < self._limit and self._reading + len(self._landed) + len(self._legs) < _WINDOW:
            if match := shelf.match(self.keys.packed, position):
                position += match.stop - match.start
                continue
            chunk = self.keys[position : min(position + chunk_blocks(shelf), self._limit)]
            tier = self.hub.lower.source(shelf, chunk.packed)
            if tier is None:
                return
            keys = chunk[: min(tier.holds(shelf, chunk.packed), shelf.runs.absent_prefix(chunk.packed))].packed
            claim = index.reserve(shelf, keys, chunk.parent, self.replica.label)
            if not claim.pages and not (self._reading or self._legs):
                # The prompt's own start may be what fills the pool. It is on the device by now, so let it go.
                index.release(claim)
                claim = index.reserve(shelf, keys, b"", self.replica.label)
            if not claim.pages:
                index.release(claim)
                return
            self._reading += 1
            self.hub.waiting.pop(self, None)
            self.hub.lower.promote(tier, claim, self._rest(position), partial(self._promoted, position, claim))
            position += len(claim.pages)

    def _promoted(self, position: int, claim: WriteReservation, good: int) -> None:
        self._reading -= 1
        if good == len(claim.pages):
            self._landed.append((position, claim))
        else:
            self._limit = min(self._limit, position + good)  # its good pages are read once more, on their own
        self.advance()

    def _leg_ended(self, leg: Leg, succeeded: bool) -> None:
        self.hub.index.release(leg.hold)
        if not succeeded:
            self._limit = min(self._limit, leg.start)

    def _may_finish_in_pause(self) -> bool:
        rest = self._rest(self._ordered)
        return (
            self._ordered > 0
            and not self.replica.shelf.match(rest)
            and not self.hub.lower.source(self.replica.shelf, rest)
        )

    def _rest(self, position: int) -> bytes:
        return self.keys.packed[position * KEY_SIZE : self._limit * KEY_SIZE]

    def _release(self, before: int | None = None) -> None:
        landed, self._landed = self._landed, []
        for position, claim in landed:
            if before is None or position < before:
                self.hub.index.release(claim)
            else:
                self._landed.append((position, claim))
