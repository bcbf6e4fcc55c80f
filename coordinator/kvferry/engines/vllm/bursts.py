"""Makes a burst of requests with one cached prefix load it once.

vLLM puts loaded blocks into its own prefix cache only when their load has ended. A request that needs the same blocks
sooner would get a copy of its own, so it waits for that load instead, and then finds them on the device.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvferry.engines.vllm.requests import RequestState

# A request waits only for a load of which it needs this share, so one that has a few blocks in common with a very long
# prompt is not held up by it.
_LEAST_SHARE = 0.25


class _Leader(NamedTuple):
    """A request that is being loaded."""

    request: Any
    tokens: int  # a request that has this many leading tokens in common with it may wait for it

    @property
    def loading(self) -> bool:
        return bool(self.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)


class Bursts:
    def __init__(self, alignment: int, hash_tokens: int, *, loads_every_block: bool) -> None:
        """With sliding windows or states, a load has only the last blocks, and serves only those who need all of it."""
        self._alignment, self._hash_tokens = alignment, hash_tokens
        self._share = _LEAST_SHARE if loads_every_block else 1
        self._leaders: defaultdict[bytes, list[_Leader]] = defaultdict(list)  # by the hash of the first block loaded
        self._followed: dict[str, _Leader] = {}  # the last that each request has waited for

    def lead(self, state: RequestState, start: int) -> None:
        """The request has begun to load from token `start`."""
        if blocks := (state.loaded_tokens - start) // self._alignment:
            leader = _Leader(state.request, start + max(int(blocks * self._share), 1) * self._alignment)
            self._leaders[self._hash(state.request, start + self._alignment)].append(leader)

    def should_wait(self, state: RequestState, end: int) -> bool:
        """Whether another request is loading blocks that this one needs on its way to token `end`."""
        start, earlier = state.local_tokens, self._followed.get(state.id)
        if earlier and start < earlier.tokens:
            # If that load has not helped, because it failed for example, the others do not queue up to try in turn.
            return earlier.loading
        if not self._leaders or start + self._alignment > end:
            return False
        for leader in self._leaders.get(self._hash(state.request, start + self._alignment), ()):
            tokens = leader.tokens
            if (
                leader.loading
                and tokens <= end
                and self._hash(state.request, tokens) == self._hash(leader.request, tokens)
            ):
                self._followed[state.id] = leader
                return True
        return False

    def forget(self, state: RequestState) -> None:
        """The request has begun to run, or has ended."""
        self._followed.pop(state.id, None)

    def drop_finished_loads(self) -> None:
        for first, leaders in list(self._leaders.items()):
            leaders[:] = [leader for leader in leaders if leader.loading]
            if not leaders:
                del self._leaders[first]

    def _hash(self, request: Any, tokens: int) -> bytes:
        """vLLM's own hash of a prefix, which decides what its cache shares."""
        found: bytes = request.block_hashes[tokens // self._hash_tokens - 1]
        return found
