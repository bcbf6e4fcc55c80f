import threading
from concurrent.futures import wait

import pytest
import torch
from msgspec.structs import replace

import kvferry
from kvferry.manager.child import Child
from support import PAGE, SMALL, WAIT, Engine, Gate, at_rest, eventually

PARTIAL = bytes(range(16))  # stands for the key of a partial block, in filling and checking it


class Pair:
    def __init__(self, coordinator, stack):
        self.coordinator = coordinator
        self.prefill, self.decode = (Engine(stack, coordinator.address, tp=2, dp_rank=rank) for rank in (0, 1))

    def begin(self, number, blocks=4, payload=None, **options):
        keys = self.prefill.keys(number, blocks) if blocks else kvferry.Keys(b"")
        for kv in self.prefill.kv:
            kv.fill(keys.packed + PARTIAL, range(blocks + 1))
        return keys, self.prefill.client.publish(keys, range(blocks + 1), payload, **options)

    def publish(self, *arguments, **options):
        keys, future = self.begin(*arguments, **options)
        return keys, future.result(WAIT)

    def claim(self, keys, handoff, start=0):
        blocks = range(20, 20 + handoff.blocks - start)
        for kv in self.decode.kv:
            kv.scrub(blocks)
        payload = self.decode.client.claim(handoff, blocks, start=start).result(WAIT)
        assert not any(kv.count_wrong((keys.packed + PARTIAL)[16 * start :], blocks) for kv in self.decode.kv)
        return payload

    def await_release(self):
        eventually(lambda: at_rest(self.coordinator.status()))
        eventually(lambda: not (owner := self.prefill.client._handoffs._owner) or not owner.held_count)


@pytest.fixture
def pair(start, stack):
    pair = Pair(start({"host.size": 20 * PAGE, "handoff.capacity": 2, "coordinator.stall_timeout": 2}), stack)
    yield pair
    pair.await_release()


def outside(stack, role, address):
    child = Child(role, f"victims:{role}")
    stack.callback(child.stop, 0)
    child.send([address])
    return child


@pytest.mark.parametrize("payload", [None, b"bytes", {"first_token": 7}])
@pytest.mark.parametrize(("blocks", "first"), [(0, 0), (4, 0), (4, 3), (4, 5)])
def test_a_request_arrives_whole_with_its_partial_block_and_payload(pair, payload, blocks, first):
    ticket = pair.prefill.client.admit()
    keys, handoff = pair.publish(1, blocks, payload, ticket=ticket)
    text = handoff.to_json()
    assert len(text) < 300
    assert pair.claim(keys, kvferry.Handoff.from_json(text), first) == payload
    assert ticket.outcome.result(WAIT) == "delivered"


def test_whole_blocks_are_the_caches_own_with_no_second_copy(pair):
    pair.prefill.store(pair.prefill.keys(1, 3))
    hidden = torch.randn(3, 8).bfloat16()
    keys, handoff = pair.publish(1, 4, hidden)
    assert pair.coordinator.status().counters["stored_bytes"] == 5 * PAGE
    assert torch.equal(pair.claim(keys, handoff), hidden)
    assert pair.decode.load(keys) == 4


def test_nothing_is_released_until_every_rank_has_acknowledged(pair):
    _, handoff = pair.publish(1, payload=b"x")
    gate = Gate(pair.decode.workers[1])
    claiming = pair.decode.client.claim(handoff, range(5))
    gate.await_copy()
    eventually(lambda: pair.coordinator.status().replicas[1].ranks[0].backlog == 0)
    assert (pair.coordinator.status().handoffs, pair.prefill.client._handoffs._owner.held_count) == (1, 1)
    assert pair.prefill.store(pair.prefill.keys(2, 20)) == 15
    with pytest.raises(kvferry.AlreadyRead):
        pair.decode.client.claim(handoff, range(5, 10))
    gate.open.set()
    assert claiming.result(WAIT) == b"x"
    with pytest.raises(kvferry.AlreadyRead, match="delivered"):
        pair.decode.client.claim(handoff, range(5))


