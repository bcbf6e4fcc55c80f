"""Replicas of different tensor-parallel sizes that name their heads share entries and handoffs."""

import hashlib
from contextlib import ExitStack
from itertools import count

import pytest
import torch
from msgspec.structs import replace

import kvferry
from kvferry.errors import BadRequest
from kvferry.manager.link import Link
from kvferry.protocol.replica import Geometry
from redis_servers import Server, needs_redis
from support import SMALL, WAIT, Engine

PORTABLE = replace(SMALL, portable=True)
MODELS = {
    "four heads": PORTABLE,
    "one head": replace(PORTABLE, kv_heads=1),
    "MLA": replace(PORTABLE, mla=True),
    "heads of an odd size": replace(PORTABLE, kv_heads=8, head_dim=3, block_tokens=5, dtype="uint8", layers=3),
}
SIZES = 1, 2, 4, 8
PARTIAL = bytes(range(16))  # stands for the key of a partial block, in filling and checking it


@pytest.fixture
def engine(stack):
    names = map(str, count())

    def engine(coordinator, tp, model=PORTABLE, stack=stack):
        return Engine(stack, coordinator.address, model=model, tp=tp, name=next(names))

    return engine


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_every_size_loads_what_every_size_stores_and_each_head_is_kept_once(coordinator, engine, model):
    engines = [engine(coordinator, tp, model) for tp in SIZES]
    for number, writer in enumerate(engines):
        assert writer.store(writer.keys(number, 11)) == 11
        assert [reader.load(reader.keys(number, 11), range(20, 31)) for reader in engines] == [11] * len(SIZES)
    page = -(-model.shard_size(1) // 64) * 64
    assert coordinator.status().ledger.pools["host"].cached == len(SIZES) * 11 * page


@pytest.mark.parametrize(("prefill_size", "decode_size"), [(1, 2), (4, 1), (8, 2), (2, 8)])
def test_a_handoff_crosses_sizes(coordinator, engine, prefill_size, decode_size):
    prefill, decode = engine(coordinator, prefill_size), engine(coordinator, decode_size)
    keys = prefill.keys(0, 3)
    for kv in prefill.kv:
        kv.fill(keys.packed + PARTIAL, range(4))
    handoff = prefill.client.publish(keys, range(4), b"payload").result(WAIT)
    assert decode.client.claim(handoff, range(9, 13)).result(WAIT) == b"payload"
    assert [kv.count_wrong(keys.packed + PARTIAL, range(9, 13)) for kv in decode.kv] == [0] * decode_size


@pytest.mark.parametrize("tier", ["disk", pytest.param("remote", marks=needs_redis)])
def test_another_size_loads_from_a_lower_tier(stack, folder, engine, tier):
    settings = {"disk.path": folder / "disk", "disk.size": "16MiB"}
    settings = {"remote.url": Server(stack, folder).url} if tier == "remote" else settings
    config = kvferry.Config.load(None, {"host.size": "8MiB"} | settings)
    with kvferry.Coordinator(config) as coordinator, ExitStack() as life:
        writer = engine(coordinator, 8, stack=life)
        assert writer.store(writer.keys(0, 9)) == 9
        coordinator.flush()
    with kvferry.Coordinator(config) as coordinator, ExitStack() as life:
        reader = engine(coordinator, 2, stack=life)
        assert reader.client.lookup(keys := reader.keys(0, 9)) == reader.load(keys) == 9


def test_only_replicas_that_name_the_same_heads_share_keys(coordinator, stack):
    def key(name, tp, heads, **options):
        replica = kvferry.Replica(coordinator.address, "model", 0, tp, 4, engine=name)
        for rank in range(tp):
            stack.enter_context(kvferry.Worker(replica, rank, [torch.zeros(3, heads, 2, 8)], **options))
        return stack.enter_context(kvferry.Client(replica)).keys(range(4))[0]

    whole = key("two heads", 1, 2, heads_dim=1)
    assert key("each on two ranks", 4, 1, heads_dim=-3, kv_heads=2) == whole
    others = [
        key("unnamed", 1, 2),
        key("unnamed and split", 2, 1),
        key("another dimension", 1, 2, heads_dim=2),
        key("taken to be four heads", 4, 1, heads_dim=1),
    ]
    assert len({whole, *others}) == 5


@pytest.mark.parametrize(
    ("tp", "heads", "options", "message"),
    [
        (2, [2], {"kv_heads": 4}, "kv_heads needs heads_dim"),
        (2, [2], {"heads_dim": 3}, "has 3 dimensions"),
        (2, [2], {"heads_dim": -3}, "the same dimension"),
        (2, [2, 1], {"heads_dim": 1}, r"kv_caches\[1\] has 1 heads"),
        (2, [2], {"heads_dim": 1, "kv_heads": 3}, "do not divide evenly"),
        (4, [1], {"heads_dim": 1, "kv_heads": 3}, "do not divide evenly"),
        (4, [2], {"heads_dim": 1, "kv_heads": 2}, "do not divide evenly"),
        (2, [1], {"heads_dim": 1, "kv_heads": 0}, "do not divide evenly"),
    ],
)
def test_heads_that_make_no_sense_are_refused(tp, heads, options, message):
    with pytest.raises(ValueError, match=message):
        kvferry.Worker(kvferry.Replica(None, "model", 0, tp), 0, [torch.zeros(3, one, 8) for one in heads], **options)


@pytest.mark.parametrize("shards", [-1, 3, 4])
def test_the_coordinator_refuses_shards_that_the_ranks_cannot_hold(coordinator, stack, shards):
    stack.callback((link := Link(coordinator.address, None, "worker", WAIT)).close)
    spec = kvferry.Replica(None, "model", 0, 2).spec
    with pytest.raises(BadRequest, match=f"cannot hold {shards} shards"):
        link.call("join", ("", 0), spec, [], 0, Geometry("layout", 64, 8, shards), 0, "worker")


@pytest.mark.parametrize(
    ("permuted", "tp", "replicated", "key", "page"),
    [
        (False, 1, False, "debc37310506c788bcf564c83695119c", "162a02c0749368c73ffef78935fc637e"),
        (False, 2, False, "9793c528802507a932403dba7537ee4b", "a6135b9fa496fd1eb645b3f293aa5eb4"),
        (True, 2, False, "9d8f3f2043c7123b07477f9755013d00", "04ef138aad217b0e4c83252cdd8a210b"),
        (True, 2, True, "f3add93bb4fb1b7c41b3ded79406dcd0", "d1448bb321ff05f998eef57060dc2b11"),
    ],
)
def test_without_heads_dim_keys_and_pages_are_those_of_the_first_release(
    coordinator, stack, permuted, tp, replicated, key, page
):
    """The values came from a coordinator and workers of commit 76e97e0. They are never regenerated."""
    replica = kvferry.Replica(coordinator.address, "fixed", 0, tp, 4, replicated=replicated)
    for rank in range(tp):
        raw = ((torch.arange(720) * 7 + (0 if replicated else rank * 13)) % 251).to(torch.uint8)
        layers = raw.view(2, 3, 4, 3, 10).transpose(2, 3) if permuted else raw.view(2, 2, 3, 4, 3, 5)
        worker = stack.enter_context(kvferry.Worker(replica, rank, list(layers), 0 if permuted else 1))
    client = stack.enter_context(kvferry.Client(replica))
    keys = client.keys(range(8))
    assert client.store(keys[:1], [2]).result(WAIT) == 1
    stored = bytes(worker._service.copy_engine._pool.buffer).strip(b"\0")
    assert (keys[1].hex(), hashlib.sha256(stored).hexdigest()[:32]) == (key, page)
