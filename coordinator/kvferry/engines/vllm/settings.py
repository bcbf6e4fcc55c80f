"""Which of vLLM's settings go into the keys.

Every setting does, unless it is listed here as one that leaves the KV as it is. So a setting that kvferry has never
heard of can only cost hits. A choice of kernel or of batching changes no more than rounding, as vLLM's own cache
accepts, and is listed. So is a setting that is covered elsewhere: by the weights' identity, the layers' specs or the
tensors' layout.
"""

import os
from typing import Any

import vllm
from vllm import envs

from kvferry.engines.common.settings import flatten_settings, remote_code_digest, settings_digest
from kvferry.engines.vllm.internals import has_draft_kv

WEIGHTS_VERSION_OPTION = "weights_version"  # in `kv_connector_extra_config`

_NEUTRAL_SECTIONS = """
    aux_output_config compilation_config device_config ec_*_config instance_id kernel_config kv_events_config
    kv_transfer_config logging_config model_share_config observability_config offload_config optimization_level
    performance_mode profiler_config quant_config reasoning_config scheduler_config shutdown_timeout
    structured_outputs_config watchdog_config watermark_config weight_transfer_config lora_config
"""
_NEUTRAL_MODEL_SETTINGS = """
    model model_weights revision code_revision hf_config_path hf_token hf_overrides hf_text_config config_format
    served_model_name trust_remote_code runner convert seed allowed_*media* *max_model_len
    tokenizer tokenizer_* skip_tokenizer_init
    hf_config.max_model_len hf_config.*.max_model_len hf_config.*._name_or_path allow_deprecated_quantization
    enforce_eager return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay masked_token_ids
    disable_cascade_attn enable_prompt_embeds *generation_config enable_sleep_mode sleep_* enable_nccl_comm_suspend
    enable_cumem_allocator checkpoint_prepare_on_startup logits_processors io_processor_plugin renderer_num_workers
    pooler_config
"""
_NEUTRAL_MEDIA_SETTINGS = """
    limit_per_prompt enable_mm_embeds allow_missing_mm_embeddings mm_processor_cache_* mm_shm_* mm_hasher_algorithm
    mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_fp8_scale_save_* interleave_mm_strings skip_mm_profiling
    mm_tensor_ipc mm_ipc_gpu_memory_gb
"""
_NEUTRAL = {
    "": _NEUTRAL_SECTIONS,
    "model_config.": _NEUTRAL_MODEL_SETTINGS,
    "model_config.multimodal_config.": _NEUTRAL_MEDIA_SETTINGS,
    "cache_config.": """
        *block_size _*_resolved gpu_memory_utilization num_*_blocks* *_num_blocks kv_cache_memory_bytes
        kv_cache_size_tokens kv_cache_max_concurrency enable_prefix_caching prefix_* cache_hit_alignment_tokens
        enable_mamba_shared_prefix_checkpoint kv_offloading_* enable_extensible_kv_cache
    """,
    "parallel_config.": """
        _* pipeline_parallel_size tensor_parallel_size data_parallel_* dp_sync_interval world_size rank node_rank nnodes
        master_* *_timeout_seconds numa_* assigned_physical_gpu_ids placement_group ray_* distributed_executor_backend
        worker_extension_cls max_parallel_loading_workers is_moe_model enable_hc_sp enable_expert_parallel
        enable_ep_weight_filter *eplb* expert_placement_strategy all2all_backend mori_ep_v2 *elastic_ep* enable_dbo
        dbo_* ubatch_size disable_custom_all_reduce disable_nccl_for_dp_synchronization enable_shm_tensor_arena
        enable_batch_sharded_sampling dcp_comm_backend dcp_q_replicate *fault_tolerance*
    """,
    "load_config.": """
        load_format download_dir device *safetensors_* use_tqdm_on_load pt_load_map_location release_weight_page_cache
        model_loader_extra_config.*thread* model_loader_extra_config.concurrency model_loader_extra_config.memory_limit
        model_loader_extra_config.distributed
    """,
    "attention_config.": """
        backend *_max_*_splits_for_cuda_graph tokenspeed_mla_min_split_kv flex_attn_* *_workspace_factor
    """,
    "speculative_config.": """
        model revision code_revision subfolder enforce_eager num_speculative_tokens* *tensor_parallel_size max_model_len
        target_*_config draft_parallel_config draft_load_config moe_backend *eplb *redundant_experts *sample_method
        use_local_argmax_reduction synthetic_acceptance_* enable_adaptive_verification draft_temperature_scale fly_*
    """,
    "speculative_config.draft_model_config.": _NEUTRAL_MODEL_SETTINGS,
    "speculative_config.draft_model_config.multimodal_config.": _NEUTRAL_MEDIA_SETTINGS,
    # What is left after vLLM has dropped the variables that it knows not to affect a compiled model.
    "environment.": """
        *_PORT *_HOST *_HOSTNAME *_IP *_IPS *_PATH *_DIR *_ROOT *_HOME *TIMEOUT* *_LOG_* *LOGGING* *DEBUG* *COMPILE*
        *CUDAGRAPH* *_PROFILING RAY_* VLLM_RAY_* VLLM_DP_* VLLM_CPU_OMP_* VLLM_CPU_NUM_* VLLM_CPU_KVCACHE_SPACE
        VLLM_BUILD_* VLLM_IMAGE_TAG VLLM_DOCKER_* VLLM_USAGE_* VLLM_MAX_*_SEQUENCES VLLM_MAX_STOP_* VLLM_MAX_*BAD_WORDS*
        VLLM_MAX_COMPLETION_PROMPTS VLLM_API_KEY VLLM_ALLOW_INSECURE_SERIALIZATION VLLM_ALLOW_LONG_MAX_MODEL_LEN
        VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_LORA_* VLLM_MOONCAKE_* MOONCAKE_* VLLM_P2P_* VLLM_NIXL_* VLLM_DEEPEP_*
        VLLM_MQ_* VLLM_MSGPACK_* VLLM_*NIC_* VLLM_*TOOL* VLLM_GPT_OSS_* VLLM_*_API VLLM_*_API_STORE VLLM_XGRAMMAR_*
        VLLM_PROCESS_NAME_PREFIX VLLM_DISABLE_REQUEST_ID_RANDOMIZATION VLLM_USE_FLASHINFER_SAMPLER VLLM_USE_FASTOKENS
        VLLM_TRACE_FUNCTION VLLM_ELASTIC_EP_* VLLM_KV_EVENTS_* VLLM_KV_CACHE_LAYOUT VLLM_OBJECT_STORAGE_* VLLM_*_WARMUP
    """,
    "layers.*.": "extra_retained_tokens num_speculative_blocks",
    "lora.": "max_loras max_cpu_loras max_lora_rank fully_sharded_loras default_mm_loras specialize_active_lora",
}
_IGNORED = [prefix + name for prefix, names in _NEUTRAL.items() for name in names.split()]
_LENGTH_DEPENDENT_ROPE = "longrope", "su", "dynamic"


