"""Servers share entries when they have the same weights, and never otherwise, however the weights got there."""

import os
import shutil
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from driver import KVFERRY, Vllm, carrying, hits, image, prompt, setting, write_checkpoint
from layers import FULL, STATE
from ranks import Model, Worker
from vllm.config import DeviceConfig, KVTransferConfig
from vllm.engine.arg_utils import EngineArgs

import kvferry
from kvferry.engines.common.weights import WeightTracker
from kvferry.engines.common.weights.file_hashes import OpenFile
from kvferry.engines.vllm.startup import model_aliases

PROMPT, OTHER = prompt(1, 100), prompt(2, 100)
each_scheduler = pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])


@pytest.fixture
def serve(coordinator, stack):
    return partial(Vllm, stack)


def rewrite(folder, weights):
    """Replace the weights, keeping the file's size and modification time."""
    file = folder / "model.safetensors"
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        file.write_text(weights)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_one_value(engine, by=1):
    """No sample looks at this one, and it is on one rank only."""
    engine.workers[-1].model.weight.data[1] += by


def hand_over(producer, consumer, tokens):
    params = producer.generate(tokens, **carrying({"do_remote_decode": True})).params
    return consumer.generate(tokens, **carrying(params)).hit


# Files


@pytest.mark.parametrize("extra", [{}, {"weights_version": "1"}], ids=["by default", "with a version"])
def test_copies_share_wherever_they_are(serve, coordinator, folder, extra):
    model = write_checkpoint(folder / "model")
    assert serve(model, extra=extra).generate(PROMPT).hit == 0
    copy = shutil.copytree(model, folder / "elsewhere" / "copy")
    (folder / "link").symlink_to(copy)
    (model / "model.safetensors").chmod(0o400)
    places = model, f"{model}/", copy, folder / "link"
    assert [serve(place, extra=extra).generate(PROMPT).hit for place in places] == [96] * 4
    assert len({replica.model for replica in coordinator.status().replicas}) == 1


def test_fine_tunes_share_neither_entries_nor_a_name_even_under_one_version(serve, coordinator, folder):
    engines = [serve(write_checkpoint(folder / name, name), extra={"weights_version": "1"}) for name in ("one", "two")]
    assert [engine.generate(PROMPT).hit for engine in engines] == [0, 0]
    assert len({replica.model for replica in coordinator.status().replicas}) == 2


def test_versions_keep_the_same_weights_apart(vllm):
    assert [vllm(extra={"weights_version": name}).generate(PROMPT).hit for name in ("1", "2", 1)] == [0, 0, 96]


def test_two_checkpoints_under_one_path_share_nothing(serve, folder):
    path = write_checkpoint(folder / "model", "one")
    assert serve(path).generate(PROMPT).hit == 0
    rewrite(path, "two")
    assert [serve(path).generate(PROMPT).hit for _ in range(2)] == [0, 96]


@pytest.mark.parametrize("how", ["rewrite", "link", "rename"])
def test_weights_that_are_replaced_while_a_server_starts_are_not_taken_for_the_new_ones(serve, folder, how):
    old, new, current = (
        write_checkpoint(folder / "v1", "one"),
        write_checkpoint(folder / "v2", "two"),
        folder / "current",
    )
    put = current.symlink_to if how == "link" else lambda release: release.rename(current)
    put(old)

    def roll_out():
        if how == "rewrite":
            return rewrite(current, "two")
        current.rename(folder / "previous")
        return put(new)

    assert hits(serve(current, after_load=roll_out), PROMPT, {}, {}) == [0, 96]
    assert serve(current).generate(PROMPT).hit == 0


def test_other_activity_in_the_folders_while_a_server_starts_costs_no_hit(serve, folder):
    model = write_checkpoint(folder / "model")
    serve(model).generate(PROMPT)

    def work_nearby():
        for place in model, folder:
            (place / "server.log").touch()
        (model / "model.safetensors").chmod(0o400)

    def check_again(config):
        """The engine's process does this, which gives the config a new id."""
        config.scheduler_config.disable_hybrid_kv_cache_manager = None  # without a device, the check refuses False
        config.__post_init__()
        config.scheduler_config.disable_hybrid_kv_cache_manager = False

    assert serve(model, adjust=check_again, after_load=work_nearby).generate(PROMPT).hit == 96


