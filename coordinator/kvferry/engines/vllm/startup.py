"""What only the process that builds vLLM's config can know, passed on to the workers inside that config.

vLLM builds a connector after the weights are loaded. A record of the files from before the load shows whether they are
still the same ones. The config also keeps only the first served name, and not always the model as it was typed.
"""

import re
from typing import Any

import msgspec
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from kvferry.engines.common.weights import Checkpoint, LoadStart
from kvferry.engines.vllm.internals import find_caller, has_draft_kv

STARTUP_OPTION = "kvferry_startup"  # in `kv_connector_extra_config`


class Startup(msgspec.Struct, frozen=True):
    config_built_ns: int
    load_start: LoadStart
    served_names: list[str]


def record_startup() -> None:
    """Does nothing unless vLLM is building an engine's config further up the stack."""
    config, arguments = find_caller(VllmConfig), find_caller(EngineArgs)
    if config is None or config.model_config is None or config.kv_transfer_config is None:
        return
    options = config.kv_transfer_config.kv_connector_extra_config
    if STARTUP_OPTION in options and arguments is None:  # vLLM is checking the config again, or deriving another
        return
    if (earlier := _recorded(config)) and earlier.config_built_ns == _built_ns(config):
        return
    names = (arguments and arguments.served_model_name) or []
    load_start = LoadStart.record(path for checkpoint in checkpoints(config) for path in checkpoint.paths())
    startup = Startup(_built_ns(config), load_start, [names] if isinstance(names, str) else names)
    encoded = msgspec.json.encode(startup).decode()
    config.kv_transfer_config.kv_connector_extra_config = options | {STARTUP_OPTION: encoded}


def load_start(vllm_config: Any) -> LoadStart:
    startup = _recorded(vllm_config)
    return startup.load_start if startup else LoadStart(_built_ns(vllm_config))


def model_aliases(vllm_config: Any) -> tuple[str, ...]:
    """Every name by which an operator may know the model: its served names, its path and its id on the Hub."""
    model, startup = vllm_config.model_config, _recorded(vllm_config)
    names = [*(startup.served_names if startup else ()), model.served_model_name, model.model_weights, model.model]
    names.append(model.model.rstrip("/"))
    # Offline, vLLM replaces a Hub id with the path of its snapshot.
    if snapshot := re.search(r"(?:^|/)models--([^/]+)/snapshots/", model.model):
        names.append(snapshot[1].replace("--", "/"))
    return tuple(dict.fromkeys(filter(None, names)))


def checkpoints(vllm_config: Any) -> list[Checkpoint]:
    """The model's checkpoint, and then the draft model's if there is one."""
    found = [_checkpoint(vllm_config.model_config, vllm_config.load_config)]
    if has_draft_kv(vllm_config):
        speculation = vllm_config.speculative_config
        loader = speculation.draft_load_config or vllm_config.load_config
        found.append(_checkpoint(speculation.draft_model_config, loader, getattr(speculation, "subfolder", None)))
    return found


def _checkpoint(model: Any, loader: Any, subfolder: str | None = None) -> Checkpoint:
    return Checkpoint(
        model.model_weights or model.model,
        load_format=loader.load_format,
        revision=model.revision,
        download_dir=loader.download_dir,
        subfolder=subfolder,
    )


def _recorded(vllm_config: Any) -> Startup | None:
    """The record, unless it comes from a later config, which a worker may have derived in the middle of its load."""
    encoded = vllm_config.kv_transfer_config.kv_connector_extra_config.get(STARTUP_OPTION)
    startup = msgspec.json.decode(encoded, type=Startup) if encoded else None
    return startup if startup and startup.config_built_ns <= _built_ns(vllm_config) else None


def _built_ns(vllm_config: Any) -> int:
    """vLLM's id starts with the time at which the config was last checked, which is before the load. Ray adds to it."""
    built = re.match(r"\d{19}", vllm_config.instance_id)
    return int(built[0]) if built else 0
