import fcntl
import os
import random
import resource
import shutil
import signal
import stat
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from msgspec.structs import replace

import kvferry
from support import ROOT, SMALL, WAIT, Engine, at_rest, eventually

ALIGNED = replace(SMALL, name="aligned", head_dim=64)  # 8 KiB pages; SMALL's are padded to a sector
LARGE = replace(SMALL, name="large", head_dim=6000)  # pages that straddle stripes
PAGE = ALIGNED.shard_size(1)


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "a folder"


@pytest.fixture
def life(folder, disk):
    """One life of a coordinator on the test's disk folder, with an engine."""

    @contextmanager
    def life(overrides=None, model=ALIGNED, **options):
        settings = {"host.size": 100 * PAGE, "disk.path": disk, "disk.size": "64MiB"} | (overrides or {})
        with kvferry.Coordinator(kvferry.Config.load(None, settings)) as coordinator, ExitStack() as stack:
            engine = Engine(stack, coordinator.address, model=model, tp=2, **options)
            engine.coordinator, engine.stack = coordinator, stack
            yield engine
            if coordinator.running:
                eventually(lambda: at_rest(coordinator.status()))

    return life


def counter(engine, name):
    return engine.coordinator.status().counters.get(name, 0)


def used(disk):
    return sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in disk.iterdir())


@pytest.mark.parametrize("model", [ALIGNED, SMALL], ids=["aligned", "padded"])
def test_what_the_pool_evicts_comes_back_from_disk_and_after_an_orderly_stop(life, model):
    with life({"host.size": 30 * model.shard_size(1)}, model) as engine:
        assert [engine.store(engine.keys(number, 20)) for number in range(10)] == [20] * 10
        assert engine.client.lookup(engine.keys(0, 21)) == engine.load(engine.keys(0, 21)) == 20
        assert counter(engine, "disk_hit_blocks") > 0
        assert engine.client.lookup_each(engine.keys(1, 21)) == [True] * 20 + [False]
        engine.store(engine.keys(10, 20))
    with life(model=model) as engine:
        assert [engine.load(engine.keys(number, 20)) for number in range(11)] == [20] * 11
        assert engine.load(engine.keys(3, 20)[5:9]) == 4


def test_a_prompt_larger_than_the_pool_is_stored_and_loaded_by_many_at_once(life):
    with life({"host.size": 7 * PAGE}, blocks=256) as engine:
        prompts = [engine.keys(number, 60) for number in (1, 1, 2, 3)]
        assert [engine.store(keys) for keys in prompts] == [60] * 4
        places = [range(start, start + 60) for start in range(0, 240, 60)]
        futures = [engine.client.load(keys, blocks) for keys, blocks in zip(prompts, places, strict=True)]
        assert [future.result(WAIT) for future in futures] == [60] * 4
        assert not any(kv.count_wrong(b"".join(keys.packed for keys in prompts), range(240)) for kv in engine.kv)


def test_several_paths_share_the_pages_and_must_keep_their_order(life, tmp_path):
    paths = [tmp_path / name for name in "abc"]
    settings = {"disk.path": paths, "host.size": "16MiB"}
    with life(settings, LARGE, blocks=32) as engine:
        assert engine.store(engine.keys(1, 32)) == 32
    assert all(4 << 20 < used(path) < 12 << 20 for path in paths)
    with pytest.raises(kvferry.ConfigError, match="written as stripe 3 of 3"), life({"disk.path": paths[::-1]}):
        pass
    with life(settings, LARGE, blocks=32) as engine:
        assert engine.load(engine.keys(1, 32)) == 32


