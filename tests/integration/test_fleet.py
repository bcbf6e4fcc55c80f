"""Hosts load from each other's pools and disks. Each is a real coordinator on loopback."""

import json
import signal
import subprocess
import sys
import urllib.request

import msgspec
import psutil
import pytest

import kvferry
from fleets import KEY, Fleet
from kvferry.cli import doctor
from kvferry.config import ModelConfig
from kvferry.tiers.peers.directory import HINT_PREFIX
from redis_servers import needs_redis, start_cluster
from support import PAGE, ROOT, WAIT, cli, eventually

pytestmark = needs_redis


@pytest.fixture
def fleet(stack, folder):
    return Fleet(stack, folder)


def test_a_host_loads_any_part_of_a_prefix_from_a_peer_and_the_directory_has_no_pages(fleet):
    holder, reader = fleet.host(tp=2), fleet.host({"host.size": 7 * PAGE}, tp=2)
    holder.share(1)
    for blocks in 1, 2, 33, 40, 60:
        assert reader.client.lookup(reader.keys(1, blocks)) == min(blocks, 40)
    assert reader.client.lookup(reader.keys(2, 40)) == 0
    assert reader.load(reader.keys(1, 60)) == 40
    assert (reader.counter("peers_hit_blocks"), reader.counter("peers_read_bytes")) == (116, 40 * PAGE)
    holder.await_rest()
    reader.await_rest()
    assert holder.counter("lent_bytes") == 40 * PAGE
    hints = fleet.directory.client.keys(HINT_PREFIX + b"*")
    assert 0 < len(hints) < 20
    assert max(map(fleet.directory.client.strlen, hints)) < 64


def test_large_pages_cross_in_many_chunks_with_no_lookup_before_the_load(fleet):
    model = ModelConfig("large", layers=4, kv_heads=8, head_dim=128, block_tokens=48)
    holder, reader = (fleet.host({"host.size": "40MiB"}, model=model, blocks=40) for _ in range(2))
    assert reader.load(holder.share(1)) == 40


def test_a_prompt_is_put_together_from_several_hosts_and_outlives_its_first_holder(fleet):
    first, second, third = (fleet.host() for _ in range(3))
    keys = first.keys(1, 60)
    first.share(1, 20)
    assert second.store(keys[20:], range(40)) == 40
    second.coordinator.flush()
    assert (third.client.lookup(keys), third.load(keys)) == (60, 60)
    third.coordinator.flush()
    second.coordinator.stop()
    assert first.load(keys) == 60
    assert first.states() == {first.address: "this host", third.address: "alive"}


def test_blocks_that_are_kept_far_apart_are_found_on_the_host_that_has_the_other_layers(fleet):
    holder, reader = fleet.host(), fleet.host()
    attention, states = holder.share(1), holder.keys(2, 40)
    kept = [at for at in range(1, 39) if states[at][-1] >= 16][::12]  # The reader has no reason to ask for their hints.
    assert [holder.store(states[at : at + 1], [0]) for at in kept] == [1] * len(kept)
    assert reader.client.lookup(attention) == 40
    assert reader.client.lookup_each(states) == [at in kept for at in range(40)]
    assert reader.load(states[kept[-1] : kept[-1] + 1]) == 1


def test_a_holder_serves_from_its_disk_also_after_a_restart(fleet, folder):
    holder = fleet.host({"host.size": 16 * PAGE, "disk.path": folder / "disk", "disk.size": "4MiB"})
    reader = fleet.host()
    prompts = [holder.share(number) for number in (1, 2)]
    assert (reader.client.lookup(prompts[0]), reader.load(prompts[0])) == (40, 40)
    assert holder.counter("disk_read_bytes")
    holder.coordinator.stop()
    fleet.directory.client.delete(*fleet.directory.client.keys(HINT_PREFIX + b"*"))
    holder.restart()
    eventually(lambda: reader.client.lookup(prompts[1]) == 40)
    assert reader.load(prompts[1]) == 40
    holder.await_rest()


def test_a_stale_or_forged_hint_is_a_miss(fleet):
    holder, reader = fleet.host({"host.size": 40 * PAGE, "host.policy": "lru"}), fleet.host()
    evicted, kept = holder.share(1), holder.share(2)
    assert (reader.client.lookup(evicted), reader.load(evicted)) == (0, 0)
    for name in fleet.directory.client.keys(HINT_PREFIX + b"*"):
        fleet.directory.client.set(name, f"{holder.address}#{'0' * 24}")
    assert (reader.client.lookup(kept), reader.load(kept)) == (0, 0)


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "dead"])
def test_a_failed_peer_is_a_miss_and_is_used_again_when_it_is_back(fleet, ending):
    holder, reader = fleet.host(), fleet.host()
    theirs, ours = holder.share(1), reader.share(2)
    assert reader.client.lookup(theirs) == 40
    holder.kill() if ending == signal.SIGKILL else holder.signal(ending)
    assert (reader.load(theirs), reader.client.lookup(theirs)) == (0, 0)
    assert (reader.client.lookup(ours), reader.load(ours)) == (40, 40)
    assert reader.states()[holder.address] != "alive"
    assert f"the peer at {holder.address} cannot be used" in reader.problems()
    reader.await_rest()
    holder.restart() if ending == signal.SIGKILL else holder.signal(signal.SIGCONT)
    eventually(lambda: reader.client.lookup(theirs) == 40)
    assert reader.load(theirs) == 40
    assert not reader.problems()


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "dead"])
def test_a_failed_directory_costs_only_peer_hits_and_an_empty_one_is_filled_again(fleet, ending):
    holder, reader = fleet.host(), fleet.host()
    before = holder.share(1)
    fleet.directory.process.send_signal(ending)
    assert reader.client.lookup(before) == 0
    assert "its directory cannot be used" in reader.problems()
    during = holder.keys(2, 40)
    assert (holder.store(during), holder.client.lookup(before), holder.load(before)) == (40, 40, 40)
    fleet.directory.restart()
    for keys in before, during:
        eventually(lambda keys=keys: reader.client.lookup(keys) == 40)
        assert reader.load(keys) == 40


