"""An engine starts and serves whatever its coordinator does, and says what that has cost."""

import json
import os
import signal
import subprocess
import sys

import pytest
from driver import Vllm, carrying, hits, prompt, setting, stopped
from layers import FULL, SLIDING, STATE
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging
from vllm.v1.request import RequestStatus

import kvferry
from support import WAIT, cli, eventually, gone

PROMPT, HYBRID = prompt(1, 100), (FULL, SLIDING, STATE)
JOIN_ONLY = {"coordinator.autostart": False}


def is_connected(engine):
    """As vLLM's metrics would show it after one more request."""
    engine.generate([1])
    return [stats["connected"] for stats in engine.stats if "connected" in stats][-1]


def assert_serves_uncached(engine):
    assert hits(engine, PROMPT, {}, carrying({"do_remote_decode": True})) == [0, 0]
    assert (is_connected(engine), engine.counters["faulted_requests"]) == (0, 2)


def assert_caches_again(engine):
    eventually(lambda: is_connected(engine))
    faults = engine.counters["faulted_requests"]
    assert hits(engine, prompt(2, 100), {}, {}) == [0, 96]
    assert engine.counters["faulted_requests"] == faults


def test_an_engine_that_only_joins_misses_until_a_coordinator_is_there(stack, checkpoint, start, folder, monkeypatch):
    monkeypatch.setattr("kvferry.engines.vllm.scheduler._CLEAR_TIMEOUT", 0.1)
    engine = Vllm(stack, checkpoint, HYBRID, tp=2, extra=JOIN_ONLY)
    assert_serves_uncached(engine)
    assert not engine.core.reset_prefix_cache(reset_connector=True)
    engine.core.sleep()
    engine.core.wake_up()
    assert not list(folder.rglob("*.sock"))
    coordinator = start()
    assert_caches_again(engine)
    assert all(replica.identity for replica in coordinator.status().replicas)


def test_an_engine_serves_beside_a_coordinator_that_refuses_it(stack, checkpoint, start):
    refusing = start({"coordinator.key": "a key that the engine lacks"})
    engine = Vllm(stack, checkpoint, extra=JOIN_ONLY | {"coordinator.key": "the key of another host"})
    assert_serves_uncached(engine)
    refusing.stop()
    start({"coordinator.key": "the key of another host"})
    assert_caches_again(engine)


def test_an_engine_serves_if_its_coordinator_cannot_start(stack, checkpoint, folder, vllm_log):
    assert_serves_uncached(Vllm(stack, checkpoint, extra={"host.size": "900TiB"}))
    assert "lower host.size" in vllm_log.text


def test_an_engine_names_the_settings_that_a_running_coordinator_does_not_have(vllm, vllm_log):
    vllm()
    assert "keeps its settings" not in vllm_log.text
    vllm(extra={"host.size": "4MiB"})
    assert "host.size is 8 MiB, not 4 MiB" in vllm_log.text


def test_an_engine_starts_beside_a_stalled_coordinator(vllm, coordinator, monkeypatch):
    monkeypatch.setattr("kvferry.client.autostart._OPTIONAL_TIMEOUT", 0.1)
    with stopped(coordinator):
        engine = vllm()
        assert_serves_uncached(engine)
    assert_caches_again(engine)