def test_the_size_cap_holds_across_restarts_and_when_it_is_lowered(life, disk):
    for first, size in (0, 2 << 20), (100, 2 << 20), (200, 1 << 20):
        with life({"disk.size": size}) as engine:
            assert used(disk) <= size
            small = Engine(engine.stack, None, name="small")
            for number in range(first, first + 20):
                engine.store(engine.keys(number, 20))
                small.store(small.keys(number, 5))
        assert 0.8 * size < used(disk) <= size
    with life({"disk.size": 1 << 20}) as engine:
        small = Engine(engine.stack, None, name="small")
        for one, blocks in (engine, 20), (small, 5):
            found = [one.client.lookup(one.keys(number, blocks)) for number in range(220)]
            assert [one.load(one.keys(number, blocks)) for number in range(220)] == found
            assert sum(found) >= blocks
        assert counter(engine, "corrupt_blocks") == 0


def test_a_kill_at_any_moment_loses_only_what_was_not_flushed(life):
    rng = random.Random(0)
    for round_ in range(4):
        with life() as engine:
            for earlier in range(round_):
                assert engine.load(engine.keys(1000 + earlier, 8)) == 8
            for number in range(rng.randrange(5, 30)):
                engine.load(engine.keys(number, 60))
            engine.store(engine.keys(1000 + round_, 8))
            engine.coordinator.flush()
            for number in rng.sample(range(30), 10):
                engine.store(engine.keys(number, 60))
            os.kill(engine.coordinator.pid, signal.SIGKILL)
            eventually(lambda: not engine.coordinator.running)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 4
    path.write_bytes(data)


def swap_pages(path):
    data = path.read_bytes()
    path.write_bytes(data[: 3 * PAGE] + data[4 * PAGE : 5 * PAGE] + data[3 * PAGE : 4 * PAGE] + data[5 * PAGE :])


def swap_files(data, table):
    contents = data.read_bytes(), table.read_bytes()
    data.write_bytes(contents[1])
    table.write_bytes(contents[0])


DAMAGE = {
    "flipped bit": (3, lambda data, table: flip(data, 3 * PAGE + 77)),
    "swapped pages": (3, lambda data, table: swap_pages(data)),
    "truncated data": (3, lambda data, table: os.truncate(data, 3 * PAGE + 4096)),
    "zeroed data": (0, lambda data, table: data.write_bytes(bytes(10 * PAGE))),
    "deleted data": (0, lambda data, table: data.unlink()),
    "flipped checksum": (3, lambda data, table: flip(table, 3 * 64 + 50)),
    "flipped key": (3, lambda data, table: flip(table, 3 * 64)),
    "truncated table": (3, lambda data, table: os.truncate(table, 3 * 64 + 9)),
    "deleted table": (0, lambda data, table: table.unlink()),
    "swapped files": (0, swap_files),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_storing_again_repairs_it(life, disk, damage):
    with life() as engine:
        engine.store(keys := engine.keys(1, 10))
    good, inflict = DAMAGE[damage]
    inflict(*(next(disk.glob(pattern)) for pattern in ("*.data", "*.table")))
    with life() as engine:
        promised = engine.client.lookup(keys)
        assert engine.load(keys) == engine.client.lookup(keys) == good
        assert (counter(engine, "corrupt_blocks") > 0) == (counter(engine, "missed: corrupt") > 0) == (promised > good)
        assert engine.store(keys) == 10
    with life() as engine:
        assert engine.load(keys) == 10


def problems(engine):
    return " ".join(engine.coordinator.status().problems)


def flushes(engine):
    with suppress(kvferry.Unavailable):
        engine.coordinator.flush()
        return True
    return False


def test_a_full_disk_says_so_keeps_the_newest_and_recovers(life):
    with life({"host.size": 20 * PAGE}) as engine:
        process, unlimited = psutil.Process(engine.coordinator.pid), resource.RLIM_INFINITY
        process.rlimit(resource.RLIMIT_FSIZE, (100 * PAGE, unlimited))
        for number in range(30):
            assert engine.store(engine.keys(number, 10)) == 10
            assert flushes(engine) == (number < 10)
        assert "no more room" in problems(engine)
        assert [engine.client.lookup(engine.keys(number, 10)) for number in range(30)] == [0] * 20 + [10] * 10

        process.rlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
        eventually(lambda: not problems(engine))
        for number in range(30, 40):
            engine.store(engine.keys(number, 10))
        engine.coordinator.flush()
    with life() as engine:
        assert [engine.load(engine.keys(number, 10)) for number in range(20, 40)] == [10] * 20


def test_a_deleted_folder_says_so_and_is_used_again_when_it_is_back(life, disk):
    with life() as engine:
        engine.store(keys := engine.keys(1, 10))
        engine.coordinator.flush()
        shutil.rmtree(disk)
        with pytest.raises(kvferry.Unavailable, match="is missing"):
            engine.coordinator.flush()
        assert f"{disk} is missing" in problems(engine)
        assert engine.store(engine.keys(2, 10)) == engine.load(engine.keys(2, 10)) == 10
        disk.mkdir()
        eventually(lambda: flushes(engine))
        engine.store(keys)
        engine.coordinator.flush()
        assert not problems(engine)
    with life() as engine:
        assert engine.load(keys) == 10


def test_running_out_of_descriptors_is_a_passing_miss(life):
    with life() as engine:
        engine.store(keys := engine.keys(1, 10))
    with life() as engine:
        assert engine.store(engine.keys(2, 1)) == 1  # Every connection has been made by now.
        engine.coordinator.flush()
        process = psutil.Process(engine.coordinator.pid)
        soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, hard))
        assert engine.load(keys) == 0
        process.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
        assert "Too many open files" in problems(engine)
        assert (engine.load(keys), counter(engine, "corrupt_blocks"), problems(engine)) == (10, 0, "")


