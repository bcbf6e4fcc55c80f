"""One of SGLang's host pools as a kvferry replica, whose blocks are the pool's pages."""

import ctypes
import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from kvferry.config import Config
from kvferry.engines.common.blocking_cache import BlockingCache
from kvferry.errors import ConfigError
from kvferry.protocol.keys import KEY_SIZE, Keys


class Pool:
    """Copies straight between the pool's memory and kvferry's. `scope` goes into every key."""

    def __init__(self, config: Config, model: str, scope: str, host_pool: Any) -> None:
        self._host_pool = host_pool  # owns the memory that the views point into
        self._page_size: int = host_pool.page_size
        form = type(host_pool).__name__, host_pool.layout, host_pool.dtype, host_pool.storage_format_tag
        layers = getattr(host_pool, "start_layer", None), getattr(host_pool, "end_layer", None)
        self._scope = hashlib.sha256(repr((scope, form, layers)).encode()).digest()
        self._port = BlockingCache(config, model, _views(host_pool), 0, self._page_size)

    def lookup(self, hashes: Sequence[str]) -> int:
        return self._port.client.lookup(self._keys(hashes))

    def present(self, hashes: Sequence[str]) -> list[bool]:
        """For a pool that holds only some pages of a prompt."""
        keys = self._keys(hashes)
        return [bool(self._port.client.lookup(keys[page : page + 1])) for page in range(len(keys))]

    def load(self, hashes: Sequence[str], indices: torch.Tensor) -> int:
        return self._port.load(self._keys(hashes), self._pages(indices))

    def store(self, hashes: Sequence[str], indices: torch.Tensor, earlier: Sequence[str] = ()) -> int:
        """`earlier` are the prompt's pages before these, if SGLang passes them."""
        parent = earlier[-1:]
        return self._port.store(self._keys([*parent, *hashes])[len(parent) :], self._pages(indices))

    def close(self) -> None:
        self._port.close()

    def _keys(self, hashes: Sequence[str]) -> Keys:
        return Keys.of(hashlib.sha256(self._scope + page.encode()).digest()[:KEY_SIZE] for page in hashes)

    def _pages(self, indices: torch.Tensor) -> list[int]:
        firsts = indices[:: self._page_size]
        if len(indices) % self._page_size or (firsts % self._page_size).any():
            raise ValueError(f"host indices must cover whole pages of {self._page_size} tokens")
        return (firsts // self._page_size).tolist()


def _views(host_pool: Any) -> list[torch.Tensor]:
    """`[pages, bytes]` for each contiguous part of a page, wherever the pool says that the parts lie."""
    size, pages = host_pool.page_size, host_pool.size // host_pool.page_size

    def parts(page: int) -> list[tuple[int, int]]:
        addresses, lengths = host_pool.get_page_buffer_meta(torch.arange(page * size, (page + 1) * size))
        return list(zip(addresses, lengths, strict=True))

    refusal = f"kvferry cannot serve a {type(host_pool).__name__} in the {host_pool.layout} layout"
    try:
        first, second, last = parts(0), parts(min(1, pages - 1)), parts(pages - 1)
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise ConfigError(f"{refusal}, which has no zero-copy pages ({error}); use another back end") from error
    views = []
    for (base, length), (after, _), end in zip(first, second, last, strict=True):
        stride = max(after - base, length)
        if end != (base + stride * (pages - 1), length):
            raise ConfigError(f"{refusal}, whose pages are not evenly spaced; change --hicache-mem-layout")
        if length:
            memory = (ctypes.c_uint8 * (end[0] + length - base)).from_address(base)
            views.append(torch.frombuffer(memory, dtype=torch.uint8).as_strided((pages, length), (stride, 1)))
    if not views:
        raise ConfigError(f"{refusal}, which holds no bytes; use another back end")
    return views
