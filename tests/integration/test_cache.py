import pickle

import pytest
import torch
from msgspec.structs import replace

import kvferry
from support import PAGE, SMALL, WAIT, Engine, at_rest, prompt


@pytest.fixture
def engine(coordinator, stack):
    return Engine(stack, coordinator.address, tp=2)


def stored_blocks(coordinator, page=PAGE):
    return coordinator.status().counters.get("stored_bytes", 0) / page


def test_a_store_is_a_hit_at_once_and_loads_into_other_blocks(coordinator, engine):
    for number in range(100):
        keys = engine.keys(number, 5)
        assert engine.client.lookup(keys) == 0
        assert engine.store(keys, [9, 3, 60, 0, 17]) == 5
        assert engine.client.lookup(keys) == 5
        assert engine.load(keys, [1, 63, 2, 30, 9]) == 5
    assert at_rest(coordinator.status())


def test_a_load_touches_only_the_blocks_that_hit(engine):
    keys = engine.keys(1, 6)
    engine.store(keys[:4], [10, 11, 12, 13])
    assert engine.load(keys) == 4
    assert not any(layer[:, 4:10].any() for kv in engine.kv for layer in kv.tensors)


@pytest.mark.parametrize(("cached", "room"), [(0, 4000), (700, 4000), (0, 1000), (0, 300)])
def test_a_store_of_thousands_of_blocks_keeps_as_long_a_prefix_as_fits(start, stack, cached, room):
    coordinator = start({"host.size": room * PAGE})
    engine = Engine(stack, coordinator.address, tp=2, blocks=6000)
    keys, kept = engine.keys(1, 3000), min(room, 3000)
    assert engine.store(keys[:cached]) == cached
    assert engine.store(keys) == kept == stored_blocks(coordinator)
    assert engine.load(keys, range(3000, 6000)) == kept
    assert at_rest(coordinator.status())


def test_slices_lists_and_tensors_work(engine):
    keys = engine.keys(1, 6)
    assert (engine.store(keys[4:]), engine.client.lookup(keys)) == (2, 0)
    assert (engine.store(keys[:4]), engine.client.lookup(list(keys))) == (4, 6)
    assert engine.load(keys[1:5]) == 4
    assert engine.client.load(list(keys)[2:], torch.arange(4)).result(WAIT) == 4
    assert engine.client.store([], []).result(WAIT) == engine.client.lookup([]) == 0


def test_what_one_replica_stores_others_load_even_after_it_has_ended(coordinator, stack):
    with stack.__class__() as first:
        writer = Engine(first, coordinator.address, tp=2)
        writer.store(writer.keys(1, 8))
    assert coordinator.status().replicas == []
    for options in {"dp_rank": 1}, {"name": "another server", "blocks": 16}, {}:
        reader = Engine(stack, coordinator.address, tp=2, **options)
        assert reader.load(reader.keys(1, 8)) == 8


def test_a_prefix_is_copied_once_however_many_store_it_at_once(coordinator, stack):
    engines = [Engine(stack, coordinator.address, tp=2, dp_rank=dp_rank) for dp_rank in range(2)]
    keys = engines[0].keys(1, 40)
    for kv in engines[0].kv + engines[1].kv:
        kv.fill(keys.packed, range(40))
    futures = {n: engines[n % 2].client.store(keys[:n], range(n)) for n in (21, 20, 40, 35, 5)}
    assert {n: future.result(WAIT) for n, future in futures.items()} == {n: n for n in futures}
    assert (engines[1].store(keys), stored_blocks(coordinator)) == (40, 40)
    assert engines[0].load(keys) == 40


@pytest.mark.parametrize("blocks", [1, 7])
def test_kv_that_is_equal_on_all_ranks_is_stored_once(coordinator, stack, blocks):
    latent = replace(SMALL, mla=True)
    engine = Engine(stack, coordinator.address, model=latent, tp=4)
    keys = engine.keys(1, blocks)
    assert engine.store(keys) == engine.load(keys) == blocks
    assert coordinator.status().ledger.pools["host"].cached == blocks * latent.shard_size(4)


def test_two_geometries_share_one_pool_and_each_can_take_all_of_it(start, stack):
    coordinator = start({"host.size": 30 * PAGE})
    small = Engine(stack, coordinator.address)
    large = Engine(stack, coordinator.address, model=replace(SMALL, name="large", layers=5), name="large")
    for number in range(10):
        pair = [(small, small.keys(number, 5)), (large, large.keys(number, 3))]
        assert [engine.store(keys) for engine, keys in pair] == [engine.load(keys) for engine, keys in pair] == [5, 3]
    assert large.store(large.keys(99, 20)) == large.load(large.keys(99, 20)) == 12
    assert small.store(small.keys(99, 40)) == small.load(small.keys(99, 40)) == 30
    assert at_rest(coordinator.status())


