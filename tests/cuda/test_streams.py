"""Bytes, ordering and failures of transfers."""

import ctypes
import locale
import threading

import pytest
import torch
from packaging.version import Version

import standin
from copy_harness import (
    CHUNK_SIZE,
    DIRECT,
    DMA_PIECE_SIZE,
    LAYOUTS,
    PORTABLE_LAYOUTS,
    STAGED,
    CopyHarness,
    check_portable_round_trip,
    check_round_trip,
    force,
    random_bytes,
    shard,
)
from kvferry._native import Completions, Copy, Memory
from kvferry.device import compute, nvrtc
from kvferry.device.gpu import shared_gpu
from kvferry.device.methods import METHODS, PLAIN
from standin import A_WHILE
from support import WAIT, eventually

either_route = pytest.mark.parametrize("method", [DIRECT, STAGED], ids=str)


def test_every_signature_and_constant_matches_nvidias_headers():
    assert standin.compile_against_nvidia("signatures.cpp", "-fsyntax-only") == ""


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_kernel_compiles_to_machine_code(architecture):
    if architecture == 100 and torch.version.cuda and Version(torch.version.cuda) < Version("12.8"):
        pytest.skip("this torch's NVRTC is older than sm_100")
    before = locale.nl_langinfo(locale.CODESET)
    image = nvrtc.compile_kernel(architecture)
    assert locale.nl_langinfo(locale.CODESET) == before
    assert image.startswith(b"\x7fELF")
    assert b"kvferry_move" in image


def test_a_gpu_newer_than_the_compiler_gets_ptx_with_wide_accesses_and_no_stack():
    ptx = nvrtc.compile_kernel(990).decode()
    assert ".entry kvferry_move" in ptx
    assert ".v2.u64" in ptx or ".v4.u32" in ptx
    assert ".local" not in ptx


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_method_moves_exactly_the_right_bytes(gpu, stack, monkeypatch, layout, method):
    force(monkeypatch, method)
    check_round_trip(stack, layout, lambda storage: storage, gpu.adopt)
    assert bool(gpu.count("cuLaunchKernel")) == method.staged


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("layout", PORTABLE_LAYOUTS)
def test_each_method_puts_the_heads_end_to_end(gpu, stack, monkeypatch, layout, method):
    force(monkeypatch, method)
    check_portable_round_trip(stack, layout, lambda storage: storage, gpu.adopt)


@pytest.mark.parametrize("method", [DIRECT])
@pytest.mark.parametrize("kv", [[random_bytes((1, 64, 4096))]], ids=["one fragment"])
def test_neighbours_become_one_dma(gpu, harness):
    before = gpu.count("descriptors")
    assert harness.move(range(8), range(8), to_host=True).result(WAIT)
    assert gpu.count("descriptors") - before == 8 * 4096 // DMA_PIECE_SIZE


def test_dma_never_joins_two_allocations_that_happen_to_touch(gpu, stack, monkeypatch):
    force(monkeypatch, DIRECT)
    halves = random_bytes((2, 1, 4, 1024)).numpy()
    kv = [torch.from_numpy(halves[1]), torch.from_numpy(halves[0])]
    harness = CopyHarness(stack, gpu.adopt(kv))
    assert harness.move([3, 0], [0, 1], to_host=True).result(WAIT)
    assert harness.page(0) + harness.page(1) == shard(kv, 3) + shard(kv, 0)


@either_route
@pytest.mark.parametrize("to_host", [False, True])
def test_dma_changes_streams_after_each_piece_so_that_the_engines_copies_get_in(gpu, harness, to_host):
    gpu.reset("longest run of DMA")
    assert harness.move(range(64), range(64), to_host=to_host).result(WAIT)
    assert gpu.count("longest run of DMA") == DMA_PIECE_SIZE


@either_route
def test_a_short_load_passes_a_long_one(gpu, stack, kv, harness):
    other, launched = CopyHarness(stack, gpu.adopt([random_bytes((2, 4, 1024))])), gpu.count("cuLaunchHostFunc")
    with gpu.holding("dma"):
        long = harness.move(range(64), range(64), to_host=False)
        eventually(lambda: gpu.count("cuLaunchHostFunc") == launched + 4)
        short = other.move([0], [0], to_host=False)
        assert not other.engine.drain(4 * A_WHILE)
        assert gpu.count("cuLaunchHostFunc") == launched + 4 < launched + 64 * harness.shard_size // CHUNK_SIZE
        gpu.hold_after("callback", 6)  # These are the four chunks so far, and a turn for each load.
    assert short.result(WAIT)
    assert not long.done()
    gpu.release("callback")
    assert long.result(WAIT)


