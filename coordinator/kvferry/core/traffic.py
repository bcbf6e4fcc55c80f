"""Copies of the lookups and stores that clients make, for `kvferry record`. With no recorder they cost nothing."""

from kvferry.core.replicas import ReplicaGroup
from kvferry.core.requests import Request
from kvferry.protocol.keys import Keys
from kvferry.protocol.traffic import Call, Calls

_MAX_BYTES = 24 << 20  # Calls are dropped while a recorder has this much to fetch. With one more, it fits in a frame.
_CALL_SIZE = 256  # About what a call takes in memory, apart from its keys.


class Traffic:
    def __init__(self) -> None:
        self.recorders: list[RecorderSession] = []

    def note(self, request: Request, replica: ReplicaGroup, keys: Keys, *, is_store: bool) -> None:
        geometry = replica.spec.block_tokens, replica.page_size
        call = Call(request.received_at, is_store, replica.namespace_digest, *geometry, keys.packed, keys.parent)
        for recorder in self.recorders:
            recorder.add(call)


class RecorderSession:
    """Keeps the calls that are made while its connection lasts, until they are fetched."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._waiting, self._bytes = Calls([], 0), 0
        traffic.recorders.append(self)

    def add(self, call: Call) -> None:
        if self._bytes < _MAX_BYTES:
            self._waiting.calls.append(call)
            self._bytes += _CALL_SIZE + len(call.keys)
        else:
            self._waiting.dropped += 1

    def fetch(self, request: Request) -> None:
        request.reply(self._waiting)
        self._waiting, self._bytes = Calls([], 0), 0

    def close(self, *, orderly: bool) -> None:
        self._traffic.recorders.remove(self)
