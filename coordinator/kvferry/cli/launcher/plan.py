"""Replays prompts through the index and a policy, without moving a byte, to find hit rates."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from kvferry import _native
from kvferry.cli.launcher.trace import TRACE_BLOCK_TOKENS, TraceRequest
from kvferry.core.index.index import Index
from kvferry.core.index.policy import POLICIES
from kvferry.core.ledger import Ledger
from kvferry.protocol.keys import KEY_SIZE, Keys


class DryTier:
    """An index whose transfers end at once. A block takes one unit of its room, until `switch` says otherwise."""

    def __init__(self, blocks: int, policy: str) -> None:
        self.blocks = blocks
        self.index = Index("dry", Ledger({"dry": blocks}), POLICIES[policy]())
        self.switch(1)

    def switch(self, page_size: int) -> None:
        """From now on, serve the model whose blocks take this many units."""
        self._namespace = self.index.namespace(b"%d" % page_size, page_size, "")

    def lookup(self, keys: Keys) -> int:
        return self.index.lookup(self._namespace, keys.packed)

    def load(self, keys: Keys) -> int:
        pin = self.index.pin(self._namespace, keys.packed)
        self.index.release(pin)
        return len(pin.pages)

    def store(self, keys: Keys) -> None:
        reservation = self.index.reserve(self._namespace, keys.packed, keys.parent, "")
        self.index.commit(reservation)
        self.index.release(reservation)
        while self.index.has_deferred_work:
            self.index.collect()


# Serves prompts from a tier, and yields how many blocks of each it did not have to compute.
Engine = Callable[[DryTier, Iterable[Keys]], Iterator[int]]


def load_then_store(tier: DryTier, prompts: Iterable[Keys]) -> Iterator[int]:
    for keys in prompts:
        yield tier.load(keys)
        tier.store(keys)


def hit_rate(prompts: Sequence[Keys], tier: DryTier, engine: Engine = load_then_store) -> float:
    return sum(engine(tier, prompts)) / sum(map(len, prompts))


def ceiling(prompts: Sequence[Keys]) -> tuple[float, int]:
    """The hit rate of a cache that never evicts, and how many blocks it ends up with."""
    tier = DryTier(sum(map(len, prompts)), "lru")
    return hit_rate(prompts, tier), tier.index.blocks


def keys_of(block_ids: Iterable[int]) -> Keys:
    ids = array("q", block_ids)
    return Keys(_native.chain(bytes(KEY_SIZE), ids.tobytes(), ids.itemsize, True))


def prompts_of(trace: Iterable[TraceRequest]) -> list[Keys]:
    """The keys of each request's whole blocks."""
    number = defaultdict[int | str, int](count().__next__).__getitem__
    return [keys_of(map(number, one.hash_ids[: one.input_length // TRACE_BLOCK_TOKENS])) for one in trace]