@pytest.mark.parametrize("method", [STAGED])
@pytest.mark.parametrize("kv", [[random_bytes((2, 64, 256))]], ids=["small blocks"])
def test_short_stores_that_have_to_wait_share_a_launch(gpu, kv, harness):
    before = gpu.count("cuLaunchKernel")
    with gpu.holding("kernel"):
        stored = [harness.move([block], [63 - block], to_host=True) for block in range(64)]
        eventually(lambda: harness.engine._lanes[-1].in_flight == 64 * harness.shard_size)
    assert all(one.result(WAIT) for one in stored)
    assert gpu.count("cuLaunchKernel") - before <= 6
    assert [harness.page(63 - block) for block in range(64)] == [shard(kv, block) for block in range(64)]


@either_route
def test_a_load_that_waits_for_the_engine_does_not_hold_up_one_that_has_begun(gpu, stack, kv, harness):
    other, (target, source) = CopyHarness(stack, gpu.adopt([random_bytes((2, 4, 1024))])), random_bytes((2, 8))
    with gpu.holding("compute"):
        with gpu.holding("dma"):
            begun = harness.move(range(64), range(64), to_host=False)
            gpu.enqueue_compute(target, source)
            waiting = other.move([0], [0], to_host=False)
        assert begun.result(WAIT)
        assert not waiting.done()
    assert waiting.result(WAIT)


@either_route
def test_a_store_waits_for_the_compute_that_writes_its_blocks(gpu, kv, harness):
    fresh = random_bytes(kv[0].shape, 99)
    with gpu.holding("compute"):
        gpu.enqueue_compute(kv[0], fresh)
        stored = harness.move([5], [0], to_host=True)
        assert not harness.engine.drain(A_WHILE)
    assert stored.result(WAIT)
    assert harness.page(0) == shard([fresh, *kv[1:]], 5)


@either_route
def test_a_load_waits_for_the_compute_that_reads_its_blocks(gpu, kv, harness):
    before, read = kv[0].clone(), torch.empty_like(kv[0])
    with gpu.holding("compute"):
        gpu.enqueue_compute(read, kv[0])
        loaded = harness.move([5], [0], to_host=False)
        assert not harness.engine.drain(A_WHILE)
    assert loaded.result(WAIT)
    assert torch.equal(read, before)
    assert not kv[0][:, 5].any()


@either_route
def test_a_load_passes_a_store_that_waits_and_nothing_synchronises(gpu, kv, harness):
    waits = gpu.count("cuStreamSynchronize")
    first = gpu.current_stream = gpu.open_stream()
    compute.follow_current_stream(0)
    with gpu.holding("compute"):
        gpu.enqueue_compute(kv[0], kv[1])
        stored = harness.move([1], [1], to_host=True)
        compute._streams[0].remove(first)
        assert harness.move([2], [2], to_host=False).result(WAIT)
        assert not stored.done()
    assert stored.result(WAIT)
    assert gpu.count("cuStreamSynchronize") == waits


@pytest.mark.parametrize("method", [STAGED])
@pytest.mark.parametrize("slow", ["dma", "kernel"])
@pytest.mark.parametrize("to_host", [False, True])
def test_a_result_waits_for_both_stages(gpu, harness, slow, to_host):
    with gpu.holding(slow):
        moved = harness.move([0], [0], to_host=to_host)
        assert not harness.engine.drain(A_WHILE)
    assert moved.result(WAIT)


@pytest.mark.parametrize("method", [STAGED])
def test_the_kernel_fills_every_buffer_while_dma_is_busy(gpu, harness):
    before = gpu.count("ran kernel")
    with gpu.holding("dma"):
        stored = harness.move(range(32), range(32), to_host=True)
        eventually(lambda: gpu.count("ran kernel") == before + 3)
    assert stored.result(WAIT)