def test_weights_from_no_file_are_shared_by_their_values(serve, folder):
    def engine(weights):
        return serve(write_checkpoint(folder / weights, weights), adjust=setting("load_config.load_format", "dummy"))

    assert [engine(weights).generate(PROMPT).hit for weights in ("one", "two", "one")] == [0, 0, 96]


def test_a_server_runs_and_caches_while_its_files_are_being_hashed_and_shares_afterwards(vllm, monkeypatch):
    vllm().generate(PROMPT)
    allowed, sha256 = threading.Event(), OpenFile.sha256
    monkeypatch.setattr(OpenFile, "sha256", lambda *args, **kwargs: allowed.wait() and sha256(*args, **kwargs))
    engine = vllm(wait_for_hashes=False)
    assert hits(engine, OTHER, {}, {}) == [0, 96]
    allowed.set()
    engine.wait_for_hashes()
    assert engine.generate(PROMPT).hit == 96
    assert not engine.counters["weight_changes"]


def test_the_first_request_waits_for_the_hash_of_small_files(vllm):
    vllm().generate(PROMPT)
    assert vllm(wait_for_hashes=False).generate(PROMPT).hit == 96


def test_a_draft_model_counts_by_its_contents(vllm, folder):
    def engine(place, weights):
        draft = write_checkpoint(folder / place, weights)
        return vllm(speculation={"method": "draft_model", "model": str(draft), "num_speculative_tokens": 1})

    engines = vllm(), engine("a", "one"), engine("b", "two"), engine("c", "one")
    assert [one.generate(PROMPT).hit for one in engines] == [0, 0, 0, 96]
    engines[1].workers[0].draft.write("updated")
    engines[1].forget()
    assert engines[1].generate(PROMPT).hit == 0


# Names


def test_a_model_can_be_cleared_by_its_path_or_its_served_name(vllm, coordinator, checkpoint):
    engine = vllm(adjust=setting("model_config.served_model_name", "chat"))
    for name in "chat", str(checkpoint):
        assert hits(engine, PROMPT, {}, {}) == [0, 96]
        coordinator.clear(name)


def test_every_served_name_and_the_hub_id_are_aliases(folder, monkeypatch):
    snapshots = folder / "models--some-org--some-model" / "snapshots"
    snapshots.mkdir(parents=True)
    model = str(write_checkpoint(snapshots / ("a" * 40)))
    arguments = EngineArgs(
        model,
        served_model_name=["chat", "chat-v2"],
        skip_tokenizer_init=True,
        kv_transfer_config=KVTransferConfig(**KVFERRY),
    )
    monkeypatch.setattr("vllm.engine.arg_utils.DeviceConfig", lambda **_: DeviceConfig("cpu"))
    config = arguments.create_engine_config()
    assert model_aliases(config) == ("chat", "chat-v2", model, "some-org/some-model")


# Updates in memory


@each_scheduler
@pytest.mark.parametrize("layers", [(FULL, FULL), (FULL, STATE)], ids=["dense", "hybrid"])
@pytest.mark.parametrize("order", ["update, reset", "reset, update"])
def test_after_an_update_old_and_new_weights_never_meet_and_both_are_cached(vllm, layers, overlap, order):
    updated, other = vllm(layers, tp=2, overlap=overlap), vllm(layers, tp=2)
    updated.generate(PROMPT)
    for action in order.split(", "):
        updated.forget() if action == "reset" else updated.update_weights("new")
    assert hits(updated, PROMPT, {}, {}) == [0, 96]
    assert hits(updated, OTHER, {}, {}) == [0, 96]
    assert [other.generate(tokens).hit for tokens in (PROMPT, OTHER)] == [96, 0]
    assert updated.counters["weight_changes"] == 1