def test_a_full_gate_refuses_work_before_it_is_queued_and_abort_gets_through(pair):
    (keys, first), (_, second) = pair.publish(1), pair.publish(2, payload=b"x")
    with pytest.raises(kvferry.Overloaded, match="gate is full"):
        pair.begin(3)
    assert pair.coordinator.status().counters["stored_bytes"] == 10 * PAGE
    pair.decode.client.abort(second)
    with pytest.raises(kvferry.StaleHandle, match="aborted"):
        pair.claim(keys, second)
    pair.claim(*pair.publish(3))
    pair.claim(keys, first)


@pytest.mark.parametrize("ending", ["expired", "cleared"])
def test_expiry_and_clear_release_it(pair, ending):
    ticket = pair.prefill.client.admit(ttl=2 if ending == "expired" else WAIT)
    keys, handoff = pair.publish(1, payload=b"x", ticket=ticket)
    if ending == "cleared":
        pair.coordinator.clear()
    assert ticket.outcome.result(WAIT) == ending
    with pytest.raises(kvferry.StaleHandle, match=ending):
        pair.claim(keys, handoff)


@pytest.mark.parametrize("stage", ["publishing", "delivering"])
@pytest.mark.parametrize("fault", ["aborted", "a copy failed"])
def test_a_transfer_that_does_not_complete_is_an_error_once_it_is_at_rest(pair, stage, fault):
    gate, ticket = (
        Gate((pair.prefill if stage == "publishing" else pair.decode).workers[0]),
        pair.prefill.client.admit(),
    )
    _, future = pair.begin(1, payload=b"x", ticket=ticket)
    if stage == "delivering":
        future = pair.decode.client.claim(future.result(WAIT), range(5))
    gate.await_copy()
    gate.failing = fault != "aborted"
    if fault == "aborted":
        pair.prefill.client.abort(ticket)
    assert not future.done()
    gate.open.set()
    with pytest.raises(kvferry.HandoffFailed, match=fault):
        future.result(WAIT)
    assert ticket.outcome.result(WAIT) == fault


def test_a_producers_death_releases_it(pair, stack):
    producer = outside(stack, "producer", pair.coordinator.address)
    handoff = producer.receive(kvferry.Handoff, 4 * WAIT)
    producer.process.kill()
    pair.await_release()
    with pytest.raises(kvferry.StaleHandle, match="its producer left"):
        pair.decode.client.claim(handoff, range(5))


def test_a_consumers_death_releases_it(pair, stack):
    ticket = pair.prefill.client.admit(ttl=5 * WAIT)
    _, handoff = pair.publish(1, payload=b"x", ticket=ticket)
    pair.coordinator.pause()  # so that the delivery cannot finish
    consumer = outside(stack, "consumer", pair.coordinator.address)
    consumer.send(handoff)
    eventually(lambda: pair.coordinator.status().replicas[0].transfers, 4 * WAIT)
    consumer.process.kill()
    assert ticket.outcome.result(WAIT) in ("its consumer left", "a copy failed")


def test_a_replica_of_another_geometry_is_refused_and_the_handoff_stands(pair, stack):
    keys, handoff = pair.publish(1)
    stranger = Engine(stack, None, model=replace(SMALL, dtype="float16"), tp=2, dp_rank=2)
    with pytest.raises(ValueError, match="not published for the model and geometry"):
        stranger.client.claim(handoff, range(5))
    with pytest.raises(ValueError, match="5 keys but 4"):
        pair.decode.client.claim(handoff, range(4))
    pair.claim(keys, handoff)


def test_what_cannot_fit_is_refused_while_the_producer_still_has_it(pair):
    with pytest.raises(kvferry.Overloaded, match=r"raise host\.size"):
        pair.publish(1, 20)
    with pytest.raises(kvferry.Overloaded, match="would pass max_bytes"):
        pair.publish(1, payload=bytes(256 << 20))


