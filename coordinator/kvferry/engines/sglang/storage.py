"""`KVFerryStorage`: SGLang's `HiCacheStorage`, on its zero-copy calls."""

import logging
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult

from kvferry.client.admin import Admin
from kvferry.engines.common.options import config_from, without_engine_options
from kvferry.engines.sglang.identity import identify_model, watch_weights, weight_updates
from kvferry.engines.sglang.pools import Pool
from kvferry.errors import ConfigError

log = logging.getLogger(__name__)

_REPLICATED_POOLS = {"kv", "indexer"}  # under MLA; state-space and draft pools are split among the ranks even then
_NEEDS_ZERO_COPY = 'kvferry serves only zero-copy calls; add "interface_v1": 1 to the extra config'
# The keys of the extra config that SGLang itself reads.
_SGLANG_OPTIONS = {"backend_name", "module_path", "class_name", "interface_v1", "tp_lcm_size", "prefetch_threshold"}
_SGLANG_OPTIONS |= {"prefetch_timeout_base", "prefetch_timeout_per_ki_token", "hicache_storage_pass_prefix_keys"}


class KVFerryStorage(HiCacheStorage):  # type: ignore[misc]
    """One rank's back end. SGLang's ranks act alone and agree afterwards, so each pool of each is its own replica.

    Its extra config takes kvferry's config keys, `config` for a TOML file, and `weights_version`.
    """

    # Every rank offers its pages, so every host of a server has them. Those that are replicated are kept once.
    requires_rank_local_backup = True

    def __init__(self, storage_config: Any, _: object = None) -> None:
        extra = storage_config.extra_config
        if not extra.get("interface_v1"):
            raise ConfigError(_NEEDS_ZERO_COPY)
        if storage_config.dcp_size > 1:
            raise ConfigError("kvferry cannot serve decode context parallelism; turn it off, or use another back end")
        self._config = config_from(without_engine_options(extra, _SGLANG_OPTIONS | {"weights_version"}))
        self._storage_config = storage_config
        self._model = storage_config.model_name or "sglang"
        watch_weights()
        self._identity = identify_model(extra.get("weights_version"))
        self._updates = weight_updates()
        self._warned = False
        self._pools: dict[str, Pool] = {}

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name, ranks = str(host_pool_name), self._storage_config
        if getattr(self, "registered_pools", {}).get(name) is host_pool:
            return
        share = None if ranks.is_rank_replicated and name in _REPLICATED_POOLS else (ranks.tp_rank, ranks.tp_size)
        seat = share, ranks.pp_rank, ranks.pp_size, ranks.attn_cp_rank, ranks.attn_cp_size
        pool = Pool(self._config, self._model, repr((self._identity, name, seat)), host_pool)
        if replaced := self._pools.get(name):
            replaced.close()
        self._pools[name] = pool
        super().register_mem_host_pool_v2(host_pool, name)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._pools["kv"].lookup(keys) if self._current() else 0

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._get("kv", keys, host_indices)

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._set("kv", keys, host_indices, (extra_info and extra_info.prefix_keys) or [])

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """Which lengths of the prefix every pool can restore."""
        keys = keys[: self.batch_exists(keys)]
        longest, restorable = {"kv": len(keys)}, set(range(1, len(keys) + 1))
        for transfer in pool_transfers or ():
            lengths = self._restorable(transfer, keys)
            longest[transfer.name] = max(lengths, default=0)
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:  # which by SGLang's rule never shortens a hit
                restorable.intersection_update(lengths)
        found = {name: pages for name, pages in longest.items() if pages}
        return PoolTransferResult(max(restorable, default=0), found, sorted(restorable))

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._get(one.name, one.keys or [], one.host_indices) for one in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._set(one.name, one.keys or [], one.host_indices, []) for one in transfers}

    def clear(self) -> None:
        Admin(self._config.coordinator.address, key=self._config.coordinator.key).clear(self._model)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _copying_call(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(_NEEDS_ZERO_COPY)

    get = batch_get = set = batch_set = _copying_call

    def _get(self, name: str, keys: list[str], indices: torch.Tensor | None) -> list[bool]:
        return _leading(self._pools[name].load(keys, indices) if indices is not None and self._current() else 0, keys)

    def _set(self, name: str, keys: list[str], indices: torch.Tensor | None, earlier: list[str]) -> list[bool]:
        if indices is None or not self._current():
            return _leading(0, keys)
        return _leading(self._pools[name].store(keys, indices, earlier), keys)

    def _restorable(self, transfer: Any, keys: list[str]) -> list[int]:
        pool = self._pools[transfer.name]
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return list(range(1, pool.lookup(keys) + 1))
        if transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
            return []
        window, present = len(transfer.keys or ()) or 1, pool.present(keys)
        return [end for end in range(1, len(keys) + 1) if all(present[max(end - window, 0) : end])]

    def _current(self) -> bool:
        """After an update, nothing says which weights computed a page that is waiting to be stored."""
        current = weight_updates() == self._updates
        if not current and not self._warned:
            self._warned = True
            log.warning("the weights have changed, so kvferry only misses; detach and attach the back end to go on")
        return current


def _leading(count: int, keys: list[str]) -> list[bool]:
    return [page < count for page in range(len(keys))]
