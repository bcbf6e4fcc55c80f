"""Parts, and the search for the longest prefix that all of them can resume from."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from kvferry.client.client import Client
from kvferry.engines.vllm.messages import Offer
from kvferry.engines.vllm.settings import refusal
from kvferry.protocol.keys import KEY_SIZE, Keys

_STATES = "MambaManager"
_KNOWN_MANAGERS = {"FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager", _STATES}


class Part:
    """One group of layers on one pipeline stage, as the scheduler sees it."""

    def __init__(self, offer: Offer, kv_cache_manager: Any) -> None:
        self._group, self._meaning = offer.group, offer.meaning
        self._manager = kv_cache_manager.coordinator.single_type_managers[offer.group]
        self._pool = kv_cache_manager.block_pool
        if (kind := type(self._manager).__name__) not in _KNOWN_MANAGERS:
            raise refusal(f"layers whose blocks are kept by {kind}; remove the connector")
        self.holds_states = kind == _STATES
        self.block_tokens: int = self._manager.block_size
        self._hashes_per_block = self.block_tokens // self._pool.hash_block_size
        self.client = Client(offer.replica)

    @property
    def block_size(self) -> int:
        """Bytes in the pool for each block."""
        return self.client.replica.spec.page_size(self.client.geometry)

    def needed(self, start: int, end: int) -> range:
        """The blocks that a request with `start` tokens on the device lacks, to go on from token `end`."""
        first = max(start, self._manager.get_num_skipped_tokens(end))
        return range(first // self.block_tokens, -(-end // self.block_tokens))

    def keys(self, request: Any, identity: str, blocks: range) -> Keys:
        """vLLM's hashes, which cover the tokens, media, salt and adapter's name, bound to all that they leave out."""
        hashes = (self._hash(request, block) for block in range(max(blocks.start - 1, 0), blocks.stop))
        keys = Keys(self._bind(identity, hashes))
        return keys[1:] if blocks.start else keys

    def keys_to(self, request: Any, identity: str, first: int, end: int) -> Keys:
        """From block `first` to token `end`, which may be inside a block."""
        whole = self.keys(request, identity, range(first, end // self.block_tokens))
        partial = self.key_at(request, identity, end) if end % self.block_tokens else b""
        return Keys(whole.packed + partial, whole.parent)

    def key_at(self, request: Any, identity: str, end: int) -> bytes:
        """A key for exactly the first `end` tokens, covering all that vLLM's hashes do."""
        hashed = end // self._pool.hash_block_size
        start = hashed * self._pool.hash_block_size
        extra, _ = generate_block_hash_extra_keys(request, start, end, 0) if start < end else (None, 0)
        facts = request.block_hashes[hashed - 1 : hashed], list(request.all_token_ids[start:end]), extra
        return self._bind(identity, [repr(facts).encode()])

    def table(self, request: Any, blocks: range) -> list[Any]:
        found: list[Any] = self._manager.req_to_blocks[request.request_id][blocks.start : blocks.stop]
        return found

    def sources(self, request: Any, blocks: range) -> list[Any]:
        """The device blocks to store from. Those that are gone are null."""
        # A state in a block table may be from the middle of its block, or still running. One that vLLM caches is not.
        return [self._state(request, block) for block in blocks] if self.holds_states else self.table(request, blocks)

    def filled(self, request: Any, start: int, end: int) -> Iterator[tuple[range, list[Any]]]:
        """The runs of device blocks that are complete at token `end`, but were not at `start`."""
        span = range(start // self.block_tokens, end // self.block_tokens)
        first = span.start
        for absent, same in groupby(self.sources(request, span), lambda block: block.is_null):
            run = list(same)
            if not absent:
                yield range(first, first + len(run)), run
            first += len(run)

    def _bind(self, identity: str, hashes: Iterable[bytes]) -> bytes:
        root = self.client.keys([0] * self.client.replica.block_tokens, salt=identity + self._meaning)[0]
        return b"".join([hashlib.sha256(root + one).digest()[:KEY_SIZE] for one in hashes])

    def _hash(self, request: Any, block: int) -> bytes:
        found: bytes = request.block_hashes[(block + 1) * self._hashes_per_block - 1]
        return found

    def _state(self, request: Any, block: int) -> Any:
        cached = self._pool.get_cached_block(self._hash(request, block), [self._group])
        return cached[0] if cached else self._pool.null_block


@dataclass
class _Question:
    part: Part
    keys: Keys  # from the search's start
    held: range = range(0)  # blocks that are known to be cached


class Search:
    """Finds the furthest token, up to `end`, for which every part has the blocks that it needs. It never waits.

    Attention needs every block before that token, a sliding window the last few, and a state-space layer one. A block
    that is missing rules out every later token that is left, so the search steps back to it and asks again. Each answer
    leads to the next question on a client's thread.
    """

    def __init__(self, parts: Sequence[Part], keys: Sequence[Keys], start: int, end: int, alignment: int) -> None:
        self.start, self._end, self._alignment = start, end, alignment
        self._questions = [_Question(*pair) for pair in zip(parts, keys, strict=True)]
        self.found: Future[int] = Future()  # cancelling it ends the search
        self._ask()

    def plan(self, end: int) -> Iterator[tuple[Part, range, Keys]]:
        """What to load, to go on from token `end`."""
        for question in self._questions:
            blocks, first = question.part.needed(self.start, end), self.start // question.part.block_tokens
            yield question.part, blocks, question.keys[blocks.start - first : blocks.stop - first]

    def _ask(self) -> None:
        while self._end > self.start and not self.found.cancelled():
            for question, (part, blocks, keys) in zip(self._questions, self.plan(self._end), strict=True):
                if blocks and (blocks[0] not in question.held or blocks[-1] not in question.held):
                    answer = part.client.lookup_async(keys)
                    break
            else:
                break
            if not answer.done():
                answer.add_done_callback(lambda _: self._resume(question, blocks, answer.result()))  # noqa: B023
                return
            self._note(question, blocks, answer.result())
        if self.found.set_running_or_notify_cancel():
            self.found.set_result(max(self._end, self.start))

    def _resume(self, question: _Question, blocks: range, count: int) -> None:
        self._note(question, blocks, count)
        self._ask()

    def _note(self, question: _Question, blocks: range, count: int) -> None:
        question.held = blocks[:count]
        reach = (blocks.start + count) * question.part.block_tokens if question.part.client.connected else 0
        if reach < self._end:
            self._end = reach // self._alignment * self._alignment
