"""Paged KV tensors whose right contents can be worked out from a block's key."""

from collections.abc import Iterator, Sequence

import numpy
import torch

from kvferry.config.launcher import ITEM_SIZES, ModelConfig
from kvferry.protocol.keys import KEY_SIZE

_BATCH_SIZE = 1 << 20  # bytes made at a time, which stay in the processor's cache


class SyntheticKv:
    """One rank's tensors, each `[K and V, blocks, tokens, heads, head_dim]`.

    Each word of a block is its key's bits mixed with noise for the rank, the layer and the word's place, so a block
    that is misplaced in any way is wrong.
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
    ) -> None:
        """`storage` is an existing byte tensor to use in place of a new allocation."""
        planes, *inside = model.block_shape(tp)
        size = int(numpy.prod(inside)) * ITEM_SIZES[model.dtype]
        word = torch.int64 if size % 8 == 0 else torch.uint8
        shape = model.layers, planes, blocks, size
        storages = torch.zeros(shape, dtype=torch.uint8, device=device) if storage is None else storage.view(shape)
        self.tensors = [raw.view(getattr(torch, model.dtype)).view(planes, blocks, *inside) for raw in storages]
        self._words = [raw.view(word) for raw in storages]
        generator = torch.Generator().manual_seed(0 if model.mla else rank)
        noise = torch.randint(2**63 - 1, (model.layers, planes, 1, -(-size // 8)), generator=generator)
        self._noise = noise.to(device)
        self._batch = max(_BATCH_SIZE // (planes * size), 1)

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
                wrong[batch] |= (found != expected).any(2).any(0).cpu()
        return int(wrong.sum())

    def _index(self, ids: Sequence[int]) -> torch.Tensor:
        return torch.from_numpy(numpy.array(ids, numpy.int64)).to(self._noise.device)

    def _expected(
        self, keys: bytes, ids: Sequence[int]
    ) -> Iterator[tuple[torch.Tensor, slice, torch.Tensor, torch.Tensor]]:
        halves = numpy.frombuffer(keys, numpy.int64).reshape(len(ids), KEY_SIZE // 8)
        seeds = torch.from_numpy(halves[:, :1] ^ halves[:, 1:]).to(self._noise.device)
        index = self._index(ids)
        for start in range(0, len(ids), self._batch):
            batch = slice(start, start + self._batch)
            for layer, noise in zip(self._words, self._noise, strict=True):
                yield layer, batch, index[batch], (noise ^ seeds[batch]).view(layer.dtype)[..., : layer.shape[2]]
