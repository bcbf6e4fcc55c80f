"""How much a holder lends at once, and for how long."""

from collections import Counter

from kvferry.core.core import Core
from kvferry.core.fleet.clear_table import ClearTable
from kvferry.core.fleet.handoffs import ExportedHandoffs
from kvferry.core.fleet.lending import LEASE, Lender
from kvferry.core.index.misses import Misses
from kvferry.core.requests import Request
from kvferry.core.timers import TimerQueue
from kvferry.protocol.fleet import MAX_READ_SIZE, Claim, PeerNamespace, Read, Renew
from kvferry.protocol.keys import Keys
from lettered import Cache, keys

GIGABIT = 1e9 / 8  # Bytes a second.


def holder():
    """Its pool has the one block of the prompt "a"."""
    cache, namespace = Cache(64 << 30), PeerNamespace(bytes(32), MAX_READ_SIZE, "model", 0)
    unused = {"stall_timeout": 1, "handoff_capacity": 1, "record_latency": print}
    core = Core(TimerQueue(), cache.ledger, cache.index, [], counters=Counter(), misses=Misses(), **unused)
    cache.store_keys(keys("a"), cache.index.namespace(namespace.digest, namespace.page_size, namespace.model))
    return core, Lender(core, ClearTable({})), namespace


def test_a_large_pool_lends_no_more_than_a_slow_link_carries_in_one_lease():
    (_, lender, namespace), leases = holder(), []
    for _ in range(200):
        lender.lend(Request(lambda _, lease: leases.append(lease)), Read(namespace, keys("a")), print, may_wait=True)
    at_once = sum(len(lease.pages) for lease in leases)
    assert 1 < at_once * MAX_READ_SIZE / GIGABIT < LEASE
    lender.release(leases[0], sent=True)
    assert len(leases) == at_once + 1


def test_a_claim_pins_only_its_own_blocks_and_not_for_ever():
    core, lender, namespace = holder()
    index, exported = core.host.index, ExportedHandoffs(core.timers, core.handoffs, lender)
    core.handoffs.admit("id", None, namespace.model, ttl=100)
    handoff = core.handoffs.find("id")
    handoff.keys, handoff.pin = Keys(keys("a")), index.pin(index.find_namespace(namespace.digest), keys("a"))
    exported.claim(Claim(namespace, "id"))
    assert [exported.has_pinned(Read(namespace, keys(prompt), "id")) for prompt in ("a", "ab")] == [True, False]
    while not exported.renew(Renew("id", delivering=True)) and core.timers.now < 1000:
        core.timers.advance(1)
        while core.timers.run_next():
            pass
    assert (handoff.outcome, core.timers.now, index.pins) == ("expired", 160, 0)
