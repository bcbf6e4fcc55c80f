"""The connector's half in vLLM's scheduler: it decides what to load and store. Only vLLM's thread calls it."""

import logging
import math
import socket
import time
from collections import defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from kvferry.client.admin import Admin
from kvferry.engines.vllm.handoffs import Handoffs
from kvferry.engines.vllm.identity import digest, identify_adapter, identify_model
from kvferry.engines.vllm.messages import Greeting, Orders, Seat
from kvferry.engines.vllm.parts import Part, Search
from kvferry.engines.vllm.settings import may_store, refusal
from kvferry.engines.vllm.stores import Stores
from kvferry.engines.vllm.versions import allow_passing_over, before_reset, configured_at
from kvferry.errors import Unavailable

log = logging.getLogger(__name__)

_GRACE = 0.001  # seconds of each step in which an answer from host memory can save its request a step
_IDLE_WAIT = 0.005  # an engine that spins with nothing to run keeps the GIL from the threads that it waits for
_LOOKUP_PATIENCE = 2.0
_CLEAR_PATIENCE = 5.0


@dataclass(slots=True)
class _Tracked:
    request: Any
    adapter: Future[str] | None
    search: Search | None = None
    deadline: float | None = None  # of the search
    may_load: bool = True
    load_failed: bool = False  # and it has not been matched since
    stored: int | None = None  # tokens that need no further store; None unless its blocks may be stored

    @property
    def is_storable(self) -> bool:
        return self.stored is not None and may_store(self.request) and (not self.adapter or self.adapter.done())


class _Load(NamedTuple):
    began: float
    wanted: dict[Future[int], int]  # each part's count, if all goes well
    size: int
    end: int  # the token that it reaches

    @property
    def awaited(self) -> Future[int]:
        """One of the futures, which is done only if all are."""
        return min(self.wanted, key=Future.done)

    @property
    def succeeded(self) -> bool:
        return all(not future.exception() and future.result() == count for future, count in self.wanted.items())


