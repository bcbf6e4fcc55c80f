"""Which host pools have pages that are the same at every tensor-parallel size.

SGLang's ranks store and load alone, so no page can hold the heads of several. Instead the model's heads are divided
into groups that do not depend on the size, and each group of each of SGLang's pages is a page of its own.
"""

import math
from typing import Any, NamedTuple

from sglang.srt.runtime_context import get_context

from kvferry.engines.common.portability import NotPortable, check_even_split, check_kv_scales

_MOST_GROUPS = 8  # Sizes 1, 2, 4 and 8 then share. More groups would mean more calls and shorter copies.
_POOL_NAMES = {"kv", "swa", "draft"}
_POOL_CLASSES = {"MHATokenToKVPoolHost", "AsymmetricMHATokenToKVPoolHost"}
_HEADS_INNERMOST = {"layer_first", "page_first", "page_first_direct"}  # A page is rows of [heads, head_dim].
_BACKENDS = {None, "fa3", "fa4", "flashinfer", "torch_native", "triton", "trtllm_mha"}
_REQUANTIZATIONS = {"nvfp4_online", "quark_mxfp4"}  # These quantize even a checkpoint that is quantized already.
_QUANTIZING_ARGUMENTS = "modelopt_quant", "quantize_and_serve", "rl_quant_profile", "enable_quant_communications"


class HeadGroups(NamedTuple):
    total_heads: int
    own: range  # the numbers of this rank's groups, among all the model's
    rows: int  # Each contiguous piece of a page is this many rows, and each row has the rank's groups side by side.


def weight_sharding(runners: list[Any]) -> tuple[object, ...] | None:
    """How the model is divided, if each rank quantizes its own share, which makes even MLA's KV depend on that."""
    args = get_context().resolved_server_args_dict()
    methods = [(runner.model_config.quantization, _checkpoint_quantization(runner)) for runner in runners]
    at_load = any(
        method in _REQUANTIZATIONS or (method and not in_checkpoint)
        for method, in_checkpoint in methods or [(args["quantization"], None)]
    )
    if at_load or any(args[name] for name in _QUANTIZING_ARGUMENTS):
        return args["tp_size"], args["ep_size"], args["attn_dp_size"], args["enable_dp_attention"]
    return None


def head_groups(name: str, host_pool: Any, ranks: Any, runners: list[Any]) -> HeadGroups:
    """This rank's part of a pool that the ranks divide by head. Raises `NotPortable`.

    `ranks` is SGLang's storage config. `runners` are the target's and drafts' model runners.
    """
    _check_pool(name, host_pool)
    _check_server(ranks, runners)
    heads: int = host_pool.head_num
    total = _total_heads(name, runners) if runners else heads * ranks.tp_size
    check_even_split(total, heads, ranks.tp_size)
    if total < ranks.tp_size:
        _check_heads_repeat(total, runners)
    group_size = total // math.gcd(total, _MOST_GROUPS)
    if heads % group_size:
        raise NotPortable(f"a rank holds only part of a group of {group_size} heads")
    first = ranks.tp_rank * total // ranks.tp_size // group_size
    layers = 1 if host_pool.layout == "layer_first" else host_pool.layer_num
    rows = layers * host_pool.page_size if host_pool.layout in _HEADS_INNERMOST else 1
    return HeadGroups(total, range(first, first + heads // group_size), rows)


def _check_pool(name: str, host_pool: Any) -> None:
    if name not in _POOL_NAMES or type(host_pool).__name__ not in _POOL_CLASSES:
        raise NotPortable(f"a {type(host_pool).__name__} of that name is not known to be divided by head")
    if host_pool.layout not in (*_HEADS_INNERMOST, "page_head") or host_pool.storage_format_tag:
        raise NotPortable(f"its layout is {host_pool.storage_format_tag or host_pool.layout}")
    for device in host_pool._buffer_infos:
        if device.scales is not None or device.buffers.layout.value not in ("nhd", "paged_nhd"):
            raise NotPortable("its pages on the device have scales of their own, or a packed layout")


def _check_server(ranks: Any, runners: list[Any]) -> None:
    args = get_context().resolved_server_args_dict()
    if ranks.attn_cp_size > 1 or ranks.kv_sharded_store:
        raise NotPortable("its tokens are divided among the ranks")
    if args["quantization_param_path"]:
        raise NotPortable("each rank has its own KV scales")
    for setting in "attention_backend", "prefill_attention_backend", "decode_attention_backend":
        if args[setting] not in _BACKENDS:
            raise NotPortable(f"the attention back end {args[setting]} is not known to keep the heads apart")
    if weight_sharding(runners):
        raise NotPortable("each rank quantizes its own share of the weights")
    for runner in runners:
        check_kv_scales(_checkpoint_quantization(runner))


def _total_heads(name: str, runners: list[Any]) -> int:
    """A draft's layers may be packed into the target's pool, so all the models must agree."""
    configs = [runner.model_config for runner in runners]
    totals = {config.get_swa_num_kv_heads(1) if name == "swa" else config.get_num_kv_heads(1) for config in configs}
    if len(totals) > 1:
        raise NotPortable("the target and draft models have different numbers of KV heads")
    total: int = totals.pop()
    return total


def _check_heads_repeat(total: int, runners: list[Any]) -> None:
    """Two ranks are taken to hold the same head only if the projections that make K and V say so.

    The config alone cannot show it, because a model may give some layers more heads than it declares.
    """
    modules = (module for runner in runners for module in runner.model.modules())
    projections = [one for one in modules if any(kind.__name__ == "QKVParallelLinear" for kind in type(one).__mro__)]
    if {one.total_num_kv_heads for one in projections if one.num_kv_heads == 1} != {total}:
        raise NotPortable("the model does not show which ranks hold the same head")


def _checkpoint_quantization(runner: Any) -> dict[str, Any] | None:
    found = getattr(runner.model_config.hf_config, "quantization_config", None)
    return found if found is None or isinstance(found, dict) else vars(found)