def test_a_publication_waits_for_room_that_another_handoff_holds(pair):
    first = pair.publish(1, 12)
    keys, waiting = pair.begin(2, 12)
    eventually(lambda: pair.coordinator.status().ledger.pools["host"].cached == 20 * PAGE)
    assert not waiting.done()
    pair.claim(*first)
    pair.claim(keys, waiting.result(WAIT))


def test_no_handoff_is_lost_while_other_traffic_churns_a_full_pool(pair, stack):
    other, done = Engine(stack, None, tp=2, dp_rank=2), threading.Event()

    def churn():
        for number in range(1000, 10**6, 3):
            if done.is_set():
                return
            for future in [other.client.store(other.keys(number + n, 9), range(9)) for n in range(3)]:
                future.result(WAIT)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for number in range(100):
            assert pair.claim(*pair.publish(number, 1 + number % 15, number)) == number
    finally:
        done.set()
        thread.join()
    assert pair.coordinator.status().counters["evicted_blocks"] > 1000


def test_two_publications_that_fit_only_in_turn_both_arrive(pair):
    gate = Gate(pair.prefill.workers[0])
    busy = pair.prefill.begin_store(pair.prefill.keys(3, 12), range(40, 52))
    gate.await_copy()
    first_keys, first = pair.begin(1, 13)  # takes the eight free pages, and needs six more
    second_keys = pair.decode.keys(2, 13)
    for kv in pair.decode.kv:
        kv.fill(second_keys.packed + PARTIAL, range(14))
    second = pair.decode.client.publish(second_keys, range(14))
    eventually(lambda: pair.coordinator.status().replicas[1].transfers)
    gate.open.set()  # the second takes the store's twelve while the first is copying
    assert busy.result(WAIT) == 12
    pair.claim(first_keys, first.result(WAIT))
    pair.claim(second_keys, second.result(WAIT))


def test_a_pause_holds_a_publication_that_is_waiting_for_room(pair):
    _, first = pair.publish(1, 12)
    keys, waiting = pair.begin(2, 12)
    eventually(lambda: pair.coordinator.status().ledger.pools["host"].cached == 20 * PAGE)
    pair.coordinator.pause()
    pair.prefill.client.abort(first)
    assert not wait([waiting], 0.7).done
    assert pair.coordinator.status().counters["stored_bytes"] == 20 * PAGE
    pair.coordinator.resume()
    pair.claim(keys, waiting.result(WAIT))


def test_a_long_pause_costs_a_handoff_nothing_until_it_expires(start, stack):
    pair = Pair(start({"coordinator.stall_timeout": 0.5}), stack)
    _, brief = pair.publish(1, ticket=pair.prefill.client.admit(ttl=2))
    pair.coordinator.pause()
    keys, publishing = pair.begin(2)
    with pytest.raises(kvferry.HandoffFailed, match="expired"):
        pair.decode.client.claim(brief, range(5)).result(WAIT)
    pair.coordinator.resume()
    pair.claim(keys, publishing.result(WAIT))


@pytest.mark.parametrize("owner_exists", [False, True])
def test_publishing_through_a_lost_coordinator_is_unavailable(coordinator, stack, owner_exists):
    pair = Pair(coordinator, stack)
    if owner_exists:
        pair.publish(1, payload=b"x")
    ticket = pair.prefill.client.admit()
    coordinator.stop()
    eventually(lambda: pair.prefill.client._handoffs._closed)
    with pytest.raises(kvferry.Unavailable, match="lost the coordinator"):
        pair.publish(2, payload=b"x", ticket=ticket)


@pytest.mark.parametrize(("blocks", "error"), [(9, ValueError), (1 << 70, OverflowError)])
def test_a_handle_with_a_false_length_is_not_a_delivery_and_leaves_nothing_waiting(pair, blocks, error):
    ticket = pair.prefill.client.admit()
    _, handoff = pair.publish(1, ticket=ticket)
    with pytest.raises(error):
        pair.decode.client.claim(replace(handoff, blocks=blocks), (), start=blocks).result(WAIT)
    assert (ticket.outcome.result(WAIT), pair.decode.client._connection.futures) == ("aborted", set())