@either_route
@pytest.mark.parametrize("followed", [True, False])
def test_a_graph_capture_is_never_disturbed(gpu, harness, followed):
    gpu.current_stream = gpu.open_stream()
    if followed:
        compute.follow_current_stream(0)
    gpu.capture(gpu.current_stream, True)
    stored = harness.move([0], [0], to_host=True)
    assert harness.engine.drain(A_WHILE if followed else WAIT) != followed
    gpu.capture(gpu.current_stream, False)
    assert stored.result(WAIT)


def test_a_rank_can_start_and_stop_while_a_graph_is_captured(gpu, stack, kv):
    gpu.capture(gpu.open_stream(), True)
    assert CopyHarness(stack, gpu.adopt(kv)).move([0], [0], to_host=True).result(WAIT)


def test_a_callback_fires_while_another_thread_holds_the_gil(gpu, stack):
    completions, memories = Completions(), [Memory([(0, 1, 1, 1, 0, 0)], 1, 1, 0, 1) for _ in range(2)]
    stream = stack.enter_context(shared_gpu(0)).open_stream(memories[0], 1, PLAIN, True)
    stack.callback(stream.close)
    stream.launch(completions, "kind", b"payload")
    ctypes.PyDLL(gpu.path).standin_await(b"ran callback")  # keeps the GIL
    assert completions.take() == [("kind", b"payload", False)]
    for memory, to_host in (memories[1], True), (memories[0], False):
        with pytest.raises(ValueError, match="not opened for this memory or direction"):
            stream.copy(Copy(memory, b"", b"", 0, to_host))


@pytest.mark.parametrize("method", [STAGED])
@pytest.mark.parametrize("to_host", [False, True])
@pytest.mark.parametrize(
    ("call", "after"),
    [
        ("cuLaunchKernel", 2),
        ("cuMemcpyBatchAsync", 1),
        ("cuStreamWaitEvent", 0),
        ("cuEventRecord", 4),
        ("cuEventQuery", 0),
        ("cuLaunchHostFunc", 0),
    ],
)
def test_a_failed_call_fails_its_task_once_at_rest_and_spares_the_next(gpu, kv, harness, caplog, call, after, to_host):
    gpu.fail(call, after)
    with gpu.holding("dma"):
        failed = harness.move(range(16), range(0, 32, 2), to_host=to_host)
        assert after == 0 or not harness.engine.drain(A_WHILE)
    assert not failed.result(WAIT)
    assert f"{call} failed with CUDA_ERROR_OUT_OF_MEMORY" in caplog.text
    assert harness.move([20], [40], to_host=to_host).result(WAIT)
    assert harness.page(40) == shard(kv, 20)


@either_route
def test_a_context_error_fails_every_pending_task_and_every_later_one(gpu, harness, caplog):
    launched = gpu.count("cuLaunchHostFunc")
    with gpu.holding("dma"):
        pending = [harness.move([block], [block], to_host=block % 2 == 0) for block in range(6)]
        eventually(lambda: gpu.count("cuLaunchHostFunc") >= launched + 2)
        gpu.lose_context()
        assert [task.result(WAIT) for task in pending] == [False] * 6
    assert not harness.move([0], [0], to_host=True).result(WAIT)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in caplog.text


@either_route
def test_closing_waits_for_the_copies_in_flight(gpu, harness):
    launched, closer = gpu.count("cuLaunchHostFunc"), threading.Thread(target=harness.engine.close)
    with gpu.holding("dma"):
        stored = harness.move([0], [0], to_host=True)
        eventually(lambda: gpu.count("cuLaunchHostFunc") > launched)
        closer.start()
        closer.join(A_WHILE)
        assert closer.is_alive()
    closer.join(WAIT)
    assert stored.done()


@either_route
def test_closing_does_not_wait_for_an_engine_that_is_stuck(gpu, kv, harness):
    with gpu.holding("compute"):
        gpu.enqueue_compute(kv[0], kv[1])
        stored = harness.move([0], [0], to_host=True)
        eventually(lambda: gpu.count("cuEventQuery") > 0)
        harness.engine.close()
        assert not stored.result(WAIT)
    eventually(lambda: gpu.count("ran compute") == 1)
