"""Moves KV between a Transformers cache, which holds a sequence in one piece, and kvferry's blocks."""

from collections.abc import Sequence
from typing import Any

import torch

from kvferry.config import Config
from kvferry.engines.common.blocking_cache import BlockingCache, ModelNames
from kvferry.engines.common.options import CoordinatorChoice
from kvferry.protocol.keys import Keys

_STAGING_SIZE = 64 << 20


def kv_of(cache: Any) -> list[torch.Tensor]:
    """Each layer's keys, then its values, in the cache's first row: views of `[heads, tokens, width]`."""
    return [tensor[0] for layer in cache.layers for tensor in (layer.keys, layer.values)]


def fill(cache: Any, kv: Sequence[torch.Tensor], rows: int = 1) -> None:
    """Make every row of an empty cache hold `kv`, without a copy."""
    for layer, keys, values in zip(cache.layers, kv[::2], kv[1::2], strict=True):
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys.expand(rows, -1, -1, -1), values.expand(rows, -1, -1, -1)


def kv_format(kv: Sequence[torch.Tensor]) -> list[tuple[int, int, torch.dtype, torch.device]]:
    """The heads, width, dtype and device of each tensor."""
    return [(tensor.shape[0], tensor.shape[2], tensor.dtype, tensor.device) for tensor in kv]


class Staging:
    """Blocks in main memory, through which KV in the format of `sample` passes. One thread uses it at a time.

    Transfers raise `Unavailable` if the coordinator does not answer.
    """

    def __init__(self, config: Config, names: ModelNames, sample: Sequence[torch.Tensor]) -> None:
        self.format = kv_format(sample)
        self.block_tokens = tokens = config.model.block_tokens
        block_size = tokens * sum(heads * width * dtype.itemsize for heads, width, dtype, _ in self.format)
        self._capacity = max(_STAGING_SIZE // block_size, 1)
        with torch.inference_mode(False):  # Tensors made in that mode can be written only in it.
            self._tensors = [
                torch.empty(heads, self._capacity * tokens, width, dtype=dtype, device="cpu")
                for heads, width, dtype, _ in self.format
            ]
        blocks = [tensor.view(len(tensor), self._capacity, tokens, -1) for tensor in self._tensors]
        self.cache = BlockingCache(CoordinatorChoice(config), names, blocks, 1, tokens)

    def load(self, keys: Keys) -> list[torch.Tensor]:
        """The KV of as many leading blocks as can be loaded, which may be none."""
        tokens = self.block_tokens
        kv = [
            torch.empty(heads, len(keys) * tokens, width, dtype=dtype, device=device)
            for heads, width, dtype, device in self.format
        ]
        done = 0
        while batch := keys[done : done + self._capacity]:
            count = self.cache.load(batch, range(len(batch)))
            for whole, staged in zip(kv, self._tensors, strict=True):
                whole[:, done * tokens : (done + count) * tokens] = staged[:, : count * tokens]
            done += count
            if count < len(batch):
                break
        return [whole[:, : done * tokens] for whole in kv]

    def store(self, keys: Keys, kv: Sequence[torch.Tensor], cached: int = 0) -> int:
        """Store the blocks of `kv` after the first `cached`. Returns how many leading blocks are now cached."""
        done, tokens = cached, self.block_tokens
        while batch := keys[done : done + self._capacity]:
            for whole, staged in zip(kv, self._tensors, strict=True):
                staged[:, : len(batch) * tokens] = whole[:, done * tokens : (done + len(batch)) * tokens]
            count = self.cache.store(batch, range(len(batch)))
            done += count
            if count < len(batch):
                break
        return done
