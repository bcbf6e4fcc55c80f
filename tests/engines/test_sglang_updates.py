"""The SGLang back end through weight updates, driven by SGLang's own weight updater.

A small scheduler stands in for SGLang's, so that a test can hold it busy, fail a draft model or write weights behind
its back. `tests/sglang_server` runs the real one.
"""

import queue
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

import kvferry
from engines.test_sglang import attach, hashes, indices, mha, server, store  # noqa: F401
from kvferry.engines.common.weights import RankWeights
from kvferry.engines.sglang import hooks, plugin
from kvferry.engines.sglang.ranks import RankReport, RankReports

weight_updater = hooks.SchedulerWeightUpdaterManager.__module__


def make_runner(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(100, 100)
    config = SimpleNamespace(hf_config=SimpleNamespace(architectures=["Tiny"], context_len=2048))
    config.quantization, config.get_num_kv_heads = None, lambda tp_size: 2
    updater = MagicMock(**{"load_rejection.return_value": None, "end_weight_update.return_value": None})
    updater.update_weights_from_disk.side_effect = lambda *_, **__: (model.weight.data.add_(1), (True, ""))[1]
    adapters = SimpleNamespace(loras={})
    return SimpleNamespace(
        model=model, model_config=config, kv_cache_dtype=torch.bfloat16, weight_updater=updater, lora_manager=adapters
    )


class Scheduler:
    def __init__(self):
        self.target, self.draft = make_runner(0), make_runner(1)
        self.tp_worker = SimpleNamespace(
            weight_update_runners=lambda: [("target", self.target)], load_lora_adapter=lambda request: None
        )
        self.draft_worker = SimpleNamespace(weight_update_runners=lambda: [("draft", self.draft)])
        self.tree_cache = SimpleNamespace(reset=lambda: None)
        self.pause_state, self.pp_group = SimpleNamespace(paused=False), SimpleNamespace(world_size=1)
        self.scheduler_startup_begin = time.perf_counter() + 10  # The checkpoint was written before this.
        self.is_initializing = self._sched_idled = True
        self.forward_ct = self.flushes = 0
        self.busy = False
        self.decode_offload_manager = None
        self.weight_updater = hooks.SchedulerWeightUpdaterManager(
            tp_worker=self.tp_worker,
            draft_worker=self.draft_worker,
            memory_saver_adapter=None,
            flush_cache=self.flush_cache,
            is_fully_idle=self.is_fully_idle,
            scheduler=self,
        )

    def is_fully_idle(self, ignore_waiting=False):
        return not self.busy

    def flush_cache(self, empty_cache=True):
        if not self.busy:
            self.flushes += 1
            self.tree_cache.reset()
        return not self.busy

    def process_input_requests(self, requests):
        pass

    def wait_for_launched_forward(self):
        pass

    def record_weight_version_change(self, new_version):
        pass

    def update_from_disk(self, flush_cache=True):
        return self.weight_updater.update_weights_from_disk(MagicMock(flush_cache=flush_cache))

    def nudge(self):
        """Change one value, which neither torch nor a sample notices."""
        self.target.model.weight.data[3, 7] += 1


@pytest.fixture
def launch(attach, monkeypatch):  # noqa: F811
    """Returns a new scheduler, whose `backend` was attached while it started."""
    monkeypatch.setattr(f"{weight_updater}.get_parallel", MagicMock())
    monkeypatch.setattr(f"{weight_updater}.control_request_barrier", lambda: None)
    monkeypatch.setattr(f"{weight_updater}.control_request_all_gather_object", lambda own: [own])

    def launch(prepare=lambda scheduler: None):
        scheduler = Scheduler()
        prepare(scheduler)
        monkeypatch.setattr(hooks, "find_scheduler", lambda: scheduler)
        monkeypatch.setattr(hooks, "_watchers", set())  # Updates reach only the newest, as if in its own process.
        scheduler.backend = attach(mha())
        scheduler.is_initializing = False
        scheduler.process_input_requests([])
        return scheduler

    return launch


def hits(scheduler):
    return scheduler.backend.batch_exists(hashes(3))


def is_off(scheduler):
    backend, page = scheduler.backend, indices(scheduler.backend.mem_pool_host, [0])
    answers = backend.batch_get_v1(hashes(1), page) + backend.batch_set_v1(hashes(1, "new"), page)
    return answers == [False, False] and not hits(scheduler) and not backend.batch_exists_v2(hashes(3)).kv_hit_pages


def test_weights_written_directly_between_begin_and_end_are_noticed(launch):
    untouched, trained = launch(), launch()
    store(trained.backend)
    assert trained.weight_updater.begin_weight_update(SimpleNamespace(selector="all")).success
    assert is_off(trained)
    trained.nudge()
    assert trained.weight_updater.end_weight_update(None).success
    assert (trained.flushes, hits(trained), hits(untouched)) == (1, 0, 3)
    store(trained.backend, 5)
    assert untouched.backend.batch_exists(hashes(5)) == 3


def test_a_session_that_changes_nothing_keeps_the_hits_and_sglangs_cache(launch):
    store((scheduler := launch()).backend)
    scheduler.weight_updater.begin_weight_update(SimpleNamespace(selector="all"))
    scheduler.weight_updater.end_weight_update(None)
    assert (scheduler.flushes, hits(scheduler)) == (0, 3)


def test_pages_computed_halfway_through_a_session_are_flushed_even_if_it_is_undone(launch):
    store((scheduler := launch()).backend)
    scheduler.weight_updater.begin_weight_update(SimpleNamespace(selector="all"))
    scheduler.forward_ct += 1
    scheduler.weight_updater.end_weight_update(None)
    assert (scheduler.flushes, hits(scheduler)) == (1, 3)


def test_an_update_whose_draft_model_fails_still_changes_the_keys(launch):
    store((scheduler := launch()).backend)
    scheduler.draft.weight_updater.update_weights_from_disk.side_effect = lambda *_, **__: (False, "no draft there")
    assert not scheduler.update_from_disk().success
    assert (scheduler.flushes, hits(scheduler)) == (1, 0)
    assert hits(launch()) == 3
    store(scheduler.backend)


def test_an_update_that_raises_halfway_changes_the_keys(launch):
    store((scheduler := launch()).backend)
    scheduler.draft.weight_updater.update_weights_from_disk.side_effect = MemoryError
    with pytest.raises(MemoryError):
        scheduler.update_from_disk()
    assert hits(scheduler) == 0


def test_a_change_to_the_draft_model_alone_changes_the_keys(launch):
    store((scheduler := launch()).backend)
    scheduler.draft.model.bias.data[3] += 1
    scheduler.flush_cache()
    assert hits(scheduler) == 0


@pytest.mark.parametrize("flush_cache", [True, False])
def test_a_busy_server_stores_nothing_after_an_update_until_it_is_idle(launch, flush_cache):
    store((scheduler := launch()).backend)
    scheduler.busy = True
    scheduler.update_from_disk(flush_cache)
    scheduler.process_input_requests(["a request"])
    assert is_off(scheduler)
    scheduler.busy = False
    for _ in range(2):
        scheduler.process_input_requests([])
    assert (scheduler.flushes, hits(scheduler)) == (1, 0)
    store(scheduler.backend)


def test_a_detached_back_end_flushes_nothing_and_remembers_the_update(launch, attach):  # noqa: F811
    store((scheduler := launch()).backend).close()
    scheduler.update_from_disk(flush_cache=False)
    assert scheduler.flushes == 0
    scheduler.backend = attach(mha())
    assert is_off(scheduler)
    scheduler.process_input_requests([])
    assert (scheduler.flushes, hits(scheduler)) == (1, 0)


def test_an_unannounced_update_is_noticed_when_the_server_leaves_idle(launch):
    store((scheduler := launch()).backend)
    scheduler.process_input_requests(["a request"])
    assert (scheduler.flushes, hits(scheduler)) == (0, 3)
    scheduler.target.model.weight.data.mul_(2)
    scheduler.process_input_requests(["a request"])
    assert (scheduler.flushes, hits(scheduler)) == (1, 0)
    scheduler.target.model.weight.data.div_(2)
    scheduler.process_input_requests(["a request"])
    assert hits(scheduler) == 3


def test_weights_without_files_are_shared_by_their_values(launch, server):  # noqa: F811
    server(load_format="dummy")
    store(launch().backend)
    assert (hits(launch()), hits(launch(Scheduler.nudge))) == (3, 0)


def test_a_flush_notices_the_smallest_change(launch):
    store((scheduler := launch()).backend)
    scheduler.flush_cache()
    assert hits(scheduler) == 3
    scheduler.nudge()
    scheduler.flush_cache()
    assert hits(scheduler) == 0


def test_released_weights_are_not_read_and_cannot_be_attached_to(launch, monkeypatch):
    store((scheduler := launch()).backend)
    scheduler.kvferry_watcher.before_update(writes=False)
    scheduler.weight_updater.offload_tags.add("weights")
    with monkeypatch.context() as patch:
        patch.setattr("kvferry.engines.common.weights.tracker.sample", read := MagicMock())
        scheduler.kvferry_watcher.after_update()
        scheduler.flush_cache()
        scheduler.process_input_requests(["a request"])
        assert not read.called
    assert is_off(scheduler)

    def asleep(late):
        late.is_initializing = False
        late.weight_updater.offload_tags.add("weights")

    with pytest.raises(kvferry.ConfigError, match="attach it afterwards"):
        launch(asleep)


def test_a_check_that_fails_turns_the_cache_off_until_one_succeeds(launch, monkeypatch):
    store((scheduler := launch()).backend)
    with monkeypatch.context() as patch:
        patch.setattr("kvferry.engines.common.weights.tracker.fingerprint", MagicMock(side_effect=MemoryError))
        scheduler.flush_cache()
    assert is_off(scheduler)
    scheduler.flush_cache()
    assert hits(scheduler) == 3


def test_a_decode_servers_queued_pages_hold_the_cache_off(launch, monkeypatch):
    monkeypatch.setattr("kvferry.engines.sglang.server._DRAIN_TIMEOUT", 0)
    scheduler, acknowledged = launch(), queue.Queue()
    controller = SimpleNamespace(ack_backup_queue=acknowledged)
    scheduler.decode_offload_manager = SimpleNamespace(cache_controller=controller, ongoing_backup={1: "old pages"})
    scheduler.update_from_disk()
    assert is_off(scheduler)
    acknowledged.put(1)
    scheduler.flush_cache()
    store(scheduler.backend)


def test_experts_that_move_are_no_change_but_an_update_to_them_is(launch, server):  # noqa: F811
    def add_experts(scheduler):
        scheduler.target.model.experts = torch.nn.Linear(4, 4)

    server(enable_eplb=True)
    store((scheduler := launch(add_experts)).backend)
    scheduler.target.model.experts.weight.data.neg_()
    scheduler.flush_cache()
    assert hits(scheduler) == 3
    scheduler.weight_updater.begin_weight_update(SimpleNamespace(selector="all"))
    scheduler.weight_updater.end_weight_update(None)
    assert hits(scheduler) == 0


def test_an_adapter_is_known_by_the_weights_that_the_server_holds(launch, server):  # noqa: F811
    def with_adapter(value, lora_id="fixed"):
        layer, config = SimpleNamespace(weights={"a": torch.full((2,), value)}), SimpleNamespace(hf_config={"r": 2})
        adapter = SimpleNamespace(layers=[layer], config=config, embedding_layers={}, added_tokens_embeddings={})
        return lambda scheduler: scheduler.target.lora_manager.loras.update({lora_id: adapter})

    server(lora_paths=[SimpleNamespace(lora_id="fixed")])
    store(launch(with_adapter(1)).backend)
    assert hits(launch(with_adapter(2))) == 0
    scheduler = launch(with_adapter(1))
    for lora_id, expected in ("random", 3), ("fixed", 0):
        with_adapter(2, lora_id)(scheduler)
        scheduler.tp_worker.load_lora_adapter(SimpleNamespace(lora_id=lora_id))
        assert hits(scheduler) == expected


def test_the_context_length_counts_only_for_models_that_use_it(launch):
    def configure(architecture, length):
        config = SimpleNamespace(architectures=[architecture], context_len=length)
        return lambda scheduler: setattr(scheduler.target.model_config, "hf_config", config)

    for architecture, expected in ("LlamaForCausalLM", 3), ("Grok1ForCausalLM", 0):
        store(launch(configure(architecture, 2048)).backend)
        assert hits(launch(configure(architecture, 512))) == expected


def test_the_plugins_record_lets_a_chmod_pass_but_not_a_rewrite(launch, server, folder):  # noqa: F811
    def while_loading(change):
        def load(scheduler):
            scheduler.scheduler_startup_begin = time.perf_counter()
            plugin._record(scheduler)
            change(folder / "model.safetensors")
            scheduler.nudge()  # so that only the files can vouch for these weights

        return load

    server(hicache_storage_backend="dynamic")
    store(launch().backend)
    assert hits(launch(while_loading(lambda file: file.chmod(0o600)))) == 3
    (folder / "model.safetensors").write_text("other")
    assert hits(launch(while_loading(lambda file: file.write_text("first")))) == 0


def test_ranks_cache_only_when_all_are_past_the_same_update():
    def report(updates, memory, files=None):
        return RankReport(updates, memory and RankWeights(files, memory, False), "")

    shared = torch.distributed.HashStore()
    first, second = RankReports(shared, 0, 2), RankReports(shared, 1, 2)
    first.post(report(0, "a", "checkpoint"))
    assert first.identity() is None
    second.post(report(0, "b", "checkpoint"))
    assert (original := first.identity()) == second.identity() is not None
    first.post(report(1, "a", "checkpoint"))
    assert first.identity() is None
    second.post(report(1, None))
    assert first.identity() is None
    second.post(report(1, "changed"))
    assert first.identity() == second.identity() not in (None, original)
