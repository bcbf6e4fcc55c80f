"""What only a real GPU can show. `tests/gpu/run` runs these; without a GPU they are skipped."""

import ctypes
import json
import sys
import time
from functools import partial

import pytest
import torch

import support
from copy_harness import LAYOUTS, METHODS, PORTABLE_LAYOUTS, check_portable_round_trip, check_round_trip, force
from kvferry._native import Completions, CudaStream, Gpu, Memory
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.config import ModelConfig
from kvferry.device import cuda, pinning, trial
from support import WAIT, Engine, cli

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")

MODEL = ModelConfig("4 KiB fragments", layers=32, kv_heads=1, head_dim=128)
BLOCKS = 400  # 100 MiB: two pieces of a transfer, and many chunks
LONG_KERNEL = 2_000_000_000  # cycles, or about a second


@pytest.fixture(params=METHODS, ids=str)
def method(request, monkeypatch):
    if request.param.batched and not Gpu(cuda.DRIVER, 0).can_batch():
        pytest.skip("the driver is older than CUDA 12.8")
    force(monkeypatch, request.param)


@pytest.fixture
def engine(start, stack, monkeypatch):
    monkeypatch.setattr(support, "SyntheticKv", partial(SyntheticKv, device="cuda"))
    return Engine(stack, start({"host.size": "256MiB"}).address, model=MODEL, blocks=2 * BLOCKS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_method_moves_exactly_the_right_bytes(stack, monkeypatch, method, layout):
    monkeypatch.setattr(pinning, "PIN_SIZE", 1 << 16)
    monkeypatch.setattr(trial, "BUFFER_SIZE", 24_000)
    monkeypatch.setattr(trial, "_SCRATCH_SIZE", 96_000)
    check_round_trip(stack, layout, torch.Tensor.cuda)


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("layout", PORTABLE_LAYOUTS)
def test_each_method_puts_the_heads_end_to_end(stack, monkeypatch, method, layout):
    force(monkeypatch, method)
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


def test_callbacks_fire_while_a_thread_holds_the_gil(stack):
    stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(2 * WAIT)  # so that nobody can make this thread give it up
    completions, stream = Completions(), CudaStream(Gpu(cuda.DRIVER, 0), Memory([(0, 1, 1, 1, 0, 0)], 1, 1, 0, 1), 1, 0)
    keep_gil, deadline = ctypes.PyDLL(None).usleep, time.monotonic() + WAIT
    for _ in range(100):
        stream.launch(completions, "kind", b"")
    while len(completions) < 100 and time.monotonic() < deadline:
        keep_gil(10_000)
    assert len(completions) == 100
    stream.close()
