"""kvferry inside vLLM's `MultiConnector`, before and after a connector that follows the conventions of NIXL's."""

import sys
from types import SimpleNamespace

import pytest
from driver import KVFERRY, carrying, prompt
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging
from vllm.v1.request import RequestStatus

from support import at_rest, eventually

PROMPT = prompt(1, 100)
REMOTE = {"do_remote_prefill": True, "remote_host": "prefill"}


class RemoteHandshake(base.KVConnectorHandshakeMetadata):
    pass


class RemoteConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Promises 96 tokens to a request that was prefilled elsewhere. The test says when, and how, that load ends."""

    script = None

    def get_num_new_matched_tokens(self, request, computed):
        remote = (request.kv_transfer_params or {}).get("do_remote_prefill")
        return (96 - computed, self.script.asynchronous) if remote else (0, False)

    def update_state_after_alloc(self, request, blocks, tokens):
        if tokens:
            request.kv_transfer_params["do_remote_prefill"] = False
            self.script.block_ids = blocks.get_block_ids()[0][:6]

    def get_transfer_results(self, finished):
        results, self.script.results = self.script.results, base.KVConnectorTransferResults()
        return results

    def get_block_ids_with_load_errors(self):
        if self.script.asynchronous:
            return set()
        failed, self.script.block_ids = self.script.block_ids, []
        return set(failed)

    def request_finished_all_groups(self, request, block_ids):
        prefill = (request.kv_transfer_params or {}).get("do_remote_decode")
        return False, {"do_remote_prefill": True, "do_remote_decode": False, "remote_host": "here"} if prefill else None

    def get_handshake_metadata(self):
        return RemoteHandshake()

    def set_xfer_handshake_metadata_pp_aware(self, metadata):
        self.script.handshakes = list(metadata.values())

    def build_connector_meta(self, output):
        return base.KVConnectorMetadata()

    request_finished = request_finished_all_groups
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *_, **__: None


@pytest.fixture
def script(monkeypatch):
    script = SimpleNamespace(asynchronous=True, results=base.KVConnectorTransferResults(), block_ids=[])
    monkeypatch.setattr(RemoteConnector, "script", script)
    return script


@pytest.fixture(params=["kvferry first", "kvferry last"])
def multi(request, vllm, script, monkeypatch):
    monkeypatch.setitem(sys.modules, "remote_connector", SimpleNamespace(RemoteConnector=RemoteConnector))
    remote = {"kv_connector": "RemoteConnector", "kv_connector_module_path": "remote_connector", "kv_role": "kv_both"}
    connectors = [KVFERRY, remote] if request.param == "kvferry first" else [remote, KVFERRY]
    return lambda **settings: vllm(transfer=multi_connector(connectors), **settings)


def multi_connector(connectors):
    extra = {"connectors": connectors}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def begin_remote_load(engine):
    result = engine.add(PROMPT, new=20, **carrying(REMOTE))
    engine.run(until=lambda: result.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    return result


def test_it_caches_and_each_connector_gets_its_own_handshake(multi, script):
    assert [multi(tp=2).generate(PROMPT).hit for _ in range(2)] == [0, 96]
    assert [type(one) for one in script.handshakes] == [RemoteHandshake] * 2


def test_a_request_that_is_aborted_during_the_others_load_stores_nothing(multi, script, coordinator):
    engine = multi()
    result = begin_remote_load(engine)
    engine.abort(result)
    for _ in range(5):
        engine.step()
    script.results.finished_recving.add(result.request.request_id)
    engine.run()
    assert coordinator.status().blocks == 0


def test_after_the_others_load_fails_what_is_stored_is_what_was_recomputed(multi, script, vllm):
    engine = multi()
    result = begin_remote_load(engine)
    script.results.finished_recving.add(result.request.request_id)
    script.results.failed_recving.add(result.request.request_id)
    engine.run()
    assert (result.hit, vllm().generate(PROMPT).hit) == (0, 96)


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
def test_a_step_that_ran_on_the_others_failed_load_is_not_stored(multi, script, vllm, overlap):
    engine = multi(overlap=overlap)
    engine.checks_kv = script.asynchronous = False
    # With overlap, vLLM goes on expecting the token that it has discarded, and so never schedules the last one.
    result = engine.add(PROMPT, new=40, **carrying(REMOTE))
    engine.run(until=lambda: result.request.num_output_tokens >= 20)
    engine.abort(result)
    engine.run()
    assert vllm().generate(PROMPT).hit == 96


@pytest.mark.parametrize("updated", [False, True], ids=["with the first weights", "after an update"])
def test_blocks_that_the_other_has_loaded_are_stored_unless_the_weights_have_changed(
    multi, script, vllm, coordinator, updated
):
    prefill, decode = vllm(), multi()
    for engine in (prefill, decode) if updated else ():
        engine.update_weights("new")
    source = prefill.generate(PROMPT, **carrying({"kvferry_store": False}))
    result = begin_remote_load(decode)
    for name, cache in decode.workers[0].caches.items():
        cache[script.block_ids] = prefill.workers[0].caches[name][source.tables[0][:6]]
    script.results.finished_recving.add(result.request.request_id)
    decode.run()
    prefill.forget()
    assert (result.hit, prefill.generate(result.tokens).hit) == (96, 0 if updated else 112)
    assert not decode.counters["missed_handoffs"]


def test_a_prefill_is_left_for_the_other_to_hand_on_and_is_still_cached(multi, vllm, coordinator):
    params = multi().generate(PROMPT, **carrying({"do_remote_decode": True})).params
    assert (params["remote_host"], params.get("kvferry_handoff")) == ("here", None)
    assert at_rest(coordinator.status())
    assert vllm().generate(PROMPT).hit == 96


def test_alone_in_a_multi_connector_it_hands_on_prefills(vllm):
    producer, consumer = (vllm(transfer=multi_connector([KVFERRY])) for _ in range(2))
    params = producer.generate(PROMPT, **carrying({"do_remote_decode": True})).params
    assert consumer.generate(PROMPT, **carrying(params)).hit == 99


def test_its_own_failed_load_is_recomputed_under_the_default_policy(multi, coordinator):
    engine = multi()
    engine.generate(PROMPT)
    engine.forget()
    coordinator.pause()
    result = engine.add(PROMPT)
    engine.run(until=lambda: result.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)
    coordinator.clear()
    coordinator.resume()
    engine.run()
    assert (result.request.status, result.hit) == (RequestStatus.FINISHED_LENGTH_CAPPED, 0)
    eventually(lambda: at_rest(coordinator.status()))


def test_the_api_server_can_read_its_stats(multi):
    lines, engine = [], multi()
    engine.generate(PROMPT)
    logger = KVConnectorLogging(engine.config.kv_transfer_config)
    for stats in engine.stats:
        logger.observe(stats)
    logger.log(lambda *parts: lines.append(parts[1]))
    assert "stored_bytes" in lines[0]
