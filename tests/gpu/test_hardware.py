"""What only a real GPU can show. `tests/gpu/run` runs these; without a GPU they are skipped."""

import ctypes
import json
import random
import sys
import time
from functools import partial
from itertools import pairwise

import pytest
import torch

import support
from copy_harness import LAYOUTS, PORTABLE_LAYOUTS, check_portable_round_trip, check_round_trip, force, use_small_sizes
from kvferry._native import Completions, Gpu, Memory
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.config import ModelConfig
from kvferry.device.gpu import DRIVER, shared_gpu
from kvferry.device.methods import METHODS, PLAIN
from support import WAIT, Engine, cli

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")

MODEL = ModelConfig("4 KiB fragments", layers=32, kv_heads=1, head_dim=128)
BLOCKS = 400  # 100 MiB: two pieces of a transfer, and many chunks
LONG_KERNEL = 2_000_000_000  # cycles, or about a second


@pytest.fixture(params=METHODS, ids=str)
def method(request, monkeypatch):
    if request.param.batched and not Gpu(DRIVER, 0).can_batch():
        pytest.skip("the driver is older than CUDA 12.8")
    force(monkeypatch, request.param)


@pytest.fixture
def engine(start, stack, monkeypatch):
    monkeypatch.setattr(support, "SyntheticKv", partial(SyntheticKv, device="cuda"))
    return Engine(stack, start({"host.size": "256MiB"}).address, model=MODEL, blocks=2 * BLOCKS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_method_moves_exactly_the_right_bytes(stack, monkeypatch, method, layout):
    use_small_sizes(monkeypatch)
    check_round_trip(stack, layout, torch.Tensor.cuda)


@pytest.mark.parametrize("layout", PORTABLE_LAYOUTS)
def test_each_method_puts_the_heads_end_to_end(stack, method, layout):
    check_portable_round_trip(stack, layout, torch.Tensor.cuda)


def test_two_replicas_of_two_ranks_share_one_gpu(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (folder / "run.toml").write_text('[parallel]\ntp = 2\ndp = 2\n[device]\nkind = "cuda"\n')
    run = cli("run", folder / "run.toml", "--json", "-")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["verified_bytes"] > 0
    assert (report["mismatches"], report["failed_transfers"]) == (0, 0)


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_store_that_races_a_long_kernel_gets_its_output_and_never_blocks(method, engine, side_stream):
    keys, written = engine.keys(1, BLOCKS), SyntheticKv(MODEL, 1, 0, 2 * BLOCKS, "cuda")
    written.fill(keys.packed, range(BLOCKS))
    torch.cuda._sleep(1)  # loads the kernel, which can wait for the device
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG_KERNEL)
        for target, source in zip(engine.kv[0].tensors, written.tensors, strict=True):
            target.copy_(source)
        stored = engine.client.store(keys, range(BLOCKS))
    assert not stream.query()
    assert stored.result(WAIT) == BLOCKS
    assert engine.load(keys, range(BLOCKS, 2 * BLOCKS)) == BLOCKS


def test_a_load_waits_for_a_long_kernel_that_reads_its_blocks(method, engine):
    keys, layer = engine.keys(1, BLOCKS), engine.kv[0].tensors[0]
    assert engine.store(keys) == BLOCKS
    read = torch.ones_like(layer)
    torch.cuda._sleep(LONG_KERNEL)
    read.copy_(layer)
    assert engine.client.load(keys, range(BLOCKS, 2 * BLOCKS)).result(WAIT) == BLOCKS
    assert not read[:, BLOCKS:].view(torch.uint8).any()


def test_transfers_leave_a_graph_capture_intact(engine):
    keys, total, graph = engine.keys(1, BLOCKS), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    engine.kv[0].fill(keys.packed, range(BLOCKS))
    total += 1
    stored = engine.client.store(keys, range(BLOCKS))
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        total += 1
        assert stored.result(WAIT) == BLOCKS
        graph.capture_end()
    graph.replay()
    assert total.item() == 2


def test_a_store_that_waits_for_a_stream_survives_the_capture_of_that_stream(engine):
    keys, total, graph = engine.keys(1, BLOCKS), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    engine.kv[0].fill(keys.packed, range(BLOCKS))
    total += 1
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_KERNEL)
        stored = engine.client.store(keys, range(BLOCKS))
        time.sleep(0.2)  # The rank records its fence meanwhile.
        graph.capture_begin()
        total += 1
        assert stored.result(WAIT) == BLOCKS
        graph.capture_end()
    graph.replay()
    assert total.item() == 2


def test_many_transfers_of_mixed_sizes_at_once_keep_their_bytes(method, engine):
    rng, [kv] = random.Random(0), engine.kv
    cuts = [0, *sorted(rng.sample(range(1, BLOCKS // 2), 30)), BLOCKS]
    parts = [(engine.keys(seed, end - start), range(start, end)) for seed, (start, end) in enumerate(pairwise(cuts))]
    for keys, blocks in parts:
        kv.fill(keys.packed, blocks)
    stored = [engine.client.store(keys, blocks) for keys, blocks in parts]
    assert sum(one.result(WAIT) for one in stored) == BLOCKS
    parts = [(keys, [2 * BLOCKS - 1 - block for block in blocks]) for keys, blocks in parts]
    loaded = [engine.client.load(keys, blocks) for keys, blocks in parts]
    assert sum(one.result(WAIT) for one in loaded) == BLOCKS
    assert sum(kv.count_wrong(keys.packed, blocks) for keys, blocks in parts) == 0


def test_callbacks_fire_while_a_thread_holds_the_gil(stack):
    stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(2 * WAIT)  # so that nobody can make this thread give it up
    completions, memory = Completions(), Memory([(0, 1, 1, 1, 0, 0)], 1, 1, 0, 1)
    stream = stack.enter_context(shared_gpu(0)).open_stream(memory, 1, PLAIN, True)
    keep_gil, deadline = ctypes.PyDLL(None).usleep, time.monotonic() + WAIT
    for _ in range(100):
        stream.launch(completions, "kind", b"")
    while len(completions) < 100 and time.monotonic() < deadline:
        keep_gil(10_000)
    assert len(completions) == 100
    stream.close()
