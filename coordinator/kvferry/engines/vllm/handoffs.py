"""Requests on their way from a prefill server to a decode server, by vLLM's `kv_transfer_params`.

    do_remote_decode:   tickets ──▶ publish with the step that completes the prompt ──▶ a handle in the response
    do_remote_prefill:  a handle ──▶ search until the prompt is there ──▶ load ──▶ claim, which lets go of the pins

Anyone can write a handle, so it never says which bytes to load. A decode server loads the keys of its own prompt, the
partial block's too, and its claim starts after the last block. The handoff is what keeps those pages in the pool.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from vllm.v1.request import RequestStatus

from kvferry.client.handoff import Handoff, Ticket
from kvferry.engines.vllm.identity import digest
from kvferry.engines.vllm.parts import Part
from kvferry.engines.vllm.settings import may_store
from kvferry.engines.vllm.stores import Stores
from kvferry.errors import Overloaded, Unavailable
from kvferry.protocol.messages import MAX_KEYS

log = logging.getLogger(__name__)

_TTL = 120.0  # seconds for the prefill, the proxy and the decode server's queue
_PUBLICATION_PATIENCE = 5.0  # vLLM answers the proxy while the blocks are still on their way to the pool
_FIELD = "kvferry_handoff"
_COMPLETED = RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED

_Id = Annotated[str, msgspec.Meta(max_length=64)]
_Blocks = Annotated[int, msgspec.Meta(ge=0, le=MAX_KEYS)]


class _Handle(msgspec.Struct):
    """It travels as a string, because some proxies turn integers into floats."""

    fingerprint: str
    handoffs: Annotated[list[tuple[_Id, _Blocks]], msgspec.Meta(max_length=1024)]
    sent: float = 0.0  # on the host's monotonic clock


@dataclass(slots=True)
class _Outgoing:
    end: int
    tickets: Future[list[Ticket]]  # one for each part, or none
    handle: _Handle | None = None  # once it is being published


@dataclass(slots=True)
class _Incoming:
    handle: _Handle
    end: int | None = None  # once the handle is known to be for this prompt


class Handoffs:
    """Only vLLM's thread calls it. Calls that wait for the coordinator run on a thread of its own, in order."""

    def __init__(self, parts: list[Part], stores: Stores, figures: defaultdict[str, float], *, drafts: bool) -> None:
        self._parts, self._stores, self._figures, self._drafts = parts, stores, figures, drafts
        self._outgoing: dict[str, _Outgoing] = {}
        self._incoming: dict[str, _Incoming] = {}
        self._errands = ThreadPoolExecutor(1, "kvferry-handoffs")

    def close(self) -> None:
        self._errands.shutdown(wait=False, cancel_futures=True)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Gives what the proxy is to pass on, if anything."""
        self.settle(request.request_id, 0)
        if (outgoing := self._outgoing.pop(request.request_id, None)) is None:
            return None
        handle = outgoing.handle
        if handle and request.status in _COMPLETED and not any(one.outcome.done() for one in outgoing.tickets.result()):
            self._figures["sent_handoffs"] += 1
            handle.sent = time.monotonic()
            return {"do_remote_prefill": True, "do_remote_decode": False, _FIELD: msgspec.json.encode(handle).decode()}
        self._figures["unsent_handoffs"] += 1
        self._errands.submit(lambda: self._abort(outgoing.tickets.result()))
        return None

    # On a prefill server

    def admit(self, request: Any, whole: int) -> Future[list[Ticket]] | None:
        """Asks the gate, once, if the request is to be handed on. A load could otherwise reach token `whole`."""
        wanted = (request.kv_transfer_params or {}).get("do_remote_decode") and may_store(request)
        if wanted and request.request_id not in self._outgoing and (end := self._reach(request, whole)):
            self._outgoing[request.request_id] = _Outgoing(end, self._errands.submit(self._take_tickets))
        return outgoing.tickets if (outgoing := self._outgoing.get(request.request_id)) else None

    def is_due(self, request: Any, computed: int) -> bool:
        outgoing = self._outgoing.get(request.request_id)
        return bool(outgoing and not outgoing.handle and computed >= outgoing.end and outgoing.tickets.done())

    def publish(self, step: int, request: Any, identity: str) -> None:
        """Call when it is due, and not as the request ends: by then a sliding window has dropped blocks."""
        outgoing = self._outgoing[request.request_id]
        spans = [part.needed(0, outgoing.end) for part in self._parts]
        tables = [part.sources(request, span) for part, span in zip(self._parts, spans, strict=True)]
        if not (tickets := outgoing.tickets.result()) or any(block.is_null for table in tables for block in table):
            return
        for part, span, table, ticket in zip(self._parts, spans, tables, tickets, strict=True):
            self._stores.plan(step, part, part.keys_to(request, identity, span.start, outgoing.end), table, ticket)
        handoffs = [(ticket.id, len(span)) for ticket, span in zip(tickets, spans, strict=True)]
        outgoing.handle = _Handle(self._fingerprint(request, identity, outgoing.end), handoffs)

    # On a decode server

    def receive(self, request: Any) -> None:
        """Call once for each request."""
        params = request.kv_transfer_params or {}
        if not params.get("do_remote_prefill"):
            return
        try:
            handle = msgspec.json.decode(params.get(_FIELD, ""), type=_Handle)
        except (msgspec.DecodeError, TypeError, ValueError):
            self._figures["missed_handoffs"] += 1
            return
        handle.sent = min(handle.sent, time.monotonic())
        self._incoming[request.request_id] = _Incoming(handle)

    def is_expected(self, request: Any) -> bool:
        return request.request_id in self._incoming

    def expect(self, request: Any, identity: str, whole: int) -> int:
        """The token that a search should try for: `whole`, unless a handoff goes further."""
        if (incoming := self._incoming.get(request.request_id)) is None:
            return whole
        end = self._reach(request, whole)
        if incoming.handle.fingerprint != self._fingerprint(request, identity, end):
            log.warning("request %s has the handoff of another prompt, or of a server that differs", request.request_id)
            self.settle(request.request_id, 0)
            return whole
        incoming.end = end
        return end

    def is_on_its_way(self, request: Any, found: int) -> bool:
        """Whether a search that ended at token `found` may get further soon."""
        incoming = self._incoming.get(request.request_id)
        if not incoming or found >= (incoming.end or 0) or not all(part.client.connected for part in self._parts):
            return False
        return time.monotonic() < incoming.handle.sent + _PUBLICATION_PATIENCE

    def settle(self, request_id: str, tokens: int) -> None:
        """The request has this many tokens on the device, and will load no more."""
        if incoming := self._incoming.pop(request_id, None):
            handoffs = [Handoff(*one) for one in incoming.handle.handoffs]
            arrived = incoming.end is not None and tokens >= incoming.end
            self._figures["received_handoffs" if arrived else "missed_handoffs"] += 1
            self._errands.submit(self._claim if arrived else self._abort, handoffs)

    def _reach(self, request: Any, whole: int) -> int:
        """All but the last token. A state cannot step back to that, and a drafter's KV depends on what is sampled."""
        return whole if self._drafts or any(part.holds_states for part in self._parts) else request.num_tokens - 1

    def _fingerprint(self, request: Any, identity: str, end: int) -> str:
        return digest([part.key_at(request, identity, end) for part in self._parts])

    # On its own thread

    def _take_tickets(self) -> list[Ticket]:
        tickets: list[Ticket] = []
        try:
            for part in self._parts:
                tickets.append(part.client.admit(_TTL))
        except (Overloaded, Unavailable):
            self._abort(tickets)
            return []
        return tickets

    def _claim(self, handoffs: list[Handoff]) -> None:
        try:
            for part, handoff in zip(self._parts, handoffs, strict=True):
                part.client.claim(handoff, (), start=handoff.blocks)
        except (LookupError, ValueError, Unavailable):  # the pages were there all the same
            self._abort(handoffs)

    def _abort(self, handoffs: Iterable[Handoff | Ticket]) -> None:
        client = self._parts[0].client
        for handoff in handoffs:
            if client.connected:
                client.abort(handoff)
