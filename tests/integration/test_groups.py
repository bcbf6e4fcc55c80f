import os
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import kvferry
from kvferry import Group
from kvferry.manager.child import Child
from support import WAIT, eventually


@pytest.fixture
def join(coordinator, stack):
    return lambda *arguments, **options: stack.enter_context(Group(coordinator.address, *arguments, **options))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def collect(group, count):
    results = []
    while len(results) < count:
        results += group.results(WAIT) or pytest.fail("no result came")
    return {result.id: result.failed_mask for result in results}


@pytest.mark.parametrize(("tp", "dp"), [(1, 1), (2, 2), (4, 2)])
def test_every_rank_gets_every_task_of_its_replica_once_and_in_order(coordinator, join, stack, tp, dp):
    ranks = {(d, t): Child("a rank", "members:report_tasks") for d in range(dp) for t in range(tp)}
    for (dp_rank, tp_rank), child in ranks.items():
        stack.callback(child.stop)
        child.send((coordinator.address, dp_rank, tp, tp_rank, 100))
    engines = [join(dp_rank, tp) for dp_rank in range(dp)]
    ids = [[i for n in range(0, 100, 4) for i in e.put([d, n + k] for k in range(4))] for d, e in enumerate(engines)]
    for (dp_rank, _), child in ranks.items():
        assert child.receive(list, WAIT) == [[i, [dp_rank, n]] for n, i in enumerate(ids[dp_rank])]
    assert [collect(engine, 100) for engine in engines] == [dict.fromkeys(own, 0) for own in ids]


def test_a_result_waits_for_all_64_ranks_and_names_those_that_failed(join):
    engine, ranks = join(0, 64), [join(0, 64, rank) for rank in range(64)]
    [task] = engine.put([b"x"])
    for number, rank in enumerate(ranks):
        assert engine.results(timeout=0) == []
        ids = [fetched.id for fetched in rank.fetch(timeout=WAIT)]
        rank.ack(**{"failed" if number in (1, 63) else "done": ids})
    assert collect(engine, 1) == {task: 1 << 63 | 1 << 1}


def test_ranks_need_not_march_in_step(join):
    engine, fast, slow = join(0, 2), join(0, 2, 0), join(0, 2, 1)
    first, second = engine.put(["a", "b"])
    assert fast.fetch(done=[task.id for task in fast.fetch()], timeout=0) == []
    slow.fetch()
    slow.ack([second])
    assert collect(engine, 1) == {second: 0}
    slow.ack([first])
    assert collect(engine, 1) == {first: 0}


def test_payloads_arrive_as_they_were_put_or_as_the_type_asked_for(join):
    class Job(msgspec.Struct):
        blocks: tuple[int, ...]

    payloads = [b"\0", "text", None, {"a": [1.5]}, os.urandom(5 << 20)]
    join(0, 1).put(payloads)
    assert [task.payload for task in join(0, 1, 0).fetch()] == payloads
    join(1, 1).put([Job((1, 2))])
    assert join(1, 1, 0, payload_type=Job).fetch()[0].payload == Job((1, 2))


def test_one_member_can_wait_in_one_thread_and_call_in_another(join, threads):
    rank = join(0, 1, 0)
    fetching = threads.submit(rank.fetch, timeout=WAIT)
    for _ in range(20):
        with rank.lock("x"):
            assert not fetching.done()
    rank.put([b"wake"])
    assert fetching.result(WAIT)[0].payload == b"wake"


def test_engines_with_the_same_dp_rank_are_apart_and_a_group_ends_with_its_last_member(coordinator, join):
    other = join(0, 1, 0, engine="b")
    with Group(coordinator.address, 0, 1, engine="a") as engine:
        engine.put([b"never fetched"])
    assert other.fetch(timeout=0) == join(0, 2, 0, engine="a").fetch(timeout=0) == []


def test_a_barrier_opens_only_when_all_arrive_and_can_be_used_again(join, threads):
    ranks, arrived = [join(0, 3, rank) for rank in range(3)], []

    def rounds(rank):
        for number in range(1, 21):
            arrived.append(number)
            rank.barrier("step").wait(WAIT)
            assert arrived.count(number) == 3

    list(threads.map(rounds, ranks))


def test_a_barrier_that_times_out_names_who_is_missing(join):
    with pytest.raises(TimeoutError, match="'b' timed out waiting for rank 0, rank 2"):
        join(0, 3, 1).barrier("b").wait(0.01)
    with pytest.raises(TimeoutError, match="waiting for the engine"):
        join(1, 1, 0).barrier("b", engines=1).wait(0.01)


def test_a_lock_has_one_holder(join, threads):
    inside = threading.Lock()

    def contend(rank):
        for _ in range(30):
            with rank.lock("staging"):
                assert inside.acquire(blocking=False)
                rank.results(timeout=0)
                inside.release()

    list(threads.map(contend, [join(0, 4, rank) for rank in range(4)]))