@each_scheduler
def test_an_update_with_no_reset_is_seen_when_the_engine_leaves_idle(vllm, overlap):
    updated, other = vllm(enable_prefix_caching=False, overlap=overlap), vllm()
    updated.generate(PROMPT)
    updated.update_weights("new")
    assert [updated.generate(PROMPT).hit for _ in range(2)] == [0, 96]
    updated.update_weights("newer")
    assert [updated.generate(OTHER).hit for _ in range(2)] == [0, 96]
    assert other.generate(OTHER).hit == 0


@pytest.mark.parametrize("event", ["reset", "sleep", "pause", "reload", "apply_model", "worker extension"])
def test_a_change_to_one_value_is_seen_after(vllm, event):
    engine = vllm(tp=2, enable_prefix_caching=False)
    engine.generate(PROMPT)
    if event == "reset":
        change_one_value(engine)
        engine.forget()
    elif event == "sleep":
        engine.core.sleep()
        engine.core.wake_up(["weights"])
        change_one_value(engine)
        engine.core.wake_up(["kv_cache"])
    elif event == "pause":
        engine.core.pause_scheduler()
        change_one_value(engine)
        engine.core.resume_scheduler()
    elif event == "reload":
        engine.core.collective_rpc("reload_weights")
        change_one_value(engine)
    elif event == "worker extension":
        for worker in engine.workers:
            worker.train = lambda: change_one_value(engine)
        engine.core.collective_rpc("train")
    else:
        engine.workers[-1].apply_model(lambda _: change_one_value(engine))
    assert [engine.generate(PROMPT).hit for _ in range(2)] == [0, 96]


def test_servers_with_the_same_update_share_again_and_so_does_one_that_undoes_it(vllm):
    one, two = vllm(), vllm()
    one.generate(OTHER)
    for engine in one, two:
        engine.update_weights("new")
        engine.forget()
    assert hand_over(one, two, PROMPT) == 99
    two.update_weights("one")
    two.forget()
    assert [two.generate(tokens).hit for tokens in (PROMPT, OTHER)] == [0, 96]


@each_scheduler
@pytest.mark.parametrize("sample_seconds", [0, 1000], ids=["cheap samples", "costly samples"])
def test_an_update_under_running_requests_stores_no_mixture(vllm, monkeypatch, overlap, sample_seconds):
    monkeypatch.setattr("kvferry.engines.vllm.weights.WeightWatcher.sample_seconds", sample_seconds)
    busy, old, new = vllm(overlap=overlap, budget=32), vllm(), vllm()
    new.update_weights("new")
    busy.checks_kv = False
    running = busy.add(PROMPT, new=100)
    busy.run(until=lambda: running.request.num_output_tokens > 20)
    busy.update_weights("new")
    later = busy.add(OTHER)
    busy.run()
    assert old.generate(running.tokens).hit <= 112
    assert old.generate(later.tokens).hit == new.generate(running.tokens).hit == 0
    new.generate(later.tokens)


@pytest.mark.parametrize("layers", [(FULL, FULL), (FULL, STATE)], ids=["dense", "hybrid"])
def test_old_blocks_in_vllms_own_cache_are_not_stored_as_new(vllm, vllm_log, layers):
    updated, fresh = vllm(layers), vllm(layers)
    updated.generate(PROMPT)
    for engine in updated, fresh:
        engine.update_weights("new")
    updated.checks_kv = False
    assert updated.generate(prompt(1, 200)).hit == 96
    assert "prefix cache was last reset" in vllm_log.text
    assert fresh.generate(prompt(1, 200)).hit == 0


@pytest.mark.parametrize("order", ["update, reset", "reset, update"])
def test_kv_from_the_old_weights_embeddings_of_an_image_is_not_stored_as_new(vllm, vllm_log, order):
    """vLLM keeps an encoder's outputs in a cache of their own, which a reset of its prefix cache leaves alone."""
    engine, picture = vllm(), image("cat", 20, 30)
    assert hits(engine, PROMPT, picture, picture) == [0, 96]
    engine.update_weights("new")
    engine.forget()
    assert hits(engine, PROMPT, picture, picture) == [0, 0]
    assert "encoder cache" in vllm_log.text
    assert hits(engine, OTHER, {}, {}) == [0, 96]
    for action in order.split(", "):
        engine.core.reset_encoder_cache() if action == "reset" else engine.update_weights("newer")
    assert hits(engine, PROMPT, picture, picture) == [0, 96]


