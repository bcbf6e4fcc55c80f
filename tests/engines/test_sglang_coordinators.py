"""The SGLang back end starts and serves whatever its coordinator does, and says what that has cost."""

import os
import signal

import pytest
from prometheus_client import REGISTRY

import kvferry
from engines.test_sglang import attach, hashes, indices, mamba, mha, server, store  # noqa: F401
from support import cli, eventually, gone

LABELS = {"model_name": "model", "dp_rank": "0", "pp_rank": "0", "tp_rank": "0"}


def is_connected(backend):
    backend.get_stats()
    return REGISTRY.get_sample_value("sglang:kvferry_connected", LABELS)


def faulted_requests():
    return REGISTRY.get_sample_value("sglang:kvferry_faulted_requests_total", LABELS)


def differing(coordinator):
    return {name: values for one in coordinator.status().not_sharing for name, values in one.settings.items()}


@pytest.mark.parametrize("options", [{}, {"coordinator.key": "the key of another host"}], ids=["absent", "refusing"])
def test_it_starts_without_a_coordinator_and_misses_until_there_is_one(attach, coordinator, start, options):  # noqa: F811
    if not options:
        coordinator.stop()
    backend, pages = attach(pool := mha(), options | {"coordinator.autostart": False}), indices(pool, range(3))
    before = faulted_requests()
    assert backend.batch_exists(hashes(3)) == backend.batch_exists_v2(hashes(3)).kv_hit_pages == 0
    assert backend.batch_get_v1(hashes(3), pages) == backend.batch_set_v1(hashes(3), pages) == [False] * 3
    assert (is_connected(backend), faulted_requests() - before) == (0, 3)
    coordinator.stop()
    start(options)
    eventually(lambda: is_connected(backend) and all(backend.batch_set_v1(hashes(3), pages)))
    assert [backend.batch_exists(hashes(3, prompt)) for prompt in "ab"] == [3, 0]
    assert faulted_requests() - before == 3


def test_it_restarts_the_coordinator_that_it_started_and_keeps_its_pages(attach, stack, folder, monkeypatch):  # noqa: F811
    monkeypatch.setenv("KVFERRY_ADDRESS", address := str(folder / "from-the-environment.sock"))
    stack.callback(cli, "stop")
    backend = store(attach(pool := mha(), {"host.size": "8MiB"}))
    os.kill(first := kvferry.Admin(address).status().pid, signal.SIGKILL)
    eventually(lambda: gone(first) and all(backend.batch_get_v1(hashes(3), indices(pool, range(3)))))


def test_status_names_the_setting_that_differs(attach, coordinator, server):  # noqa: F811
    def attach_hybrid():
        backend = attach(mha())
        backend.register_mem_host_pool_v2(mamba(), "mamba")
        store(backend)

    attach_hybrid()
    attach_hybrid()
    assert not coordinator.status().not_sharing
    server(json_model_override_args='{"password": "hunter2"}')
    attach_hybrid()
    assert eventually(lambda: differing(coordinator)).keys() == {"args.json_model_override_args"}
    assert "hunter2" not in repr(coordinator.status())
