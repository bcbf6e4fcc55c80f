"""All that changes KV and is not in vLLM's block hashes: the weights, and the settings that they run under."""

import hashlib
import logging
import re
from typing import Any

import vllm

from kvferry.engines.common.checkpoints import identify_files
from kvferry.engines.vllm.versions import configured_at

log = logging.getLogger(__name__)

_LOADERS_OF_FILES = {
    *("auto", "bitsandbytes", "fastsafetensors", "gguf", "hf", "instanttensor", "mistral", "npcache", "pt"),
    *("runai_streamer", "runai_streamer_sharded", "safetensors", "sharded_state"),
}
_SETTINGS = {
    "model_config": (
        *("dtype", "quantization", "quantization_config", "model_impl", "runner_type", "code_revision"),
        *("max_model_len", "disable_sliding_window"),  # some models choose their rotary embedding by the first
    ),
    "model_config.multimodal_config": (
        *("mm_processor_kwargs", "media_io_kwargs", "mm_encoder_attn_dtype"),
        *("video_pruning_rate", "video_pruning_method"),
    ),
    "cache_config": ("cache_dtype", "kv_cache_layout", "kv_sharing_fast_prefill"),
    "parallel_config": ("decode_context_parallel_size", "cp_kv_cache_interleave_size"),
    "lora_config": ("lora_dtype", "target_modules"),
    "speculative_config": ("method", "model"),
}


def digest(*facts: object) -> str:
    return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+>", ">", repr(facts)).encode()).hexdigest()


def identify_model(vllm_config: Any) -> str:
    """Equal for two engines only if they compute the same KV."""
    settings = []
    for path, names in _SETTINGS.items():
        section = vllm_config
        for step in path.split("."):
            section = getattr(section, step)
        settings.append([getattr(section, name, None) for name in names])
    architecture = vllm_config.model_config.hf_config.to_json_string(use_diff=False)
    return digest(vllm.__version__, _identify_weights(vllm_config), architecture, settings)


def identify_adapter(vllm_config: Any, path: str) -> str:
    """A LoRA adapter's files as they are now. One that is not a local folder is not shared with other servers."""
    return _identify_files(vllm_config, path) or _this_server(vllm_config)


def _identify_weights(vllm_config: Any) -> object:
    model, loader = vllm_config.model_config, vllm_config.load_config.load_format
    if version := vllm_config.kv_transfer_config.get_from_extra_config("weights_version", None):
        return "named", version
    if loader in _LOADERS_OF_FILES:
        if files := _identify_files(vllm_config, model.model_weights or model.model):
            return "files", files
        if not model.model_weights and (commit := getattr(model.revision, "resolved", None)):
            return "commit", commit
    log.warning("cannot tell which weights %s has, so no other server shares its KV; set weights_version", model.model)
    return _this_server(vllm_config)


def _identify_files(vllm_config: Any, path: str) -> str | None:
    if (files := identify_files(path)) is None:
        return None
    return files.digest + (_this_server(vllm_config) if files.changed_ns >= configured_at(vllm_config) else "")


def _this_server(vllm_config: Any) -> str:
    return f"server {configured_at(vllm_config)}"
