"""One of SGLang's host pools as a kvferry replica, whose blocks are the pool's pages."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from kvferry.config import Config
from kvferry.engines.common.blocking_cache import BlockingCache, ModelNames
from kvferry.engines.sglang.settings import device_generation
from kvferry.errors import ConfigError
from kvferry.protocol.keys import Keys


class Pool:
    """Copies straight between the pool's memory and kvferry's.

    `scope` goes into every key, as does the `identity` of the weights, which each call gives because it can change.
    """

    def __init__(self, config: Config, names: ModelNames, scope: object, host_pool: Any) -> None:
        self._host_pool = host_pool  # It owns the memory that the views point into.
        self._page_size: int = host_pool.page_size
        page_format = type(host_pool).__name__, host_pool.layout, host_pool.dtype, host_pool.storage_format_tag
        layers = getattr(host_pool, "start_layer", None), getattr(host_pool, "end_layer", None)
        self._scope = repr(("sglang", scope, page_format, device_generation(host_pool.dtype), layers))
        self._cache = BlockingCache(config, names, _page_views(host_pool), 0, self._page_size)

    def lookup(self, identity: str, hashes: Sequence[str]) -> int:
        """How many leading pages are cached."""
        return self._cache.client.lookup(self._keys(identity, hashes))

    def lookup_each(self, identity: str, hashes: Sequence[str]) -> list[bool]:
        """Whether each page is cached, for a pool that holds only some pages of a prompt."""
        keys = self._keys(identity, hashes)
        return [bool(self._cache.client.lookup(keys[page : page + 1])) for page in range(len(keys))]

    def load(self, identity: str, hashes: Sequence[str], indices: torch.Tensor) -> int:
        return self._cache.load(self._keys(identity, hashes), self._pages(indices))

    def store(self, identity: str, hashes: Sequence[str], indices: torch.Tensor, earlier: Sequence[str] = ()) -> int:
        """`earlier` are the hashes of the prompt's pages before these, if SGLang passes them."""
        parent = earlier[-1:]
        return self._cache.store(self._keys(identity, [*parent, *hashes])[len(parent) :], self._pages(indices))

    def close(self) -> None:
        self._cache.close()

    def _keys(self, identity: str, hashes: Sequence[str]) -> Keys:
        return self._cache.client.keys_from_hashes(hashes, salt=f"{self._scope} {identity}")

    def _pages(self, indices: torch.Tensor) -> list[int]:
        firsts = indices[:: self._page_size]
        if len(indices) % self._page_size or (firsts % self._page_size).any():
            raise ValueError(f"host indices must cover whole pages of {self._page_size} tokens")
        return (firsts // self._page_size).tolist()


def _page_views(host_pool: Any) -> list[torch.Tensor]:
    """A page may lie in several pieces of memory. Returns a `[pages, bytes]` view for each piece."""
    size, pages = host_pool.page_size, host_pool.size // host_pool.page_size

    def pieces(page: int) -> list[tuple[int, int]]:
        addresses, lengths = host_pool.get_page_buffer_meta(torch.arange(page * size, (page + 1) * size))
        return list(zip(addresses, lengths, strict=True))

    refusal = f"kvferry cannot serve a {type(host_pool).__name__} in the {host_pool.layout} layout"
    try:
        first, second, last = pieces(0), pieces(min(1, pages - 1)), pieces(pages - 1)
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
