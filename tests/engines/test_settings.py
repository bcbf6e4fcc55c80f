"""Every setting is in the digest unless it is known not to change KV."""

import enum
import os
import subprocess
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

from kvferry import ConfigError
from kvferry.engines.common.public_settings import public_settings
from kvferry.engines.common.releases import Releases
from kvferry.engines.common.settings import flatten_settings, settings_digest


@dataclass
class Section:
    port: int = 80
    log_level: str = "info"
    extra: dict = field(default_factory=dict)


def test_only_ignored_settings_are_left_out():
    def digest(**fields):
        return settings_digest({"server": Section(**fields)}, ["server.port", "*.log_*"])

    assert digest() == digest(port=81, log_level="debug") != digest(extra={"never_heard_of": 1})


def test_different_values_have_different_digests():
    kind = enum.Enum("Kind", "A B")
    values = [None, "None", 1, "1", 1.0, True, [], {}, [1, 2], [2, 1], {1: 0}, {"1": 0}, {"a.b": 1}, {"a": {"b": 1}}]
    values += [{1}, {2}, kind.A, kind.B, torch.half, torch.ones(2), torch.zeros(2), SimpleNamespace(a=1), min, max]
    assert len({settings_digest({"value": value}) for value in values}) == len(values)


def test_status_is_shown_plain_values_and_only_digests_of_those_that_may_be_secrets():
    def shown(secret):
        section = Section(extra={"anything": secret})
        hidden = {"api_key": secret, "environment": {"X": secret}, "source": f"s3://me:{secret}@x", "tags": [secret]}
        return public_settings(flatten_settings({"server": section, "keyed": {f"{secret}!": 1}, **hidden}))

    first, second = shown("hunter2"), shown("hunter3")
    assert (first["server.port"], first["server.log_level"]) == ("80", "'info'")
    assert "hunter" not in repr(first)
    differing = {name for name in first if first[name] != second[name]}
    assert differing == {"server.extra.anything", "api_key", "environment.X", "source", "tags", "keyed"}


def test_a_config_with_too_many_settings_for_status_is_shown_in_less_detail():
    def shown(last):
        labels = {f"label_{number}": number for number in range(5000)} | {"last": last}
        return public_settings(flatten_settings({"config": {"layers": 2, "labels": labels}}))

    assert shown(0).keys() == {"config", "config.layers", "config.labels"}
    assert shown(0)["config.labels"] != shown(1)["config.labels"]


def test_a_value_that_holds_itself_ends():
    value = {}
    value["self"] = value
    assert list(flatten_settings({"value": value})) == ["value", "value.self"]


def test_other_processes_agree_except_on_values_that_cannot_be_described():
    program = (
        "from kvferry.engines.common.settings import settings_digest as digest\n"
        "for value in {'a', 'b', 'c', 'd'}, digest, object(), lambda: 1: print(digest({'value': value}))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}).split()
        for seed in "12"
    )
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, True, False, False]


def test_a_transformers_config_counts_whole_except_for_its_origin():
    config = pytest.importorskip("transformers").LlamaConfig
    plain, moved, changed = config(), config(name_or_path="/elsewhere"), config(never_heard_of=1)
    assert settings_digest({"hf": plain}) == settings_digest({"hf": moved}) != settings_digest({"hf": changed})


def test_an_unsupported_release_is_refused_with_the_mend():
    Releases("torch", "2", "99").check()
    with pytest.raises(ConfigError, match=r'does not support torch .*pip install "torch>=1,<2"'):
        Releases("torch", "1", "2").check()
