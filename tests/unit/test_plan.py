import json
import runpy

import pytest

from kvferry.cli.launcher.replay import Replay
from kvferry.cli.launcher.trace import trace_lines
from support import SHARED, cli, needs_shared


@pytest.fixture
def trace(tmp_path):
    """Ten whole blocks, five of them distinct. The last block of each request is partial."""
    requests = [[1, 2, 3, 90], [1, 4, 91], [1, 2, 3, 5, 92], [1, 93]]
    path = tmp_path / "trace.jsonl"
    path.write_text("\n".join(json.dumps({"input_length": 512 * len(ids) - 9, "hash_ids": ids}) for ids in requests))
    return str(path)


def plan(*arguments):
    done = cli("plan", *arguments, "--json", "-")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def rates(result, default):
    return {point["blocks"]: point["hit_rate"] for point in result["points"] if point["default"] == default}


def test_a_plan_gives_each_policy_at_each_size_and_the_ceiling(trace):
    result = plan(trace, "--blocks", "3,1", "--sizes", "80MiB", "--set", "model.layers=8")
    assert rates(result, default=False) == {1: 0.3, 3: 0.4, 10: 0.5}
    assert list(rates(result, default=True)) == [1, 3, 10]
    assert (result["ceiling"], result["distinct_blocks"]) == (0.5, 5)


def test_a_plan_needs_no_sizes_and_can_be_drawn(trace, tmp_path):
    done = cli("plan", trace, "--plot", str(tmp_path / "plan.svg"))
    assert done.stdout.splitlines()[-1].split() == ["2", "40.0%", "8", "MiB", "0.300", "0.300", "0.500"]
    assert "<svg" in (tmp_path / "plan.svg").read_text()


@pytest.mark.parametrize(
    ("flag", "value", "mend"),
    [
        ("--blocks", "0", "whole numbers from 1 up"),
        ("--blocks", "2GiB", "whole numbers from 1 up"),
        ("--sizes", "1KiB", "at least one block, which is 4 MiB"),
        ("--plot", "plan.doc", "end its name in .png"),
    ],
)
def test_bad_arguments_are_refused_with_the_mend(trace, flag, value, mend):
    done = cli("plan", trace, flag, value)
    assert (done.returncode, done.stdout) == (2, "")
    assert mend in done.stderr


def write(path, lines):
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize(("field", "options"), [({"block_tokens": 16}, []), ({}, ["--block-tokens", "16"])])
def test_a_trace_may_have_blocks_of_any_size(tmp_path, field, options):
    lines = [{"input_length": 16 * len(ids) + 3, "hash_ids": [*ids, 0]} | field for ids in ([1, 2, 3], [1, 2, 4])]
    result = plan(write(tmp_path / "trace.jsonl", lines), "--sizes", "128KiB", *options)
    assert (result["block_tokens"], result["ceiling"], rates(result, default=False)) == (16, 2 / 6, {1: 1 / 6})


@pytest.mark.parametrize(
    ("stamps", "times"),
    [
        ([7000, 7500, 9000], [0, 0.5, 2]),
        (["7000", "7500", "9000"], [0, 0.5, 2]),
        (["2026-01-31T23:59:59Z", "2026-01-31T23:59:59.5Z", "2026-02-01T01:00:01+01:00"], [0, 0.5, 2]),
        ([0, 0, 3000, 9000, 9000], [0, 1.5, 3, 9, 10.5]),
        ([0, 2000, 1000], [0, 2, 3]),
        ([5, 5, 5], None),
        ([1, None, 3], None),
        ([1, "noon", 3], None),
    ],
    ids=["milliseconds", "as text", "dates", "a coarse clock", "out of order", "all equal", "one missing", "one bad"],
)
def test_timestamps_are_used_where_they_can_be_read(tmp_path, stamps, times):
    lines = [{"timestamp": stamp, "input_length": 512, "hash_ids": [1]} for stamp in stamps]
    assert Replay.of(trace_lines(write(tmp_path / "trace.jsonl", lines))).times == times


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize(("name", "blocks"), [("conversation_trace.jsonl", 1708), ("agent_trace.jsonl.gz", 542)])
def test_on_real_traffic_lru_is_the_reference_and_the_default_policy_far_ahead(name, blocks):
    reference, trace = runpy.run_path(SHARED / "baselines/hit_rates.py"), SHARED / "traces" / name
    result = plan(str(trace), "--blocks", str(blocks))
    lru = reference["lru"](reference["read"](trace), blocks)
    assert rates(result, default=False) == {blocks: lru}
    assert rates(result, default=True)[blocks] >= 1.8 * lru