def test_a_lock_names_its_holder_and_is_freed_when_that_leaves(join):
    holder, other = join(0, 2, 1), join(0, 2, 0)
    holder.lock("x").acquire()
    with pytest.raises(TimeoutError, match="rank 1 of replica 0 holds it"):
        other.lock("x").acquire(0.01)
    with pytest.raises(ValueError, match="does not hold"):
        other.lock("x").release()
    holder.close()
    other.lock("x").acquire(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0, 2, 0), "rank 0 of replica 0 has already joined"), ((0, 4, 1), "tp_size 2, not 4"), ((0, 65), "from 1 to 64")],
)
def test_a_member_that_does_not_fit_is_refused_and_disturbs_no_one(join, arguments, message):
    rank = join(0, 2, 0)
    with pytest.raises(ValueError, match=message):
        join(*arguments)
    join(0, 2).put([b"x"])
    assert len(rank.fetch(timeout=WAIT)) == 1


def test_a_member_waits_for_a_coordinator_that_is_not_up_yet(start, threads):
    with pytest.raises(kvferry.Unavailable, match=r"no coordinator answers .* `kvferry serve`"):
        Group(timeout=0.1)
    joining = threads.submit(Group, timeout=WAIT)
    start()
    with joining.result(WAIT) as group:
        assert len(group.put([b"x"])) == 1


def test_tcp_needs_an_explicit_key(start):
    with pytest.raises(kvferry.ConfigError, match="needs an explicit key"):
        start({"coordinator.address": "tcp://127.0.0.1:0"})
    address = start({"coordinator.address": "tcp://127.0.0.1:0", "coordinator.key": "secret"}).address
    with pytest.raises(kvferry.Refused, match="different key"):
        Group(address, key="wrong")
    with Group(address, tp_rank=0, key="secret") as group:
        assert group.put([b"x"]) == [task.id for task in group.fetch()]
    with pytest.raises(kvferry.AddressInUse):
        start({"coordinator.address": address, "coordinator.key": "secret"})


def test_a_dead_rank_fails_its_tasks_barriers_and_locks_by_name_and_can_rejoin(coordinator, join, stack):
    engine, survivor, bystander = join(0, 2), join(0, 2, 0), join(1, 1, 0)
    fetched = engine.put([b"fetched"])
    victim = Child("rank 1", "members:hold_everything")
    stack.callback(victim.stop, 0)
    victim.send(coordinator.address)
    victim.receive(None, WAIT)
    unfetched = engine.put([b"unfetched"])
    survivor.ack([task.id for task in survivor.fetch()])
    replies = []
    survivor._link.submit(replies.append, "barrier", "b", 0, WAIT)
    survivor._link.submit(replies.append, "acquire", "x", WAIT)
    survivor.ack()  # answered in order, so both are now waiting
    victim.process.kill()
    assert all(survivor._link.dispatch(WAIT) for _ in range(2))
    assert [reply.failure for reply in replies] == [
        ("Unavailable", "barrier 'b' cannot open: rank 1 of replica 0 died"),
        ("Unavailable", "rank 1 of replica 0 died holding lock 'x'"),
    ]
    assert collect(engine, 2) == dict.fromkeys(fetched + unfetched, 0b10)
    with pytest.raises(kvferry.Unavailable, match="rank 1 of replica 0 left or died"):
        survivor.barrier("late").wait(WAIT)
    survivor.lock("x").acquire(0)
    bystander.barrier("b").wait(0)

    reborn = join(0, 2, 1)
    [task] = engine.put([b"new"])
    reborn.ack(done=fetched)  # for its earlier incarnation's task, which changes nothing
    for rank in survivor, reborn:
        rank.ack([fetched.id for fetched in rank.fetch()])
    assert collect(engine, 1) == {task: 0}


def test_a_rank_that_skips_a_barrier_by_an_exception_releases_the_others(coordinator, join, threads):
    waiting = threads.submit(join(0, 2, 0).barrier("b").wait, WAIT)
    with pytest.raises(ZeroDivisionError), Group(coordinator.address, 0, 2, 1):
        raise ZeroDivisionError
    with pytest.raises(kvferry.Unavailable, match="rank 1 of replica 0 left"):
        waiting.result(WAIT)


def test_a_waiting_member_learns_that_the_coordinator_has_died(coordinator, join, threads):
    waiting = threads.submit(join(0, 1, 0).fetch, timeout=10 * WAIT)
    os.kill(coordinator.pid, 9)
    with pytest.raises(kvferry.Unavailable, match="lost the coordinator"):
        waiting.result(WAIT)
    eventually(lambda: not coordinator.running)
