"""An index whose prompts are spelled with one letter a block."""

import hashlib
import random
from itertools import accumulate

from kvferry import Ledger
from kvferry.core.index.index import Index
from kvferry.core.index.policy import POLICIES

PAGE_SIZES = {"small": 64, "large": 192}


def keys(text):
    """A block for each letter."""
    return b"".join(hashlib.sha256(prefix.encode()).digest()[:16] for prefix in accumulate(text))


class Cache:
    def __init__(self, capacity, policy="lru"):
        self.ledger = Ledger({"host": capacity})
        self.index = Index("host", self.ledger, POLICIES[policy]())

    def namespace(self, model="small"):
        return self.index.namespace(model.encode(), PAGE_SIZES[model], model)

    def reserve(self, text, model="small", start=0):
        packed = keys(text)
        return self.index.reserve(self.namespace(model), packed[start * 16 :], packed[: start * 16][-16:], "test")

    def store(self, text, model="small", start=0):
        reservation = self.reserve(text, model, start)
        self.index.commit(reservation)
        self.index.release(reservation)
        return reservation

    def store_keys(self, packed, namespace, parent=b""):
        """Returns how many blocks it stored."""
        reservation = self.index.reserve(namespace, packed, parent, "test")
        self.index.commit(reservation)
        self.index.release(reservation)
        return len(reservation.pages)

    def scatter(self, prompts, blocks, together=None, namespace=None):
        """Store random prompts a block at a time, `together` of them in turns, and return their keys."""
        rng, together = random.Random(0), together or prompts
        packed = [rng.randbytes(16 * blocks) for _ in range(prompts)]
        for first in range(0, prompts, together):
            for at in range(0, 16 * blocks, 16):
                for one in packed[first : first + together]:
                    self.store_keys(one[at : at + 16], namespace or self.namespace(), one[max(at - 16, 0) : at])
        return packed

    @property
    def cached(self):
        return self.ledger.snapshot().pools["host"].cached

    def lookup(self, text, model="small"):
        return self.index.lookup(self.namespace(model), keys(text))


def evict_until_it_fits(evictor, size, wanted):
    """What `Evictor.make_room` must not be: it follows the policy whatever that costs. For tests of the tests."""
    allocator, policy = evictor._allocator, evictor._policy
    while evictor._cleared_leaves:
        evictor.collect()
    pages = allocator.take(size, wanted)
    while len(pages) < wanted and (victim := policy.victim((wanted - len(pages)) * size)):
        victim_size = victim.namespace.page_size
        blocks = min(-(-(wanted - len(pages)) * size // victim_size), victim.blocks)
        allocator.give(victim_size, evictor.evict(victim, blocks))
        evictor.settle(victim)
        pages += allocator.take(size, wanted - len(pages))
    return pages
