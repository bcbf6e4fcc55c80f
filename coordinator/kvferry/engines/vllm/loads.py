"""Loads, from the allocation of their blocks until vLLM is told how they ended."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from kvferry.engines.vllm.identity import Identity, IdentityTracker
from kvferry.engines.vllm.metrics import Counters
from kvferry.engines.vllm.requests import RequestState
from kvferry.engines.vllm.search import PrefixSearch


@dataclass(slots=True)
class Load:
    """One request's transfers, one for each cache group."""

    state: RequestState
    identity: Identity
    step: int  # the step that was being scheduled when it began
    usable: bool  # False if vLLM cut the hit at a token where no load can end
    began: float = field(default_factory=time.monotonic)
    block_counts: dict[Future[int], int] = field(default_factory=dict)  # what each transfer gives if all goes well
    size: int = 0
    cancelled: bool = False  # for an abort or a reset, so its failure says nothing about the cache

    @property
    def unfinished(self) -> list[Future[int]]:
        return [future for future in self.block_counts if not future.done()]

    @property
    def in_doubt(self) -> bool:
        """Whether a rank may still be writing to its blocks, although its transfers have ended."""
        return any(future.exception() for future in self.block_counts)

    @property
    def complete(self) -> bool:
        counts = self.block_counts.items()
        return self.usable and not self.in_doubt and all(future.result() == count for future, count in counts)


class Loads:
    def __init__(self, identities: IdentityTracker, counters: Counters) -> None:
        self._identities, self._counters = identities, counters
        self._in_flight: dict[str, Load] = {}
        self._failed: list[Load] = []

    @property
    def unfinished(self) -> list[Future[int]]:
        return [future for load in self._in_flight.values() for future in load.unfinished[:1]]

    @property
    def any_ended(self) -> bool:
        return not all(load.unfinished for load in self._in_flight.values())

    def start(self, state: RequestState, search: PrefixSearch, step: int, *, usable: bool) -> None:
        load = self._in_flight[state.id] = Load(state, search.identity, step, usable)
        for group, blocks, keys in search.blocks_to_load(state.loaded_tokens):
            block_ids = [block.block_id for block in group.block_table(state, blocks)]
            load.block_counts[group.client.load(keys, block_ids)] = len(keys)
            load.size += len(keys) * group.page_size

    def cancel(self, state: RequestState) -> None:
        """vLLM keeps the blocks of an aborted request until it is told that the load has ended."""
        if load := self._in_flight.get(state.id):
            load.cancelled = True
            for future in load.block_counts:
                future.cancel()

    def take_succeeded(self) -> list[Load]:
        """Call after a report from the workers. A load counts only if they still have the weights that it was for."""
        succeeded = []
        for load in list(self._in_flight.values()):
            if load.unfinished or load.step > self._identities.reported_step:
                continue
            del self._in_flight[load.state.id]
            if load.complete and load.identity == self._identities.for_load(load.state):
                self._counters["loads"] += 1
                self._counters["loaded_bytes"] += load.size
                self._counters["load_seconds"] += time.monotonic() - load.began
                succeeded.append(load)
            else:
                self._counters["failed_loads"] += 1
                self._failed.append(load)
        return succeeded

    def take_failed(self) -> list[Load]:
        failed, self._failed = self._failed, []
        return failed
