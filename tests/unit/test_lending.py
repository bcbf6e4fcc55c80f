"""How much a holder lends at once."""

from collections import Counter

from kvferry.core.core import Core
from kvferry.core.fleet.clear_table import ClearTable
from kvferry.core.fleet.lending import LEASE, Lender
from kvferry.core.index.misses import Misses
from kvferry.core.requests import Request
from kvferry.core.timers import TimerQueue
from kvferry.protocol.fleet import MAX_READ_SIZE, PeerNamespace, Read
from lettered import Cache, keys

GIGABIT = 1e9 / 8  # Bytes a second.


def test_a_large_pool_lends_no_more_than_a_slow_link_carries_in_one_lease():
    cache, timers, leases = Cache(64 << 30), TimerQueue(), []
    unused = {"stall_timeout": 1, "handoff_capacity": 1, "record_latency": print}
    core = Core(timers, cache.ledger, cache.index, [], counters=Counter(), misses=Misses(), **unused)
    lender, namespace = Lender(core, ClearTable({})), PeerNamespace(bytes(32), MAX_READ_SIZE, "model", 0)
    cache.store_keys(keys("a"), cache.index.namespace(namespace.digest, namespace.page_size, namespace.model))
    for _ in range(200):
        lender.lend(Request(lambda _, lease: leases.append(lease)), Read(namespace, keys("a")), print, may_wait=True)
    at_once = sum(len(lease.pages) for lease in leases)
    assert 1 < at_once * MAX_READ_SIZE / GIGABIT < LEASE
    lender.release(leases[0], sent=True)
    assert len(leases) == at_once + 1
