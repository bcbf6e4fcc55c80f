"""Watches the weights in one worker's memory."""

import dataclasses
import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from kvferry.engines.common.weights import Checkpoint, RankWeights, WeightTracker, model_label, model_tensors
from kvferry.engines.common.weights.fingerprints import sample, unreadable
from kvferry.engines.vllm.internals import has_draft_kv, wrap_method
from kvferry.engines.vllm.messages import WeightCheck
from kvferry.engines.vllm.startup import checkpoints, load_start

# The methods by which vLLM's own worker changes weights. Others can change them too, which is what samples are for.
_UPDATE_METHODS = "reload_weights", "update_weights", "finish_weight_update", "reset_weights"


class WeightWatcher:
    """Build it once the model is loaded, and `start` it after the warm-up. Only the worker's main thread calls it."""

    _tracker: WeightTracker
    _partly_unseen: bool

    def __init__(self, worker: Any) -> None:
        self._worker, config = worker, worker.vllm_config
        self._checkpoints = _all_checkpoints(config, worker.get_model())
        started = load_start(config)
        self._digests = [checkpoint.digest(started) for checkpoint in self._checkpoints]
        self._has_draft = has_draft_kv(config)
        self._experts_move = config.parallel_config.enable_eplb
        self._unseen_update: dict[str, torch.Tensor] = {}
        self._due = WeightCheck.NONE
        self._asleep = False
        self._sample_times: deque[float] = deque(maxlen=3)

    def label(self) -> str:
        """The name for `Replica.model`."""
        files = self._checkpoints[0].sample()
        return model_label(self._worker.vllm_config.model_config.architecture, files or sample(self._tensors()))

    def start(self) -> None:
        """Take the weights as they are now to be those that were loaded."""
        self._tracker = WeightTracker(self._tensors, self._digests)
        self._partly_unseen = self._experts_move or bool(unreadable(self._tensors()))
        wrap_method(self._worker, "sleep", self._sleep)
        wrap_method(self._worker, "wake_up", self._wake_up)
        wrap_method(self._worker, "apply_model", self._apply_model)
        for name in _UPDATE_METHODS:
            if hasattr(self._worker, name):
                wrap_method(self._worker, name, self._update)

    @property
    def state(self) -> RankWeights:
        return self._tracker.state

    @property
    def sample_seconds(self) -> float:
        """The least of the last few, because a sample now and then turns into a full check."""
        return min(self._sample_times, default=0.0)

    def check(self, wanted: WeightCheck) -> bool:
        """Look at the weights at least as closely as is `wanted`. Returns whether they were looked at."""
        self._due = max(self._due, wanted)
        if self._asleep or not self._due:  # asleep, the weights' addresses have no memory behind them
            return False
        due, self._due = self._due, WeightCheck.NONE
        if due == WeightCheck.FULL:
            self._tracker.check()
            return True
        if self._worker.device.type != "cpu":  # the sample would wait for the last step, which is not its own cost
            torch.accelerator.current_stream(self._worker.device).synchronize()
        began = time.perf_counter()
        self._tracker.check_sample()
        self._sample_times.append(time.perf_counter() - began)
        return True

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = model_tensors(self._worker.get_model())
        if self._has_draft and (draft := self._worker.get_draft_model()) is not None:
            tensors |= model_tensors(draft, "draft.")
        if self._experts_move:  # load balancing moves experts between ranks all the time, which changes no KV
            tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
        return tensors | self._unseen_update

    def _sleep(self, sleep: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._asleep = True
        return sleep(*args, **kwargs)

    def _wake_up(self, wake_up: Callable[..., Any], tags: list[str] | None = None) -> Any:
        result = wake_up(tags)
        if tags is None or "weights" in tags:
            self._asleep = False
        self._due = WeightCheck.FULL
        return result

    def _apply_model(self, apply_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._due = WeightCheck.FULL
        return apply_model(*args, **kwargs)

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._due = WeightCheck.FULL
        # If some weights cannot be watched, assume that they change, into ones that no other server has.
        if self._partly_unseen:
            self._unseen_update = {"unseen update": torch.tensor(list(secrets.token_bytes(16)))}
        return update(*args, **kwargs)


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
