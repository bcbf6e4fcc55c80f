"""How a rank on a GPU starts, serves and ends."""

import logging
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

import support
from copy_harness import CHUNK_SIZE, DIRECT, PIN_SIZE, STAGED, CopyHarness, force, shard
from kvferry import Config, Unavailable
from kvferry.cli.launcher import rank
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.client.joining import keep_trying
from kvferry.device import numa, pinning
from kvferry.errors import ConfigError, DeviceFailed
from standin import A_WHILE
from support import WAIT, Engine, eventually


def test_a_rank_serves_before_the_pool_is_pinned_and_pins_what_it_needs_first(gpu, stack, kv, monkeypatch):
    turns, pin, order = threading.Semaphore(1), pinning.PinnedPool._pin, []

    def pin_in_turn(self, piece):
        turns.acquire()
        order.append(piece)
        pin(self, piece)

    monkeypatch.setattr(pinning.PinnedPool, "_pin", pin_in_turn)
    harness = CopyHarness(stack, gpu.adopt(kv))
    stack.callback(turns.release, 100)
    assert harness.move([0], [0], to_host=True).result(WAIT)
    last = harness.move([1], [127], to_host=True)
    eventually(lambda: harness.engine._backend._pool._wanted)
    turns.release(2)
    assert last.result(WAIT)
    assert 15 in order[:3]
    assert not harness.engine.wait_until_pinned(A_WHILE)
    turns.release(100)
    assert harness.engine.wait_until_pinned(WAIT)


def test_a_late_failure_to_pin_unpins_everything_and_fails_transfers(gpu, stack, kv, caplog):
    gpu.fail("cuMemHostRegister", 5)
    harness = CopyHarness(stack, gpu.adopt(kv))
    assert not harness.move([0], [127], to_host=True).result(WAIT)
    eventually(lambda: gpu.count("pins") == 0)
    assert not harness.move([0], [0], to_host=False).result(WAIT)
    assert "lower host.size" in caplog.text


@pytest.mark.parametrize(
    ("call", "after"),
    [("cuInit", 0), ("cuMemHostRegister", 0), ("cuMemHostRegister", 1), ("cuMemcpyHtoDAsync", 0)]
    + [("cuStreamCreateWithPriority", after) for after in (1, 4, 7, 9, 15)]
    + [("cuMemAlloc", after) for after in range(7)],
)
def test_a_failure_to_start_names_the_call_and_leaves_nothing_behind(gpu, stack, kv, monkeypatch, call, after):
    force(monkeypatch, STAGED)
    gpu.fail(call, after)
    with pytest.raises(Unavailable, match=f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY"):
        CopyHarness(stack, gpu.adopt(kv))


def test_a_missing_driver_is_named(gpu, stack, kv, monkeypatch):
    monkeypatch.setattr("kvferry.device.gpu.DRIVER", "libabsent.so")
    with pytest.raises(Unavailable, match=r"libabsent\.so.*install NVIDIA's driver"):
        CopyHarness(stack, gpu.adopt(kv))


def test_rocm_is_refused_by_name(gpu, stack, kv, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(ValueError, match="ROCm"):
        CopyHarness(stack, gpu.adopt(kv))


def test_groups_of_layers_share_the_streams_and_the_staging_and_outlive_each_other(gpu, stack, kv, monkeypatch):
    force(monkeypatch, STAGED)
    first = CopyHarness(stack, gpu.adopt(kv[:1]))
    streams = gpu.count("streams")
    others = [CopyHarness(stack, gpu.adopt([layer])) for layer in kv[1:]]
    assert gpu.count("streams") == streams
    assert [one.engine.staging_size for one in (first, *others)] == [2 * 3 * CHUNK_SIZE, 0, 0, 0]
    first.engine.close()
    with gpu.holding("dma"):
        stored = [other.move(range(40), range(40), to_host=True) for other in others]
    assert [one.result(WAIT) for one in stored] == [True] * 3
    assert [other.page(39) for other in others] == [shard([layer], 39) for layer in kv[1:]]


@pytest.mark.parametrize("local", [True, False])
def test_threads_stay_by_their_gpu_and_the_engines_is_left_alone(gpu, stack, kv, monkeypatch, tmp_path, local):
    allowed, threads = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))  # noqa: PTH208
    (tmp_path / "abcd:ef:00.0").mkdir()
    (tmp_path / "abcd:ef:00.0/local_cpus").write_text(f"00000000,{local << max(allowed):08x}\n")
    monkeypatch.setattr(numa, "_PCI_DEVICES", tmp_path)
    force(monkeypatch, DIRECT)
    CopyHarness(stack, gpu.adopt(kv), pool_size=PIN_SIZE)
    ours = {thread.native_id for thread in threading.enumerate()} - set(map(int, threads))
    assert len(ours) >= 5
    assert {frozenset(os.sched_getaffinity(thread)) for thread in ours} == {
        frozenset({max(allowed)} if local else allowed)
    }
    assert os.sched_getaffinity(0) == allowed


