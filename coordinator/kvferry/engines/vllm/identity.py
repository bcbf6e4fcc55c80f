"""Which weights the workers have, from their reports, and so which keys a request may load from and store under.

A change is noticed some time after it happens, and vLLM's own prefix cache keeps the KV of the old weights until it is
reset, as its encoder cache keeps their embeddings of media. So each request has an `oldest_step`, before which nothing
in its KV was made, and each change has the first step that is known to have run with the new weights. A request may
store only if it is no older than the last change.
"""

import logging
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from kvferry.engines.common.weights import RankWeights, weights_identity
from kvferry.engines.vllm.adapters import identify_adapter_files
from kvferry.engines.vllm.messages import RankId, StepReport
from kvferry.engines.vllm.metrics import Counters
from kvferry.engines.vllm.requests import RequestState
from kvferry.engines.vllm.settings import digest

log = logging.getLogger(__name__)


class Identity(NamedTuple):
    model: str
    adapter: str | None


class _AdapterUse(NamedTuple):
    identity: str | None  # None if it is unknown
    since: int  # the first step at which this name is known to have meant that identity


class IdentityTracker:
    def __init__(self, vllm_config: Any, ranks: Mapping[RankId, RankWeights], counters: Counters) -> None:
        self._counters, self._prefix_caching = counters, vllm_config.cache_config.enable_prefix_caching
        self._ranks = dict(sorted(ranks.items()))
        self.weights = weights_identity(list(self._ranks.values()))
        self._changed_at = 0
        self._known_from = 0  # a report of an earlier step is out of date
        self.checked_step = 0  # the weights of this step, and of all before it, are known
        self.reported_step = 0
        self._lora_settings = digest(lora=vllm_config.lora_config)
        self._adapters_by_rank: dict[RankId, dict[int, str]] = {rank: {} for rank in self._ranks}
        self._adapters_in_flight: deque[tuple[int, set[tuple[str, int]]]] = deque()  # the names and ids of each step
        self._file_reader = ThreadPoolExecutor(1, "kvferry-adapters")
        # These two describe vLLM's prefix cache, which keeps each adapter's name apart. None stands for no adapter.
        self._adapter_uses: dict[str | None, _AdapterUse] = {}
        self._oldest_cached: dict[str | None, int] = {}
        self._oldest_encoded: int | None = None  # the first step that ran on media since the encoder cache was reset
        self._warned_of_encoder_cache = False

    @property
    def hashing(self) -> bool:
        """Whether the checkpoint's files are still being read, after which the keys change."""
        return any(rank.hashing for rank in self._ranks.values())

    def close(self) -> None:
        self._file_reader.shutdown(wait=False, cancel_futures=True)

    # What a request may use

    def read_adapter_files(self, state: RequestState) -> Future[str | None] | None:
        """If the workers will have to load the request's adapter, what to wait for before `for_load`."""
        if not (lora := state.request.lora_request) or self._loaded_adapter(lora):
            return None
        state.adapter_files = state.adapter_files or self._file_reader.submit(identify_adapter_files, lora)
        return state.adapter_files

    def for_load(self, state: RequestState) -> Identity | None:
        """What the request would run with if it started now, or None if that is not known."""
        if not (lora := state.request.lora_request):
            return Identity(self.weights, None)
        adapter, files = self._loaded_adapter(lora), state.adapter_files
        if not adapter and files and files.done() and not files.exception():
            adapter = files.result()
        return self._with_adapter(adapter)

    def is_outdated(self, state: RequestState) -> bool:
        """Whether some of the request's KV is already known to be older than the weights."""
        return state.oldest_step is None or state.oldest_step < self._changed_at

    def for_store(self, state: RequestState, oldest_step: int) -> Identity | None:
        """What made the request's KV in the steps that have been checked, or None if that may be a mixture."""
        if oldest_step < self._changed_at:
            return None
        if state.adapter_name is None:
            return Identity(self.weights, None)
        use = self._adapter_uses.get(state.adapter_name)
        return self._with_adapter(use.identity) if use and oldest_step >= use.since else None

    # What the scheduler has done

    def add_kv(self, state: RequestState, step: int, *, reuses_cache: bool) -> None:
        """The request is putting KV from `step` on the device, perhaps after some from vLLM's prefix cache."""
        name = state.adapter_name
        self._oldest_cached[name] = min(self._oldest_cached.get(name, step), step)
        oldest = self._oldest_cached[name] if reuses_cache else step
        state.oldest_step = oldest if state.oldest_step is None else min(state.oldest_step, oldest)

    def add_embeddings(self, state: RequestState, step: int) -> None:
        """A request with media runs in `step`, perhaps on embeddings from vLLM's encoder cache."""
        assert state.oldest_step is not None
        self._oldest_encoded = self._oldest_encoded or step
        state.oldest_step = min(state.oldest_step, self._oldest_encoded)
        if self._oldest_encoded < self._changed_at and not self._warned_of_encoder_cache:
            self._warned_of_encoder_cache = True
            log.warning(
                "the weights have changed since vLLM's encoder cache was last reset; until it is, requests with "
                "media are not stored"
            )

    def note_load(self, state: RequestState, identity: Identity, step: int) -> None:
        if state.adapter_name is not None and identity.adapter:
            self._note_adapter(state.adapter_name, identity.adapter.removeprefix(self._lora_settings), step)

    def note_step(self, step: int, states: Iterable[RequestState]) -> None:
        loras = (state.request.lora_request for state in states)
        if used := {(lora.lora_name, lora.lora_int_id) for lora in loras if lora}:
            self._adapters_in_flight.append((step, used))

    def note_empty_device(self) -> None:
        self._adapter_uses.clear()
        self._oldest_cached.clear()

    def note_empty_encoder_cache(self) -> None:
        self._oldest_encoded, self._warned_of_encoder_cache = None, False

    # What the workers have seen

    def update(self, report: StepReport) -> None:
        self.reported_step = report.step
        if report.step >= self._known_from:
            self._update_weights({rank: one.weights for rank, one in report.ranks.items()}, report.step)
            oldest = min(self._oldest_cached.values(), default=report.step)
            if self._prefix_caching and oldest < self._changed_at == report.step:
                log.warning(
                    "the weights have changed since vLLM's prefix cache was last reset; until it is, requests that "
                    "reuse its blocks are not stored"
                )
            if len(report.ranks) == len(self._ranks) and all(one.checked for one in report.ranks.values()):
                self.checked_step = report.step
        for rank, one in report.ranks.items():
            if one.adapters is not None:
                self._adapters_by_rank[rank] = one.adapters
        while self._adapters_in_flight and self._adapters_in_flight[0][0] <= report.step:
            step, used = self._adapters_in_flight.popleft()
            identities: dict[str, set[str | None]] = {}
            for name, adapter_id in used:
                identities.setdefault(name, set()).add(self._adapter_in_workers(adapter_id))
            for name, found in identities.items():  # two adapters with one name share blocks in vLLM's cache
                self._note_adapter(name, found.pop() if len(found) == 1 else None, step)

    def update_between_steps(self, ranks: Mapping[RankId, RankWeights], last_step: int) -> None:
        """Every worker has checked its weights, after running `last_step`."""
        self._known_from, self.checked_step = last_step + 1, last_step
        self._update_weights(ranks, last_step + 1)

    def _update_weights(self, ranks: Mapping[RankId, RankWeights], step: int) -> None:
        if all(self._ranks[rank] == weights for rank, weights in ranks.items()):
            return
        if any(self._ranks[rank].memory != weights.memory for rank, weights in ranks.items()):
            self._changed_at = step
            self._counters["weight_changes"] += 1
        self._ranks.update(ranks)
        self.weights = weights_identity(list(self._ranks.values()))

    def _note_adapter(self, name: str, identity: str | None, step: int) -> None:
        if (use := self._adapter_uses.get(name)) is None:
            self._adapter_uses[name] = _AdapterUse(identity, 0)
        elif use.identity != identity:
            self._adapter_uses[name] = _AdapterUse(identity, max(use.since, step))

    def _loaded_adapter(self, lora_request: Any) -> str | None:
        return None if lora_request.load_inplace else self._adapter_in_workers(lora_request.lora_int_id)

    def _adapter_in_workers(self, adapter_id: int) -> str | None:
        identities = [adapters.get(adapter_id) for adapters in self._adapters_by_rank.values()]
        if None in identities:
            return None
        return identities[0] if len(set(identities)) == 1 else repr(identities)

    def _with_adapter(self, adapter: str | None) -> Identity | None:
        return Identity(self.weights, self._lora_settings + adapter) if adapter else None