def test_a_reset_of_running_requests_recomputes_them_with_the_new_weights(vllm):
    engine = vllm()
    result = engine.add(PROMPT, new=40)
    engine.run(until=lambda: result.request.num_output_tokens > 12)
    engine.update_weights("new")
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    engine.run()
    assert result.resumed_at == [0, 0]
    engine.forget()
    assert engine.generate(result.tokens).hit == 128


# Weights that a worker cannot watch

HIDING = {
    "experts that move": setting("parallel_config.enable_eplb", True),
    "offloaded layers": setting("offload_config.prefetch.offload_group_size", 2),
    "other replicas' experts": setting("parallel_config.data_parallel_size", 2),
}
each_way_of_hiding = pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)


def add_experts(monkeypatch, count):
    build = Model.__init__

    def build_with_experts(model, folder):
        build(model, folder)
        experts = torch.nn.ParameterDict({"weight": torch.arange(float(count))})
        model.blocks = torch.nn.ModuleList([torch.nn.ModuleDict({"experts": experts})])

    monkeypatch.setattr(Model, "__init__", build_with_experts)


@pytest.mark.parametrize("hiding", ["experts that move", "offloaded layers"])
def test_weights_that_vllm_moves_about_are_no_change(vllm, monkeypatch, hiding):
    add_experts(monkeypatch, 8)
    engine = vllm(adjust=HIDING[hiding])
    engine.generate(PROMPT)
    engine.workers[0].model.blocks[0].experts.weight.data += 1
    engine.forget()
    engine.core.collective_rpc("get_model_inspection")
    engine.core.sleep()
    engine.core.wake_up()
    assert [one.generate(PROMPT).hit for one in (engine, vllm())] == [96, 96]


@each_way_of_hiding
def test_servers_with_hidden_weights_do_not_share_by_the_rest_of_their_memory(vllm, monkeypatch, hide):
    """Two fine-tunes may differ in their experts alone."""

    def from_no_file(config):
        hide(config)
        config.load_config.load_format = "dummy"

    add_experts(monkeypatch, 8)
    assert [hits(vllm(adjust=from_no_file), PROMPT, {}, {}) for _ in range(2)] == [[0, 96]] * 2


@each_way_of_hiding
@pytest.mark.parametrize("method", ["reload_weights", "a trainer's own"])
def test_a_call_that_may_write_hidden_weights_counts_as_a_change(vllm, monkeypatch, hide, method):
    add_experts(monkeypatch, 8)
    engine, other = vllm(adjust=hide), vllm()
    engine.generate(PROMPT)
    engine.core.collective_rpc(method)
    engine.forget()
    assert hits(engine, PROMPT, {}, {}) + hits(engine, OTHER, {}) == [0, 96, 0]
    assert other.generate(OTHER).hit == 0


def test_only_a_reload_counts_as_a_change_to_packed_weights(vllm, monkeypatch):
    add_experts(monkeypatch, 0)
    engine = vllm()
    hits(engine, PROMPT, {})
    engine.core.collective_rpc("a trainer's own")
    assert hits(engine, PROMPT, {}) == [96]
    engine.core.collective_rpc("reload_weights")
    assert hits(engine, PROMPT, {}, {}) == [0, 96]