def test_a_clear_fails_while_the_folder_is_away_and_nothing_comes_back_with_it(life, disk, tmp_path):
    with life() as engine:
        engine.store(keys := engine.keys(1, 8))
        engine.coordinator.flush()
        disk.rename(tmp_path / "away")
        with pytest.raises(kvferry.Unavailable, match="is missing"):
            engine.coordinator.clear()
    (tmp_path / "away").rename(disk)
    with life() as engine:
        assert engine.client.lookup(keys) == 0


def test_a_disk_that_hangs_is_bypassed_and_its_pages_wait_in_quarantine(life, disk, stack):
    with life() as engine:
        engine.store(keys := engine.keys(1, 10))
    stack.callback(signal.signal, signal.SIGIO, signal.signal(signal.SIGIO, signal.SIG_IGN))
    with life() as engine, next(disk.glob("*.data")).open("r+b") as data:
        fcntl.fcntl(data, fcntl.F_SETLEASE, fcntl.F_WRLCK)  # Others who open the file wait until it is closed.
        assert engine.load(keys) == engine.client.lookup(keys) == 0
        assert engine.coordinator.status().ledger.pools["host"].quarantined == 10 * PAGE
        assert engine.store(engine.keys(2, 10)) == engine.load(engine.keys(2, 10)) == 10


def test_a_store_of_larger_pages_evicts_little_of_a_full_disk(life):
    """The small pages are stored a block at a time by 16 prompts in turns, and then used in another order."""
    with life({"host.size": "1MiB", "disk.size": "2MiB"}, SMALL) as engine:
        prompts = [engine.keys(number, 4) for number in range(128)]
        for first in range(0, 128, 16):
            for at in range(4):
                stores = [engine.client.store(keys[at : at + 1], [0]) for keys in prompts[first : first + 16]]
                assert [store.result(WAIT) for store in stores] == [1] * 16
        random.Random(1).shuffle(prompts)
        for keys in prompts:
            engine.client.store(keys, range(4)).result(WAIT)
        engine.coordinator.flush()
        before, written = engine.coordinator.status().ledger.pools["disk"], counter(engine, "disk_written_bytes")
        large = Engine(engine.stack, None, model=replace(LARGE, head_dim=32 * 13), name="large", blocks=4)
        assert large.store(large.keys(1, 4)) == 4
        engine.coordinator.flush()
        stored, after = 4 * 13 * 4096, engine.coordinator.status().ledger.pools["disk"]
        assert (before.free, counter(engine, "disk_written_bytes") - written) == (0, stored)
        assert before.cached + stored - after.cached <= 4 * stored