class Planner:
    def __init__(self, vllm_config: Any, kv_cache_manager: Any) -> None:
        self._vllm_config, self._manager = vllm_config, kv_cache_manager
        self._model = identify_model(vllm_config)
        self._parts: list[Part] = []
        self._alignment = self._smallest_block = 1
        self._tracked: dict[str, _Tracked] = {}
        self._loads: dict[str, _Load] = {}
        self._searching: list[Future[Any]] = []  # what this step has passed over requests for
        self._ended: list[tuple[_Tracked, int]] = []
        self._adapters = ThreadPoolExecutor(1, "kvferry-adapters")
        self._step = 0
        self._done: dict[Seat, int] = {}
        self._grace = _GRACE
        self._idle = False
        self.figures: defaultdict[str, float] = defaultdict(int)
        self.stores = Stores(kv_cache_manager.block_pool, self.figures)
        self._handoffs = Handoffs(self._parts, self.stores, self.figures, drafts=bool(vllm_config.speculative_config))
        before_reset(kv_cache_manager, self._before_reset)

    def meet(self, greetings: dict[Seat, Greeting]) -> None:
        if self._parts:  # workers greet again when they wake
            return
        if others := {greeting.host for greeting in greetings.values()} - {socket.gethostname()}:
            raise refusal(f"a replica with workers on another host ({min(others)}); keep each replica on one host")
        offers = [offer for (_, tp_rank), one in sorted(greetings.items()) if tp_rank == 0 for offer in one.offers]
        self._parts += [Part(offer, self._manager) for offer in offers]
        self._parts.sort(key=lambda part: -len(part.needed(0, 1 << 30)))  # full attention narrows a search the most
        self._alignment = math.lcm(*(part.block_tokens for part in self._parts))
        self._smallest_block = min(part.block_tokens for part in self._parts)
        self._done = dict.fromkeys(greetings, 0)
        for part in self._parts:
            part.client.start()

    def match(self, request: Any, local: int) -> int | None:
        """How many tokens can be loaded after the first `local`. None until that is known."""
        tracked = self._track(request)
        tracked.stored = None  # it holds no blocks: it is new, or was preempted
        if tracked.load_failed:
            # It is still queued ahead of loaded requests, and would wait for their blocks for ever. Being passed over
            # moves it behind them.
            tracked.load_failed = False
            allow_passing_over(request)
            return None
        end = min(request.num_tokens - 1, self._hashed(request)) // self._alignment * self._alignment
        tickets = self._handoffs.admit(request, end)
        if not tracked.may_load or not (end > local or tickets or self._handoffs.is_expected(request)):
            return 0
        if tracked.search and tracked.search.start != local:
            self._forget_search(tracked)
        tracked.deadline = tracked.deadline or time.monotonic() + _LOOKUP_PATIENCE
        if not all(self._await(future) for future in (tracked.adapter, tickets) if future):
            return self._keep_waiting(tracked)
        if not tracked.search:
            identity = self._identity(tracked)
            end = self._handoffs.expect(request, identity, end)
            keys = [part.keys_to(request, identity, local // part.block_tokens, end) for part in self._parts]
            tracked.search = Search(self._parts, keys, local, end, self._alignment)
        if not self._await(tracked.search.found):
            return self._keep_waiting(tracked)
        found = tracked.search.found.result()
        if self._handoffs.is_on_its_way(request, found):
            self._forget_search(tracked)
            return None
        return found - local

    def admit(self, request: Any, external: int) -> None:
        """The request has blocks, and vLLM has accepted `external` of the tokens that were matched."""
        tracked = self._track(request)
        search = tracked.search
        self._forget_search(tracked)
        if not external:
            self._handoffs.settle(request.request_id, search.start if search else 0)
            tracked.stored = tracked.stored or 0
            return
        assert search
        end = search.start + external
        wanted, size = {}, 0
        for part, blocks, keys in search.plan(end):
            wanted[part.client.load(keys, [block.block_id for block in part.table(request, blocks)])] = len(keys)
            size += len(keys) * part.block_size
        if end % self._alignment and end != search.found.result():  # vLLM cut the hit where no load can end
            wanted = dict.fromkeys(wanted, -1)
        self._loads[request.request_id] = _Load(time.monotonic(), wanted, size, end)
        tracked.stored = end

    def orders(self, scheduler_output: Any) -> Orders:
        self._step += 1
        self._grace = _GRACE
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            tracked = self._tracked[request_id]
            computed = tracked.request.num_computed_tokens + count
            self._plan_stores(tracked, computed)
            if self._handoffs.is_due(tracked.request, computed) and tracked.is_storable:
                self._handoffs.publish(self._step, tracked.request, self._identity(tracked))
        self._idle = not scheduler_output.num_scheduled_tokens
        self.stores.collect(self._step)
        failed = self._take_loads(succeeded=False)
        for tracked in (self._tracked[request_id] for request_id in failed if request_id in self._tracked):
            self.figures["failed_loads"] += 1
            tracked.may_load, tracked.stored = False, None  # or a bad entry would be tried for ever
            tracked.load_failed = True
            self._handoffs.settle(tracked.request.request_id, 0)
        in_doubt = any(future.exception() for load in failed.values() for future in load.wanted)
        return Orders(self._step, in_doubt or self.stores.needs_fence(self._step), set(failed))

    def hear(self, output: Any) -> None:
        """A step has ended. Adds the loads that have succeeded to what the workers said."""
        if progress := output.kv_connector_worker_meta:
            self._done.update(progress.steps)
        while self._ended:
            self._plan_last_states(*self._ended.pop())
        self.stores.advance(min(self._done.values()))
        searching, self._searching = self._searching, []
        if self._idle and not any(one.request.status == RequestStatus.RUNNING for one in self._tracked.values()):
            loading = [load.awaited for load in self._loads.values()]
            wait([*searching, *loading, *self.stores.sent], _IDLE_WAIT, FIRST_COMPLETED)
        self.stores.collect(self._step + 1)
        for request_id, load in self._take_loads(succeeded=True).items():
            self.figures["loads"] += 1
            self.figures["loaded_bytes"] += load.size
            self.figures["load_seconds"] += time.monotonic() - load.began
            self._handoffs.settle(request_id, load.end)
            output.finished_recving = {request_id, *(output.finished_recving or ())}

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Gives the response's `kv_transfer_params`."""
        tracked = self._track(request)  # one that was never matched may still have a handoff to give up
        del self._tracked[request.request_id]
        self._forget_search(tracked)
        if load := self._loads.get(request.request_id):  # vLLM keeps its blocks until the load is reported
            for future in load.wanted:
                future.cancel()
        elif (computed := request.num_computed_tokens - request.num_in_flight_tokens) > 0:
            self._plan_stores(tracked, computed)
            self._ended.append((tracked, computed))
        return self._handoffs.finish(request)

    def reset(self) -> None:
        """The weights may be about to change, or have changed, into ones that no file describes.

        So besides clearing, this server goes on under keys of its own. Its replicas are reset alike, and still share.
        """
        self._model = digest(self._model, configured_at(self._vllm_config))
        self._ended.clear()
        for tracked in self._tracked.values():
            self._forget_search(tracked)
            tracked.stored = None
        replica = self._parts[0].client.replica
        try:
            Admin(replica.address, key=replica.key).clear(replica.model, _CLEAR_PATIENCE)
        except Unavailable as error:
            log.warning("this server will not use its old entries, but they could not be cleared: %s", error)

    def close(self) -> None:
        self._adapters.shutdown(wait=False)
        self._handoffs.close()
        for part in self._parts:
            part.client.close()

    def _track(self, request: Any) -> _Tracked:
        if (tracked := self._tracked.get(request.request_id)) is None:
            lora = request.lora_request
            adapter = lora and self._adapters.submit(identify_adapter, self._vllm_config, lora.lora_path)
            tracked = self._tracked[request.request_id] = _Tracked(request, adapter)
            self._handoffs.receive(request)
        return tracked

    def _identity(self, tracked: _Tracked) -> str:
        return self._model + (tracked.adapter.result() if tracked.adapter else "")

    def _hashed(self, request: Any) -> int:
        """Tokens that vLLM has hashed. Those that are only drafted, or still being sampled, are not."""
        tokens: int = len(request.block_hashes) * self._manager.block_pool.hash_block_size
        return tokens

    def _await(self, future: Future[Any]) -> bool:
        if self._grace > 0 and not future.done():
            began = time.monotonic()
            wait([future], self._grace)
            self._grace -= time.monotonic() - began
        if not (done := future.done()):
            self._searching.append(future)
        return done

    def _keep_waiting(self, tracked: _Tracked) -> int | None:
        assert tracked.deadline
        if time.monotonic() < tracked.deadline:
            return None
        self.figures["lookup_timeouts"] += 1
        tracked.may_load = False
        return 0

    def _forget_search(self, tracked: _Tracked) -> None:
        if tracked.search:
            tracked.search.found.cancel()
        tracked.search = tracked.deadline = None

    def _take_loads(self, *, succeeded: bool) -> dict[str, _Load]:
        """The loads that have ended, and ended that way, by request."""
        ended = [name for name, load in self._loads.items() if load.awaited.done() and load.succeeded == succeeded]
        return {name: self._loads.pop(name) for name in ended}

    def _before_reset(self) -> None:
        self.stores.settle(self._step + 1)
        if self._vllm_config.weight_transfer_config:  # here a reset means new weights, whoever is told of it
            self.reset()

    def _plan_stores(self, tracked: _Tracked, computed: int) -> None:
        start, end = tracked.stored, min(computed, self._hashed(tracked.request))
        if start is None or start // self._smallest_block >= end // self._smallest_block:
            return
        if self._plan(tracked, self._parts, start, end):
            tracked.stored = end

    def _plan_last_states(self, tracked: _Tracked, computed: int) -> None:
        """vLLM caches the state that the next turn resumes from only as it frees the request."""
        end = min(computed, self._hashed(tracked.request)) // self._alignment * self._alignment
        if end:
            self._plan(tracked, [part for part in self._parts if part.holds_states], end - 1, end)

    def _plan(self, tracked: _Tracked, parts: list[Part], start: int, end: int) -> bool:
        request = tracked.request
        if not tracked.is_storable or not all(part.client.connected for part in parts):
            return False
        for part in parts:
            for span, blocks in part.filled(request, start, end):
                self.stores.plan(self._step, part, part.keys(request, self._identity(tracked), span), blocks)
        return True
