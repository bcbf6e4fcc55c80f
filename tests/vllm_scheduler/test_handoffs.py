"""A prefill server and a decode server, with the requests that vLLM's disaggregation proxy sends them."""

import json
import os
import signal
import time

import pytest
from driver import Vllm, carrying, image, prompt, stopped, write_adapter
from layers import BLOCK, FULL, KEEPS_LAST_STATE, MODELS, PAGE, SLIDING, STATE
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from kvferry.device.copy_engine import CopyEngine
from support import at_rest, eventually

PROMPT = prompt(1, 100)


PREFILL = carrying({"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None})


@pytest.fixture
def pair(stack, checkpoint):
    return lambda **model: [Vllm(stack, checkpoint, role=role, **model) for role in ("kv_producer", "kv_consumer")]


def hand_on(producer, tokens=PROMPT, **details):
    return carrying(producer.generate(tokens, **PREFILL, **details).params)


def rewritten(handoff, **fields):
    params = handoff["sampling"]["extra_args"]["kv_transfer_params"]
    return carrying(params | {"kvferry_handoff": json.dumps(handle_of(handoff) | fields)})


def handle_of(handoff):
    return json.loads(handoff["sampling"]["extra_args"]["kv_transfer_params"]["kvferry_handoff"])


def outcomes(coordinator):
    """How the handoffs ended, once they all have."""
    eventually(lambda: at_rest(coordinator.status()))
    counters = coordinator.status().counters
    return {name.removeprefix("handoffs: "): count for name, count in counters.items() if name.startswith("handoffs: ")}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_the_decode_server_computes_only_the_last_token(coordinator, pair, model, overlap):
    producer, consumer = pair(**model, budget=48, overlap=overlap)
    lengths = 135, 8 * BLOCK, 8 * BLOCK + 1, 20
    for length in lengths:  # at the first, a sliding window leaves a block behind with the last token
        handoff = hand_on(producer, prompt(length, length))
        assert coordinator.status().pins
        result = consumer.generate(prompt(length, length), new=20, **handoff)
        from_a_state = STATE in model.get("layers", ())
        assert result.hit == ((length - 1) // BLOCK * BLOCK if from_a_state else length - 1)
        assert set(outcomes(coordinator)) == {"delivered"}
    assert producer.counters["sent_handoffs"] == consumer.counters["received_handoffs"] == len(lengths)
    producer.forget()
    if KEEPS_LAST_STATE or not from_a_state:
        assert producer.generate(result.tokens).hit == 32  # the partial block was stored again when it was full


def test_a_handoff_adds_to_what_either_device_has(coordinator, pair):
    producer, consumer = pair(layers=(FULL, SLIDING))
    for tokens in prompt(1, 5), prompt(1, 70), PROMPT, PROMPT, prompt(1, 97):
        assert consumer.generate(tokens, **hand_on(producer, tokens)).hit == len(tokens) - 1
    assert outcomes(coordinator) == {"delivered": 10}


def test_a_prefill_that_generates_on_hands_over_its_prompt(coordinator, pair):
    producer, consumer = pair(layers=(FULL, SLIDING))
    assert consumer.generate(PROMPT, **hand_on(producer, new=60)).hit == 99


def test_a_handoff_outlasts_traffic_that_churns_the_pool(start, pair):
    coordinator = start({"host.size": 20 * 2 * PAGE})
    producer, consumer = pair()
    handoff = hand_on(producer)
    for number in range(2, 8):
        for _ in range(3):
            producer.generate(prompt(number, 200))
            producer.forget()
    assert consumer.generate(PROMPT, **handoff).hit == 99
    assert outcomes(coordinator) == {"delivered": 1}


def test_a_decode_server_waits_for_blocks_that_are_on_their_way_and_runs_others(coordinator, pair):
    producer, consumer = pair()
    coordinator.pause()
    prefill = producer.add(PROMPT, **PREFILL)
    producer.run(until=prefill.request.is_finished)
    decode, other = consumer.add(PROMPT, **carrying(prefill.params)), consumer.add(prompt(2, 10), new=5)
    consumer.run(until=other.request.is_finished)
    assert not decode.resumed_at
    coordinator.resume()
    producer.run()
    consumer.run()
    assert decode.hit == 99


def test_a_handle_gives_nothing_to_another_request_even_if_it_is_forged(coordinator, pair, folder):
    producer, consumer = pair(lora=True)
    adapter = LoRARequest("tuned", 1, str(write_adapter(folder / "adapter", "tuned")))
    short = prompt(1, 10)
    for first, tokens, details, shared in [
        (PROMPT, prompt(2, 100), {}, 0),
        (PROMPT, [*PROMPT[:97], 7, 7, 7], {}, 96),
        (PROMPT, PROMPT, image("cat", 97, 2), 96),
        (PROMPT, PROMPT, {"cache_salt": "other"}, 0),
        (short, short, {"cache_salt": "other"}, 0),
        (short, short, {"lora_request": adapter}, 0),
    ]:
        fingerprint = handle_of(hand_on(producer, tokens, **details))["fingerprint"]
        for forged in {}, {"fingerprint": fingerprint, "sent": 0}:
            coordinator.clear()
            consumer.forget()
            assert consumer.generate(tokens, **details, **rewritten(hand_on(producer, first), **forged)).hit <= shared
            eventually(lambda: at_rest(coordinator.status()))
    assert (consumer.counters["received_handoffs"], consumer.counters["missed_handoffs"]) == (0, 12)


def test_salts_adapters_and_media_are_handed_over(coordinator, folder, pair):
    adapter = LoRARequest("tuned", 1, str(write_adapter(folder / "adapter", "tuned")))
    producer, consumer = pair(lora=True)
    details = {"cache_salt": "one", "lora_request": adapter, **image("cat", 90, 8)}
    assert consumer.generate(PROMPT, **details, **hand_on(producer, **details)).hit == 99


def test_a_server_with_other_settings_recomputes_and_releases_the_handoff(coordinator, vllm):
    assert vllm(tp=2).generate(PROMPT, **hand_on(vllm((FULL, SLIDING)))).hit == 0
    assert outcomes(coordinator) == {"aborted": 2}


def test_a_malformed_handle_is_recomputed(vllm):
    consumer = vllm(role="kv_consumer")
    handles = None, 7, [], {}, "", "{", "[]", "\ud800", "[" * 100_000, '{"fingerprint": "", "handoffs": [["x", -1]]}'
    for number, handle in enumerate(handles):
        params = {"do_remote_prefill": True, "remote_block_ids": [1], "kvferry_handoff": handle}
        assert consumer.generate(prompt(number, 50), **carrying(params)).hit == 0
    assert consumer.counters["missed_handoffs"] == len(handles)


def test_a_handle_from_version_0_1_is_a_plain_miss(vllm):
    fields = {"fingerprint": "5e" * 32, "handoffs": [["0f" * 16, 7]], "sent": time.monotonic()}
    consumer = vllm(role="kv_consumer")
    result = consumer.add(PROMPT, **carrying({"do_remote_prefill": True, "kvferry_handoff": json.dumps(fields)}))
    consumer.run(until=lambda: consumer.counters["missed_handoffs"])  # at once, with no wait for its blocks
    consumer.run()
    assert (result.hit, result.params) == (0, None)


def test_a_handle_with_wrong_counts_still_releases_the_handoff(coordinator, pair):
    producer, consumer = pair()
    for count in 0, 3, 1000:
        handoff = hand_on(producer)
        [(name, _)] = handle_of(handoff)["handoffs"]
        assert consumer.generate(PROMPT, **rewritten(handoff, handoffs=[(name, count)])).hit == 99
    assert outcomes(coordinator) == {"aborted": 3}


def test_a_used_handle_gets_what_is_still_cached(coordinator, pair):
    producer, consumer = pair()
    handoff = rewritten(hand_on(producer), sent=0)
    hits = []
    for then in lambda: None, coordinator.clear, lambda: None:
        hits.append(consumer.generate(PROMPT, **handoff).hit)
        assert outcomes(coordinator) == {"delivered": 1}
        consumer.forget()
        then()
    assert hits == [99, 99, 0]


def test_an_unclaimed_handoff_expires_and_its_request_is_recomputed(coordinator, pair, monkeypatch):
    producer, consumer = pair()
    producer.generate(PROMPT)
    monkeypatch.setattr("kvferry.engines.vllm.handoffs._TTL", 1.0)
    monkeypatch.setattr("kvferry.engines.vllm.handoffs._PUBLICATION_TIMEOUT", 1.5)
    handoff = hand_on(producer)
    assert outcomes(coordinator) == {"expired": 1}
    coordinator.clear()
    assert consumer.generate(PROMPT, **handoff).hit == 0


def test_with_the_gate_full_a_prefill_gets_no_handle_and_keeps_no_ticket(start, pair):
    coordinator = start({"handoff.capacity": 3})
    producer, consumer = pair(layers=(FULL, SLIDING))
    handoff = hand_on(producer)
    assert producer.generate(prompt(2, 100), **PREFILL).params is None
    assert (coordinator.status().handoffs, producer.counters["unsent_handoffs"]) == (2, 1)
    assert consumer.generate(prompt(2, 100)).hit == 96
    assert consumer.generate(PROMPT, **handoff).hit == 99


def test_a_prompt_larger_than_the_pool_is_finished_by_the_decode_server(start, pair, monkeypatch):
    monkeypatch.setattr("kvferry.engines.vllm.handoffs._PUBLICATION_TIMEOUT", 0.1)
    coordinator = start({"host.size": 4 * 2 * PAGE})
    producer, consumer = pair()
    assert consumer.generate(PROMPT, **hand_on(producer)).hit == 64
    assert outcomes(coordinator) == {"no room": 1}


def test_a_failed_load_is_recomputed_and_releases_the_handoff(coordinator, pair, monkeypatch):
    producer, consumer = pair()
    handoff, submit = hand_on(producer), CopyEngine.submit
    monkeypatch.setattr(
        CopyEngine, "submit", lambda engine, task, blocks, *rest: submit(engine, task, b"\xff" * len(blocks), *rest)
    )
    assert consumer.generate(PROMPT, **handoff).hit == 0
    assert outcomes(coordinator) == {"aborted": 1}


def test_without_a_coordinator_both_servers_compute(coordinator, pair):
    producer, consumer = pair()
    handoff = hand_on(producer)
    os.kill(coordinator.pid, signal.SIGKILL)
    assert consumer.generate(PROMPT, **handoff).hit == 0
    assert producer.generate(prompt(2, 100), **PREFILL).params is None


def test_a_stalled_coordinator_holds_up_no_step_of_a_prefill(coordinator, vllm, monkeypatch):
    monkeypatch.setattr("kvferry.engines.vllm.lookups._LOOKUP_TIMEOUT", 0.1)
    producer = vllm(role="kv_producer")
    with stopped(coordinator):
        began, result = time.monotonic(), producer.add(PROMPT, **PREFILL)
        producer.run(until=result.request.is_finished)
        assert time.monotonic() - began < 3
    assert (result.request.status, result.params) == (RequestStatus.FINISHED_LENGTH_CAPPED, None)
    producer.run()
    assert eventually(lambda: outcomes(coordinator)) == {"aborted": 1}


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_an_abort_on_either_side_after_any_number_of_steps_releases_the_handoff(coordinator, pair, overlap):
    producer, consumer = pair(layers=(FULL, SLIDING), budget=32, overlap=overlap)

    def abort_after(steps, engine, tokens, details):
        result = engine.add(tokens, new=20, **details)
        for _ in range(steps):
            engine.step()
        engine.abort(result)
        engine.run()
        eventually(lambda: at_rest(coordinator.status()))

    for steps in range(9):
        abort_after(steps, producer, prompt(steps, 100), PREFILL)
        abort_after(steps, consumer, prompt(steps, 100), hand_on(producer, prompt(steps, 100)))
    assert set(outcomes(coordinator)) <= {"aborted", "delivered"}


def test_a_preempted_prefill_is_handed_over(coordinator, pair):
    producer, consumer = pair(blocks=24)
    results = [producer.begin(prompt(number, 150), new=160, **PREFILL) for number in range(2)]
    producer.run()
    assert results[1].request.num_preemptions == 1
    assert consumer.generate(prompt(1, 150), **carrying(results[1].params)).hit == 149


def test_a_prefill_that_opts_out_of_storing_leaves_nothing(coordinator, vllm):
    private = carrying({"do_remote_decode": True, "kvferry_store": False})
    assert vllm().generate(PROMPT, **private).params is None
    assert (coordinator.status().blocks, outcomes(coordinator)) == (0, {})


def test_a_producers_loads_are_kept_off_blocks_that_a_step_in_flight_writes(vllm):
    assert vllm(role="kv_producer", overlap=True).scheduler.defer_block_free
