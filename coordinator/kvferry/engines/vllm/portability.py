"""Which cache groups have pages that are the same at every tensor-parallel size.

A group is portable only if all that decides its bytes is known not to depend on the size. Any other group keeps a shard
for each rank, and is shared only at one size.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.v1.kv_cache_interface import AttentionSpec

from kvferry.engines.common.portability import NotPortable, check_even_split, check_kv_scales
from kvferry.engines.vllm.internals import has_draft_kv

HEADS_DIM = -3  # vLLM's tensors end in [heads, tokens, K and V].

_ATTENTION_SPECS = {"AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec", "ChunkedLocalAttentionSpec"}
# These keep each head's bytes in that head's part of the tensor. Some others view the same memory in another shape.
_BACKENDS = {
    *("CPU_ATTN", "FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION"),
    *("ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN"),
}
_KV_QUANTIZATIONS = {"NONE", "FP8_PER_TENSOR"}


def is_replicated(vllm_config: Any, specs: Iterable[Any]) -> bool:
    """Whether every rank holds all of these layers' KV, as with MLA."""
    unsharded = all(getattr(spec, "max_tp_shards", None) == 1 for spec in specs)
    return unsharded and vllm_config.parallel_config.decode_context_parallel_size == 1


def total_heads(
    vllm_config: Any, models: Iterable[torch.nn.Module], specs: Mapping[str, Any], tensors: Sequence[torch.Tensor]
) -> int:
    """How many KV heads these layers have on all ranks together. Raises `NotPortable`.

    `specs` and `tensors` have an item for each layer. `models` are the target and the draft model, if there is one.
    """
    _check_engine(vllm_config)
    replicated = is_replicated(vllm_config, specs.values())
    layers = vllm_config.compilation_config.static_forward_context
    for (name, spec), tensor in zip(specs.items(), tensors, strict=True):
        if not isinstance(spec, AttentionSpec):  # A rank's state, for example, is a slice of each of several parts.
            raise NotPortable("it has layers other than attention")
        if not replicated:
            _check_attention(spec, layers.get(name))
        if spec.kv_quant_mode.name not in _KV_QUANTIZATIONS:
            raise NotPortable(f"its KV is quantized as {spec.kv_quant_mode.name}")
        if tensor.dim() < 4 or tensor.shape[HEADS_DIM] != spec.num_kv_heads:
            raise NotPortable("its tensors have no dimension for the heads")
    if replicated:
        totals = {spec.num_kv_heads for spec in specs.values()}
    else:
        parents = {child: parent for model in models for parent in model.modules() for child in parent.children()}
        totals = {_heads_of_layer(vllm_config, spec, parents.get(layers[name])) for name, spec in specs.items()}
    if len(totals) > 1:
        raise NotPortable("its layers have different numbers of KV heads")
    total: int = totals.pop()
    return total


def without_size(spec: Any) -> Any:
    """A portable layer's spec as it is at every size. The tensors' layout has the heads, and no padding is stored."""
    return dataclasses.replace(spec, num_kv_heads=1, page_size_padded=None)


def _check_engine(vllm_config: Any) -> None:
    if vllm_config.parallel_config.decode_context_parallel_size > 1:
        raise NotPortable("decode context parallelism divides a block's tokens among the ranks")
    draft = [vllm_config.speculative_config.draft_model_config] if has_draft_kv(vllm_config) else []
    for model in vllm_config.model_config, *draft:
        in_checkpoint = model.model_arch_config.quantization_config
        if model.quantization_config or (model.quantization and not in_checkpoint):
            raise NotPortable("each rank quantizes its own share of the weights as it loads them")
        check_kv_scales(in_checkpoint)


def _check_attention(spec: Any, layer: Any) -> None:
    if type(spec).__name__ not in _ATTENTION_SPECS:
        raise NotPortable(f"it has layers of the kind {type(spec).__name__}")
    if spec.num_head_slots is not None or spec.state_content_bytes is not None or spec.max_tp_shards is not None:
        raise NotPortable("its attention back end packs the heads in its own way")
    if (backend := layer and layer.get_attn_backend().get_name()) not in _BACKENDS:
        raise NotPortable(f"the attention back end {backend} is not known to keep the heads apart")


def _heads_of_layer(vllm_config: Any, spec: Any, parent: torch.nn.Module | None) -> int:
    """Two ranks are taken to hold the same head only if the projection that makes the layer's K and V says so.

    The config alone cannot show it, because a model may give some layers more heads than it declares.
    """
    size = vllm_config.parallel_config.tensor_parallel_size
    total: int = spec.num_kv_heads * size
    projections = [one for one in (parent.modules() if parent else ()) if isinstance(one, QKVParallelLinear)]
    if len(projections) == 1 and (projections[0].tp_size, projections[0].num_kv_heads) == (size, spec.num_kv_heads):
        total = projections[0].total_num_kv_heads
    architecture = vllm_config.model_config.model_arch_config
    by_layer = (layer.get("total_num_kv_heads") for layer in architecture.per_layer_overrides or ())
    if total not in (architecture.total_num_kv_heads, *by_layer):
        raise NotPortable("its ranks do not hold the KV heads that the model declares")
    check_even_split(total, spec.num_kv_heads, size)
    return total