def test_a_worker_refuses_to_serve_if_one_bit_of_the_pattern_differs(gpu, on_gpu, coordinator, stack):
    with gpu.holding("a flipped bit"), pytest.raises(Unavailable, match=r"changed .* bytes in a test store"):
        Engine(stack, coordinator.address)
    assert not coordinator.status().replicas


def test_replicas_share_through_the_pool_and_their_staging_is_charged_until_they_leave(on_gpu, coordinator, stack):
    first, second = (Engine(stack, coordinator.address, tp=2, dp_rank=dp_rank) for dp_rank in range(2))
    assert all(worker.wait_until_pinned(WAIT) for worker in first.workers)
    assert first.store(first.keys(1, 20)) == 20
    assert second.load(second.keys(1, 20), range(30, 50)) == 20
    staging = lambda: coordinator.status().ledger.pools["staging"].reserved  # noqa: E731
    assert staging() == 2 * 3 * CHUNK_SIZE  # Each direction has three buffers, which the four ranks share.
    for worker in first.workers + second.workers:
        worker.close()
    eventually(lambda: staging() == 0)


def test_a_store_waits_for_the_stream_that_is_current_where_the_client_is_called(gpu, on_gpu, coordinator, stack):
    engine = Engine(stack, coordinator.address)
    keys, [kv], written = engine.keys(1, 4), engine.kv, SyntheticKv(support.SMALL, 1, 0, 64)
    written.fill(keys.packed, range(4))
    gpu.current_stream = gpu.open_stream()
    with gpu.holding("compute"):
        for target, source in zip(kv.tensors, written.tensors, strict=True):
            gpu.enqueue_compute(target, source)
        stored = engine.client.store(keys, range(4))
        with pytest.raises(Unavailable, match="did not drain"):
            engine.workers[0].drain(4 * A_WHILE)
    assert stored.result(WAIT) == 4
    assert engine.load(keys, range(8, 12)) == 4


def test_after_a_context_error_transfers_count_nothing(gpu, on_gpu, coordinator, stack):
    engine = Engine(stack, coordinator.address)
    assert engine.store(engine.keys(1, 4)) == 4
    gpu.lose_context()
    assert (engine.load(engine.keys(1, 4)), engine.store(engine.keys(2, 4))) == (0, 0)
    assert engine.client.lookup(engine.keys(2, 4)) == 0


def test_a_worker_whose_gpu_cannot_be_used_tries_less_and_less_often():
    waits, closing = [], SimpleNamespace(wait=lambda seconds: waits.append(seconds) or len(waits) > 6)

    def connect():
        raise DeviceFailed("out of memory")

    assert keep_trying(connect, None, closing, logging.getLogger()) is None
    assert waits == sorted(waits)
    assert waits[0] < 0.1 < waits[-1] == 30


def test_the_launcher_deals_out_gpus_and_shares_them(gpu, monkeypatch):
    pretence = {"is_available": True, "device_count": 3, "set_device": None, "mem_get_info": (0, 200 << 20)}
    for name, value in pretence.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    settings = {"parallel.tp": 2, "parallel.dp": 2, "device.size": "64MiB"}
    jobs = [SimpleNamespace(dp_rank=dp_rank, tp_rank=tp_rank) for dp_rank in range(2) for tp_rank in range(2)]
    assert [rank._device(Config.load(None, settings), job).index for job in jobs] == [0, 1, 2, 0]
    with pytest.raises(ConfigError, match="GPU 0 has 100 MiB for each of its ranks"):
        rank._device(Config.load(None, settings | {"device.size": "128MiB"}), jobs[0])


def test_a_process_exits_cleanly_with_copies_and_pinning_under_way(library):
    script = """
import contextlib, sys, types, torch, copy_harness, standin
from kvferry.device import gpu as shared, pinning, trial
gpu, stack = standin.StandIn(sys.argv[1]), contextlib.ExitStack()
shared.DRIVER, pinning.PIN_SIZE, trial._MAX_SPANS = gpu.path, 4096, 64
torch.cuda.current_stream = lambda _: types.SimpleNamespace(cuda_stream=0)
tensors = gpu.adopt([copy_harness.random_bytes((2, 4, 1024))])
harness = copy_harness.CopyHarness(stack, tensors, pool_size=256 << 20)
gpu.hold("dma")
harness.move([0], [0], to_host=True)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", script, library], env=environment, capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")
