"""Watches the weights in one worker's memory."""

import dataclasses
import logging
import re
import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs

from kvferry.engines.common.weights import (
    UNREADABLE,
    Checkpoint,
    RankWeights,
    WeightTracker,
    model_label,
    model_tensors,
)
from kvferry.engines.common.weights.fingerprints import sample
from kvferry.engines.vllm.internals import has_draft_kv, wrap_method
from kvferry.engines.vllm.messages import WeightCheck
from kvferry.engines.vllm.startup import checkpoints, load_start

log = logging.getLogger(__name__)

# The methods by which vLLM's own worker changes weights. Others can change them too, which is what samples are for.
_UPDATE_METHODS = "reload_weights", "update_weights", "finish_weight_update", "reset_weights"


class WeightWatcher:
    """Build it once the model is loaded, and `start` it after the warm-up. Only the worker's main thread calls it."""

    _tracker: WeightTracker

    def __init__(self, worker: Any) -> None:
        self._worker, config = worker, worker.vllm_config
        self._checkpoints = _all_checkpoints(config, worker.get_model())
        started = load_start(config)
        # A replica that is added to a running server gets its weights from the others, and not from the files.
        loaded = [] if envs.VLLM_ELASTIC_EP_SCALE_UP_LAUNCH else self._checkpoints
        self._digests = [checkpoint.digest(started) for checkpoint in loaded]
        self._has_draft = has_draft_kv(config)
        self._moving = _moving_weights(config)
        # The data-parallel replicas of a mixture of experts divide the experts. Those of a dense model each report 1.
        self._elsewhere = {"other replicas": UNREADABLE} if config.parallel_config.data_parallel_size > 1 else {}
        self._due = self._failed = WeightCheck.NONE  # a check that failed is made again with the next one
        self._asleep = False
        self._unknown: RankWeights | None = None  # stands for the weights after a check that failed
        self._sample_times: deque[float] = deque(maxlen=3)

    def label(self) -> str:
        """The name for `Replica.model`."""
        files = self._checkpoints[0].sample()
        return model_label(self._worker.vllm_config.model_config.architecture, files or sample(self._tensors()))

    def start(self) -> None:
        """Take the weights as they are now to be those that were loaded."""
        self._tracker = WeightTracker(self._tensors, self._digests)
        wrap_method(self._worker, "sleep", self._sleep)
        wrap_method(self._worker, "wake_up", self._wake_up)
        wrap_method(self._worker, "apply_model", self._apply_model)
        for name in _UPDATE_METHODS:
            if hasattr(self._worker, name):
                wrap_method(self._worker, name, self._update)

    @property
    def state(self) -> RankWeights:
        return self._unknown or self._tracker.state

    @property
    def sample_seconds(self) -> float:
        """The least of the last few, because a sample now and then turns into a full check."""
        return min(self._sample_times, default=0.0)

    def note_awake(self) -> None:
        """The model is about to run. vLLM does not wake a worker whose sleep has failed."""
        self._asleep = False

    def check(self, wanted: WeightCheck) -> bool:
        """Look at the weights at least as closely as is `wanted`. Returns whether `state` now follows from a look.

        If they cannot be read, for want of device memory for example, they count as new ones that no server has.
        """
        self._require(wanted)
        if self._asleep or not self._due:  # asleep, the weights' addresses have no memory behind them
            return False
        due, self._due = max(self._due, self._failed), WeightCheck.NONE
        try:
            self._read(due)
        except RuntimeError as error:
            if not self._failed:
                log.error("cannot read the weights, so requests miss until they can be read: %s", error)
            self._failed, self._unknown = due, RankWeights(None, secrets.token_hex(16), False)
        else:
            self._failed, self._unknown = WeightCheck.NONE, None
        return True

    def _read(self, check: WeightCheck) -> None:
        if check > WeightCheck.SAMPLE:
            # Any code could write to weights that are moving or elsewhere. Only a reload replaces packed ones.
            unseen_write = check == WeightCheck.AFTER_CALL and bool(self._moving or self._elsewhere)
            self._tracker.check(after_update=unseen_write or check == WeightCheck.AFTER_UPDATE)
            return
        if self._worker.device.type != "cpu":  # the sample would wait for the last step, which is not its own cost
            torch.accelerator.current_stream(self._worker.device).synchronize()
        began = time.perf_counter()
        self._tracker.check_sample()
        self._sample_times.append(time.perf_counter() - began)

    def _require(self, check: WeightCheck) -> None:
        self._due = max(self._due, check)

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = model_tensors(self._worker.get_model())
        if self._has_draft and (draft := self._worker.get_draft_model()) is not None:
            tensors |= model_tensors(draft, "draft.")
        if self._moving:
            tensors |= dict.fromkeys(filter(self._moving.search, tensors), UNREADABLE)
        return tensors | self._elsewhere

    def _sleep(self, sleep: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._asleep = True
        return sleep(*args, **kwargs)

    def _wake_up(self, wake_up: Callable[..., Any], tags: list[str] | None = None) -> Any:
        result = wake_up(tags)
        if tags is None or "weights" in tags:
            self._asleep = False
        self._require(WeightCheck.FULL)
        return result

    def _apply_model(self, apply_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._require(WeightCheck.AFTER_CALL)
        return apply_model(*args, **kwargs)

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._require(WeightCheck.AFTER_UPDATE)
        return update(*args, **kwargs)


def _moving_weights(vllm_config: Any) -> re.Pattern[str] | None:
    """Matches the names of the tensors whose contents vLLM changes as it serves, although the model stays the same."""
    if vllm_config.offload_config.prefetch.offload_group_size > 0:  # the numbered layers take turns in a few buffers
        return re.compile(r"\.\d+\.")
    return re.compile(r"\.experts\.") if vllm_config.parallel_config.enable_eplb else None


def _all_checkpoints(vllm_config: Any, model: Any) -> list[Checkpoint]:
    """Some models choose their own files, or take a part such as an audio encoder from a second checkpoint."""
    main, *draft = checkpoints(vllm_config)
    further = [
        dataclasses.replace(
            main,
            source=source.model_or_path,
            revision=source.revision,
            subfolder=source.subfolder,
            patterns=source.allow_patterns_overrides,
        )
        for source in getattr(model, "secondary_weights", ())
    ]
    return [dataclasses.replace(main, patterns=getattr(model, "allow_patterns_overrides", None)), *draft, *further]
