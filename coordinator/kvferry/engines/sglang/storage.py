"""`KVFerryStorage`: SGLang's `HiCacheStorage`, on its zero-copy calls."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from sglang.srt.runtime_context import get_model, get_serving

from kvferry.client.admin import Admin
from kvferry.engines.common.blocking_cache import ModelNames
from kvferry.engines.common.options import CoordinatorChoice, without_engine_options
from kvferry.engines.common.portability import NotPortable
from kvferry.engines.common.public_settings import public_settings
from kvferry.engines.common.settings import flat_digest
from kvferry.engines.sglang.hooks import watch_server
from kvferry.engines.sglang.metrics import BackendMetrics
from kvferry.engines.sglang.pools import Pool
from kvferry.engines.sglang.portability import HeadGroups, head_groups, weight_sharding
from kvferry.engines.sglang.settings import identify_settings
from kvferry.errors import ConfigError, Unavailable, UnknownModel

log = logging.getLogger(__name__)

# Under MLA these pools are the same on every rank. State-space and draft pools are split among the ranks even then.
_REPLICATED_POOLS = {"kv", "indexer"}
_NEEDS_ZERO_COPY = 'kvferry serves only zero-copy calls; add "interface_v1": 1 to the extra config'
# The keys of the extra config that SGLang itself reads.
_SGLANG_OPTIONS = {"backend_name", "module_path", "class_name", "interface_v1", "tp_lcm_size", "prefetch_threshold"}
_SGLANG_OPTIONS |= {"prefetch_timeout_base", "prefetch_timeout_per_ki_token", "hicache_storage_pass_prefix_keys"}


class KVFerryStorage(HiCacheStorage):  # type: ignore[misc]
    """One rank's back end. SGLang's ranks act alone and agree afterwards, so each pool of each is its own replica.

    Its extra config takes kvferry's config keys, `config` for a TOML file, and `weights_version`, which is
    added to the keys.
    """

    # Every rank stores its pages, so that every host of a server has them. A host keeps replicated pages once.
    requires_rank_local_backup = True

    def __init__(self, storage_config: Any, _: object = None) -> None:
        extra = storage_config.extra_config
        if not extra.get("interface_v1"):
            raise ConfigError(_NEEDS_ZERO_COPY)
        if storage_config.dcp_size > 1:
            raise ConfigError("kvferry cannot serve decode context parallelism; turn it off, or use another back end")
        options = without_engine_options(extra, _SGLANG_OPTIONS | {"weights_version"})
        self._coordinator = CoordinatorChoice.from_options(options)
        self._storage_config = storage_config
        self._watcher = watch_server()
        server = self._watcher.server
        known_as = get_serving().served_model_name, get_model().model_path, storage_config.model_name
        self._names = ModelNames.of(server.label(), known_as)
        settings = identify_settings(server.runners, bool(server.launch_adapters))
        settings["weights_version"] = repr(extra.get("weights_version"))
        self._settings, self._public_settings = flat_digest(settings), public_settings(settings)
        self._pools: dict[str, Pool] = {}
        self._shards: dict[str, object] = {}  # what each pool's keys say of this rank's place among the tensor ranks
        self._announced: str | None = None  # the identity of the weights that the coordinator was last told
        self._metrics = BackendMetrics(storage_config)
        self._watcher.backends.add(self)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        name, ranks = str(host_pool_name), self._storage_config
        if getattr(self, "registered_pools", {}).get(name) is host_pool:
            return
        shard, groups = self._share_of(name, host_pool)
        position = shard, ranks.pp_rank, ranks.pp_size, ranks.attn_cp_rank, ranks.attn_cp_size
        pool = Pool(self._coordinator, self._names, (self._settings, name, position), host_pool, groups)
        if replaced := self._pools.get(name):
            replaced.close()
        self._shards[name], self._pools[name], self._announced = shard, pool, None
        self.announce_identity(self._watcher.known_identity())
        super().register_mem_host_pool_v2(host_pool, name)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        with self._counting_faults():
            return self._pools["kv"].lookup(identity, keys) if (identity := self._identity()) else 0
        return 0

    def batch_get_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._load([("kv", keys, host_indices)])["kv"]

    def batch_set_v1(self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None) -> list[bool]:
        return self._store("kv", keys, host_indices, (extra_info and extra_info.prefix_keys) or [])

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        """Which lengths of the prefix every pool can restore."""
        with self._counting_faults():
            if identity := self._identity():
                return self._find_restorable(identity, keys, pool_transfers or ())
        return PoolTransferResult(0, {}, [])

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return self._load([(one.name, one.keys or [], one.host_indices) for one in transfers])

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {one.name: self._store(one.name, one.keys or [], one.host_indices, []) for one in transfers}

    def clear(self) -> None:
        coordinator = self._coordinator.config.coordinator
        with suppress(UnknownModel):  # A coordinator that has just restarted may know nothing of the model.
            Admin(coordinator.address, key=coordinator.key).clear(self._names.label)

    def get_stats(self) -> None:
        """SGLang calls this in every turn of its loop if its metrics are on. It has no field for a connection."""
        self._metrics.set_connected(all(pool.connected for pool in self._pools.values()))

    def announce_identity(self, weights: str | None) -> None:
        """Tell the coordinator what is in the keys, if that has changed. Any thread may call it."""
        if weights and weights != self._announced:
            self._announced, ranks = weights, self._storage_config
            sizes = {"pp_size": str(ranks.pp_size), "attn_cp_size": str(ranks.attn_cp_size)}
            for name, pool in list(self._pools.items()):
                settings = self._public_settings | sizes | {"weights": weights, "tp_shard": str(self._shards[name])}
                pool.announce(settings, f"{name} pool of rank {ranks.pp_rank, ranks.attn_cp_rank, ranks.tp_rank}")

    def close(self) -> None:
        self._watcher.backends.discard(self)
        for pool in self._pools.values():
            pool.close()
        self._metrics.set_connected(False)

    def _refuse_copying_call(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(_NEEDS_ZERO_COPY)

    get = batch_get = set = batch_set = _refuse_copying_call

    def _share_of(self, name: str, host_pool: Any) -> tuple[object, HeadGroups | None]:
        """What the keys must say of this rank's place among the tensor ranks, and its groups of heads if it has any."""
        ranks, runners = self._storage_config, self._watcher.server.runners
        sharding = weight_sharding(runners)
        if ranks.is_rank_replicated and name in _REPLICATED_POOLS:
            return sharding, None
        try:
            return None, head_groups(name, host_pool, ranks, runners)
        except NotPortable as reason:
            log.info("the %s pool is shared only at this tensor-parallel size, because %s", name, reason)
            return (ranks.tp_rank, ranks.tp_size, *(sharding or ())), None

    def _identity(self) -> str | None:
        """Another rank's report can change it at any time, so each transfer checks what was announced."""
        self.announce_identity(identity := self._watcher.identity())
        return identity

    @contextmanager
    def _counting_faults(self) -> Iterator[None]:
        """Ends the block if the coordinator does not answer. SGLang then asks no more about that request."""
        try:
            yield
        except Unavailable:
            self._metrics.count_fault()

    def _load(self, transfers: list[tuple[str, list[str], torch.Tensor | None]]) -> dict[str, list[bool]]:
        identity, results, fell_short = self._identity(), {}, False
        for name, keys, indices in transfers:
            done = 0
            if identity and indices is not None:
                with suppress(Unavailable):
                    done = self._pools[name].load(identity, keys, indices)
                fell_short |= done < len(keys)
            results[name] = _results(done, keys)
        if fell_short:
            self._metrics.count_fault()
        return results

    def _store(self, name: str, keys: list[str], indices: torch.Tensor | None, earlier: list[str]) -> list[bool]:
        done = 0
        if indices is not None and (identity := self._identity()):
            with suppress(Unavailable):
                done = self._pools[name].store(identity, keys, indices, earlier)
        return _results(done, keys)

    def _find_restorable(self, identity: str, keys: list[str], transfers: Iterable[Any]) -> Any:
        keys = keys[: self._pools["kv"].lookup(identity, keys)]
        longest, restorable = {"kv": len(keys)}, set(range(1, len(keys) + 1))
        for transfer in transfers:
            lengths = self._restorable_lengths(identity, transfer, keys)
            longest[transfer.name] = max(lengths, default=0)
            if transfer.hit_policy != PoolHitPolicy.BLOCK_GROUPS:  # By SGLang's rule, such a pool never limits a hit.
                restorable.intersection_update(lengths)
        found = {name: pages for name, pages in longest.items() if pages}
        return PoolTransferResult(max(restorable, default=0), found, sorted(restorable))

    def _restorable_lengths(self, identity: str, transfer: Any, keys: list[str]) -> list[int]:
        pool = self._pools[transfer.name]
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return list(range(1, pool.lookup(identity, keys) + 1))
        if transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
            return []
        window, cached = len(transfer.keys or ()) or 1, pool.lookup_each(identity, keys)
        return [end for end in range(1, len(keys) + 1) if all(cached[max(end - window, 0) : end])]


def _results(done: int, keys: list[str]) -> list[bool]:
    """Whether each page succeeded, given that the first `done` did."""
    return [page < done for page in range(len(keys))]
