"""The hashes of a request's prefixes, from which its keys are derived."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from kvferry.engines.vllm.internals import unhashed_lookahead_tokens


class HashRules(NamedTuple):
    """How one engine hashes its requests."""

    hasher: Callable[[Any], list[bytes]]  # vLLM's, which returns the hashes that a request still lacks
    block_tokens: int  # tokens for each of vLLM's hashes
    lookahead_tokens: int  # tokens after a block that its KV depends on, and that vLLM's hash leaves out
    names_media_by_content: bool

    @classmethod
    def of(cls, engine: Any, block_tokens: int) -> "HashRules":
        config = engine.vllm_config
        media = config.model_config.multimodal_config
        # With both of its own caches off, vLLM names media by a counter, which other servers use for other media.
        by_content = config.cache_config.enable_prefix_caching or bool(media and media.mm_processor_cache_gb)
        return cls(engine.request_block_hasher, block_tokens, unhashed_lookahead_tokens(config), by_content)


class RequestHashes:
    """vLLM's hashes cover the tokens, media, prompt embeddings and `cache_salt` of a prefix."""

    def __init__(self, request: Any, rules: HashRules) -> None:
        self._request, self._rules = request, rules
        self._source = _WithoutAdapter(request, rules.hasher) if request.lora_request else request

    @property
    def cacheable_tokens(self) -> int:
        """The longest prefix whose contents vLLM's hashes can tell apart."""
        request = self._request
        if request.mm_features and not self._rules.names_media_by_content:
            return int(min(feature.mm_position.offset for feature in request.mm_features))
        return int(request.num_tokens - self._rules.lookahead_tokens)

    @property
    def hashed_tokens(self) -> int:
        """The part of that prefix that vLLM has hashed. Tokens that are only drafted or being sampled are not."""
        return max(min(len(self._request.block_hashes) * self._rules.block_tokens, self.cacheable_tokens), 0)

    def at(self, ends: range | list[int]) -> list[bytes]:
        """For each count of tokens, the hash of exactly that prefix. It need not end with one of vLLM's blocks."""
        if isinstance(self._source, _WithoutAdapter):
            self._source.catch_up()
        hashes, size = self._source.block_hashes, self._rules.block_tokens
        if self._rules.lookahead_tokens:
            return [self._extend(hashes, end) for end in ends]
        return [self._extend(hashes, end) if end % size or not end else hashes[end // size - 1] for end in ends]

    def _extend(self, hashes: list[bytes], end: int) -> bytes:
        whole = end // self._rules.block_tokens
        start, stop = whole * self._rules.block_tokens, end + self._rules.lookahead_tokens
        extra, _ = generate_block_hash_extra_keys(self._source, start, stop, 0) if start < stop else (None, 0)
        facts = hashes[whole - 1 : whole], list(self._request.all_token_ids[start:stop]), extra
        return hashlib.sha256(repr(facts).encode()).digest()


class _WithoutAdapter:
    """A request as vLLM would hash it if it had no LoRA adapter.

    vLLM hashes an adapter's name and path, which would keep two copies of one adapter apart. The keys have the identity
    of its contents instead.
    """

    lora_request = None

    def __init__(self, request: Any, hasher: Callable[[Any], list[bytes]]) -> None:
        self._request, self._hasher = request, hasher
        self.block_hashes: list[bytes] = []
        self._originals: list[bytes] = []  # the request's own hash for each of those

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    def catch_up(self) -> None:
        originals = self._request.block_hashes
        # When a streaming request goes on, vLLM drops its last token and the hashes that covered it.
        while (count := len(self._originals)) and self._originals[-1:] != originals[count - 1 : count]:
            del self._originals[-1], self.block_hashes[-1]
        if count < len(originals):
            self.block_hashes += self._hasher(self)
            self._originals += originals[count:]
