"""Requests that arrive together with one cached prefix."""

import pytest
from driver import carrying, prompt
from layers import BLOCK, FULL, SLIDING, STATE
from vllm.v1.request import RequestStatus

SYSTEM = prompt(1, 256)
LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS


def warmed(vllm, *prompts, **options):
    engine = vllm(blocks=200, **options)
    for tokens in prompts:
        engine.generate(tokens)
    engine.forget()
    return engine


def begin_burst(engine, coordinator, count=4):
    """Returns the request that is loading, and those that wait for it."""
    coordinator.pause()
    results = [engine.add([*SYSTEM, number]) for number in range(count)]
    engine.run(until=lambda: any(one.request.status == LOADING for one in results))
    for _ in range(5):
        engine.step()
    (leader,) = [one for one in results if one.request.status == LOADING]
    return leader, [one for one in results if one is not leader]


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("layers", [(FULL, FULL), (FULL, SLIDING), (FULL, STATE)], ids=["dense", "sliding", "states"])
def test_a_burst_loads_its_prefix_once_and_shares_the_blocks(vllm, layers, overlap):
    engine = warmed(vllm, [*SYSTEM, 5], layers=layers, overlap=overlap)
    results = [engine.add([*SYSTEM, 900 + number], new=8) for number in range(8)]
    engine.run()
    assert ([one.hit for one in results], engine.counters["loads"]) == ([256] * 8, 1)
    first_blocks = {one.tables[0][0] for one in results}
    assert len(first_blocks) == 1


def test_samples_of_one_prompt_load_it_once(vllm):
    """vLLM turns a request with `n` above 1 into that many with the same prompt."""
    engine = warmed(vllm, SYSTEM)
    results = [engine.add(SYSTEM) for _ in range(4)]
    engine.run()
    assert ([one.hit for one in results], engine.counters["loads"]) == ([240] * 4, 1)


def test_each_request_loads_only_what_follows_the_common_part(vllm):
    prompts = [[*SYSTEM[:128], *prompt(number, 65)] for number in range(2, 6)]
    engine = warmed(vllm, *prompts)
    results = [engine.add(tokens) for tokens in prompts]
    engine.run()
    page_size = engine.connector._scheduler._groups[0].page_size
    assert [one.hit for one in results] == [192] * 4
    assert engine.counters["loaded_bytes"] == (128 + 4 * 64) // BLOCK * page_size


@pytest.mark.parametrize("case", ["one block in common", "another salt", "no prefix caching"])
def test_a_request_does_not_wait_for_a_load_that_would_hardly_help_it(vllm, coordinator, case):
    tokens = [*SYSTEM[:BLOCK], *prompt(2, 100)] if case == "one block in common" else SYSTEM
    details = {"cache_salt": "other"} if case == "another salt" else {}
    engine = warmed(vllm, SYSTEM, enable_prefix_caching=case != "no prefix caching")
    engine.generate(tokens, **details)
    engine.forget()
    engine.counters.clear()
    begin_burst(engine, coordinator, 1)
    other = engine.add(tokens, **details)
    engine.run(until=lambda: other.request.status == LOADING)
    coordinator.resume()
    engine.run()
    assert engine.counters["loads"] == 2


def test_when_the_load_is_aborted_the_others_load_for_themselves(vllm, coordinator):
    engine = warmed(vllm, [*SYSTEM, 5])
    leader, others = begin_burst(engine, coordinator)
    engine.abort(leader)
    engine.abort(others.pop())
    engine.run(until=lambda: all(one.request.status == LOADING for one in others))
    coordinator.resume()
    engine.run()
    assert [one.hit for one in others] == [256, 256]


def test_when_the_load_fails_the_prefix_is_computed(vllm, coordinator):
    engine = warmed(vllm, [*SYSTEM, 5])
    leader, others = begin_burst(engine, coordinator)
    coordinator.clear()
    coordinator.resume()
    engine.run()
    assert {one.request.status for one in (leader, *others)} == {RequestStatus.FINISHED_LENGTH_CAPPED}
    assert (engine.counters["loads"], engine.counters["failed_loads"]) == (0, 1)


def test_handoffs_with_a_common_prefix_all_arrive(vllm):
    prefill, decode = vllm(), vllm()
    prompts = [[*SYSTEM[:192], *prompt(number, 21)] for number in range(2, 5)]
    handles = [prefill.generate(tokens, **carrying({"do_remote_decode": True})).params for tokens in prompts]
    results = [decode.add(tokens, **carrying(handle)) for tokens, handle in zip(prompts, handles, strict=True)]
    decode.run()
    assert ([one.hit for one in results], decode.counters["received_handoffs"]) == ([212] * 3, 3)
    assert len({one.tables[0][0] for one in results}) == 1
