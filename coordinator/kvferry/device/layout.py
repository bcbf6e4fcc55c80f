"""Turns KV tensors of any strided layout into fragments, from which the native code finds every byte of a block."""

from collections.abc import Sequence
from itertools import groupby, product
from typing import NamedTuple

import torch

from kvferry._native import Memory
from kvferry.device.compute import follow_current_stream
from kvferry.protocol.replica import Geometry, KVSpec


class Fragment(NamedTuple):
    """Evenly spaced rows of bytes that every head of every block has. Sizes and strides are in bytes."""

    address: int  # of the first row of the first head of block 0
    block_stride: int
    row_size: int
    rows: int = 1
    row_stride: int = 0
    head_stride: int = 0

    @property
    def size(self) -> int:
        return self.rows * self.row_size


class HeadSplit(NamedTuple):
    """How a replica's ranks divide the model's KV heads."""

    spec: KVSpec
    dim: int  # of the tensors
    total: int | None = None  # Without it no two ranks hold the same head, unless all hold every head.

    def count_shards(self, heads: int) -> int:
        """Into how many different shards the heads are divided, when each rank has `heads` of them."""
        tp_size, replicated = self.spec.tp_size, self.spec.replicated
        shards = 1 if replicated else tp_size
        if self.total is None:
            return shards
        if not replicated and heads == 1 and self.total > 0 and tp_size % self.total == 0:
            return self.total
        if heads * shards != self.total:
            ranks = "replicated ranks" if replicated else "ranks"
            raise ValueError(
                f"kv_heads is {self.total}, which {tp_size} {ranks} with {heads} along heads_dim do not divide evenly; "
                "correct it, or leave heads_dim out"
            )
        return shards


class Layout:
    """Where each block's bytes lie in one rank's tensors, which it keeps alive.

    A block's bytes go to the pool tensor by tensor, in memory order, without padding. With a `split`, that is done
    for one head after another, so the ranks' shards side by side are the same bytes at any tensor-parallel size.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], block_dim: int, split: HeadSplit | None = None) -> None:
        _check(tensors, block_dim)
        self.heads = _count_heads(tensors, block_dim, split.dim) if split else 1
        shards = split.count_shards(self.heads) if split else 0
        self.tensors = list(tensors)
        self.device = tensors[0].device
        if self.device.type == "cuda":
            if torch.version.hip:
                raise ValueError("this torch is built for ROCm, and kvferry supports only NVIDIA's GPUs and CPUs")
            follow_current_stream(self.device.index)  # here, on the engine's thread
        self.fragments: list[Fragment] = []
        layers = [_Layer(one, block_dim % one.dim(), split.dim % one.dim() if split else None) for one in tensors]
        for layer in layers:
            for fragment in layer.fragments():
                self._append(fragment)
        kinds = groupby(layer.describe(shards) for layer in layers)
        self.geometry = Geometry(
            layout=" + ".join(f"{len(list(same))} x {kind}" for kind, same in kinds),
            shard_size=self.heads * sum(fragment.size for fragment in self.fragments),
            blocks=tensors[0].shape[block_dim],
            portable_shards=shards,
        )

    def memory(self, pool_address: int, pool_size: int) -> Memory:
        """What the native code needs to copy between these tensors and a pool. The caller keeps both alive."""
        return Memory(self.fragments, self.heads, self.geometry.blocks, pool_address, pool_size)

    def _append(self, fragment: Fragment) -> None:
        """Neighbours in memory become one fragment, as the layers of a cross-layer layout do."""
        if self.fragments:
            last = self.fragments[-1]
            if last.rows == 1 and fragment == last._replace(
                address=last.address + last.size, row_size=fragment.row_size
            ):
                self.fragments[-1] = last._replace(row_size=last.size + fragment.size)
                return
        self.fragments.append(fragment)


class _Layer(NamedTuple):
    tensor: torch.Tensor
    block_dim: int
    heads_dim: int | None

    def fragments(self) -> list[Fragment]:
        tensor, item = self.tensor, self.tensor.element_size()
        outer, length = self._memory_order(), 1
        while outer and tensor.stride(outer[-1]) == length:
            length *= tensor.shape[outer.pop()]
        first = Fragment(tensor.data_ptr(), tensor.stride(self.block_dim) * item, length * item)
        if outer:
            rows_dim = outer.pop()
            first = first._replace(rows=tensor.shape[rows_dim], row_stride=tensor.stride(rows_dim) * item)
        if self.heads_dim is not None:
            first = first._replace(head_stride=tensor.stride(self.heads_dim) * item)
        steps = [range(0, tensor.shape[dim] * tensor.stride(dim), tensor.stride(dim)) for dim in outer]
        return [first._replace(address=first.address + sum(offsets) * item) for offsets in product(*steps)]

    def describe(self, shards: int) -> str:
        """All that gives a page's bytes their meaning. Keys depend on this text."""
        shape = [str(size) for size in self.tensor.shape]
        shape[self.block_dim] = "blocks"
        if self.heads_dim is not None:
            shape[self.heads_dim] = f"{self.tensor.shape[self.heads_dim] * shards} heads"
        order = self._memory_order()
        permuted = "" if order == sorted(order) else f" in memory order {order}"
        return f"{str(self.tensor.dtype).removeprefix('torch.')}[{', '.join(shape)}]{permuted}"

    def _memory_order(self) -> list[int]:
        """The dimensions inside one head of a block, outermost first."""
        named = self.block_dim, self.heads_dim
        inside = [dim for dim, size in enumerate(self.tensor.shape) if dim not in named and size > 1]
        return sorted(inside, key=self.tensor.stride, reverse=True)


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


def _count_heads(tensors: Sequence[torch.Tensor], block_dim: int, heads_dim: int) -> int:
    for index, tensor in enumerate(tensors):
        name = f"kv_caches[{index}]"
        if not -tensor.dim() <= heads_dim < tensor.dim():
            raise ValueError(f"heads_dim is {heads_dim} but {name} has {tensor.dim()} dimensions")
        if heads_dim % tensor.dim() == block_dim % tensor.dim():
            raise ValueError(f"heads_dim and block_dim name the same dimension of {name}")
        if tensor.shape[heads_dim] != tensors[0].shape[heads_dim]:
            raise ValueError(
                f"{name} has {tensor.shape[heads_dim]} heads along dimension {heads_dim} "
                f"but kv_caches[0] has {tensors[0].shape[heads_dim]}"
            )
    return tensors[0].shape[heads_dim]
