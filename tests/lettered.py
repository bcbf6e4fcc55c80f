"""An index whose prompts are spelt with one letter a block."""

import hashlib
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

    def claim(self, text, model="small", start=0):
        packed = keys(text)
        return self.index.reserve(self.namespace(model), packed[start * 16 :], packed[: start * 16][-16:], "test")

    def store(self, text, model="small", start=0):
        claim = self.claim(text, model, start)
        self.index.commit(claim)
        self.index.release(claim)
        return claim

    def lookup(self, text, model="small"):
        return self.index.lookup(self.namespace(model), keys(text))
