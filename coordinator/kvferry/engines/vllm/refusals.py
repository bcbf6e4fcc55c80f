"""The engines that kvferry refuses at start, because it could not serve them or could serve them wrong KV."""

import copy
import dataclasses
from typing import Any

from vllm import envs

from kvferry.engines.vllm.internals import layer_group
from kvferry.errors import ConfigError


def refusal(what: str) -> ConfigError:
    return ConfigError(f"kvferry cannot serve {what}")


def check_servable(vllm_config: Any, kv_cache_config: Any) -> None:
    model, cache, parallel = vllm_config.model_config, vllm_config.cache_config, vllm_config.parallel_config
    hashing, groups = cache.prefix_caching_hash_algo, kv_cache_config.kv_cache_groups
    if "sha256" not in hashing:
        raise refusal(f"prefix_caching_hash_algo {hashing!r}, whose hashes can collide; use 'sha256'")
    if parallel.prefill_context_parallel_size > 1:
        raise refusal("prefill context parallelism; set prefill_context_parallel_size to 1")
    if parallel.distributed_executor_backend == "external_launcher":
        raise refusal("the external_launcher executor, whose schedulers must all decide alike; use 'mp'")
    if model.is_diffusion:
        raise refusal("a diffusion model; remove the connector")
    if not groups or _is_non_causal(vllm_config, groups) or _vllm_turns_prefix_caching_off(vllm_config):
        raise refusal("a model whose prefixes vLLM cannot reuse; remove the connector")
    if kv_cache_config.has_mamba_layers and not cache.enable_prefix_caching:
        raise refusal("state-space layers without prefix caching; add --enable-prefix-caching")
    if len(kv_cache_config.prefix_cacheable_group_ids) < len(groups) or any(group.host_resident for group in groups):
        raise refusal(
            "layers that vLLM keeps out of its prefix cache, as with HiSparse; turn that off, or remove the connector"
        )


def check_attention_backend(backend: Any) -> None:
    if envs.VLLM_BATCH_INVARIANT and (name := backend.get_name()) in ("FLASHINFER", "TRITON_MLA"):
        raise refusal(f"batch invariance with {name}, where vLLM reuses no prefix; choose another attention back end")


def _is_non_causal(vllm_config: Any, groups: list[Any]) -> bool:
    """Whether a token's KV can depend on the tokens after it."""
    specs = (spec for group in groups for spec in layer_group(group).specs.values())
    return vllm_config.attention_config.use_non_causal or any(getattr(spec, "non_causal", False) for spec in specs)


def _vllm_turns_prefix_caching_off(vllm_config: Any) -> bool:
    """Whether prefix caching would be off even if the user had asked for it. The config does not say who chose."""
    model = vllm_config.model_config
    if vllm_config.cache_config.enable_prefix_caching:
        return False
    on_cpu = vllm_config.device_config.device_type == "cpu"
    if not model.is_prefix_caching_supported:
        return True
    if on_cpu and model.use_mla and not vllm_config.scheduler_config.enable_chunked_prefill:
        return True
    # Each architecture has its own rules, so run them again on a copy of the config that has prefix caching on.
    trial = copy.copy(vllm_config)
    for name, section in vars(vllm_config).items():
        if dataclasses.is_dataclass(section):
            setattr(trial, name, copy.deepcopy(section) if section is model else copy.copy(section))
    trial.cache_config.enable_prefix_caching, trial.model_config.config_updated = True, False
    try:
        trial.try_verify_and_update_config()
    except (AssertionError, ValueError):
        return True
    return not trial.cache_config.enable_prefix_caching
