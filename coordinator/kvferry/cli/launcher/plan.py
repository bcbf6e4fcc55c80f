"""Replays prompts through the index and a policy, without moving a byte, to find hit rates."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from kvferry import _native
from kvferry.core.index.index import Index
from kvferry.core.index.policy import POLICIES
from kvferry.core.ledger import Ledger
from kvferry.protocol.keys import KEY_SIZE, Keys


@dataclass
class Clock:
    now: float = 0.0


class DryTier:
    """An index whose transfers end at once. A block takes one unit of its room, until `switch` says otherwise."""

    def __init__(self, blocks: int, policy: str) -> None:
        self.blocks = blocks
        self.clock = clock = Clock()
        self._ledger = Ledger({"dry": blocks})
        self.index = Index("dry", self._ledger, POLICIES[policy](lambda: clock.now))
        self.switch(1)

    @property
    def cached_size(self) -> int:
        return self.blocks - self._ledger.free("dry")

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
        reservation = self.index.reserve(self._namespace, keys.packed, keys.parent, "", optional=True)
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


def hit_rate(
    prompts: Sequence[Keys], tier: DryTier, engine: Engine = load_then_store, times: Iterable[float] | None = None
) -> float:
    """`times` says when each prompt arrives, in seconds. Without it, one arrives each second."""

    def arrivals() -> Iterator[Keys]:
        for keys, time in zip(prompts, count(tier.clock.now + 1) if times is None else times, strict=False):
            tier.clock.now = time
            yield keys

    return sum(engine(tier, arrivals())) / sum(map(len, prompts))


def ceiling(prompts: Sequence[Keys]) -> tuple[float, int]:
    """The hit rate of a cache that never evicts, and how many blocks it ends up with."""
    tier = DryTier(sum(map(len, prompts)), "lru")
    return hit_rate(prompts, tier), tier.index.blocks


def keys_of(block_ids: Iterable[int]) -> Keys:
    ids = array("q", block_ids)
    return Keys(_native.chain(bytes(KEY_SIZE), ids.tobytes(), ids.itemsize, True))