def test_an_engine_serves_on_when_its_coordinator_is_stopped(vllm, coordinator):
    engine = vllm()
    assert is_connected(engine)
    assert cli("stop").returncode == 0
    eventually(lambda: not is_connected(engine))
    assert_serves_uncached(engine)


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("event", ["kill", "replace"])
def test_a_load_that_a_take_over_cuts_fails_no_request_and_the_entries_stay(
    stack, checkpoint, folder, monkeypatch, event, overlap
):
    monkeypatch.setenv("KVFERRY_ADDRESS", address := str(folder / "from-the-environment.sock"))
    admin = kvferry.Admin(address)
    stack.callback(cli, "stop")
    engine = Vllm(stack, checkpoint, HYBRID, tp=2, overlap=overlap, extra={"host.size": "8MiB"})
    assert hits(engine, PROMPT, {}) == [0]
    first = admin.status().pid
    admin.pause()
    cut = engine.add(PROMPT, new=5)
    engine.run(until=lambda: cut.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    if event == "kill":
        os.kill(first, signal.SIGKILL)
    else:
        command = [sys.executable, "-m", "kvferry", "serve", "--replace", "--set", "host.size=8MiB"]
        successor = subprocess.Popen(command)
        stack.callback(successor.wait, WAIT)
        stack.callback(successor.terminate)
    engine.run(until=cut.request.is_finished)
    assert (cut.request.status, cut.hit) == (RequestStatus.FINISHED_LENGTH_CAPPED, 0)
    eventually(lambda: gone(first) and cli("resume").returncode == 0)  # a pause outlasts a replacement
    eventually(lambda: is_connected(engine))
    assert engine.counters["faulted_requests"] == 1
    engine.forget()
    eventually(lambda: hits(engine, PROMPT, carrying({"kvferry_store": False})) == [96])


def test_two_servers_with_one_engine_id_are_two_replicas(vllm, coordinator):
    first, second = (vllm(tp=2, adjust=setting("kv_transfer_config.engine_id", "prefill")) for _ in range(2))
    first.generate(PROMPT)
    second.generate(prompt(2, 100))
    assert [first.generate(prompt(2, 100)).hit, second.generate(PROMPT).hit] == [96, 96]
    assert len(coordinator.status().replicas) == 2


def test_a_miss_and_an_abort_are_no_faults(vllm, coordinator):
    engine = vllm()
    assert hits(engine, PROMPT, {}) == [0]
    coordinator.pause()
    result = engine.add(PROMPT)
    engine.run(until=lambda: result.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    engine.abort(result)
    engine.run()
    assert not engine.counters["faulted_requests"]


def test_the_gauge_keeps_its_latest_value_while_counters_add_up(vllm):
    config = vllm().config
    log, lines = KVConnectorLogging(config.kv_transfer_config), []
    for stats in {"connected": 1, "loads": 1}, {"connected": 0, "loads": 2}, {"loads": 1}:
        log.observe(stats)
    log.log(lambda *arguments: lines.append(arguments[1]))
    assert lines == ["connected=0, loads=4"]


# Why two servers do not share


def differing(coordinator):
    return {name: values for one in coordinator.status().not_sharing for name, values in one.settings.items()}


def test_equal_hybrid_servers_are_not_said_to_differ(vllm, coordinator):
    for engine in vllm(HYBRID), vllm(HYBRID, budget=64):
        engine.generate(PROMPT)
    assert not coordinator.status().not_sharing


@pytest.mark.parametrize(
    ("options", "name", "values"),
    [
        ({"extra": {"weights_version": "v2"}}, "weights_version", ("None", "'v2'")),
        (
            {"adjust": setting("model_config.hf_config.rms_norm_eps", 0.5)},
            "model_config.hf_config.rms_norm_eps",
            ("1e-06", "0.5"),
        ),
        ({"prefix_caching_hash_algo": "sha256_cbor"}, "prefix_caching_hash_algo", ("'sha256'", "'sha256_cbor'")),
    ],
)
def test_status_names_the_setting_that_differs(vllm, coordinator, options, name, values):
    assert [vllm(**given).generate(PROMPT).hit for given in ({}, options)] == [0, 0]
    assert differing(coordinator) in ({name: values}, {name: values[::-1]})


def test_status_follows_the_weights(vllm, coordinator):
    one, two = vllm(), vllm()
    for engine in one, two:
        engine.generate(PROMPT)
    for weights, names in ("new", {"weights"}), ("one", set()):
        two.update_weights(weights)
        two.forget()
        eventually(lambda names=names: differing(coordinator).keys() == names)


def test_status_names_a_setting_that_may_be_a_secret_without_its_value(vllm, coordinator):
    vllm().generate(PROMPT)
    vllm(adjust=setting("additional_config", {"s3": "hunter2"})).generate(PROMPT, cache_salt="hunter3")
    assert "additional_config.s3" in differing(coordinator)
    assert "hunter" not in json.dumps(differing(coordinator))
