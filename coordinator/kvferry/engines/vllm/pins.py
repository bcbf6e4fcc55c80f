"""Passes requests' hints on to the coordinator. Nothing waits for its answers; it counts the pins that it refuses."""

from kvferry.engines.vllm.cache_group import CacheGroup
from kvferry.engines.vllm.identity import IdentityTracker
from kvferry.engines.vllm.requests import RequestState
from kvferry.engines.vllm.stores import Stores
from kvferry.protocol.keys import Keys
from kvferry.protocol.messages import MAX_PIN_BLOCKS


class Pins:
    def __init__(self, groups: list[CacheGroup], alignment: int, identities: IdentityTracker, stores: Stores) -> None:
        self._groups, self._alignment, self._identities, self._stores = groups, alignment, identities, stores
        self._finished: list[tuple[RequestState, int]] = []  # With their tokens, until their stores have been sent.

    def __bool__(self) -> bool:
        return bool(self._finished)

    def prefetch(self, state: RequestState) -> None:
        """The request has just arrived, and may have to wait in vLLM's queue."""
        for group in self._groups:
            if keys := self._keys(group, state, state.request.num_tokens - 1):
                group.client.prefetch(keys)

    def finish(self, state: RequestState, computed_tokens: int) -> None:
        if state.parameters.hints.pins or state.parameters.hints.unpins:
            self._finished.append((state, computed_tokens))

    def advance(self) -> None:
        """A pin follows its request's stores on their connection, so the coordinator waits for their blocks."""
        while self._finished and not self._stores.has_unsent(self._finished[0][0]):
            state, tokens = self._finished.pop(0)
            for group in (group for group in self._groups if group.client.connected):
                for name in state.parameters.hints.unpins:
                    group.client.unpin_async(name=group.pin_name(name))
                if state.parameters.hints.pins and (keys := self._keys(group, state, tokens)):
                    for pin, seconds in state.parameters.hints.pins.items():
                        group.client.pin_async(keys, ttl=seconds, name=pin and group.pin_name(pin))

    def _keys(self, group: CacheGroup, state: RequestState, tokens: int) -> Keys | None:
        """Those that a request needs, to go on from as near to the end of the first `tokens` as it can."""
        end = min(tokens, state.hashes.hashed_tokens) // self._alignment * self._alignment
        identity = self._identities.for_load(state)
        if end <= 0 or identity is None or not group.client.connected:
            return None
        return group.keys(group.hashes(state, group.needed_blocks(0, end).start, end), identity)[:MAX_PIN_BLOCKS]