@pytest.mark.parametrize(
    "other", [{"model": replace(SMALL, dtype="float16")}, {"model": replace(SMALL, name="small@v2")}, {"tp": 1}]
)
def test_entries_are_never_served_to_another_model_dtype_or_parallel_size(coordinator, engine, stack, other):
    keys = engine.keys(1, 4)
    engine.store(keys)
    stranger = Engine(stack, coordinator.address, name="other", **{"tp": 2} | other)
    assert stranger.keys(1, 4)[0] != keys[0]
    assert stranger.load(stranger.keys(1, 4)) == stranger.load(keys) == 0


def test_eviction_between_lookup_and_load_gives_a_smaller_count(start, stack):
    engine = Engine(stack, start({"host.size": 10 * PAGE, "host.policy": "lru"}).address)
    engine.store(engine.keys(1, 8))
    engine.store(engine.keys(2, 5))
    assert engine.load(engine.keys(1, 8)) == 5


def test_a_million_token_prompt_works(start, stack):
    tiny = replace(SMALL, layers=1, kv_heads=1, head_dim=1, block_tokens=16)
    engine = Engine(stack, start().address, model=tiny, blocks=65536)
    keys = engine.keys(1, 65536)
    assert engine.store(keys) == engine.client.lookup(keys) == engine.load(keys) == 65536


def test_a_replica_works_through_a_tcp_address(start, stack, monkeypatch):
    monkeypatch.setenv("KVFERRY_KEY", "secret")
    engine = Engine(stack, start({"coordinator.address": "127.0.0.1:0"}).address)
    assert engine.store(engine.keys(1, 3)) == engine.load(engine.keys(1, 3)) == 3


@pytest.mark.parametrize("method", ["load", "store"])
@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([0, 64], "block id 64 is out of range"),
        ([-1, 0], "id -1 is out"),
        ([0], "2 keys but 1"),
        ([0, 1.0], "integers"),
    ],
)
def test_misuse_raises_before_anything_is_copied(coordinator, engine, method, blocks, message):
    with pytest.raises(ValueError, match=message):
        getattr(engine.client, method)(engine.keys(1, 2), blocks)
    assert stored_blocks(coordinator) == 0


def test_a_load_into_one_block_twice_is_refused(engine):
    with pytest.raises(ValueError, match="same block id twice"):
        engine.client.load(engine.keys(1, 2), [3, 3])


@pytest.mark.parametrize(
    ("model", "rank", "tensor", "message"),
    [
        (
            "m",
            1,
            torch.zeros(4, 16),
            r"disagree on geometry: rank 1 has .*\[blocks, 16\] but rank 0 has .*\[blocks, 8\]",
        ),
        ("m", 1, torch.zeros(4, 8, dtype=torch.int32), "disagree on geometry"),
        ("m", 0, torch.zeros(4, 8), "rank 0 of replica 0 has already joined"),
        ("m", 2, torch.zeros(4, 8), "tp_rank must be from 0 to 1"),
        ("other", 1, torch.zeros(4, 8), "serves .*'m'.*, not .*'other'"),
    ],
)
def test_a_rank_that_does_not_fit_is_refused_and_the_right_one_can_join(
    coordinator, stack, model, rank, tensor, message
):
    replica = pickle.loads(pickle.dumps(kvferry.Replica(coordinator.address, "m", tp_size=2, block_tokens=4)))
    stack.enter_context(kvferry.Worker(replica, 0, [torch.zeros(4, 8)]))
    with pytest.raises(ValueError, match=message):
        kvferry.Worker(kvferry.Replica(coordinator.address, model, tp_size=2, block_tokens=4), rank, [tensor]).start()
    with pytest.raises(TimeoutError, match="waiting for a Worker as rank 1 of replica 0"):
        kvferry.Client(replica, timeout=0.05).start()
    with kvferry.Worker(replica, 1, [torch.zeros(4, 8)]), kvferry.Client(replica) as client:
        assert client.store(client.keys(prompt(1, 2)), [0, 1]).result(WAIT) == 2


def test_an_engines_own_hashes_give_keys_that_are_bound_to_the_model_adapter_and_salt(coordinator, engine, stack):
    hashes, from_hashes = [b"first", "second", b"third"], engine.client.keys_from_hashes
    keys = from_hashes(hashes)
    assert (engine.store(keys[:2]), engine.store(keys[2:]), engine.load(from_hashes(iter(hashes)))) == (2, 1, 3)
    other = Engine(stack, None, model=replace(SMALL, dtype="float16"), tp=2, name="other")
    variants = [keys, from_hashes(hashes, salt="x"), from_hashes(hashes, adapter="x"), from_hashes(["first"])]
    assert len({one[0] for one in (*variants, other.client.keys_from_hashes(hashes))}) == 5
    for misuse in b"one hash", [1, 2]:
        with pytest.raises(ValueError, match="for each block"):
            from_hashes(misuse)
