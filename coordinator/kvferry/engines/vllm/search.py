"""The search for the longest prefix that every cache group can resume from."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from kvferry.engines.vllm.cache_group import CacheGroup
from kvferry.engines.vllm.identity import Identity
from kvferry.engines.vllm.requests import RequestState
from kvferry.protocol.keys import Keys


@dataclass
class _GroupSearch:
    group: CacheGroup
    keys: Keys  # from the search's start
    cached: range = range(0)  # blocks that are known to be cached


class PrefixSearch:
    """Finds the furthest token from `start` to `end` for which every group has the blocks that it needs.

    Full attention needs every block before that token, a sliding window the last few, and a state-space layer one. A
    missing block rules out every later token that is still in question, so the search steps back to it and asks again.
    It never waits: each answer leads to the next lookup on a client's thread.
    """

    def __init__(
        self, groups: Sequence[CacheGroup], state: RequestState, identity: Identity, span: range, alignment: int
    ) -> None:
        self.identity, self.start, self._end, self._alignment = identity, span.start, span.stop, alignment
        self._searches = [
            _GroupSearch(group, group.keys(group.hashes(state, span.start // group.block_tokens, span.stop), identity))
            for group in (groups if span else ())
        ]
        self.interrupted = False  # the coordinator was lost before it had answered
        self.found: Future[int] = Future()  # cancelling it ends the search
        self._look_up()

    def blocks_to_load(self, end: int) -> Iterator[tuple[CacheGroup, range, Keys]]:
        """What each group must load for the request to go on from token `end`."""
        for search in self._searches:
            blocks, first = search.group.needed_blocks(self.start, end), self.start // search.group.block_tokens
            yield search.group, blocks, search.keys[blocks.start - first : blocks.stop - first]

    def _look_up(self) -> None:
        while self._end > self.start and not self.found.cancelled() and (unknown := self._next_unknown()):
            search, blocks, keys = unknown
            answer = search.group.client.lookup_async(keys)
            if not answer.done():
                answer.add_done_callback(partial(self._resume, search, blocks))
                return
            self._record(search, blocks, answer.result())
        if self.found.set_running_or_notify_cancel():
            self.found.set_result(max(self._end, self.start))

    def _next_unknown(self) -> tuple[_GroupSearch, range, Keys] | None:
        for search, (_, blocks, keys) in zip(self._searches, self.blocks_to_load(self._end), strict=True):
            if blocks and (blocks[0] not in search.cached or blocks[-1] not in search.cached):
                return search, blocks, keys
        return None

    def _resume(self, search: _GroupSearch, blocks: range, answer: Future[int]) -> None:
        self._record(search, blocks, answer.result())
        self._look_up()

    def _record(self, search: _GroupSearch, blocks: range, count: int) -> None:
        search.cached = blocks[:count]
        self.interrupted |= not search.group.client.connected
        reach = 0 if self.interrupted else (blocks.start + count) * search.group.block_tokens
        if reach < self._end:
            self._end = reach // self._alignment * self._alignment
