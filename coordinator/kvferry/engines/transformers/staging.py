"""Moves KV between a Transformers cache, which holds a sequence in one piece, and kvferry's blocks."""

from collections.abc import Sequence
from typing import Any

import torch

from kvferry.config import Config
from kvferry.engines.common.blocking_cache import BlockingCache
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


def form_of(kv: Sequence[torch.Tensor]) -> list[tuple[int, int, torch.dtype, torch.device]]:
    return [(tensor.shape[0], tensor.shape[2], tensor.dtype, tensor.device) for tensor in kv]


class Staging:
    """Blocks in main memory, through which KV in the form of `sample` passes. One thread uses it at a time."""

    def __init__(self, config: Config, model: str, sample: Sequence[torch.Tensor]) -> None:
        self.form = form_of(sample)
        self.block_tokens = tokens = config.model.block_tokens
        block_size = tokens * sum(heads * width * dtype.itemsize for heads, width, dtype, _ in self.form)
        self._room = max(_STAGING_SIZE // block_size, 1)
        with torch.inference_mode(False):  # or they could be written only in that mode
            self._tensors = [
                torch.empty(heads, self._room * tokens, width, dtype=dtype, device="cpu")
                for heads, width, dtype, _ in self.form
            ]
        blocks = [tensor.view(len(tensor), self._room, tokens, -1) for tensor in self._tensors]
        self.port = BlockingCache(config, model, blocks, 1, tokens)

    def load(self, keys: Keys) -> list[torch.Tensor]:
        """The KV of the leading blocks that are cached, which may be of no tokens."""
        keys, tokens = keys[: self.port.client.lookup(keys)], self.block_tokens
        kv = [
            torch.empty(heads, len(keys) * tokens, width, dtype=dtype, device=device)
            for heads, width, dtype, device in self.form
        ]
        done = 0
        while part := keys[done : done + self._room]:
            count = self.port.load(part, range(len(part)))
            for whole, staged in zip(kv, self._tensors, strict=True):
                whole[:, done * tokens : (done + count) * tokens] = staged[:, : count * tokens]
            done += count
            if count < len(part):
                break
        return [whole[:, : done * tokens] for whole in kv]

    def store(self, keys: Keys, kv: Sequence[torch.Tensor]) -> int:
        """Cache those blocks of `kv` that are not yet. Returns how many leading blocks are now cached."""
        done, tokens = self.port.client.lookup(keys), self.block_tokens
        while part := keys[done : done + self._room]:
            for whole, staged in zip(kv, self._tensors, strict=True):
                staged[:, : len(part) * tokens] = whole[:, done * tokens : (done + len(part)) * tokens]
            count = self.port.store(part, range(len(part)))
            done += count
            if count < len(part):
                break
        return done
