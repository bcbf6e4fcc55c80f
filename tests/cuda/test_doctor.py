import json

import pytest
import torch

from kvferry.cli import main


@pytest.fixture
def verdicts(folder, capsys):
    def verdicts(kind):
        status = main(["doctor", "--json", "-", f"--set=device.kind={kind}", "--set=host.size=8MiB"])
        return status, {check["name"]: check["verdict"] for check in json.loads(capsys.readouterr().out)["checks"]}

    return verdicts


def test_the_doctor_tries_the_driver_and_the_kernel(gpu, verdicts, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    status, found = verdicts("cuda")
    assert (status, found["Driver"], found["GPU kernel"]) == (0, "ok", "ok")


def test_the_doctor_fails_a_torch_for_rocm(gpu, verdicts, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    status, found = verdicts("cuda")
    assert (status, found["Driver"]) == (1, "fail")


@pytest.mark.parametrize(("kind", "status", "verdict"), [("auto", 0, "note"), ("cuda", 1, "fail")])
def test_a_missing_driver_fails_only_a_config_that_needs_it(verdicts, monkeypatch, kind, status, verdict):
    monkeypatch.setattr("kvferry.device.gpu.DRIVER", "libnothing.so")
    returned, found = verdicts(kind)
    assert (returned, found["Driver"]) == (status, verdict)
