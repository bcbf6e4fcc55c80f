"""Paged KV tensors whose right contents can be worked out from a block's key."""

from collections.abc import Iterator, Sequence

import numpy
import torch

from kvferry.client.worker import Worker
from kvferry.config.launcher import ModelConfig
from kvferry.protocol.keys import KEY_SIZE
from kvferry.protocol.replica import Replica

_BATCH_SIZE = 1 << 20  # bytes made at a time, which stay in the processor's cache


class SyntheticKv:
    """One rank's tensors, each `[K and V, blocks, tokens, heads, head_dim]`.

    Each word of a block is its key's bits mixed with noise for the rank, the layer and the word's place, so a block
    that is misplaced in any way is wrong.

    A portable model's tensors are like vLLM's, `[1, blocks, heads, tokens, K and V]`. Their noise follows the head
    rather than the rank, so a block has the same contents at every tensor-parallel size.
    """

    block_dim = 1

    def __init__(
        self,
        model: ModelConfig,
        tp: int,
        rank: int,
        blocks: int,
        device: torch.device | str = "cpu",
        storage: torch.Tensor | None = None,
        *,
        heads_first: bool = True,
    ) -> None:
        """`storage` is an existing byte tensor to use in place of a new allocation.

        `heads_first` says whether a portable model's heads come before its tokens in memory.
        """
        shape = model.layers, blocks * model.shard_size(tp) // model.layers
        storages = torch.zeros(shape, dtype=torch.uint8, device=device) if storage is None else storage.view(shape)
        planes, tokens, heads, head_dim = model.block_shape(tp)
        dtype = getattr(torch, model.dtype)
        self.heads_dim: int | None = None
        self._kv_heads: int | None = None
        if model.portable:
            self.heads_dim, self._kv_heads = 2, 1 if model.mla else model.kv_heads
            if heads_first:
                layers = [raw.view(1, blocks, heads, tokens, -1) for raw in storages]
            else:
                layers = [raw.view(1, blocks, tokens, heads, -1).transpose(2, 3) for raw in storages]
            self.tensors = [layer.view(dtype) for layer in layers]
            noise = _noise(0, model.layers, 1, 1, self._kv_heads, tokens, layers[0].shape[-1])
            noise = noise.narrow(3, rank * self._kv_heads // tp, heads)
        else:
            layers = [raw.view(planes, blocks, -1) for raw in storages]
            self.tensors = [layer.view(dtype).view(planes, blocks, tokens, heads, head_dim) for layer in layers]
            noise = _noise(0 if model.mla else rank, model.layers, planes, 1, layers[0].shape[-1])
        self._words = [layer.view(torch.uint8 if layer.shape[-1] % 8 else torch.int64) for layer in layers]
        self._noise = noise.to(device)
        self._batch = max(_BATCH_SIZE * model.layers // model.shard_size(tp), 1)

    def worker(self, replica: Replica, rank: int) -> Worker:
        return Worker(replica, rank, self.tensors, self.block_dim, heads_dim=self.heads_dim, kv_heads=self._kv_heads)

    def scrub(self, ids: Sequence[int]) -> None:
        index = self._index(ids)
        for layer in self._words:
            layer.index_fill_(1, index, 0)

    def fill(self, keys: bytes, ids: Sequence[int]) -> None:
        for layer, _, index, expected in self._expected(keys, ids):
            layer.index_copy_(1, index, expected)

    def count_wrong(self, keys: bytes, ids: Sequence[int]) -> int:
        """How many of the blocks differ from their keys' contents in any byte."""
        wrong = torch.zeros(len(ids), dtype=torch.bool)
        for layer, batch, index, expected in self._expected(keys, ids):
            found = layer.index_select(1, index)
            if not torch.equal(found, expected):
                wrong[batch] |= (found != expected).flatten(2).any(2).any(0).cpu()
        return int(wrong.sum())

    def _index(self, ids: Sequence[int]) -> torch.Tensor:
        return torch.from_numpy(numpy.array(ids, numpy.int64)).to(self._noise.device)

    def _expected(
        self, keys: bytes, ids: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, slice, torch.Tensor, torch.Tensor]]:
        halves = numpy.frombuffer(keys, numpy.int64).reshape(len(ids), KEY_SIZE // 8)
        seeds = torch.from_numpy(halves[:, :1] ^ halves[:, 1:]).to(self._noise.device)
        seeds = seeds.view(len(ids), *[1] * (self._words[0].dim() - 2))
        index = self._index(ids)
        for start in range(0, len(ids), self._batch):
            batch = slice(start, start + self._batch)
            for layer, noise in zip(self._words, self._noise, strict=True):
                yield layer, batch, index[batch], (noise ^ seeds[batch]).view(layer.dtype)[..., : layer.shape[-1]]


def _noise(seed: int, *shape: int) -> torch.Tensor:
    """Random words. The last of `shape` is a number of bytes, and is rounded up to whole words."""
    words = *shape[:-1], -(-shape[-1] // 8)
    return torch.randint(2**63 - 1, words, generator=torch.Generator().manual_seed(seed))
