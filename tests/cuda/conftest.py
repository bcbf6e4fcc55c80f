"""Runs the real CUDA host code and the real kernel's source against the stand-in for the driver."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import standin
import support
from copy_harness import PIN_SIZE, STAGED, CopyHarness, force, random_bytes, use_small_sizes
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.device import compute
from support import WAIT


@pytest.fixture(scope="session")
def library(tmp_path_factory, worker_id):
    folder = tmp_path_factory.getbasetemp()
    return standin.build(folder if worker_id == "master" else folder.parent)


@pytest.fixture
def gpu(library, tmp_path, monkeypatch):
    """A fresh driver. Every test also promises that it breaks no rule and leaks nothing."""
    gpu = standin.StandIn(shutil.copy(library, tmp_path))
    monkeypatch.setattr("kvferry.device.gpu.DRIVER", gpu.path)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=gpu.current_stream))
    monkeypatch.setattr(compute, "_streams", {})
    use_small_sizes(monkeypatch)
    yield gpu
    assert (gpu.violations().decode(), gpu.alive()) == ("", {})


@pytest.fixture
def stack(gpu, stack):
    """Closed before the driver is checked."""
    with ExitStack() as inner:
        yield inner


@pytest.fixture
def kv():
    return [random_bytes((2, 64, 1024), seed) for seed in range(4)]


@pytest.fixture
def harness(gpu, stack, kv, method, monkeypatch):
    force(monkeypatch, method)
    harness = CopyHarness(stack, gpu.adopt(kv))
    assert harness.engine.wait_until_pinned(WAIT)
    assert gpu.count("pins") == harness.pool.size // PIN_SIZE
    return harness


@pytest.fixture
def on_gpu(gpu, monkeypatch):
    """Gives `Engine` tensors on the stand-in."""

    def make(*arguments):
        kv = SyntheticKv(*arguments)
        kv.tensors = gpu.adopt(kv.tensors)
        return kv

    monkeypatch.setattr(support, "SyntheticKv", make)
    force(monkeypatch, STAGED)
