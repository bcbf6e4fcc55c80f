"""SGLang servers of different tensor-parallel sizes share what does not depend on the size, and nothing else."""

import logging
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from engines.test_sglang import (  # noqa: F401
    CPU,
    PAGE,
    SIZES,
    MHATokenToKVPoolHost,
    attach,
    hashes,
    indices,
    info,
    layers,
    mla,
    server,
    store,
)
from engines.test_sglang_updates import Scheduler, hooks, weight_updater

# For each layout: where its buffer has the heads, and the pages or tokens.
LAYOUTS = {"layer_first": (3, 2), "page_first": (3, 1), "page_first_direct": (4, 1), "page_head": (2, 1)}


class QKVParallelLinear(torch.nn.Module):
    """SGLang's own needs a process group."""

    def __init__(self, total, tp):
        super().__init__()
        self.total_num_kv_heads, self.num_kv_heads = total, max(total // tp, 1)


def host_pool(heads, layout):
    (k, k_pointers), (v, v_pointers) = layers(heads, 8), layers(heads, 8)
    buffers = info.KVBuffers(k=k, v=v, k_data_ptrs=k_pointers, v_data_ptrs=v_pointers, layout=info.KVBufferLayout.NHD)
    shape = {"page_size": PAGE, "head_num": heads, "head_dim": 8, "v_head_dim": 8}
    device = info.MHABufferInfo(buffers=buffers, dtype=torch.bfloat16, device=CPU, **shape)
    return MHATokenToKVPoolHost(device, 2, 0, PAGE, layout, **SIZES)


def page(pool, number):
    """Its bits, with the heads first."""
    heads_dim, pages_dim = LAYOUTS[pool.layout]
    length = 1 if pool.layout in ("page_first_direct", "page_head") else PAGE
    return pool.kv_buffer.view(torch.int16).narrow(pages_dim, number * length, length).movedim(heads_dim, 0)


@pytest.fixture
def ranks(attach, monkeypatch):  # noqa: F811
    """The back ends of all the ranks of a server. `change` may alter the target's runner."""
    monkeypatch.setattr(f"{weight_updater}.get_parallel", MagicMock())

    def ranks(tp, total=4, layout="page_first", change=lambda runner: None, **seat):
        backends = []
        for rank in range(tp):
            scheduler = Scheduler()
            for runner in scheduler.target, scheduler.draft:
                runner.model.qkv_proj = QKVParallelLinear(total, tp)
                runner.model_config.get_num_kv_heads = lambda size: total
            change(scheduler.target)
            monkeypatch.setattr(hooks, "find_scheduler", lambda scheduler=scheduler: scheduler)
            monkeypatch.setattr(hooks, "_watchers", set())
            backends.append(attach(host_pool(max(total // tp, 1), layout), tp_size=tp, tp_rank=rank, **seat))
        return backends

    return ranks


def found(backends):
    return min(backend.batch_exists(hashes(3)) for backend in backends)


@pytest.mark.parametrize(
    ("layout", "total", "sizes"),
    [
        *((layout, 4, (2, 1, 4)) for layout in LAYOUTS),
        ("page_first", 2, (1, 2, 4)),
        ("page_first", 2, (4, 1)),
        ("page_head", 24, (1, 2)),
    ],
)
def test_each_rank_of_any_size_gets_its_own_heads_and_each_head_is_kept_once(ranks, coordinator, layout, total, sizes):
    writers, *servers = (ranks(tp, total, layout) for tp in sizes)
    pools = [writer.mem_pool_host for writer in writers]
    last = pools[0].page_num - 1
    for writer in writers:
        assert all(writer.batch_set_v1(hashes(2), indices(writer.mem_pool_host, [last, 0])))
    distinct = pools[:: max(len(pools) // total, 1)]
    stored = [torch.cat([page(pool, number) for pool in distinct]) for number in (last, 0)]
    assert coordinator.status().ledger.pools["host"].cached == sum(whole.nbytes for whole in stored)

    for readers in servers:
        for rank, reader in enumerate(readers):
            pool = reader.mem_pool_host
            expected = SimpleNamespace(layout=layout, kv_buffer=pool.kv_buffer.clone())
            for number, whole in zip((3, last), stored, strict=True):
                page(expected, number).copy_(whole.narrow(0, rank * total // len(readers), pool.head_num))
            assert reader.batch_exists(hashes(3)) == 2
            assert reader.batch_get_v1(hashes(3), indices(pool, [3, last, 5])) == [True, True, False]
            assert torch.equal(pool.kv_buffer.view(torch.int16), expected.kv_buffer.view(torch.int16))


def test_a_page_counts_only_when_all_of_the_ranks_heads_are_there(ranks):
    (first, second), [whole] = ranks(2), ranks(1)
    store(first, 3)
    assert found([whole]) == 0
    store(second, 2)
    assert found([whole]) == 2
    assert whole.batch_get_v1(hashes(3), indices(whole.mem_pool_host, range(3))) == [True, True, False]


def quantized(method, **in_checkpoint):
    def change(runner):
        runner.model_config.quantization = method
        runner.model_config.hf_config.quantization_config = in_checkpoint or None

    return change


def test_a_quantized_checkpoint_is_shared(ranks):
    change = quantized("fp8", kv_cache_scheme={"strategy": "tensor"})
    store(*ranks(1, change=change))
    assert found(ranks(2, change=change)) == 3


NOT_PORTABLE = {
    "weights quantized at load": ({}, {"change": quantized("fp8")}),
    "weights quantized again": ({}, {"change": quantized("quark_mxfp4", quant_method="fp8")}),
    "a scale for each head": ({}, {"change": quantized("fp8", kv_cache_scheme={"strategy": "attn_head"})}),
    "an unknown back end": ({"attention_backend": "aiter"}, {}),
    "context parallelism": ({}, {"attn_cp_size": 2}),
    "a different draft": (
        {},
        {"change": lambda one: setattr(one.model_config, "get_num_kv_heads", lambda _: 8)},
    ),
}


@pytest.mark.parametrize(("arguments", "options"), NOT_PORTABLE.values(), ids=NOT_PORTABLE)
def test_what_depends_on_the_size_is_shared_only_at_that_size(ranks, server, caplog, arguments, options):  # noqa: F811
    caplog.set_level(logging.INFO, "kvferry")
    server(**arguments)
    store(*ranks(1, **options))
    assert [found(ranks(tp, **options)) for tp in (2, 1)] == [0, 3]
    assert "is shared only at this tensor-parallel size, because" in caplog.text


def test_a_size_that_cuts_through_a_group_of_heads_shares_with_no_other(ranks):
    store(*ranks(1, total=12))
    assert [found(ranks(tp, total=12)) for tp in (3, 4)] == [0, 3]


def test_ranks_are_not_taken_to_hold_the_same_head_on_the_word_of_the_config(ranks):
    first, second = ranks(2, total=1, change=lambda runner: setattr(runner.model.qkv_proj, "total_num_kv_heads", 2))
    assert [found([store(first)]), found([second])] == [3, 0]


@pytest.mark.parametrize(("quantization", "shared"), [(None, 3), ("fp8", 0)])
def test_mla_is_shared_across_sizes_unless_each_rank_quantizes(attach, server, quantization, shared):  # noqa: F811
    def rank(tp):
        server(tp_size=tp, quantization=quantization)
        return attach(mla(), tp_size=tp, tp_rank=tp - 1)

    store(rank(2))
    assert [found([rank(tp)]) for tp in (2, 4)] == [3, shared]