def kv_settings(vllm_config: Any, model: Any) -> dict[str, object]:
    """The settings that a worker's KV may depend on. Call it once the model is built, which can change its config."""
    settings = {name: getattr(vllm_config, name) for name in vllm_config.__dataclass_fields__}
    if not has_draft_kv(vllm_config):
        del settings["speculative_config"]
    config = vllm_config.model_config
    if _depends_on_max_model_len(config, model):
        settings["max_model_len"] = config.max_model_len, config.original_max_model_len == -1
    return settings | {
        "engine": "vllm",
        "version": vllm.__version__,
        "task": (config.runner_type, config.convert_type),
        "environment": envs.compile_factors(),
        "remote_code": remote_code_digest(),
    }


def digest(**settings: object) -> str:
    """Equal in two servers only if these settings are, apart from those that leave the KV as it is."""
    return settings_digest(settings, _IGNORED)


def flatten(**settings: object) -> dict[str, str]:
    """The settings that `digest` would count, by their dotted names."""
    return flatten_settings(settings, _IGNORED)


def implicit_settings(vllm_config: Any, hash_block_size: int) -> dict[str, object]:
    """The settings that reach the keys through vLLM's block hashes or the cache groups, and not through `digest`."""
    return {
        "pipeline_parallel_size": vllm_config.parallel_config.pipeline_parallel_size,
        "prefix_caching_hash_algo": vllm_config.cache_config.prefix_caching_hash_algo,
        "hash_block_size": hash_block_size,
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED"),
    }


def _depends_on_max_model_len(config: Any, model: Any) -> bool:
    """Some rotary embeddings choose their frequencies by it, and a model from a plugin might use it for anything."""
    rope = repr(getattr(config.hf_text_config, "rope_parameters", None))
    return any(repr(kind) in rope for kind in _LENGTH_DEPENDENT_ROPE) or not type(model).__module__.startswith("vllm.")
