"""Models whose pages differ in size share one index."""

import random

import pytest

from kvferry.core.index.evictor import Evictor
from kvferry.core.index.policy import POLICIES
from lettered import Cache, evict_until_it_fits, keys

each_policy = pytest.mark.parametrize("policy", POLICIES)


def load(cache, packed, namespace=None):
    pin = cache.index.pin(namespace or cache.namespace(), packed)
    cache.index.release(pin)
    return len(pin.pages)


def collect(cache):
    while cache.index.collect():
        pass


def store(cache, packed, namespace, parent=b""):
    """Returns the bytes that it stored, and those that it evicted."""
    before = cache.cached
    stored = cache.store_keys(packed, namespace, parent) * namespace.page_size
    return stored, before + stored - cache.cached


def full_pool(policy, together, prompts=128, blocks=16):
    """It is full of 64-byte pages, whose prompts were last used in another order than they were stored in."""
    cache = Cache(64 * prompts * blocks, policy)
    packed = cache.scatter(prompts, blocks, together)
    random.Random(1).shuffle(packed)
    for one in packed:
        load(cache, one)
    return cache, packed


def other_model(cache, page_size):
    return cache.index.namespace(b"other", page_size, "other")


@each_policy
@pytest.mark.parametrize("page_size", [96, 256, 64 * 49])
@pytest.mark.parametrize("together", [1, 32])
def test_a_store_of_larger_pages_evicts_little_and_strands_nothing(policy, page_size, together):
    cache, packed = full_pool(policy, together)
    stored, evicted = store(cache, keys("abcd"), other_model(cache, page_size))
    assert stored == 4 * page_size <= evicted <= 4 * stored
    assert sum(cache.index.lookup(cache.namespace(), one) for one in packed) == cache.index.blocks - 4


def test_following_the_policy_alone_would_evict_most_of_the_pool(monkeypatch):
    monkeypatch.setattr(Evictor, "make_room", evict_until_it_fits)
    cache, _ = full_pool("lru", together=32)
    _, evicted = store(cache, keys("abcd"), other_model(cache, 64 * 49))
    assert evicted > cache.index.capacity / 2


@each_policy
def test_nothing_is_evicted_when_every_slot_has_a_pinned_page(policy):
    cache, packed = full_pool(policy, together=32)
    for one in cache.scatter(128, 16)[::32]:
        cache.index.pin(cache.namespace(), one)
    for number in range(20):
        assert store(cache, keys(f"{number}abc"), other_model(cache, 64 * 49)) == (0, 0)
        collect(cache)
    assert all(cache.index.lookup(cache.namespace(), one) == 16 for one in packed)


def test_a_small_store_evicts_one_large_page_and_the_next_ones_fill_its_place():
    cache = Cache(64 * 49 * 4)
    cache.store_keys(keys("abcd"), other_model(cache, 64 * 49))
    evicted = [store(cache, keys(chr(65 + number)), cache.namespace())[1] for number in range(50)]
    assert evicted == [64 * 49, *[0] * 48, 64 * 49]


@each_policy
@pytest.mark.parametrize(("page_size", "together"), [(96, 128), (64 * 7, 128), (64 * 49, 8), (32, 128)])
def test_a_new_model_comes_to_fill_the_pool_but_for_the_hot_prompts(policy, page_size, together):
    cache, packed = full_pool(policy, together)
    rng, hot = random.Random(2), packed[:2]
    for _ in range(300):  # The rest of the pool grows cold.
        assert [load(cache, one) for one in hot] == [16, 16]
    blocks = max(4, 2048 // page_size)
    for _ in range(3 * cache.index.capacity // (blocks * page_size)):
        store(cache, rng.randbytes(16 * blocks), other_model(cache, page_size))
        collect(cache)
        assert [load(cache, one) for one in hot] == [16, 16]
    hot_slots = {page // page_size for one in hot for page in cache.index.pin(cache.namespace(), one).pages}
    assert len(other_model(cache, page_size).runs) > 0.9 * (cache.index.capacity // page_size - len(hot_slots))


def test_room_is_freed_for_a_model_whose_stores_can_never_pay_for_a_slot():
    """Long prompts lie in shuffled pages, so that the cheapest slot costs far more than four times its size."""
    cache, rng = Cache(64 * 2048), random.Random(0)
    fillers = [rng.randbytes(16) for _ in range(2048)]
    for filler in fillers:
        cache.store_keys(filler, cache.namespace())
    rng.shuffle(fillers)
    for filler in fillers:
        load(cache, filler)
    for _ in range(32):
        cache.store_keys(rng.randbytes(16 * 64), cache.namespace())

    results = []
    for _ in range(120):
        results.append(store(cache, rng.randbytes(16), other_model(cache, 64 * 49)))
        collect(cache)
        assert 64 * (2048 - len(cache.namespace().runs)) <= 4 * 64 * 49 * len(results)
    assert results[:8] == [(0, 0)] * 8
    assert len(other_model(cache, 64 * 49).runs) > 0.8 * (2048 // 49)


def random_life(seed, policy):
    """Stores, pins and clears at random, and checks each store. Returns the pages that were handed out."""
    rng = random.Random(seed)
    sizes = rng.choice([(2, 3), (1, 49), (1, 4, 5), (3, 7, 64), (48, 49), (1, 2, 16)])
    cache, pins, prompts, pages = Cache(max(sizes) * rng.randrange(4, 40), policy), [], [], []
    for step in range(400):
        size = rng.choice(sizes)
        namespace = cache.index.namespace(b"%d" % size, size, str(size))
        parent = rng.choice(prompts)[: 16 * rng.randrange(12)] if prompts else b""
        prompts.append(parent + rng.randbytes(16 * rng.choice([1, 1, 3, 20])))
        if step % 3:
            collect(cache)
        live = sum(len(cache.index.namespace(b"%d" % one, one, str(one)).runs) * one for one in sizes)
        reservation = cache.index.reserve(namespace, prompts[-1], b"", "test")
        stored = len(reservation.pages) * size
        live_now = sum(len(cache.index.namespace(b"%d" % one, one, str(one)).runs) * one for one in sizes)
        overshoot = max(sizes) if stored and max(sizes) > 4 * size else 0
        assert live + stored - live_now <= 4 * stored + overshoot
        pages += reservation.pages
        pins.append(reservation)
        if rng.random() < 0.9:
            cache.index.commit(reservation)
        pins.append(cache.index.pin(namespace, rng.choice(prompts)))
        while len(pins) > rng.randrange(6):
            cache.index.release(pins.pop(rng.randrange(len(pins))))
        if rng.random() < 0.02:
            cache.index.clear(rng.choice([None, str(size)]))
        if step % 20 == 0:
            cache.index.check()
    return pages


@each_policy
@pytest.mark.parametrize("seed", range(8))
def test_no_store_evicts_more_than_four_times_its_size(policy, seed):
    assert random_life(seed, policy)


@each_policy
def test_the_same_calls_give_the_same_pages(policy):
    assert random_life(3, policy) == random_life(3, policy)
