"""Which way of copying a rank chooses."""

from contextlib import ExitStack

import pytest
import torch

from copy_harness import DIRECT, STAGED, CopyHarness, check_round_trip, force
from kvferry import Unavailable
from kvferry.device import methods, nvrtc
from kvferry.device.layout import Fragment
from kvferry.errors import ConfigError


def round_trip(gpu, stack, layout="1 KiB fragments"):
    check_round_trip(stack, layout, lambda storage: storage, gpu.adopt)


@pytest.mark.parametrize(
    ("row_size", "rows", "can_batch", "order"),
    [
        (32 << 10, 1, True, "direct-batched staged-batched staged direct"),
        (16 << 10, 1, True, "staged-batched staged direct-batched direct"),
        (256, 512, True, "staged-batched staged direct-batched direct"),
        (32 << 10, 1, False, "staged direct"),
        (2 << 20, 1, False, "direct staged"),
    ],
)
def test_large_fragments_go_by_dma_alone_and_small_ones_through_the_kernel(row_size, rows, can_batch, order):
    preferred = methods.preferred_methods([Fragment(0, 0, row_size, rows)], can_batch)
    assert list(map(str, preferred)) == order.split()


def test_direct_dma_takes_no_memory_and_no_kernel_from_the_model(gpu, stack):
    round_trip(gpu, stack, "fragments larger than a tile")
    assert (gpu.count("allocations"), gpu.count("modules")) == (0, 0)


@pytest.mark.parametrize(("version", "batches"), [(12000, False), (12080, True), (13000, True), (13050, True)])
def test_each_driver_gets_the_batch_call_that_it_has(gpu, stack, version, batches):
    gpu.set_version(version)
    round_trip(gpu, stack)
    assert bool(gpu.count("cuMemcpyBatchAsync")) == batches


def test_a_device_that_cannot_use_host_addresses_is_never_given_a_batch(gpu, stack, kv, monkeypatch):
    gpu.use_device_addresses()
    round_trip(gpu, stack)
    force(monkeypatch, DIRECT)
    with pytest.raises(Unavailable, match="cannot batch"):
        CopyHarness(stack, gpu.adopt(kv))
    assert gpu.count("cuMemcpyBatchAsync") == 0


@pytest.mark.parametrize("missing", ["NVRTC", "cuModuleLoadData", "cuMemcpyBatchAsync"])
def test_a_method_that_is_not_to_be_had_is_done_without(gpu, stack, monkeypatch, caplog, missing):
    if missing == "NVRTC":
        monkeypatch.setattr(torch.version, "cuda", "99.0")
        monkeypatch.setattr("kvferry.device.gpu.compile_kernel", nvrtc.compile_kernel.__wrapped__)
    gpu.fail(missing, 0)
    round_trip(gpu, stack)
    assert missing in caplog.text


def test_a_misspelt_method_is_refused_with_the_choices(gpu, stack, kv, monkeypatch):
    force(monkeypatch, "stagd")
    with pytest.raises(ConfigError, match=r"KVFERRY_COPY_METHOD is 'stagd'.*staged-batched"):
        CopyHarness(stack, gpu.adopt(kv))


def test_the_trial_is_not_repeated(gpu, kv, monkeypatch):
    force(monkeypatch, STAGED)
    launches = []
    for _ in range(2):
        with ExitStack() as stack:
            CopyHarness(stack, gpu.adopt(kv))
        launches.append(gpu.count("cuLaunchKernel"))
    assert launches[0] == launches[1] > 0