def test_a_host_that_starts_empty_serves_its_own_engines_without_the_directory(fleet):
    fleet.directory.kill()
    early = fleet.host()
    keys = early.keys(1, 40)
    assert (early.store(keys), early.load(keys)) == (40, 40)
    fleet.directory.start()
    late = fleet.host()
    eventually(lambda: late.client.lookup(keys) == 40)


def test_a_cluster_can_be_the_directory(stack, folder):
    nodes = start_cluster(stack, folder, 3)
    fleet = Fleet(stack, folder, nodes[0])
    holder, reader = fleet.host(), fleet.host()
    assert [reader.load(holder.share(number)) for number in (1, 2, 3)] == [40] * 3
    assert sum(bool(node.client.dbsize()) for node in nodes) > 1
    assert reader.coordinator.clear().hosts == 2
    assert holder.client.lookup(holder.keys(1, 40)) == 0


def test_a_replaced_coordinator_stays_in_the_fleet_with_its_entries(fleet, stack, folder):
    holder, reader = fleet.host(), fleet.host()
    keys, config = holder.share(1), holder.coordinator.config
    (folder / "next.toml").write_text(
        f'[host]\nsize = {int(config.host.size)}\n[peers]\naddress = "{holder.address}"\n'
        f'directory = "{fleet.directory.url}"\nkey = "{KEY}"\n'
    )
    command = "serve", folder / "next.toml", "--replace", "--address", holder.coordinator.address
    successor = stack.enter_context(subprocess.Popen([sys.executable, "-m", "kvferry", *command]))
    stack.callback(successor.terminate)
    eventually(lambda: not holder.coordinator.running)
    eventually(lambda: reader.client.lookup(keys) == 40)
    assert reader.load(keys) == 40
    assert reader.states()[holder.address] == "alive"


def test_status_metrics_and_doctor_show_the_fleet(fleet, folder):
    holder, reader = fleet.host(), fleet.host({"metrics.port": 0})
    keys = holder.share(1)
    assert (reader.client.lookup(keys), reader.load(keys)) == (40, 40)
    eventually(lambda: sum(host.blocks for host in reader.coordinator.hosts()) == 80)
    at = "--address", reader.coordinator.address
    listed = json.loads(cli("status", "--fleet", "--json", "-", *at).stdout)["hosts"]
    assert {host["address"]: host["state"] for host in listed} == {holder.address: "alive", reader.address: "this host"}
    assert holder.address in cli("status", "--fleet", *at).stdout
    assert "from peers" in cli("status", *at).stdout
    status = reader.coordinator.status()
    assert KEY not in msgspec.json.encode(status).decode()
    with urllib.request.urlopen(status.metrics_url, timeout=WAIT) as reply:
        metrics = reply.read().decode()
    assert 'kvferry_hit_blocks_total{tier="peers"} 40.0' in metrics
    assert f'kvferry_tier_read_bytes_total{{tier="peers"}} {40.0 * PAGE}' in metrics

    checks = doctor._peers(reader.coordinator.config, doctor._coordinator(reader.coordinator.config))
    assert [(check.name, check.verdict) for check in checks] == [("Directory", "ok"), ("Peers", "ok")]


def test_without_an_address_nothing_listens_and_the_directory_is_left_alone(fleet, start):
    coordinator = start({"peers.directory": fleet.directory.url, "peers.key": KEY})
    assert psutil.Process(coordinator.pid).net_connections("inet") == []
    assert list(coordinator.status().tiers) == ["host"]
    with pytest.raises(kvferry.ConfigError, match="in no fleet"):
        coordinator.hosts()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"peers.key": None}, "needs a peers.key"),
        ({"peers.key": "short"}, "at least 16 characters"),
        ({"peers.directory": None}, "needs peers.directory"),
        ({"peers.directory": "not a URL"}, "peers.directory is not of the form"),
        ({"peers.address": "127.0.0.1"}, "give the HOST:PORT"),
        ({"peers.address": "127.0.0.1:0"}, "give the HOST:PORT"),
    ],
)
def test_settings_that_cannot_work_are_refused(fleet, overrides, message):
    with pytest.raises(kvferry.ConfigError, match=message):
        fleet.host(overrides)


def test_a_taken_port_is_refused(fleet):
    with pytest.raises(kvferry.ConfigError, match=r"cannot listen on peers\.address"):
        fleet.host({"peers.address": f"127.0.0.1:{fleet.directory.port}"})


@pytest.mark.slow
def test_the_launcher_runs_hosts_of_two_sizes_and_verifies_every_byte(folder):
    settings = "parallel.hosts=[1, 2]", "parallel.prefill=1", "workload.requests=12", "host.size=96MiB"
    done = cli("run", ROOT / "configs/fleet.toml", "--json", "-", *(f"--set={setting}" for setting in settings))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["handoffs"], report["handoffs_lost"], report["mismatches"], report["restarts"]) == (12, 0, 0, 0)
    assert report["verified_bytes"] >= report["peer_bytes"] > 0


def test_the_launcher_says_how_to_install_a_directory(folder):
    done = cli("run", ROOT / "configs/fleet.toml", env={"PATH": str(folder), "XDG_RUNTIME_DIR": str(folder)})
    assert (done.returncode, "apt install redis-server" in done.stderr) == (2, True)
