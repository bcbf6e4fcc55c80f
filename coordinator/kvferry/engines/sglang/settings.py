"""Which of SGLang's settings go into the keys: all of them, except those listed here as not changing KV.

A setting that only chooses a kernel, or how work is batched or divided, changes KV by no more than rounding, as the
other requests in a batch do. Such settings are listed too.
"""

import os
from typing import Any

import sglang
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_context

from kvferry.engines.common.settings import PLAIN_DTYPES, flatten_settings, remote_code_digest

# The identity of the weights covers these.
_WEIGHT_SOURCES = """
    model_path revision load_format download_dir model_checksum delete_ckpt_after_loading weight_version
    weight_loader_* weight_cache_* remote_instance_weight_loader_* custom_weight_loader startup_weight_load_mode
    checkpoint_engine_wait_weights_before_ready decrypted_*config_file quantization_param_path kt_weight_path
    speculative_draft_model_path speculative_draft_model_revision speculative_draft_load_format uno_lora_path
    lora_paths enable_lora enable_lora_overlap_loading max_lora_rank max_*_loras max_lora_chunk_size lora_backend
    device_lora_eviction_policy lora_strict_loading lora_drain_wait_threshold
"""
# These act before a prompt becomes tokens, or after the last layer.
_SERVING = """
    host port *_port *_addr *_endpoint *_endpoints *_urls *_ib_device *api_key ssl_* enable_ssl_refresh grpc_* http2_*
    enable_http2 enable_http_worker_reuseport fastapi_root_path sidecar sidecar_args served_model_name
    skip_server_warmup warmups checkpoint_prepare_on_startup file_storage_path enable_response_store
    tokenizer_* detokenizer_worker_num skip_tokenizer_init *_tokenizer_batch_* *dynamic_batch_tokenizer*
    *chat_template* completion_template reasoning_parser tool_call_parser tool_server strip_thinking_cache
    enable_strict_thinking inkling2_tool_call_author_name_mode allow_auto_truncate asr_max_* batch_notify_size
    stream_interval stream_response_default_include_usage incremental_streaming_output enable_streaming_session
    enable_cache_report return_input_ids return_output_ids constrained_json_* grammar_backend random_seed
    sampling_* preferred_sampling_params enable_custom_logit_processor enable_watermark watermark_* enable_fp32_lm_head
    enable_return_* return_hidden_states_mode enable_prefill_weight_versions
    allowed_*media_* allow_*media_* media_url_* mm_*_worker_num mm_preprocess_cache_size_mb mm_feature_transport
    limit_mm_data_per_request
"""
_OBSERVABILITY = """
    log_* *_log_interval *_logging uvicorn_* crash_dump_folder *_metrics *_metrics_* extra_metric_labels bucket_*
    *_buckets stat_loggers kv_events_config load_snapshot_publish_interval enable_trace trace_modules otlp_* gc_*
    *watchdog_timeout custom_sigquit_handler enable_layerwise_nvtx_marker expert_distribution_recorder_*
"""
# Each pool's own keys cover the page size, the host layout, and the rank's position.
_SCHEDULING = """
    mem_fraction_static max_running_requests* max_queued_requests max_total_tokens max_prefill_tokens page_size
    chunked_prefill_size enable_dynamic_chunking enable_mixed_chunk prefill_max_requests prefill_decode_interval*
    schedule_* scheduler_recv_interval *priority* retraction_policy *uniboost_gamma* shortest_prefill_aging_factor
    *prefill_delayer* min_free_slots_delay disable_overlap_schedule num_continuous_decode_steps sleep_on_idle
    swa_full_tokens_ratio max_mamba_cache_size mamba_full_memory_ratio radix_eviction_policy* hicache_*
    enable_hierarchical_cache enable_memory_saver enable_*weights_cpu_backup disaggregation_* enable_pd_role_switch
    num_reserved_decode_tokens _*_explicitly_set
"""
_EXECUTION = """
    base_gpu_id gpu_id_step numa_node use_ray nnodes node_rank dist_timeout load_balance_method enable_p2p_check
    tp_size pp_size dp_size ep_size attn_dp_size enable_dp_attention pp_max_micro_batch_size pp_async_batch_depth
    *cuda_graph* enable_cudagraph_gc *torch_compile* *flashinfer_autotune* triton_attention_*
    disable_custom_all_reduce enable_nccl_nvls enable_symm_mem enable_torch_symm_mem enable_mscclpp pre_warm_nccl
    *allreduce_fusion* enable_two_batch_overlap enable_single_batch_overlap tbo_token_distribution_threshold
    speculative_num_steps speculative_num_draft_tokens speculative_eagle_topk speculative_accept_threshold_*
    speculative_ngram_* speculative_adaptive* spec_trace_dir
"""
_ENVIRONMENT = """
    *_PORT *_PORT_* *_HOST *_IP *_DIR *_TIMEOUT *_ENDPOINT *_API_KEY SGLANG_LOG_* SGLANG_LOGGING_* SGLANG_RUN_ID
    SGLANG_BUILD_* SGLANG_IMAGE_TAG SGLANG_HICACHE_* SGLANG_DISAGGREGATION_* SGLANG_OTLP_* SGLANG_TRACE_*
    SGLANG_PROFILE_* SGLANG_PLUGINS SGLANG_*CPU_AFFINITY SGLANG_CPU_OMP_*
    SGLANG_*NUMA_BIND* SGLANG_IS_FIRST_RANK_ON_NODE
    SGLANG_RAY_BUNDLE_INDICES SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN
    SGLANG_ENABLE_TORCH_COMPILE SGLANG_*_CACHE_SIZE_MB SGLANG_MM_FEATURE_CACHE_MB HF_HUB_DISABLE_XET MOONCAKE_*
"""
_IGNORED = [
    *(f"args.{name}" for name in (_WEIGHT_SOURCES + _SERVING + _OBSERVABILITY + _SCHEDULING + _EXECUTION).split()),
    *(f"environment.{name}" for name in _ENVIRONMENT.split()),
]
# These attention back ends keep unquantized KV in the same plain form. Others may shuffle it.
_PLAIN_ATTENTION = {None, "fa3", "flashinfer", "torch_native", "triton"}
# These architectures build their rotary embedding from the context length.
_USE_CONTEXT_LENGTH = ("EmbeddingGemma", "Grok", "MiMo", "Muse", "Unlimited")


