"""Digests of all that decides a model's KV, taken from the model as it is in memory."""

import hashlib
import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

from kvferry.engines.common.blocking_cache import ModelNames
from kvferry.engines.common.public_settings import public_settings
from kvferry.engines.common.settings import flatten_settings, remote_code_digest
from kvferry.engines.common.weights import WeightTracker, fingerprints, model_label
from kvferry.engines.transformers.checks import Uncacheable, check_module, replaced_forward

# Torch's own attributes, and those with which Accelerate moves a module's inputs to its device.
_MODULE_PLUMBING = {*vars(torch.nn.Module()), "_is_hf_initialized", "_hf_hook", "_old_forward", "forward"}
_SIMPLE_TYPES = {type(None), bool, int, float, str}
# Saving and loading a model fills these in or respells them. The modules' classes and the weights say the same.
_IGNORED_CONFIG = ["config.architectures", "config.model_type", "config.dtype"]


def model_names(model: Any) -> ModelNames:
    label = model_label(type(model).__name__, fingerprints.sample(_tensors(model)))
    return ModelNames.of(label, [model.name_or_path or type(model).__name__])


class Identity:
    """Follows one model through changes to its weights, adapters and settings. Its methods raise `Uncacheable`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._tracker: WeightTracker | None = None  # It reads every weight, so it is built at the first call.
        self._remote_code = remote_code_digest() if type(model).__module__.startswith("transformers_modules.") else None

    def settings(self) -> str:
        """A digest of everything except the weights."""
        facts = self._model_settings(), list(_module_settings(self._model))
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def public_settings(self) -> dict[str, str]:
        """What `settings` covers, by name. An attribute that many modules have, such as `scaling`, is one setting."""
        attributes: defaultdict[str, list[object]] = defaultdict(list)
        for module, attribute, value in _module_settings(self._model):
            attributes[f"modules.{attribute}"].append((module, value))
        return public_settings(self._model_settings() | {name: repr(values) for name, values in attributes.items()})

    def weights(self, *, exact: bool) -> str:
        """A digest of the weights. Unless it is `exact`, it may miss a write through `.data` to part of a tensor."""
        if self._tracker is None:
            self._tracker = WeightTracker(partial(_tensors, self._model))
        elif exact:
            self._tracker.check()
        else:
            self._tracker.check_sample()
        return self._tracker.state.memory

    def _model_settings(self) -> dict[str, str]:
        device = self._model.device.type
        settings = {
            "engine": "transformers",
            "version": transformers.__version__,
            "remote_code": self._remote_code,
            "device": device,
            "autocast": torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            "config": self._model.config,
        }
        return flatten_settings(settings, _IGNORED_CONFIG)


def _tensors(model: Any) -> dict[str, torch.Tensor]:
    # The state dict also has the scales that quantization libraries keep outside their parameters.
    everything = model.state_dict(keep_vars=True) | dict(model.named_buffers())
    tensors = {name: tensor for name, tensor in everything.items() if torch.is_tensor(tensor)}
    for name, tensor in tensors.items():
        if tensor.is_meta or type(tensor.data) is not torch.Tensor:
            raise Uncacheable(f"offloaded, sharded or wrapped weights, such as {name}; load them as plain tensors")
    return tensors


def _module_settings(model: Any) -> Iterator[tuple[str, str, object]]:
    """Each module's class and attributes, among which are an adapter's scale and whether it is active."""
    configs = {id(model.config): ""}  # Many layers hold the same config, which is described once.
    for name, module in model.named_modules():
        check_module(name, module)
        attributes = vars(module)
        keys = attributes.keys() - _MODULE_PLUMBING
        if isinstance(module, transformers.PreTrainedModel):  # Its other attributes say how and whence it was loaded.
            keys = {key for key in keys if type(attributes[key]) in (int, float) and not key.startswith("_")}
        yield name, "class", type(module).__qualname__
        for key in sorted(keys):
            yield name, key, _describe(attributes[key], configs)
        if name and (forward := replaced_forward(module)):
            yield name, "forward", _describe(forward, configs)


def _describe(value: Any, configs: dict[int, str]) -> object:
    if type(value) in _SIMPLE_TYPES:
        return value
    if isinstance(value, transformers.PreTrainedConfig):
        if id(value) in configs:
            return configs[id(value)]
        configs[id(value)] = f"config {len(configs)}"
    elif inspect.isfunction(value) and value.__module__.startswith("transformers."):
        return value.__qualname__  # Even for a lambda, this and the library's version say what it does.
    return flatten_settings({"value": value})
