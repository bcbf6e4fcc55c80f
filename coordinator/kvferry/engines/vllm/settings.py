"""What the connector takes from vLLM's config, and what it refuses."""

from typing import Any

from kvferry.config import Config
from kvferry.engines.common.options import config_from
from kvferry.engines.vllm.versions import check_version
from kvferry.errors import ConfigError


def load_config(vllm_config: Any) -> Config:
    options = vllm_config.kv_transfer_config.kv_connector_extra_config
    return config_from({key: value for key, value in options.items() if key != "weights_version"})


def may_store(request: Any) -> bool:
    return (request.kv_transfer_params or {}).get("kvferry_store", True) is True


def check_servable(vllm_config: Any, kv_cache_config: Any) -> None:
    check_version()
    model, cache, parallel = vllm_config.model_config, vllm_config.cache_config, vllm_config.parallel_config
    hashing, groups = cache.prefix_caching_hash_algo, kv_cache_config.kv_cache_groups
    refusals = {
        f"prefix_caching_hash_algo {hashing!r}, whose hashes can collide; use 'sha256'": "sha256" not in hashing,
        "prefill context parallelism; set prefill_context_parallel_size to 1": (
            parallel.prefill_context_parallel_size > 1
        ),
        "the external_launcher executor, whose schedulers must all decide alike; use 'mp'": (
            parallel.distributed_executor_backend == "external_launcher"
        ),
        "a diffusion model; remove the connector": model.is_diffusion,
        "a model whose prefixes vLLM cannot reuse; remove the connector": (
            not groups or not (cache.enable_prefix_caching or model.is_prefix_caching_supported)
        ),
        "state-space layers without prefix caching; add --enable-prefix-caching": (
            kv_cache_config.has_mamba_layers and not cache.enable_prefix_caching
        ),
        "layers that vLLM keeps out of its prefix cache, as with HiSparse; turn that off, or remove the connector": (
            len(kv_cache_config.prefix_cacheable_group_ids) < len(groups) or any(one.host_resident for one in groups)
        ),
    }
    for what, found in refusals.items():
        if found:
            raise refusal(what)


def refusal(what: str) -> ConfigError:
    return ConfigError(f"kvferry cannot serve {what}")
