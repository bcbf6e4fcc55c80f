"""What a client may ask of the coordinator."""

from functools import partial
from typing import TypeVar

from kvferry.errors import AlreadyRead, Unavailable
from kvferry.manager.calls import Call
from kvferry.manager.wire import Wire
from kvferry.protocol.keys import KEY_SIZE, Keys
from kvferry.protocol.messages import ID_SIZE, MAX_KEYS
from kvferry.protocol.replica import Geometry, KVSpec
from kvferry.server.couriers import Delivery, Publication
from kvferry.server.hosting import GroupName
from kvferry.server.hub import Hub
from kvferry.server.loads import Load
from kvferry.server.members import ReplicaMember
from kvferry.server.stores import Store
from kvferry.server.transfers import Transfer

T = TypeVar("T", bound=Transfer)

# With this many of a replica's transfers unfinished, new ones are shed: stores first, so that loads still get through.
MAX_TRANSFERS = {Store: 2048, Load: 8192}


class ClientSession(ReplicaMember):
    def __init__(self, hub: Hub, wire: Wire) -> None:
        super().__init__(hub, wire)
        self._transfers: dict[int, Transfer] = {}  # by the id of the call

    def join(self, call: Call, name: GroupName, terms: KVSpec) -> None:
        self.enter(self._find(name, terms, None), None)

    def await_ranks(self, call: Call, timeout: float) -> None:
        """Replies with their geometry."""
        self.group.awaiting_ranks.add(call)
        call.park_until(timeout, self.group.stop_awaiting)
        self.group.announce()

    def serving(self, call: Call) -> Geometry:
        return self.group.check_serving()

    def lookup(self, call: Call, keys: bytes) -> None:
        if _count(keys) and self.group.geometry:
            call.park()
            self.hub.lower.lookup(self.group.shelf, keys, call.reply)
        else:
            call.reply(0)

    def load(self, call: Call, keys: bytes, blocks: bytes, submitted: float, parent: bytes) -> None:
        self._start_or_shed(Load, call, Keys(keys, parent), blocks, submitted)

    def store(self, call: Call, keys: bytes, blocks: bytes, submitted: float, parent: bytes) -> None:
        self._start_or_shed(Store, call, Keys(keys, parent), blocks, submitted)

    def admit(self, call: Call, ttl: float) -> str:
        return self.hub.handoffs.admit(self, self.group.terms.model, ttl)

    def watch(self, call: Call, handoff: str) -> None:
        self.hub.handoffs.watch(handoff, call)

    def publish(
        self, call: Call, handoff: str, keys: bytes, blocks: bytes, submitted: float, parent: bytes, whole_blocks: int
    ) -> None:
        parcel = self.hub.handoffs.find(handoff)
        if parcel.transfer or parcel.hold:
            raise ValueError("the ticket has already been used")
        publication = parcel.transfer = self._create(Publication, call, Keys(keys, parent), blocks, submitted)
        publication.parcel, publication.whole_blocks = parcel, whole_blocks
        publication.advance()

    def claim(self, call: Call, handoff: str) -> None:
        parcel = self.hub.handoffs.find(handoff)
        self.group.check_serving()
        if parcel.consumer:
            raise AlreadyRead("the handoff has already been claimed")
        if parcel.hold is None or parcel.hold.namespace.digest != self.group.namespace:
            raise ValueError(f"the handoff was not published for the model and geometry of {self.group.label}")
        parcel.consumer = self

    def deliver(self, call: Call, handoff: str, start: int, blocks: bytes, submitted: float) -> None:
        parcel = self.hub.handoffs.find(handoff)
        if parcel.keys is None or not parcel.consumer or parcel.transfer:
            raise ValueError("a handoff is delivered once, after it is claimed")
        if not 0 <= start <= len(parcel.keys):
            raise ValueError(f"start is {start} but the handoff has {len(parcel.keys)} blocks")
        delivery = parcel.transfer = self._create(Delivery, call, parcel.keys[start:], blocks, submitted)
        delivery.parcel = parcel
        delivery.advance()

    def abort(self, call: Call, handoff: str) -> None:
        self.hub.handoffs.abort(handoff)

    def cancel(self, call: Call, call_id: int) -> None:
        if transfer := self._transfers.get(call_id):
            self.hub.counters["cancelled_transfers"] += 1
            transfer.stop()

    def let_go(self, *, orderly: bool) -> None:
        self.group.awaiting_ranks = {call for call in self.group.awaiting_ranks if call.session is not self}
        self.hub.handoffs.lose(self)
        error = Unavailable("the client left")
        self.hub.spread(iter([partial(transfer.stop, error) for transfer in self._transfers.values()]))

    def _start_or_shed(self, kind: type[Load | Store], call: Call, keys: Keys, blocks: bytes, submitted: float) -> None:
        if len(self.group.transfers) < MAX_TRANSFERS[kind]:
            self._create(kind, call, keys, blocks, submitted).advance()
        else:
            self.hub.counters["shed_stores" if kind is Store else "shed_loads"] += 1
            call.reply(0)

    def _create(self, kind: type[T], call: Call, keys: Keys, blocks: bytes, submitted: float) -> T:
        replica = self.group
        if len(blocks) != _count(keys.packed) * ID_SIZE or _count(keys.parent) > 1 or call.id in self._transfers:
            raise ValueError("a transfer needs one block id for each key, at most one parent, and an id of its own")
        limit = replica.check_serving().blocks
        if max(memoryview(blocks).cast("Q"), default=0) >= limit:
            raise ValueError(f"a block id is out of range: {replica.label} has {limit} blocks")
        call.park()
        transfer = kind(replica, call, keys, blocks, submitted, partial(self._transfers.pop, call.id))
        self._transfers[call.id] = transfer
        return transfer


def _count(keys: bytes) -> int:
    count, rest = divmod(len(keys), KEY_SIZE)
    if rest or count > MAX_KEYS:
        raise ValueError(f"a call takes at most {MAX_KEYS} keys of {KEY_SIZE} bytes")
    return count
