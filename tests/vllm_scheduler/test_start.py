"""Turning the connector on, what it refuses, and its metrics."""

import multiprocessing
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from driver import Vllm, prompt, setting, write_checkpoint
from layers import FULL, HAS_LAYER_CONFIGS, PAGE, STATE, attention
from prometheus_client import REGISTRY
from transformers import HrmTextConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorProm
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.engine.utils import _apply_dp_identity_suffix

import kvferry
from kvferry.engines.common.releases import VLLM
from support import ROOT, WAIT


def test_the_first_engine_starts_a_coordinator_and_the_second_joins_it(stack, checkpoint, folder, vllm_log):
    (folder / "kvferry.toml").write_text('[host]\nsize = "4MiB"')
    address = str(folder / "chosen.sock")
    extra = {"config": str(folder / "kvferry.toml"), "coordinator.address": address, "coordinator.linger": 5}
    first = Vllm(stack, checkpoint, extra=extra)
    status = kvferry.Admin(address).status()
    stack.callback(os.kill, status.pid, signal.SIGTERM)
    assert f"started a coordinator at {address}" in vllm_log.text
    assert "joined" not in vllm_log.text
    assert status.ledger.pools["host"].ceiling == 4 << 20
    first.generate(prompt(1, 100))
    assert Vllm(stack, checkpoint, extra=extra).generate(prompt(1, 100)).hit == 96
    assert f"joined the coordinator at {address}" in vllm_log.text


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("kv_transfer_config.kv_connector_extra_config", {"host.sise": 1}, "host.sise"),
        ("cache_config.prefix_caching_hash_algo", "xxhash", "xxhash"),
        ("parallel_config.prefill_context_parallel_size", 2, "prefill_context_parallel_size"),
        ("parallel_config.distributed_executor_backend", "external_launcher", "external_launcher"),
        ("attention_config.use_non_causal", True, "prefixes vLLM cannot reuse"),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused_by_name(vllm, path, value, named):
    with pytest.raises(kvferry.ConfigError, match=named):
        vllm(adjust=setting(path, value))


def test_states_without_prefix_caching_are_refused(vllm):
    with pytest.raises(kvferry.ConfigError, match="enable-prefix-caching"):
        vllm((FULL, STATE), enable_prefix_caching=False)


def test_an_unknown_kind_of_layer_is_refused(vllm):
    with pytest.raises(kvferry.ConfigError, match="RSWAManager"):
        vllm([attention("RSWA", rswa_window=32)])


def test_workers_on_another_host_are_refused(vllm, monkeypatch):
    hosts = iter(["there"])
    monkeypatch.setattr("socket.gethostname", lambda: next(hosts, "here"))
    with pytest.raises(kvferry.ConfigError, match=r"another host \(there\)"):
        vllm()


@pytest.mark.parametrize("enable_prefix_caching", [True, False])
def test_a_model_that_vllm_turns_prefix_caching_off_for_is_refused(stack, folder, enable_prefix_caching):
    model = write_checkpoint(folder / "model")
    config = HrmTextConfig(architectures=["HrmTextForCausalLM"], max_position_embeddings=1024, dtype="float16")
    config.save_pretrained(model)
    layers = [FULL if HAS_LAYER_CONFIGS else attention(non_causal=True)]  # 0.35 moved this rule to the architecture
    with pytest.raises(kvferry.ConfigError, match="prefixes vLLM cannot reuse"):
        Vllm(stack, model, layers, budget=1024, enable_prefix_caching=enable_prefix_caching)


def test_batch_invariance_is_refused_where_vllm_would_reuse_no_prefix(vllm, monkeypatch):
    class Backend:
        @staticmethod
        def get_name():
            return "FLASHINFER"

    layer = SimpleNamespace(get_attn_backend=lambda: Backend)
    with_backend = setting("compilation_config.static_forward_context", {"model.layers.0.attn": layer})
    vllm(adjust=with_backend)
    with pytest.raises(kvferry.ConfigError, match="batch invariance with FLASHINFER"):
        vllm(adjust=with_backend, after_load=lambda: monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1"))


def test_another_release_is_refused_before_its_internals_are_imported(tmp_path):
    (tmp_path / "vllm.py").write_text('__version__ = "0.37.0"')
    command = [sys.executable, "-c", "import kvferry.engines.vllm"]
    error = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=WAIT).stderr.splitlines()[-1]
    assert "ConfigError" in error
    assert str(VLLM) in error


def test_an_engine_leaves_the_start_method_of_multiprocessing_open(coordinator, stack, checkpoint):
    stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
    multiprocessing.set_start_method(None, force=True)
    Vllm(stack, checkpoint).generate(prompt(1, 100))
    assert multiprocessing.get_start_method(allow_none=True) is None


def test_the_engines_methods_can_still_be_called_from_the_api_server(vllm):
    core = vllm().core
    for method, arguments in (
        (core.collective_rpc, ("reload_weights", None, (), None)),
        (core.reset_prefix_cache, (0, 0)),
    ):
        assert method(*EngineCoreProc._convert_msgspec_args(method, arguments))


def test_every_rank_finishes_pinning_the_pool_before_the_engine_serves(vllm, monkeypatch):
    waits = []
    monkeypatch.setattr("kvferry.device.cpu.CpuBackend.wait_until_pinned", lambda _, timeout: waits.append(timeout))
    vllm((FULL, STATE), tp=2)
    assert len(waits) == 4
    assert all(timeout > WAIT for timeout in waits)


def test_the_replicas_that_ray_names_start_and_share(vllm):
    first, second = (vllm(adjust=lambda config, rank=rank: _apply_dp_identity_suffix(config, rank)) for rank in (0, 1))
    assert [engine.generate(prompt(1, 100)).hit for engine in (first, second)] == [0, 96]


def test_the_launch_script_keeps_secrets_out_of_vllms_arguments(tmp_path):
    module = tmp_path / "vllm/entrypoints/cli/main.py"
    module.parent.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    module.write_text(
        "import os, sys; print(sys.argv); print(os.environ['KVFERRY_REMOTE_URL'], os.environ['KVFERRY_KEY'])"
    )
    secrets = "--set", "remote.url=redis://:hunter2@127.0.0.1", "--set", "coordinator.key=hunter3"
    command = [sys.executable, ROOT / "launch/vllm-serve", *secrets, "--set", "host.size=1GiB", "some/model"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=WAIT, check=True)
    arguments, environment = done.stdout.splitlines()
    assert "1GiB" in arguments
    assert "hunter" not in arguments + done.stderr
    assert environment == "redis://:hunter2@127.0.0.1 hunter3"


def test_the_counters_reach_vllms_metrics(vllm):
    engine = vllm()
    engine.generate(prompt(1, 100))
    engine.forget()
    engine.generate(prompt(1, 100))
    KVConnectorProm(engine.config, ["engine"], {0: ["0"]}).observe(engine.counters)
    names = "loads", "loaded_bytes", "stored_bytes", "failed_loads"
    size = 6 * 2 * PAGE
    values = [REGISTRY.get_sample_value(f"vllm:kvferry_{name}_total", {"engine": "0"}) for name in names]
    assert values == [1, size, size, 0]
