"""All that changes KV and is not in SGLang's page hashes: the weights, and the settings that they run under."""

import logging
import secrets
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import sglang
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.runtime_context import get_context, get_lora, get_model, get_serving, get_spec

from kvferry.engines.common.checkpoints import identify_files

log = logging.getLogger(__name__)

_FILE_FORMATS = {"auto", "bitsandbytes", "fastsafetensors", "gguf", "mistral", "pt", "safetensors", "sharded_state"}
_MODEL_SETTINGS = (
    *("context_length", "dtype", "indexer_kv_cache_dtype", "json_model_override_args", "kv_cache_dtype", "model_impl"),
    *("modelopt_quant", "qsa_indexer_dtype", "quantization", "rl_quant_profile", "training_free_loop"),
)
_UPDATED_FIELDS = {"model_path", "weight_version"}
_CLOCK_ERROR = 1.0  # a process's start is known only to the second


@cache
def watch_weights() -> None:
    """Make SGLang record every update: it tells a back end of none, and records only those with a new version."""
    record = SchedulerWeightUpdaterManager.record_weight_version_after_update

    def record_always(updater: Any, weight_version: str | None) -> None:
        get_context().override("kvferry", weight_version=get_serving().weight_version)
        record(updater, weight_version)

    SchedulerWeightUpdaterManager.record_weight_version_after_update = record_always


def weight_updates() -> int:
    """How many times SGLang has recorded new weights in this process."""
    return sum(not _UPDATED_FIELDS.isdisjoint(fields) for _, fields in get_context().overrides_log())


def identify_model(weights_version: str | None) -> str:
    """Equal for two servers only if they compute the same KV."""
    model, spec = get_model(), get_spec()
    sources = [
        (spec.speculative_draft_model_path, spec.speculative_draft_model_revision),
        (model.model_path, model.revision),
        (model.quantization_param_path, None),
        *((adapter.lora_path, None) for adapter in get_lora().lora_paths or ()),  # those loaded later get random ids
    ]
    weights = [weights_version] if weights_version else [_identify(*source) for source in sources if source[0]]
    if None in weights or weight_updates() or not (weights_version or model.load_format in _FILE_FORMATS):
        log.warning("cannot tell which weights %s has, so no other server shares its KV", model.model_path)
        weights = [secrets.token_hex(16)]
    settings = [getattr(model, name) for name in _MODEL_SETTINGS]
    return repr((sglang.__version__, weights, get_serving().weight_version, spec.speculative_algorithm, settings))


def _identify(path: str, revision: str | None) -> str | None:
    if files := identify_files(path):
        return files.digest if files.changed_ns / 1e9 < psutil.Process().create_time() - _CLOCK_ERROR else None
    from huggingface_hub import try_to_load_from_cache

    for name in "config.json", "adapter_config.json":
        try:
            found = try_to_load_from_cache(path, name, get_model().download_dir, revision)
        except ValueError:  # not a name on the Hub
            return None
        if isinstance(found, str):
            return f"{path}@{Path(found).parent.name}"
    return None
