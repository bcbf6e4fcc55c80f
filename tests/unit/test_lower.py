"""Write-behind and deadlines, with a tier that finishes each write when the test says."""

from collections import Counter
from types import SimpleNamespace

import pytest

from kvferry import Keys
from kvferry.core.index.misses import Misses
from kvferry.server import lower
from kvferry.tiers.base import ThreadedTier, TierContext
from lettered import Cache, keys


class ManualTier(ThreadedTier):
    name, indexed, waits_when_busy, readers, max_writes = "manual", True, True, 1, 8

    def __init__(self, site):
        super().__init__(site)
        self.writes = []

    def write(self, shelf, keys, pages, parent, since, then):
        self.writes.append(lambda: then(len(pages)))

    holds = read = clear = flush = None


@pytest.fixture
def rig(monkeypatch):
    cache, clock = Cache(4 * 64), SimpleNamespace(now=0.0)
    monkeypatch.setattr(lower, "time", SimpleNamespace(monotonic=lambda: clock.now))
    site = TierContext(memoryview(b""), lambda action: action(), Counter(), Misses())
    tier = ManualTier(site)
    yield cache, tier, lower.Lower([tier], site, cache.index, lambda: None), clock
    tier.close()


def test_pages_being_written_are_pinned_even_if_a_third_store_brought_them(rig):
    cache, tier, below, _ = rig
    first, rider = cache.claim("ab"), cache.claim("ab")
    cache.index.release(first)
    cache.store("ab")
    below.write_behind(rider, Keys(keys("ab")), 0)
    cache.store("wxyz")
    assert (cache.lookup("ab"), cache.lookup("wxyz")) == (2, 2)
    tier.writes.pop()()
    assert cache.index.pins == 0


def test_a_queue_that_moves_is_waited_for_and_one_that_stops_is_not(rig):
    cache, tier, below, clock = rig
    for text in "abcd":
        claim = cache.claim(text)
        cache.index.commit(claim)
        below.write_behind(claim, Keys(keys(text)), 0)
    for _ in range(3):
        below.tick()
        clock.now += 4
        below.tick()
        assert tier.available
        tier.writes.pop(0)()
    below.tick()
    clock.now += 6
    below.tick()
    assert not tier.available
    tier.writes.pop()()
    assert tier.available
