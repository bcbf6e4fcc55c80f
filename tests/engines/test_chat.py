"""`configs/chat.toml`, with its real model, on a shorter document."""

import json

import pytest

from support import ROOT, cli

pytestmark = pytest.mark.slow

pytest.importorskip("transformers", reason="run launch/setup transformers")


def chat(*settings):
    return cli("run", ROOT / "configs/chat.toml", "--json", "-", *(f"--set={setting}" for setting in settings))


def test_one_replica_reuses_what_the_other_computed_and_gives_the_same_tokens(folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run = chat("workload.requests=1", "workload.document_tokens=100", "host.size=32MiB")
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert report["tokens_identical"]
    assert report["hit_tokens"] >= 112
    assert report["verified_bytes"] == report["loaded_bytes"] == report["hit_tokens"] * 46080
    assert (report["mismatches"], report["failed_transfers"]) == (0, 0)
    assert min(report["cold_ttft_s"], report["hit_ttft_s"]) > 0


@pytest.mark.parametrize("setting", ["parallel.tp=2", "model.dtype=int8", "workload.trace=some.jsonl"])
def test_a_setting_that_a_real_model_cannot_follow_is_refused_by_name(folder, setting):
    run = chat(setting)
    assert run.returncode == 2
    assert setting.partition("=")[0] in run.stderr
