"""Requests on their way from a prefill replica to a decode replica.

admitted ──▶ publishing ──▶ published ──▶ claimed ──▶ delivering ──▶ delivered

Abort, clear, a failed copy or the death of a side that is still needed ends one at any stage; so does expiry, unless
it is being delivered. Every ending goes through `Handoffs.end`, which gives back the pins and the gate's ticket.
"""

import secrets
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvferry.core.gate import Gate
from kvferry.core.index.index import ReadPin
from kvferry.errors import AlreadyRead, StaleHandle
from kvferry.manager.calls import Call, Session
from kvferry.protocol.keys import Keys

if TYPE_CHECKING:
    from kvferry.server.hub import Hub
    from kvferry.server.transfers import Transfer

DELIVERED = "delivered"
_REMEMBERED = 1 << 14


@dataclass(slots=True, eq=False)
class Parcel:
    id: str
    ticket: int
    model: str
    expires: float
    producer: Session
    consumer: Session | None = None
    watcher: Call | None = None
    keys: Keys | None = None
    hold: ReadPin | None = None  # once it is published
    transfer: "Transfer | None" = None
    outcome: str = ""


class Handoffs:
    def __init__(self, hub: "Hub", capacity: int) -> None:
        self.gate = Gate(capacity)
        self._hub = hub
        self._parcels: dict[str, Parcel] = {}
        self._outcomes: OrderedDict[str, str] = OrderedDict()

    def admit(self, producer: Session, model: str, ttl: float) -> str:
        parcel = Parcel(secrets.token_hex(16), self.gate.admit(), model, self._hub.now + ttl, producer)
        self._parcels[parcel.id] = parcel
        return parcel.id

    def find(self, handoff: str) -> Parcel:
        if handoff in self._parcels:
            return self._parcels[handoff]
        outcome = self._outcomes.get(handoff, "unknown to this coordinator")
        raise (AlreadyRead if outcome == DELIVERED else StaleHandle)(f"the handoff has ended: {outcome}")

    def watch(self, handoff: str, call: Call) -> None:
        """Reply with the outcome, when there is one."""
        if handoff in self._outcomes:
            call.reply(self._outcomes[handoff])
        else:
            self.find(handoff).watcher = call
            call.park()

    def abort(self, handoff: str) -> None:
        if parcel := self._parcels.get(handoff):
            self.end(parcel, "aborted")

    def end(self, parcel: Parcel, outcome: str) -> None:
        if parcel.outcome:
            return
        parcel.outcome = self._outcomes[parcel.id] = outcome
        if len(self._outcomes) > _REMEMBERED:
            self._outcomes.popitem(last=False)
        del self._parcels[parcel.id]
        (self.gate.acknowledge if outcome == DELIVERED else self.gate.abort)(parcel.ticket)
        self._hub.counters[f"handoffs: {outcome}"] += 1
        if parcel.transfer:
            parcel.transfer.stop()  # it has pins of its own, until the ranks are at rest
        if parcel.hold:
            self._hub.index.release(parcel.hold)
        if parcel.watcher:
            parcel.watcher.reply(outcome)

    def lose(self, client: Session) -> None:
        for parcel in list(self._parcels.values()):
            if client is (parcel.consumer or parcel.producer):
                self.end(parcel, "its consumer left" if parcel.consumer else "its producer left")

    def clear(self, model: str | None) -> None:
        for parcel in [parcel for parcel in self._parcels.values() if model in (None, parcel.model)]:
            self.end(parcel, "cleared")

    def tick(self) -> None:
        for parcel in list(self._parcels.values()):
            delivering = parcel.consumer and parcel.transfer and not self._hub.is_paused(parcel.model)
            if parcel.expires < self._hub.now and not delivering:
                self.end(parcel, "expired")