def test_clear_is_durable_for_one_model_or_all(life):
    for model, survivors in ("aligned", [0, 5]), (None, [0, 0]):
        with life() as engine:
            for one in engine, Engine(engine.stack, None, model=replace(ALIGNED, name="other"), name="other"):
                one.store(one.keys(1, 5))
            engine.coordinator.flush()
            engine.begin_store(engine.keys(2, 50))
            engine.coordinator.clear(model)
            os.kill(engine.coordinator.pid, signal.SIGKILL)
            eventually(lambda: not engine.coordinator.running)
        with life() as engine:
            both = engine, Engine(engine.stack, None, model=replace(ALIGNED, name="other"), name="other")
            assert [one.load(one.keys(1, 5)) for one in both] == survivors
            assert engine.load(engine.keys(2, 50)) == 0


def test_a_folder_has_one_owner_its_files_are_private_and_other_files_are_left_alone(life, disk, start, folder):
    disk.mkdir()
    (disk / "notes.table").write_text("mine")
    with life() as engine:
        engine.store(engine.keys(1, 5))
        with pytest.raises(kvferry.ConfigError, match="another coordinator owns"):
            start({"disk.path": disk, "coordinator.address": folder / "second.sock"})
        engine.coordinator.clear()
    assert (disk / "notes.table").read_text() == "mine"
    assert {stat.S_IMODE(path.stat().st_mode) for path in disk.glob("kvferry*")} == {0o600}


def test_an_unknown_version_is_refused_and_left_untouched(start, disk):
    disk.mkdir()
    (disk / "kvferry-v2-1of1.data").write_text("from the future")
    with pytest.raises(kvferry.ConfigError, match="disk format 2 but this kvferry reads format 1"):
        start({"disk.path": disk})
    assert [(path.name, path.read_text()) for path in disk.iterdir()] == [("kvferry-v2-1of1.data", "from the future")]


def test_format_1_opens(life, disk):
    """The fixture is never regenerated: every release must load it."""
    shutil.copytree(ROOT / "tests/fixtures/disk-v1", disk)
    with life(model=SMALL) as engine:
        aligned = Engine(engine.stack, None, model=ALIGNED, name="aligned")
        assert (engine.load(engine.keys(1, 3)), aligned.load(aligned.keys(2, 2))) == (3, 2)


def test_a_disk_that_cannot_hold_one_block_says_so(life):
    with life({"disk.size": "20KiB"}) as engine:
        assert engine.store(engine.keys(1, 4)) == 4
        with pytest.raises(kvferry.Unavailable, match="does not fit in it; raise"):
            engine.coordinator.flush()
        assert ("does not fit" in problems(engine), counter(engine, "disk_shed_blocks")) == (True, 4)


def test_a_size_that_the_index_cannot_cover_is_refused_at_the_start(life):
    with pytest.raises(kvferry.ConfigError, match="may be at most"), life({"disk.size": "2000TB"}):
        pass


def test_a_huge_disk_costs_memory_only_for_what_it_holds(life):
    for _ in range(2):
        with life({"disk.size": "500TB"}) as engine:
            assert engine.store(engine.keys(1, 8)) == engine.load(engine.keys(1, 8)) == 8
            engine.coordinator.flush()
            assert psutil.Process(engine.coordinator.pid).memory_info().rss < 200e6
    with life({"disk.size": "500TB"}) as engine:
        assert engine.load(engine.keys(1, 8)) == 8
