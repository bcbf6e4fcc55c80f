import gc
import tracemalloc
from itertools import cycle, pairwise

import pytest

from kvferry.cli.benchmarks.call_patterns import ENGINES
from kvferry.cli.benchmarks.index import measure_at
from kvferry.cli.benchmarks.policy import compare
from kvferry.cli.benchmarks.workloads import WORKLOADS, generate, scan
from kvferry.cli.launcher.plan import DryTier, hit_rate, keys_of
from kvferry.core.index import history
from kvferry.core.index.odds import Odds, kind_of
from kvferry.core.index.policy import DEFAULT_POLICY, POLICIES
from kvferry.protocol.keys import Keys

each_policy = pytest.mark.parametrize("policy", POLICIES)


def against_lru(name, engine, *percents):
    return [figure.ratio for figure in compare(name, generate(WORKLOADS[name], 2, 1000), engine, percents)]


@pytest.fixture
def allocated():
    def measure():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    yield measure
    tracemalloc.stop()


@pytest.mark.parametrize(("name", "engine"), list(zip(WORKLOADS, cycle(ENGINES))))
def test_the_default_policy_keeps_up_with_lru(name, engine):
    assert min(against_lru(name, engine, 3, 15)) >= 0.98


@pytest.mark.parametrize("engine", ENGINES)
def test_popular_prompts_outlast_the_rest_however_the_engine_calls(engine):
    assert against_lru("shared prompts", engine, 2)[0] > 1.2


def test_a_policy_whose_odds_are_all_wrong_becomes_lru(monkeypatch):
    monkeypatch.setattr(Odds, "worth", lambda _, kind, age: age)
    assert against_lru("recency", "whole prompts", 10)[0] >= 0.98
    monkeypatch.setattr(history.History, "affords", lambda *_: True)
    assert against_lru("recency", "whole prompts", 10)[0] < 0.8


@pytest.mark.parametrize(("returns", "told_apart"), [((31, 29), False), ((60, 10), True)])
def test_kinds_are_told_apart_only_when_they_differ_by_more_than_chance(returns, told_apart):
    odds, kinds = Odds(), [kind_of(turns, 4, shared=False) for turns in (0, 1)]
    for kind, count in zip(kinds, returns, strict=True):
        odds.reached(kind, 0, 100)
        odds.returned(kind, 0, count)
    odds.began(kinds[0], now=1)
    assert (odds.worth(kinds[0], 0) > odds.worth(kinds[1], 0)) == told_apart


@each_policy
def test_no_block_outlives_its_prefix(policy):
    prompts, tier = generate(WORKLOADS["shifts"], 3, 1700), DryTier(400, policy)
    for start in range(0, len(prompts), 100):
        hit_rate(prompts[start : start + 100], tier)
        reachable = {key for keys in prompts[: start + 100] for key in keys[: tier.lookup(keys)]}
        assert len(reachable) == tier.index.blocks


@each_policy
def test_a_slice_that_arrives_before_its_prefix_is_still_evicted_first(policy):
    tier, keys = DryTier(8, policy), keys_of(range(6))
    tier.store(keys[3:])
    tier.store(keys)
    tier.load(keys[3:])
    tier.store(keys_of([9] * 5))
    assert (tier.lookup(keys), tier.lookup(keys[3:])) == (3, 0)


@each_policy
def test_keys_out_of_order_can_still_be_evicted(policy):
    tier, (first, second) = DryTier(2, policy), keys_of(range(2))
    for keys in [first, second], [first], [second, first], [second, second, first, second]:
        tier.store(Keys.of(keys))
    tier.store(other := keys_of([9, 9]))
    assert tier.lookup(other) == 2


@each_policy
def test_a_prompt_stored_a_block_at_a_time_takes_little_more_memory_than_one_stored_whole(policy, allocated):
    keys, sizes = keys_of(range(4000)), []
    for step in 4000, 1:
        before, tier = allocated(), DryTier(4000, policy)
        for start, stop in pairwise(range(0, 4001, step)):
            tier.store(keys[start:stop])
        assert tier.lookup(keys) == 4000
        sizes.append(allocated() - before)
        del tier
    assert sizes[1] < 1.25 * sizes[0]


def test_history_stops_growing(monkeypatch, allocated):
    monkeypatch.setattr(history, "_LEAST_BUDGET", 50_000)
    prompts, tier, sizes = generate(scan, 0, 1500), DryTier(200, DEFAULT_POLICY), []
    for part in prompts[:500], prompts[500:]:
        hit_rate(part, tier)
        sizes.append(allocated())
    assert sizes[1] - sizes[0] < 50_000


@each_policy
def test_a_dropped_index_gives_its_memory_back(policy, allocated):
    before, tier = allocated(), DryTier(20_000, policy)
    tier.store(keys_of(range(20_000)))
    full = allocated() - before
    del tier
    assert allocated() - before < full / 20


def test_the_index_benchmark_reports_lookups_against_a_small_index(monkeypatch):
    monkeypatch.setattr("kvferry.cli.benchmarks.index._BATCHES", 1)
    lookup, *_ = measure_at(20_000)
    assert lookup.ratio == lookup.reference / lookup.value


def test_a_long_loop_that_forks_at_every_turn_does_not_cost_a_visit_for_each(monkeypatch):
    tier, recorded = DryTier(100, DEFAULT_POLICY), []
    for turn in range(1, 60):
        tier.store(keys_of([*range(turn), -1]))
    monkeypatch.setattr(history.History, "record", lambda _, visit: recorded.append(visit))
    assert tier.load(keys_of(range(59))) == 59
    assert len(recorded) < 10
