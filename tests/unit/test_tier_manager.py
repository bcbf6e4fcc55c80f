"""Write-behind and deadlines, with a tier that finishes each write when the test says."""

from collections import Counter
from functools import partial

import pytest

from kvferry import Keys
from kvferry.core.host_pool import HostPool
from kvferry.core.index.misses import Misses
from kvferry.core.tier import Tier
from kvferry.core.tier_manager import TierManager
from kvferry.core.tier_operations import IO_TIMEOUT
from kvferry.core.timers import TimerQueue
from lettered import Cache, keys


class ManualTier(Tier):
    name, indexed, waits_when_busy, max_writes = "manual", True, True, 8
    holds = read = clear = flush = None

    def __init__(self):
        self.writes = []

    def write(self, namespace, keys, pages, parent, stored_at, then):
        self.writes.append(partial(then, len(pages)))


@pytest.fixture
def rig():
    cache, tier, timers = Cache(4 * 64), ManualTier(), TimerQueue()

    def pass_time(seconds):
        timers.advance(seconds)
        while timers.run_next():
            pass

    return cache, tier, TierManager(timers, HostPool(timers, cache.index), [tier], Counter(), Misses()), pass_time


def test_pages_being_written_are_pinned_even_if_a_third_store_brought_them(rig):
    cache, tier, manager, _ = rig
    abandoned, waiting = cache.reserve("ab"), cache.reserve("ab")
    cache.index.release(abandoned)
    cache.store("ab")
    manager.write_behind(waiting, Keys(keys("ab")), 0)
    cache.store("wxyz")
    assert (cache.lookup("ab"), cache.lookup("wxyz")) == (2, 2)
    tier.writes.pop()()
    assert cache.index.pins == 0


def test_a_queue_that_moves_is_waited_for_and_one_that_stops_is_not(rig):
    cache, tier, manager, pass_time = rig
    for text in "abcd":
        reservation = cache.reserve(text)
        cache.index.commit(reservation)
        manager.write_behind(reservation, Keys(keys(text)), 0)
    for _ in range(3):
        pass_time(IO_TIMEOUT - 1)
        assert tier.available
        tier.writes.pop(0)()
    pass_time(IO_TIMEOUT + 1)
    assert not tier.available
    tier.writes.pop()()
    assert (tier.available, cache.index.pins) == (True, 0)
