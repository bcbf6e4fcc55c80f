"""A prefill server and a decode server, each with the coordinator of a host of its own."""

import json

import pytest
from driver import Vllm, carrying, prompt
from layers import FULL, SLIDING

import kvferry
from fleets import Fleet
from redis_servers import needs_redis
from support import at_rest, eventually

pytestmark = needs_redis

PREFILL = carrying({"do_remote_decode": True})


@pytest.fixture
def server(stack, folder, checkpoint):
    fleet = Fleet(stack, folder)

    def server(role, **options):
        coordinator = stack.enter_context(kvferry.Coordinator(fleet.config({"host.size": "8MiB"})))
        extra = {"coordinator.address": coordinator.address}
        engine = Vllm(stack, checkpoint, (FULL, SLIDING), role=role, extra=extra, **options)
        engine.coordinator = coordinator
        return engine

    return server


def test_the_decode_server_of_another_host_computes_only_the_last_token(server):
    producer, consumer = server("kv_producer"), server("kv_consumer")
    for length in 135, 20, 128:
        params = producer.generate(prompt(length, length), **PREFILL).params
        from_another_clock = json.loads(params["kvferry_handoff"]) | {"sent": 1.0}
        handoff = carrying(params | {"kvferry_handoff": json.dumps(from_another_clock)})
        assert consumer.generate(prompt(length, length), new=5, **handoff).hit == length - 1
    eventually(lambda: at_rest(producer.coordinator.status()))
    assert producer.coordinator.status().counters["handoffs: delivered"] == 6
    assert consumer.coordinator.status().counters["peers_read_bytes"]


def test_the_decode_server_does_not_wait_for_a_host_that_has_gone(server, monkeypatch):
    monkeypatch.setattr("kvferry.engines.vllm.handoffs._PUBLICATION_TIMEOUT", 1000.0)
    producer, consumer = server("kv_producer"), server("kv_consumer")
    handoff = carrying(producer.generate(prompt(1, 100), **PREFILL).params)
    producer.coordinator.stop()
    assert consumer.generate(prompt(1, 100), **handoff).hit == 0
    assert consumer.counters["missed_handoffs"] == 1
