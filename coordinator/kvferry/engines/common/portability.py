"""What the engines share in deciding whether their KV depends on the tensor-parallel size."""

from collections.abc import Mapping
from typing import Any


class NotPortable(Exception):
    """Its message says what makes the pages depend on the size."""


def check_kv_scales(quantization_config: Mapping[str, Any] | None) -> None:
    """Takes a checkpoint's config. With a scale for each head, some kernels use the largest of the rank's own."""
    scheme = (quantization_config or {}).get("kv_cache_scheme")
    if isinstance(scheme, Mapping) and scheme.get("strategy", "tensor") != "tensor":
        raise NotPortable("its KV has a scale for each head")


def check_even_split(total_heads: int, heads: int, tp_size: int) -> None:
    """Each rank must have its own equal part of the heads, or each head an equal number of ranks."""
    if heads * tp_size != total_heads and (heads != 1 or tp_size % total_heads):
        raise NotPortable("its ranks do not hold equal parts of the model's KV heads")
