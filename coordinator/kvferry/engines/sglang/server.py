"""`Server`: the parts of this rank's SGLang scheduler that the back end reads and acts on.

SGLang gives a storage back end no access to the model, and no notice of updates. Everything that depends on the
scheduler's internals is in this file and in `hooks.py`.
"""

import inspect
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import psutil
import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_spec

from kvferry.engines.common.settings import settings_digest
from kvferry.engines.common.weights import UNREADABLE, Checkpoint, LoadStart, model_label, model_tensors
from kvferry.manager.deadline import Deadline

_DRAIN_TIMEOUT = 10.0
_PROCESS_START_ERROR = 1.0  # A process's start time is known only to the second.


def model_checkpoints() -> list[Checkpoint]:
    """The target model's checkpoint, followed by the draft model's if there is one."""
    model, spec = get_model(), get_spec()
    sources = [
        (model.model_path, model.revision, model.load_format),
        (spec.speculative_draft_model_path, spec.speculative_draft_model_revision, spec.speculative_draft_load_format),
    ]
    formats = {"auto": "hf"}  # SGLang has already resolved "auto" if the checkpoint is in Mistral's format.
    return [
        Checkpoint(path, load_format=formats.get(kind, kind), revision=revision, download_dir=model.download_dir)
        for path, revision, given in sources
        if path and (kind := given or model.load_format)
    ]


def side_checkpoints() -> list[Checkpoint]:
    """Files that change KV but do not become the model's tensors: KV scales, and experts that run outside torch."""
    paths = get_model().quantization_param_path, get_exec().moe.kt_weight_path
    return [Checkpoint(path, load_format="hf") for path in paths if path]


def record_load_start(scheduler: Any) -> None:
    paths = [path for checkpoint in (*model_checkpoints(), *side_checkpoints()) for path in checkpoint.paths()]
    scheduler.kvferry_load_start = LoadStart.record(paths)


def find_scheduler() -> Any:
    """The scheduler that is building a back end on this thread, or None if some other program is."""
    module, frame = sys.modules.get("sglang.srt.managers.scheduler"), inspect.currentframe()
    while module and frame:
        if "self" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), module.Scheduler):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


class Server:
    """`scheduler` is None in a program that uses SGLang's cache classes alone. It has no weights in memory."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.attached_at_start: bool = scheduler is None or scheduler.is_initializing
        workers = [scheduler.tp_worker, scheduler.draft_worker] if scheduler else []
        self.runners = [runner for worker in workers if worker for _, runner in worker.weight_update_runners()]
        self.launch_adapters = {adapter.lora_id for adapter in get_lora().lora_paths or ()}

    def label(self) -> str:
        architectures = self.runners[0].model_config.hf_config.architectures if self.runners else None
        return model_label(architectures[0] if architectures else "sglang", model_checkpoints()[0].sample())

    def hash_checkpoints(self, checkpoints: list[Checkpoint]) -> list[Future[str | None]]:
        load_start = self._load_start()
        return [checkpoint.digest(load_start) for checkpoint in checkpoints]

    def holds_checkpoints(self) -> bool:
        """Whether the weights in memory can only have come from the files that `model_checkpoints` finds."""
        model = get_model()
        if not self.attached_at_start or model.weight_cache_mode != "off" or model.modelopt_checkpoint_restore_path:
            return False
        if envs.SGLANG_USE_MODELSCOPE.get() and not Path(model.model_path).exists():
            return False
        own_files = "allow_patterns_overrides", "secondary_weights", "safetensors_index_file"
        return not any(getattr(runner.model, name, None) for runner in self.runners for name in own_files)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The target's and drafts' weights. Those that SGLang moves about while it serves are given as unreadable."""
        tensors: dict[str, torch.Tensor] = {}
        for number, runner in enumerate(self.runners):
            tensors |= model_tensors(runner.model, f"{number}.")
        moe, offload = get_exec().moe, get_exec().offload
        if offload.offload_group_size > 0:
            return {name: UNREADABLE if ".layers." in name else tensor for name, tensor in tensors.items()}
        if moe.enable_eplb or moe.enable_paged_experts or moe.elastic_ep_backend:
            return {name: UNREADABLE if ".experts." in name else tensor for name, tensor in tensors.items()}
        return tensors

    def adapter_digests(self) -> dict[str, str]:
        """A digest of each loaded adapter whose id SGLang derives from its name and path. Other ids are random."""
        manager = self.runners[0].lora_manager if self.runners else None
        fixed_ids = self.launch_adapters | {getattr(runner, "uno_lora_id", None) for runner in self.runners}
        loaded = manager.loras if manager else {}
        return {lora_id: _adapter_digest(adapter) for lora_id, adapter in loaded.items() if lora_id in fixed_ids}

    @property
    def steps(self) -> int:
        """How many batches the model has run."""
        return self.scheduler.forward_ct if self.scheduler else 0

    @property
    def is_resting(self) -> bool:
        """Whether the scheduler is paused, or has found nothing to run since its last batch."""
        return bool(self.scheduler._sched_idled or self.scheduler.pause_state.paused)

    @property
    def is_pipelined(self) -> bool:
        return bool(self.scheduler and self.scheduler.pp_group.world_size > 1)

    @property
    def weights_in_flux(self) -> bool:
        """Whether an update session is open, or memory has been released. The weights must not be read then."""
        if self.scheduler is None:
            return True  # Nothing here can tell when an update is over.
        updater = self.scheduler.weight_updater
        return updater._session is not None or bool(updater.offload_tags)

    def flush_if_idle(self) -> None:
        """Empty SGLang's own cache. Every rank must call this at the same point, to keep their trees alike."""
        if self.scheduler.is_fully_idle(ignore_waiting=self.scheduler.pause_state.paused):
            self.scheduler.flush_cache(empty_cache=False)

    def drain_decode_offload(self) -> bool:
        """A decode server has a second queue of pages to store, which a flush leaves alone. Wait until it is empty."""
        manager, deadline = self.scheduler.decode_offload_manager, Deadline(_DRAIN_TIMEOUT)
        while manager and manager.cache_controller.ack_backup_queue.qsize() < len(manager.ongoing_backup):
            if not deadline.remaining:
                return False
            time.sleep(0.001)
        return True

    def _load_start(self) -> LoadStart:
        if self.scheduler is None:
            return LoadStart(int((psutil.Process().create_time() - _PROCESS_START_ERROR) * 1e9))
        began = time.time() - (time.perf_counter() - self.scheduler.scheduler_startup_begin)
        return getattr(self.scheduler, "kvferry_load_start", None) or LoadStart(int(began * 1e9))


def _adapter_digest(adapter: Any) -> str:
    contents = {
        "config": adapter.config.hf_config,
        "layers": [layer.weights for layer in adapter.layers],
        "embeddings": [adapter.embedding_layers, adapter.added_tokens_embeddings],
    }
    return settings_digest(contents)