def identify_settings(runners: list[Any], has_adapters: bool) -> dict[str, str]:
    """All that changes KV besides the weights, by name. `runners` are the target's and drafts' model runners."""
    args, ignored = get_context().resolved_server_args_dict(), list(_IGNORED)
    configs = [runner.model_config.hf_config for runner in runners]
    kv_dtypes = [runner.kv_cache_dtype for runner in runners]
    architectures = [name for config in configs for name in config.architectures or ()]
    if architectures and not any(name.startswith(_USE_CONTEXT_LENGTH) for name in architectures):
        ignored += ["args.context_length", "configs.*.context_len"]
    if args["speculative_algorithm"] in (None, "NGRAM"):  # There is no draft model, and so no draft KV.
        ignored.append("args.speculative_*")
    if not has_adapters:
        ignored += ["args.lora_target_modules", "args.experts_shared_outer_loras", "args.lora_use_virtual_experts"]
    if PLAIN_DTYPES.issuperset(kv_dtypes):
        backends = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
        ignored += [f"args.{name}" for name in backends if args[name] in _PLAIN_ATTENTION]
    settings = {
        "engine": "sglang",
        "version": sglang.__version__,
        "args": args,
        "environment": _environment(),
        "configs": {f"model_{number}": config for number, config in enumerate(configs)},
        "kv_dtypes": kv_dtypes,
        "remote_code": remote_code_digest(),
    }
    return flatten_settings(settings, ignored)


def _environment() -> dict[str, str]:
    """SGLang reads hundreds of settings from the environment, among them some that choose the layout of KV."""
    declared = vars(type(envs))
    return {name: value for name, value in os.environ.items() if name.startswith("SGLANG_") or name in declared}