def test_a_replica_that_gets_its_weights_from_its_peers_is_not_known_by_its_files(vllm, monkeypatch):
    vllm().generate(PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr("kvferry.engines.vllm.weights.envs", SimpleNamespace(VLLM_ELASTIC_EP_SCALE_UP_LAUNCH=True))
        added = vllm()
    assert hits(added, PROMPT, {}, {}) == [0, 96]


@each_scheduler
@pytest.mark.parametrize("weights", ["one", "new"])
def test_while_the_weights_cannot_be_read_the_engine_serves_uncached(vllm, monkeypatch, vllm_log, overlap, weights):
    def out_of_memory(_):
        raise torch.OutOfMemoryError("no room for 64 MiB")

    engine = vllm(overlap=overlap, enable_prefix_caching=False)
    engine.generate(PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr("kvferry.engines.common.weights.tracker.fingerprint", out_of_memory)
        engine.update_weights("new")
        assert [engine.generate(tokens).hit for tokens in (PROMPT, PROMPT, OTHER)] == [0, 0, 0]
    assert len({record for record in vllm_log.records if "no room for 64 MiB" in record.getMessage()}) == 1
    engine.update_weights(weights)
    engine.generate([1])  # its check is the first to succeed
    assert [engine.generate(tokens).hit for tokens in (PROMPT, OTHER, OTHER)] == [96 if weights == "one" else 0, 0, 96]


# Resets and sleep with the same weights


@pytest.mark.parametrize("event", ["reset", "sleep", "pause", "reload"])
def test_with_the_same_weights_hits_and_handoffs_outlast(vllm, coordinator, event):
    engine, other = vllm(tp=2), vllm(tp=2)
    other.generate(PROMPT)
    if event == "sleep":
        engine.core.sleep()
        engine.core.wake_up()
    elif event == "pause":
        engine.core.pause_scheduler()
        engine.core.resume_scheduler()
    elif event == "reload":
        engine.core.collective_rpc("reload_weights")
    engine.forget()
    other.forget()
    assert [one.generate(PROMPT).hit for one in (engine, other)] == [96, 96]
    assert [hand_over(engine, other, OTHER), hand_over(other, engine, prompt(3, 100))] == [99, 99]


def test_sleeping_weights_are_not_read(vllm):
    engine = vllm()
    engine.generate(PROMPT)
    engine.core.sleep()
    engine.forget()
    engine.abort(engine.add(OTHER))
    engine.run()
    engine.core.wake_up()
    assert engine.generate(PROMPT).hit == 96


def test_an_engine_whose_sleep_has_failed_goes_on_storing(vllm, monkeypatch):
    def refuse(*_, **__):
        raise ValueError("No parameter matches sleep retention")

    monkeypatch.setattr(Worker, "sleep", refuse)
    engine = vllm()
    with pytest.raises(ValueError, match="retention"):
        engine.core.sleep(2)
    engine.core.wake_up()
    assert hits(engine, PROMPT, {}, {}) == [0, 96]


def test_an_explicit_reset_clears_the_models_entries_and_the_servers_go_on_sharing(serve, vllm, coordinator, folder):
    engine, other, unrelated = vllm(), vllm(), serve(write_checkpoint(folder / "unrelated", "two"))
    for one in other, unrelated:
        hits(one, PROMPT, {})
    assert engine.core.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    assert [one.generate(PROMPT).hit for one in (engine, other, unrelated)] == [0, 96, 96]
    assert hand_over(engine, other, OTHER) == 99


def test_an_explicit_reset_that_cannot_clear_says_so(vllm, monkeypatch, vllm_log):
    def refuse(*_):
        raise kvferry.Unavailable("the disk is away")

    engine = vllm()
    monkeypatch.setattr(kvferry.Admin, "clear", refuse)
    assert not engine.core.reset_prefix_cache(reset_connector=True)
    assert "the disk is away" in vllm_log.text


# Cost


def test_a_busy_engine_samples_only_as_often_as_it_can_afford_and_still_stores_everything(vllm, monkeypatch):
    monkeypatch.setattr("kvferry.engines.vllm.weights.WeightWatcher.sample_seconds", 1000)
    samples, check_sample = [], WeightTracker.check_sample
    monkeypatch.setattr(WeightTracker, "check_sample", lambda tracker: samples.append(check_sample(tracker)))
    engine = vllm()
    result = engine.generate(PROMPT, new=200)
    assert len(samples) == 2  # on leaving idle, and on going back to it
    assert vllm().generate(result.tokens).hit == 288
