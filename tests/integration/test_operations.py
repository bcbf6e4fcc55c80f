"""Pause, resume and clear, and new tensors: what a weight update needs."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

import kvferry
from kvferry.cli.launcher.synthetic import SyntheticKv
from support import SMALL, WAIT, Engine, Gate, at_rest, cli, eventually


@pytest.fixture
def engine(coordinator, stack):
    return Engine(stack, coordinator.address, tp=2)


@pytest.fixture
def other(coordinator, stack):
    return Engine(stack, coordinator.address, model=replace(SMALL, name="other"), name="other")


def test_pause_waits_for_transfers_in_flight_and_holds_new_ones(coordinator, engine, other):
    gate = Gate(engine.workers[1])
    first = engine.begin_store(engine.keys(1, 4))
    gate.await_copy()
    with ThreadPoolExecutor() as threads:
        pausing = threads.submit(coordinator.pause, SMALL.name)
        eventually(lambda: coordinator.status().replicas[0].paused)
        assert not pausing.done()
        gate.open.set()
        pausing.result(WAIT)
    assert engine.client.lookup(engine.keys(1, 4)) == first.result(WAIT) == 4
    held, cancelled = engine.begin_store(engine.keys(2, 4)), engine.client.load(engine.keys(1, 4), range(8, 12))
    cancelled.cancel()
    assert (cancelled.result(WAIT), other.store(other.keys(1, 4)), held.done()) == (0, 4, False)
    coordinator.resume(SMALL.name)
    assert held.result(WAIT) == engine.load(engine.keys(2, 4)) == 4


def test_a_pause_that_nobody_ends_gives_misses_and_not_a_hang(start, stack):
    coordinator = start({"coordinator.stall_timeout": 0.3})
    coordinator.pause()
    engine = Engine(stack, coordinator.address)
    assert engine.store(engine.keys(1, 4)) == 0


def test_pause_names_a_rank_that_does_not_drain(coordinator, engine):
    gate = Gate(engine.workers[1])
    engine.begin_store(engine.keys(1, 4))
    gate.await_copy()
    with pytest.raises(kvferry.Unavailable, match=r"waiting for .*rank 1"):
        coordinator.pause(timeout=0.5)
    gate.open.set()


def test_clear_forgets_one_model_or_all(coordinator, engine, other):
    ours, theirs = engine.keys(1, 4), other.keys(1, 4)
    engine.store(ours)
    other.store(theirs)
    coordinator.clear(SMALL.name)
    assert (engine.load(ours), other.load(theirs), engine.store(ours), engine.load(ours)) == (0, 4, 4, 4)
    coordinator.clear()
    assert (engine.load(ours), other.load(theirs), coordinator.status().ledger.pools["host"].cached) == (0, 0, 0)


def test_nothing_in_flight_before_a_clear_is_served(coordinator, engine):
    old, gate = engine.keys(1, 4), Gate(engine.workers[0])
    gate.passes = 1
    engine.store(old)
    futures = [engine.client.load(old, range(8, 12)), engine.begin_store(engine.keys(2, 4))]
    gate.await_copy()
    gate.await_copy()
    client_is_stopped, go_on = threading.Event(), threading.Event()

    def stop_the_clients_thread(_):
        client_is_stopped.set()
        go_on.wait(WAIT)

    engine.client._connection.transfers.submit(stop_the_clients_thread, "ping")
    assert client_is_stopped.wait(WAIT)
    coordinator.clear(timeout=0.1)
    gate.open.set()
    futures.append(engine.begin_store(engine.keys(3, 1)))  # To the coordinator, it predates the clear.
    go_on.set()
    assert [future.result(WAIT) for future in futures] == [0, 0, 0]
    assert [engine.client.lookup(engine.keys(number, 4)) for number in (1, 2, 3)] == [0, 0, 0]
    assert at_rest(coordinator.status())


def test_workers_release_their_tensors_and_attach_new_ones(engine):
    keys = engine.keys(1, 4)
    engine.store(keys)
    old = weakref.ref(engine.kv[0].tensors[0])
    engine.kv = [SyntheticKv(SMALL, 2, rank, 128) for rank in range(2)]
    for worker in engine.workers:
        worker.release()
    assert old() is None
    with pytest.raises(kvferry.Unavailable, match="without rank 0, rank 1"):
        engine.load(keys)
    for worker, kv in zip(engine.workers, engine.kv, strict=True):
        worker.attach(kv.tensors)
    assert engine.load(keys, range(124, 128)) == 4


def test_the_commands_do_the_same(coordinator, engine):
    engine.store(engine.keys(1, 4))
    assert cli("pause", "--model", SMALL.name).stdout == "Paused small\n"
    assert "small (paused)" in cli("status").stdout
    assert cli("clear").stdout == "Cleared all models: removed 4 blocks from the host tier\n"
    assert cli("resume", "--address", coordinator.address).returncode == 0
    assert (engine.load(engine.keys(1, 4)), engine.store(engine.keys(1, 4))) == (0, 4)


def test_a_command_without_a_coordinator_says_so(folder):
    done = cli("clear")
    assert done.returncode == 1
    assert "no coordinator answers" in done.stderr


def test_pause_waits_for_the_other_ranks_when_one_has_left(coordinator, engine):
    gate = Gate(engine.workers[1])
    engine.begin_store(engine.keys(1, 4))
    gate.await_copy()
    engine.workers[0].close()
    with pytest.raises(kvferry.TimedOut, match="waiting for rank 1"):
        coordinator.pause(timeout=0.3)
    gate.open.set()
    coordinator.pause()
    assert at_rest(coordinator.status())


def test_a_client_takes_up_the_keys_of_a_new_layout(coordinator, stack):
    wider = replace(SMALL, head_dim=16)
    engine, peer = Engine(stack, None), Engine(stack, None, model=wider, dp_rank=1)
    peer.store(peer.keys(1, 4))
    engine.kv = [SyntheticKv(wider, 1, 0, 64)]
    engine.workers[0].attach(engine.kv[0].tensors)
    engine.client.wait_until_serving(WAIT)
    assert engine.load(engine.keys(1, 4)) == 4


@pytest.mark.parametrize("name", ["small", "org/Small-1B", "/models/small", "/models/small/"])
def test_a_model_goes_by_each_of_its_names_even_after_its_engine_has_ended(coordinator, other, stack, name):
    other.store(theirs := other.keys(1, 2))
    with ExitStack() as entered:
        named = Engine(entered, None, aliases=["org/Small-1B", "/models/small"])
        named.store(ours := named.keys(1, 4))
        assert coordinator.pause(name) == ["small"]
        assert [(one.model, one.paused) for one in coordinator.status().replicas] == [("small", True), ("other", False)]
    report = coordinator.clear(name)
    assert (report.models, report.blocks, coordinator.resume(name)) == (["small"], {"host": 4}, ["small"])
    assert (Engine(stack, None).load(ours), other.load(theirs)) == (0, 2)


@pytest.mark.parametrize("command", ["clear", "pause", "resume"])
@pytest.mark.parametrize(("name", "complaint"), [("smal", "no model is named 'smal'.*'small'"), ("", "is empty")])
def test_a_name_that_matches_nothing_is_an_error_and_changes_nothing(start, stack, folder, command, name, complaint):
    coordinator = start({"disk.path": folder / "disk", "disk.size": "8MiB"})
    engine = Engine(stack, None)
    engine.store(keys := engine.keys(1, 4))
    coordinator.flush()
    with pytest.raises(kvferry.UnknownModel, match=complaint):
        getattr(coordinator, command)(name)
    done = cli(command, "--model", name)
    assert (done.returncode, done.stdout) == (2, "")
    assert (engine.load(keys), coordinator.status().problems) == (4, [])
    assert coordinator.clear("small").blocks == {"host": 4, "disk": 4}


@pytest.mark.parametrize(
    ("flag", "value", "complaint"),
    [("--timeout", "nan", "a number of seconds"), ("--timeout", "-1", "seconds"), ("--model", "\udcff", "no model")],
)
def test_a_clear_with_a_bad_argument_is_refused_and_clears_nothing(coordinator, engine, flag, value, complaint):
    engine.store(keys := engine.keys(1, 4))
    done = cli("clear", flag, value)
    assert (done.returncode, complaint in done.stderr, engine.load(keys)) == (2, True, 4)


def test_a_model_that_only_the_disk_knows_can_be_cleared(start, stack, folder):
    settings = {"disk.path": folder / "disk", "disk.size": "8MiB"}
    with start(settings), ExitStack() as entered:
        engine = Engine(entered, None)
        engine.store(keys := engine.keys(1, 4))
    start(settings)
    said = "Cleared small: removed 0 blocks from the host tier, 4 blocks from the disk tier\n"
    assert cli("clear", "--model", "small").stdout == said
    assert Engine(stack, None).load(keys) == 0


def test_a_store_right_after_a_clear_or_a_drain_is_not_taken_for_an_old_one(coordinator, engine):
    for number in range(30):
        coordinator.clear() if number % 2 else engine.workers[1].drain()
        assert engine.store(engine.keys(number, 2)) == 2


def test_the_address_can_come_from_the_environment(start, stack, folder, monkeypatch):
    monkeypatch.setenv("KVFERRY_ADDRESS", str(folder / "chosen.sock"))
    coordinator = start()
    assert coordinator.address == str(folder / "chosen.sock")
    engine = Engine(stack, None)
    assert engine.store(engine.keys(1, 2)) == kvferry.Admin().status().blocks == 2
