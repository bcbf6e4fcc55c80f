"""A prefill replica hands a request to a decode replica on another host."""

import pytest
import torch
from msgspec.structs import replace

import kvferry
from fleets import Fleet
from redis_servers import needs_redis
from support import PAGE, SMALL, WAIT, Engine, Gate, eventually

pytestmark = needs_redis

PARTIAL = bytes(range(16))  # It stands for the key of a partial block, in filling and checking it.


class Pair:
    def __init__(self, fleet, prefill_size=2, decode_size=2, model=SMALL):
        self.fleet = fleet
        self.prefill = fleet.host({"handoff.capacity": 1}, tp=prefill_size, model=model)
        self.decode = fleet.host({"host.size": 4 * PAGE}, tp=decode_size, model=model)

    def publish(self, number, blocks=8, payload=None, ttl=60):
        self.ticket, self.keys = self.prefill.client.admit(ttl), self.prefill.keys(number, blocks)
        for kv in self.prefill.kv:
            kv.fill(self.keys.packed + PARTIAL, range(blocks + 1))
        handoff = self.prefill.client.publish(self.keys, range(blocks + 1), payload, ticket=self.ticket).result(WAIT)
        return kvferry.Handoff.from_json(handoff.to_json())

    def claim(self, handoff, start=0):
        blocks = range(20, 20 + handoff.blocks - start)
        for kv in self.decode.kv:
            kv.scrub(blocks)
        payload = self.decode.client.claim(handoff, blocks, start=start).result(WAIT)
        assert not any(kv.count_wrong((self.keys.packed + PARTIAL)[16 * start :], blocks) for kv in self.decode.kv)
        return payload

    def hold_delivery(self, handoff):
        gate = Gate(self.decode.workers[1])
        claiming = self.decode.client.claim(handoff, range(handoff.blocks))
        gate.await_copy()
        return gate, claiming

    def outcome(self):
        outcome = self.ticket.outcome.result(WAIT)
        self.prefill.await_rest()
        eventually(lambda: not (owner := self.prefill.client._handoffs._owner) or not owner.held_count)
        return outcome


@pytest.fixture
def pair(stack, folder):
    return Pair(Fleet(stack, folder))


def test_a_request_arrives_whole_with_its_payload_even_without_the_directory(pair):
    for number, (payload, start) in enumerate([(None, 0), (b"bytes", 3), ({"first_token": 7}, 9), (b"", 0)]):
        assert pair.claim(pair.publish(number, payload=payload), start) == payload
        assert pair.outcome() == "delivered"
    pair.fleet.directory.kill()
    hidden = torch.randn(1000, 1000).bfloat16()
    handoff = pair.publish(9, payload=hidden)
    assert pair.decode.client.stage(handoff).result(WAIT) == "published"
    assert torch.equal(pair.claim(handoff), hidden)
    assert pair.decode.client.stage(handoff).result(WAIT) == pair.outcome() == "delivered"
    pair.decode.await_rest()


@pytest.mark.parametrize(("prefill_size", "decode_size"), [(8, 1), (1, 2)])
def test_a_handoff_and_a_hit_cross_both_hosts_and_sizes(stack, folder, prefill_size, decode_size):
    pair = Pair(Fleet(stack, folder), prefill_size, decode_size, replace(SMALL, portable=True))
    assert (pair.claim(pair.publish(1, payload=b"x")), pair.outcome()) == (b"x", "delivered")
    assert pair.decode.load(pair.prefill.share(2)) == 40


def test_the_ticket_is_held_until_every_rank_of_the_other_host_has_acknowledged(pair, stack):
    handoff = pair.publish(1, 2, b"x", ttl=2)
    gate, claiming = pair.hold_delivery(handoff)
    with pytest.raises(kvferry.Overloaded):
        pair.prefill.client.admit()
    for other in pair.decode, Engine(stack, pair.prefill.coordinator.address, tp=2, dp_rank=1):
        with pytest.raises(kvferry.AlreadyRead):
            other.client.claim(handoff, range(10, 13))
    assert not pair.ticket.outcome.done()
    gate.open.set()
    assert (claiming.result(WAIT), pair.outcome()) == (b"x", "delivered")
    with pytest.raises(kvferry.AlreadyRead, match="delivered"):
        pair.claim(handoff)


def test_expiry_and_an_abort_from_either_side_end_it_on_both_hosts(pair):
    expired = pair.publish(1, payload=b"x", ttl=1)
    assert pair.outcome() == "expired"
    aborted = pair.publish(2, payload=b"x")
    pair.decode.client.abort(aborted)
    assert pair.outcome() == "aborted"
    for handoff, outcome in (expired, "expired"), (aborted, "aborted"):
        with pytest.raises(kvferry.StaleHandle, match=outcome):
            pair.claim(handoff)
    handoff = pair.publish(3, 2, b"x")
    gate, claiming = pair.hold_delivery(handoff)
    pair.prefill.client.abort(handoff)
    gate.open.set()
    with pytest.raises(kvferry.HandoffFailed, match="aborted"):
        claiming.result(WAIT)
    pair.decode.await_rest()


def test_a_handoff_ends_when_the_other_host_dies(pair):
    gate, claiming = pair.hold_delivery(pair.publish(1, 2, b"x"))
    pair.decode.kill()
    gate.open.set()
    assert isinstance(claiming.exception(WAIT), kvferry.Unavailable)
    assert pair.outcome() == "its consumer left"
    pair.decode.restart()
    handoff = pair.publish(2, payload=b"x")
    pair.prefill.kill()
    with pytest.raises(kvferry.Unavailable, match=pair.prefill.address):
        pair.claim(handoff)
    assert pair.decode.client.stage(handoff).result(WAIT) == "its producer left"
    pair.decode.await_rest()


def test_a_forged_handle_or_another_model_gets_nothing(pair, stack, start):
    handoff = pair.publish(1)
    with pytest.raises(kvferry.StaleHandle, match="outside this fleet"):
        pair.claim(replace(handoff, host=f"{pair.prefill.address}#{'0' * 24}"))
    with pytest.raises(kvferry.StaleHandle, match=r"no peers\.address"):
        Engine(stack, start().address, tp=2).client.claim(handoff, range(9))
    other = Engine(stack, pair.decode.coordinator.address, model=replace(SMALL, name="other"), tp=2, name="other")
    with pytest.raises(ValueError, match="not published for the model"):
        other.client.claim(handoff, range(9))
    pair.decode.coordinator.clear()
    assert pair.outcome() == "cleared"
