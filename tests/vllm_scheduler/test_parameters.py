"""The `kvferry_*` parameters of a request, as clients type them."""

import pytest
from driver import carrying, hits, prompt


def stored_blocks(engine, coordinator, number, params):
    before = coordinator.status().blocks
    result = engine.generate(prompt(number, 100), **carrying(params))
    return coordinator.status().blocks - before, result.params


@pytest.mark.parametrize(
    ("values", "blocks"),
    [([True, "true", "True", 1, 1.0, "1", "yes", None], 6), ([False, "false", " FALSE", 0, 0.0, "0", "no", "off"], 0)],
    ids=["true", "false"],
)
def test_kvferry_store_is_taken_as_people_mean_it(vllm, coordinator, values, blocks):
    engine = vllm()
    for number, value in enumerate(values):
        assert stored_blocks(engine, coordinator, number, {"kvferry_store": value}) == (blocks, None), value
    assert not engine.counters["bad_parameters"]


def test_a_request_that_opts_out_of_storing_still_loads(vllm):
    assert hits(vllm(), prompt(1, 100), {}, carrying({"kvferry_store": False})) == [0, 96]


def test_a_mistake_is_reported_and_its_request_is_not_stored(vllm, coordinator, vllm_log):
    engine = vllm()
    mistakes = [{name: False} for name in ("kvferry_stor", "kvferry-store", "KVFerry_store", "kvferry\n" + "x" * 9999)]
    mistakes += [{"kvferry_store": value} for value in ("flase", "", 2, [], {"a": 1})]
    for number, params in enumerate(mistakes):
        blocks, answer = stored_blocks(engine, coordinator, number, params)
        assert blocks == 0
        assert "kvferry_" in answer["kvferry_warning"]
        assert answer["kvferry_warning"].isprintable()
        assert len(answer["kvferry_warning"]) < 200
    assert engine.counters["bad_parameters"] == len(mistakes)
    assert "there is no parameter 'kvferry_stor'; did you mean kvferry_store?" in vllm_log.text
    assert vllm_log.text.count("not storing request") < len(mistakes)


def test_a_parameter_outside_kv_transfer_params_is_a_mistake(vllm, coordinator):
    """That is where `vllm_xargs` and `extra_args` put it."""
    result = vllm().generate(prompt(1, 100), sampling={"extra_args": {"kvferry_store": False}})
    assert "belongs inside kv_transfer_params" in result.params["kvferry_warning"]
    assert coordinator.status().blocks == 0


def test_other_connectors_parameters_are_left_alone(vllm, coordinator):
    assert stored_blocks(vllm(), coordinator, 1, {"remote_host": "prefill", "lmcache.tag": 1}) == (6, None)
