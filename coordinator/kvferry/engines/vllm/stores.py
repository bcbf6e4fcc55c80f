"""Stores and publications, from the step that fills their blocks until no rank can be reading them.

    planned ── workers have done the step ──▶ sent ── a count ──▶ released
                                                └── Unavailable ──▶ in doubt ── workers have drained ──▶ released

Each holds a reference to its blocks all the while, so its request may end, be preempted or slide its window on.
"""

from collections import defaultdict, deque
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from kvferry.client.handoff import Ticket
from kvferry.engines.vllm.parts import Part
from kvferry.errors import Unavailable
from kvferry.protocol.keys import Keys

_SETTLE_PATIENCE = 5.0


class _Store(NamedTuple):
    part: Part
    keys: Keys
    blocks: list[Any]
    ticket: Ticket | None  # makes it a publication

    def send(self) -> Future[Any]:
        client, ids = self.part.client, [block.block_id for block in self.blocks]
        return client.publish(self.keys, ids, ticket=self.ticket) if self.ticket else client.store(self.keys, ids)


class Stores:
    def __init__(self, block_pool: Any, figures: defaultdict[str, float]) -> None:
        self._pool, self._figures = block_pool, figures
        self._planned: deque[tuple[int, _Store]] = deque()  # each with the step that it waits for
        self._in_doubt: deque[tuple[int, _Store]] = deque()
        self.sent: dict[Future[Any], _Store] = {}

    def __bool__(self) -> bool:
        return bool(self._planned or self.sent or self._in_doubt)

    @property
    def about_to_free_blocks(self) -> bool:
        stores = [*self.sent.values(), *(store for _, store in (*self._planned, *self._in_doubt))]
        return any(block.ref_cnt == 1 for store in stores for block in store.blocks)

    def needs_fence(self, step: int) -> bool:
        return bool(self._in_doubt) and self._in_doubt[-1][0] == step

    def plan(self, step: int, part: Part, keys: Keys, blocks: list[Any], ticket: Ticket | None = None) -> None:
        self._pool.touch(blocks)
        self._planned.append((step, _Store(part, keys, blocks, ticket)))

    def advance(self, done: int) -> None:
        """Every worker has finished step `done`."""
        while self._planned and self._planned[0][0] <= done:
            _, store = self._planned.popleft()
            self.sent[store.send()] = store
        while self._in_doubt and self._in_doubt[0][0] <= done:
            self._release(self._in_doubt.popleft()[1])

    def collect(self, next_step: int) -> None:
        for future in [future for future in self.sent if future.done()]:
            store = self.sent.pop(future)
            if not store.ticket:
                count = 0 if future.exception() else future.result()
                self._figures["stores"] += 1
                self._figures["stored_bytes"] += count * store.part.block_size
                self._figures["short_stores"] += count < len(store.keys)
            if isinstance(future.exception(), Unavailable):
                self._in_doubt.append((next_step, store))
            else:
                self._release(store)

    def settle(self, next_step: int) -> None:
        """Let go of every block that can be let go of without another step."""
        while self._planned:
            self._release(self._planned.pop()[1])
        for future in wait(self.sent, _SETTLE_PATIENCE).not_done:  # held by a pause, say
            future.cancel()
        wait(self.sent, _SETTLE_PATIENCE)
        self.collect(next_step)

    def _release(self, store: _Store) -> None:
        self._pool.free_blocks(reversed(store.blocks))  # so that vLLM evicts the end of a prefix first
