"""Which models, and which of their forward passes, a cached prefix can stand in for."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from kvferry.engines.transformers.staging import fill, kv_of

_UNDERSTOOD = {"input_ids", "cache", "position_ids", "logits_to_keep", "use_cache", "return_dict"}


class Uncacheable(Exception):
    """The message is a noun phrase that names what prevents caching, such as "padding"."""


def check_model(model: Any) -> list[torch.Tensor]:
    """Check that a prefix's KV is all that the model needs in order to continue. Returns a sample of its KV."""
    if model.config.is_encoder_decoder:
        raise Uncacheable("an encoder-decoder model")
    config = model.config.get_text_config(decoder=True)
    for layer in DynamicCache(config=config).layers:
        if type(layer) is not DynamicLayer:
            raise Uncacheable(f"sliding-window, state-space or other special layers (it has a {type(layer).__name__})")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in rope, *rope.values():
        kind = parameters.get("rope_type", "") if isinstance(parameters, dict) else ""
        if "dynamic" in kind or kind == "longrope":
            raise Uncacheable(f"{kind} rotary scaling, under which a prefix's KV depends on the prompt's length")
    if not {"cache", "logits_to_keep"} <= inspect.signature(type(model).forward).parameters.keys():
        raise Uncacheable("a model whose forward does not take `cache` and `logits_to_keep`")
    if not getattr(config, "is_causal", True) or not getattr(model.config, "is_causal", True):
        raise Uncacheable("a model that looks ahead in the prompt (is_causal=False)")
    return _probe(model)


def check_module(name: str, module: torch.nn.Module) -> None:
    """Check that nothing but its weights and attributes decides what a module computes. The model's name is ""."""
    if module.training:
        raise Uncacheable("a model in training mode; call model.eval()")
    if not name:
        if torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks:
            raise Uncacheable("a global forward hook, which may change the KV; remove it")
        return
    for hook in *module._forward_pre_hooks.values(), *module._forward_hooks.values():
        if not getattr(hook, "__module__", "").startswith("transformers."):  # Its own hooks only record outputs.
            raise Uncacheable(f"a forward hook on {name}, which may change the KV; remove it")
    # Kernel libraries swap in methods, which the identity knows by name. A closure's name does not say what it does.
    forward = replaced_forward(module)
    if forward and (not inspect.ismethod(forward) or "<" in forward.__qualname__):
        raise Uncacheable(f"a replaced forward method on {name}, which may change the KV; restore it")


def replaced_forward(module: torch.nn.Module) -> Any:
    """What the module runs in place of its class's `forward`, if anything. Accelerate's wrapper does not count."""
    forward = vars(module).get("_old_forward") or vars(module).get("forward")
    return None if forward is None or getattr(forward, "__func__", None) is type(module).forward else forward


@torch.no_grad()
def _probe(model: Any) -> list[torch.Tensor]:
    """Compute four tokens at once, and again from the KV of two that were followed by other tokens, and compare."""

    def run(tokens: list[int], prefix: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
        cache = DynamicCache(config=model.config)
        if prefix:
            fill(cache, prefix)
        input_ids = torch.tensor([tokens], device=model.device)
        model.forward(input_ids=input_ids, cache=cache, use_cache=True, logits_to_keep=1)  # This skips its hooks.
        if any(layer.keys is None or layer.keys.dim() != 4 or layer.keys.shape[2] != 4 for layer in cache.layers):
            raise Uncacheable("a model whose layers do not each keep one key and one value for a token")
        return kv_of(cache)

    whole = run([11, 12, 13, 14])
    resumed = run([13, 14], [tensor[:, :2] for tensor in run([11, 12, 15, 16])])
    for right, found in zip(whole, resumed, strict=True):
        rounding = max(16 * torch.finfo(right.dtype).eps, 0.01)
        if torch.dist(right.float(), found.float()) > rounding * right.float().square().sum().sqrt():
            raise Uncacheable("a model that looks ahead in the prompt, or keeps state outside its KV")
    return whole


def check_step(inputs: Mapping[str, Any]) -> None:
    """Check that only tokens go into this forward pass. `generate` leaves out a mask that hides nothing."""
    for name, value in inputs.items():
        # False is harmless only where it declines an output. Elsewhere it is a setting, as in `is_causal=False`.
        declined = value is False and name.startswith(("output_", "return_"))
        absent = value is None or declined or (isinstance(value, dict) and not value)
        if not absent and name not in _UNDERSTOOD:
            raise Uncacheable("padding" if name == "attention_mask" else name)


def check_prefill(inputs: Mapping[str, Any], layers: int) -> None:
    """Check that this forward pass starts one prompt, in one row or several, and wants only its last logits."""
    check_step(inputs)
    cache: Any = inputs.get("cache")
    tokens, positions = inputs["input_ids"], inputs.get("position_ids")
    if not inputs.get("use_cache"):
        raise Uncacheable("use_cache=False")
    if type(cache) is not DynamicCache or cache.offloading or list(map(type, cache.layers)) != [DynamicLayer] * layers:
        raise Uncacheable("a cache other than the model's default")
    if cache.get_seq_length():
        raise Uncacheable("a cache that already holds tokens")
    if not isinstance(keep := inputs.get("logits_to_keep"), int) or keep < 1:
        raise Uncacheable("logits for the whole prompt")
    if (tokens != tokens[0]).any():
        raise Uncacheable("a batch of different prompts")
    if positions is not None and (
        positions.dim() != 2 or (positions != torch.arange(tokens.shape[1], device=positions.device)).any()
    ):
        raise Uncacheable("position_ids")
