import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry import AffinityPool
from support import WAIT


def thread_of(pool, key):
    return pool.submit(threading.get_ident, affinity_key=key).result(WAIT)


def block(pool, key):
    started, gate = threading.Event(), threading.Event()
    future = pool.submit(lambda: started.set() or gate.wait(WAIT), affinity_key=key)
    assert started.wait(WAIT)
    return gate, future


def test_a_key_runs_in_order_on_one_thread_whoever_submits():
    seen = defaultdict(list)

    def submit_all(submitter):
        for number in range(300):
            note = lambda n=number: seen[n % 3].append((threading.get_ident(), submitter, n))  # noqa: E731
            pool.submit(note, affinity_key=number % 3)

    with AffinityPool(3) as pool, ThreadPoolExecutor(4) as submitters:
        list(submitters.map(submit_all, range(4)))
    assert len({(key, thread) for key, notes in seen.items() for thread, _, _ in notes}) == 3
    for key, notes in seen.items():
        for submitter in range(4):
            assert [n for _, who, n in notes if who == submitter] == list(range(key, 300, 3))


def test_a_busy_key_does_not_hold_up_another():
    with AffinityPool(2) as pool:
        gate, _ = block(pool, "stores")
        assert pool.submit(pow, 2, exp=3, affinity_key="loads").result(WAIT) == 8
        gate.set()


def test_keys_share_with_one_warning_when_they_outnumber_threads(caplog):
    with AffinityPool(2) as pool:
        assert len({thread_of(pool, key) for key in range(6)}) == 2
    assert len(caplog.records) == 1


def test_a_released_key_frees_its_thread_but_only_after_its_work(caplog):
    with AffinityPool(2) as pool:
        first, second = thread_of(pool, "a"), thread_of(pool, "b")
        pool.release("b")
        assert thread_of(pool, "c") == second
        gate, _ = block(pool, "c")
        pool.release("a")
        pool.release("c")
        behind = pool.submit(threading.get_ident, affinity_key="c")
        assert thread_of(pool, "d") == first
        gate.set()
        assert behind.result(WAIT) == second
    assert not caplog.records


def test_exceptions_and_cancellation_are_as_in_concurrent_futures():
    with AffinityPool(1) as pool:
        gate, running = block(pool, 0)
        cancelled = pool.submit(pytest.fail, affinity_key=0)
        raising = pool.submit(int, "x", affinity_key=0)
        assert (running.cancel(), cancelled.cancel()) == (False, True)
        gate.set()
        assert isinstance(raising.exception(WAIT), ValueError)


@pytest.mark.parametrize("cancel_futures", [False, True])
def test_shutdown_finishes_or_cancels_what_is_queued_and_refuses_more(cancel_futures):
    pool = AffinityPool(1)
    gate, running = block(pool, 0)
    queued = pool.submit(int, affinity_key=0)
    pool.shutdown(wait=False, cancel_futures=cancel_futures)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int, affinity_key=0)
    gate.set()
    pool.shutdown()
    assert (running.done(), queued.done(), queued.cancelled()) == (True, True, cancel_futures)


def test_a_thread_that_cannot_start_is_tried_again_and_started_threads_are_never_needed_again(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with AffinityPool(2) as pool:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError, match="can't start"):
            pool.submit(int, affinity_key="a")
        monkeypatch.undo()
        pool.start_threads()
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert [pool.submit(str.upper, key, affinity_key=key).result(30) for key in "ab"] == ["A", "B"]
