"""Turns KV tensors of any strided layout into fragments: the contiguous parts of a block."""

from collections.abc import Sequence
from itertools import groupby, product
from typing import NamedTuple

import torch

from kvferry.device.compute import follow_current_stream
from kvferry.protocol.replica import Geometry


class Fragment(NamedTuple):
    address: int  # in block 0
    block_stride: int
    size: int


class Layout:
    """Where each block's bytes lie in one rank's tensors, which it keeps alive.

    A block's inside is opaque: its bytes go to the pool tensor by tensor, in memory order, without padding.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], block_dim: int) -> None:
        _check(tensors, block_dim)
        self.tensors = list(tensors)
        self.device = tensors[0].device
        if self.device.type == "cuda":
            follow_current_stream(self.device.index)  # here, on the engine's thread
        self.fragments: list[Fragment] = []
        for tensor in tensors:
            for fragment in _fragments(tensor, block_dim % tensor.dim()):
                self._append(fragment)
        kinds = groupby(_describe(tensor, block_dim % tensor.dim()) for tensor in tensors)
        self.geometry = Geometry(
            layout=" + ".join(f"{len(list(same))} x {kind}" for kind, same in kinds),
            shard_size=sum(fragment.size for fragment in self.fragments),
            blocks=tensors[0].shape[block_dim],
        )

    def _append(self, fragment: Fragment) -> None:
        """Neighbours in memory become one fragment, as the layers of a cross-layer layout do."""
        if self.fragments:
            last = self.fragments[-1]
            if (last.address + last.size, last.block_stride) == (fragment.address, fragment.block_stride):
                self.fragments[-1] = last._replace(size=last.size + fragment.size)
                return
        self.fragments.append(fragment)


def _check(tensors: Sequence[torch.Tensor], block_dim: int) -> None:
    if not tensors:
        raise ValueError("kv_caches is empty; give one tensor per layer")
    for index, tensor in enumerate(tensors):
        name = f"kv_caches[{index}]"
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ValueError(f"{name} is not a strided tensor")
        if not -tensor.dim() <= block_dim < tensor.dim():
            raise ValueError(f"block_dim is {block_dim} but {name} has {tensor.dim()} dimensions")
        if tensor.numel() == 0:
            raise ValueError(f"{name} is empty: its shape is {list(tensor.shape)}")
        if tensor.device != tensors[0].device:
            raise ValueError(f"{name} is on {tensor.device} but kv_caches[0] is on {tensors[0].device}")
        if tensor.shape[block_dim] != tensors[0].shape[block_dim]:
            raise ValueError(
                f"{name} has {tensor.shape[block_dim]} blocks along dimension {block_dim} "
                f"but kv_caches[0] has {tensors[0].shape[block_dim]}"
            )
        if any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError(f"{name} is expanded, so its elements share memory")


def _memory_order(tensor: torch.Tensor, block_dim: int) -> list[int]:
    """The dimensions inside a block, outermost first."""
    inside = [dim for dim in range(tensor.dim()) if dim != block_dim and tensor.shape[dim] > 1]
    return sorted(inside, key=tensor.stride, reverse=True)


def _fragments(tensor: torch.Tensor, block_dim: int) -> list[Fragment]:
    outer, length = _memory_order(tensor, block_dim), 1
    while outer and tensor.stride(outer[-1]) == length:
        length *= tensor.shape[outer.pop()]
    item, base = tensor.element_size(), tensor.data_ptr()
    block_stride = tensor.stride(block_dim) * item
    steps = [range(0, tensor.shape[dim] * tensor.stride(dim), tensor.stride(dim)) for dim in outer]
    return [Fragment(base + sum(offsets) * item, block_stride, length * item) for offsets in product(*steps)]


def _describe(tensor: torch.Tensor, block_dim: int) -> str:
    """All that gives a block's bytes their meaning. Keys depend on this text."""
    shape = ", ".join("blocks" if dim == block_dim else str(size) for dim, size in enumerate(tensor.shape))
    order = _memory_order(tensor, block_dim)
    permuted = "" if order == sorted(order) else f" in memory order {order}"
    return f"{str(tensor.dtype).removeprefix('torch.')}[{shape}]{permuted}"
