"""Aborts, failures, resets and sleep, each at a chosen moment. A pause holds transfers where the test wants them."""

import os
import signal
import time

import pytest
from driver import FULL, SLIDING, STATE, Vllm, prompt, stopped
from vllm.config import WeightTransferConfig
from vllm.v1.request import RequestStatus

from kvferry.device.copy_engine import CopyEngine
from support import at_rest, eventually

PROMPT = prompt(1, 100)


@pytest.fixture(params=[(FULL, FULL), (FULL, SLIDING, STATE)], ids=["dense", "hybrid"])
def warm(request, vllm):
    """An engine whose prompt is in the pool, and not on its device."""
    engine = vllm(request.param, tp=2)
    engine.generate(PROMPT)
    engine.forget()
    return engine


def begin_load(engine, coordinator):
    coordinator.pause()
    result = engine.add(PROMPT, new=5)
    engine.run(until=lambda: result.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    return result


def assert_recomputed(engine, result):
    engine.run()
    assert (result.request.status, result.hit) == (RequestStatus.FINISHED_LENGTH_CAPPED, 0)


def test_other_requests_run_while_one_loads(warm, coordinator):
    loading = begin_load(warm, coordinator)
    other = warm.add(prompt(2, 40), new=20)
    warm.run(until=other.request.is_finished)
    assert not loading.resumed_at
    coordinator.resume()
    warm.run()
    assert loading.hit == 96


def test_a_stalled_coordinator_never_holds_up_a_step(warm, coordinator):
    with stopped(coordinator):
        result, slowest = warm.add(PROMPT), 0
        while not result.request.is_finished():
            began = time.monotonic()
            warm.step()
            slowest = max(slowest, time.monotonic() - began)
    assert slowest < 1
    assert_recomputed(warm, result)
    assert warm.figures["lookup_timeouts"] == 1


def test_an_abort_during_a_lookup_leaves_nothing(warm, coordinator):
    with stopped(coordinator):
        result = warm.add(PROMPT)
        warm.step()
        warm.abort(result)
        warm.run()
    assert warm.generate(PROMPT).hit == 96
    assert at_rest(coordinator.status())


def test_an_abort_during_a_load_keeps_the_blocks_until_the_load_has_ended(warm, coordinator):
    idle = warm.free_blocks
    result = begin_load(warm, coordinator)
    with stopped(coordinator):
        warm.abort(result)
        for _ in range(5):
            warm.step()
        assert warm.free_blocks < idle
    warm.run()
    coordinator.resume()
    assert warm.generate(PROMPT).hit == 96
    assert at_rest(coordinator.status())


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_an_abort_after_any_number_of_steps_leaves_only_right_entries(vllm, coordinator, overlap):
    engine = vllm((FULL, SLIDING, STATE), budget=32, overlap=overlap)
    for steps in range(12):
        engine.generate(prompt(steps, 40))
        engine.forget()
        result = engine.add(prompt(steps, 120), new=20)
        for _ in range(steps):
            engine.step()
        engine.abort(result)
        engine.run()
        engine.forget()
        assert engine.generate(prompt(steps, 150)).hit >= 32
    assert at_rest(coordinator.status())


def test_blocks_are_not_reused_before_they_are_stored(vllm, coordinator):
    engine = vllm(blocks=24)
    coordinator.pause()
    first = engine.add(prompt(1, 200))
    engine.run(until=first.request.is_finished)
    second = engine.add(prompt(2, 300))
    for _ in range(5):
        engine.step()
    assert not second.resumed_at
    coordinator.resume()
    engine.run()
    engine.forget()
    assert engine.generate(prompt(1, 200)).hit == 192


def test_entries_that_vanish_after_the_lookup_are_recomputed_and_stored_again(warm, coordinator):
    result = begin_load(warm, coordinator)
    coordinator.clear()
    coordinator.resume()
    assert_recomputed(warm, result)
    assert warm.figures["failed_loads"] == 1
    warm.forget()
    assert warm.generate(PROMPT).hit == 96


def test_a_copy_that_fails_on_one_rank_is_recomputed(warm, monkeypatch):
    submit, failures = CopyEngine.submit, [True]

    def fail_once(ferry, task, blocks, pages, to_host):
        wrong = not to_host and failures and failures.pop()
        submit(ferry, task, b"\xff" * len(blocks) if wrong else blocks, pages, to_host)

    monkeypatch.setattr(CopyEngine, "submit", fail_once)
    assert_recomputed(warm, warm.add(PROMPT))
    assert warm.figures["failed_loads"] == 1


def test_a_failed_load_that_needs_more_blocks_to_recompute_lets_those_behind_it_run(vllm, coordinator):
    engine = vllm((FULL, SLIDING, SLIDING), blocks=48, budget=64)
    prompts = prompt(1, 142), prompt(2, 152), prompt(3, 57)
    for tokens in prompts:
        engine.generate(tokens)
    engine.forget()
    coordinator.pause()
    failing, *others = results = [engine.add(tokens) for tokens in prompts]
    engine.run(until=lambda: all(one.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS for one in results))
    for future in engine.connector._planner._loads[failing.request.request_id].wanted:
        future.cancel()
    engine.run(until=lambda: engine.figures["failed_loads"])
    coordinator.resume()
    assert_recomputed(engine, failing)
    assert [other.hit for other in others] == [144, 48]


def test_the_coordinators_death_fails_no_request_and_its_successor_is_used(warm, coordinator):
    loading, storing = begin_load(warm, coordinator), warm.add(prompt(2, 100), new=40)
    warm.run(until=lambda: storing.request.num_output_tokens > 2)
    os.kill(coordinator.pid, signal.SIGKILL)
    assert_recomputed(warm, loading)
    assert storing.request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert warm.figures["short_stores"]
    coordinator.start()

    def hits():
        warm.forget()
        return warm.generate(PROMPT).hit == 96

    eventually(hits)


def test_a_load_of_wrong_bytes_is_noticed_by_these_tests(warm, monkeypatch):
    submit = CopyEngine.submit
    monkeypatch.setattr(
        CopyEngine, "submit", lambda ferry, task, blocks, pages, to_host: submit(ferry, task, b"", b"", False)
    )
    with pytest.raises(AssertionError, match="wrong KV"):
        warm.generate(PROMPT)


def test_a_reset_right_after_a_request_succeeds_without_another_step(vllm):
    engine = vllm()
    result = engine.add(PROMPT)
    engine.run(until=result.request.is_finished)
    engine.forget()
    assert engine.generate(PROMPT).hit == 96


def test_after_a_reset_old_and_new_weights_never_meet(vllm, coordinator):
    updated, other = vllm(), vllm()
    updated.generate(PROMPT)
    assert updated.scheduler.reset_prefix_cache(reset_connector=True)
    assert coordinator.status().blocks == 0
    updated.weights = "updated in place"
    assert [engine.generate(PROMPT).hit for engine in (updated, other)] == [0, 0]
    for engine in updated, other:
        engine.forget()
        assert engine.generate(PROMPT).hit == 96


def test_on_a_server_that_takes_weight_updates_every_reset_counts(vllm):
    engine = vllm(adjust=lambda config: setattr(config, "weight_transfer_config", WeightTransferConfig()))
    engine.generate(PROMPT)
    engine.weights = "updated in place"
    assert engine.scheduler.reset_prefix_cache()
    assert engine.generate(PROMPT).hit == 0


def test_a_reset_voids_the_stores_of_running_requests(vllm, coordinator):
    engine = vllm()
    result = engine.add(PROMPT, new=40)
    engine.run(until=lambda: result.request.num_output_tokens > 12)
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    engine.weights, result.history = "updated in place", []
    engine.run()
    assert result.resumed_at == [0, 0]
    engine.forget()
    assert engine.generate(result.tokens).hit == 128


def test_a_reset_that_cannot_reach_the_coordinator_still_hides_old_entries(warm, coordinator, folder):
    socket = folder / coordinator.address
    socket.rename(folder / "elsewhere")
    assert warm.scheduler.reset_prefix_cache(reset_connector=True)
    (folder / "elsewhere").rename(socket)
    assert coordinator.status().blocks
    warm.weights = "updated in place"
    assert warm.generate(PROMPT).hit == 0


@pytest.mark.parametrize(("reset_connector", "hit"), [(True, 0), (False, 96)])
def test_an_engine_that_wakes_from_sleep_uses_the_cache(warm, reset_connector, hit):
    assert warm.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=reset_connector)
    for worker in warm.workers:
        worker.unregister_kv_caches()
    warm.forget()
    for worker in warm.workers:
        worker.restore_kv_caches()
    warm.greet()
    assert warm.generate(PROMPT).hit == hit
    warm.forget()
    assert warm.generate(PROMPT).hit == 96


def test_a_pool_too_small_for_the_prompt_keeps_its_beginning(start, stack, checkpoint):
    start({"host.size": 4 * 2 * FULL.spec.page_size_bytes})
    engine = Vllm(stack, checkpoint)
    engine.generate(PROMPT)
    engine.forget()
    assert engine.generate(PROMPT).hit == 64
