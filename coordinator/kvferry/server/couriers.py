"""The two transfers of a handoff. Unlike a store or a load, each is all or nothing."""

from kvferry.errors import HandoffFailed, Overloaded
from kvferry.server.handoffs import DELIVERED, Parcel
from kvferry.server.loads import Load
from kvferry.server.stores import Store
from kvferry.server.transfers import Transfer


class _Courier(Transfer):
    outlasts_pause = True  # until the handoff expires
    parcel: Parcel

    def _finish(self, count: int) -> None:
        if self.parcel.transfer is self and count == len(self.keys) and not self.stopped:
            self.parcel.transfer = None
            self._arrived()
        else:
            self._call.fail(HandoffFailed(f"the handoff has ended: {self.parcel.outcome or 'a copy failed'}"))
        super()._finish(count)

    def _leave(self) -> None:
        super()._leave()
        if self.parcel.transfer is self:
            self.parcel.transfer = None
            self.hub.handoffs.end(self.parcel, "a copy failed")

    def _arrived(self) -> None:
        raise NotImplementedError


class Publication(_Courier, Store):
    """A store that keeps what it has, and waits for the rest, until every block is in the pool and pinned."""

    whole_blocks: int
    _short = False  # the pool had no room for some of its blocks

    @property
    def _complete(self) -> bool:
        return bool(self._claim) and self.hub.index.lookup(self.replica.shelf, self.keys.packed) == len(self.keys)

    def _plan(self) -> None:
        fits = len(self.keys) * self.replica.page_size <= self.hub.index.capacity
        if self._legs:
            return
        if self._failed:
            self._finish(0)
        elif self._complete:
            self._finish(len(self.keys))
        elif not (fits and self._wait(1.5 * self.hub.stall_timeout)):
            self._call.fail(Overloaded("the host pool has no room for the handoff; try later, or raise host.size"))
            self.hub.handoffs.end(self.parcel, "no room")
        elif self._short and any(map(self._yields_to, self.hub.waiting)):
            self._release()  # or each would wait for the pages that the other keeps
        else:
            self._claim_the_rest()

    def _yields_to(self, other: Transfer) -> bool:
        return isinstance(other, Publication) and other._short and other.parcel.ticket < self.parcel.ticket

    def _may_finish_in_pause(self) -> bool:
        return self._failed or self._complete

    def _claim_the_rest(self) -> None:
        earlier, claim = self._claim, self._begin_round()
        self._short = claim.reach < len(self.keys)
        if earlier:
            self.hub.index.release(earlier)
        if not claim.pages and self._complete:
            self._finish(len(self.keys))
        elif not self._legs and not self._wait(self.hub.stall_timeout / 2):
            self.hub.lower.shed()

    def _arrived(self) -> None:
        claim, self._claim = self._claim, None
        assert claim
        self.parcel.keys, self.parcel.hold = self.keys, self.hub.index.pin(claim.namespace, self.keys.packed)
        self.hub.lower.write_behind(claim, self.keys[: self.whole_blocks], self.submitted)


class Delivery(_Courier, Load):
    def _arrived(self) -> None:
        self.hub.handoffs.end(self.parcel, DELIVERED)
