import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import kvferry
from support import WAIT, cli, eventually, gone


def test_one_server_an_address_and_a_clean_restart_after_a_kill(coordinator, start):
    with pytest.raises(kvferry.AddressInUse, match="another coordinator already serves"):
        start()
    assert kvferry.Admin().status().pid == coordinator.pid
    os.kill(coordinator.pid, signal.SIGKILL)
    eventually(lambda: not coordinator.running)
    assert start().pid == kvferry.Admin().status().pid


def test_the_socket_and_its_random_key_are_private_and_are_removed(coordinator):
    socket, key_file = Path(coordinator.address), Path(coordinator.address + ".key")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (socket.parent, socket, key_file)] == [0o700, 0o600, 0o600]
    key = key_file.read_bytes()
    coordinator.stop()
    assert not socket.exists()
    assert not key_file.exists()
    coordinator.start()
    assert key_file.read_bytes() != key


def test_a_pool_larger_than_the_machine_allows_is_refused(start):
    before = psutil.Process().children()  # Other tests may have left multiprocessing's resource tracker.
    with pytest.raises(kvferry.ConfigError, match=r"host\.size is 900 TiB but this .* lower host\.size"):
        start({"host.size": "900TiB"})
    assert set(psutil.Process().children()) <= set(before)


def test_a_file_at_the_address_is_left_alone(start, folder):
    (folder / "notes").write_text("mine")
    with pytest.raises(kvferry.ConfigError, match="is not a socket"):
        start({"coordinator.address": folder / "notes"})
    assert (folder / "notes").read_text() == "mine"


def test_the_coordinator_imports_neither_torch_nor_numpy(coordinator):
    mapped = Path(f"/proc/{coordinator.pid}/maps").read_text()
    assert "msgspec" in mapped
    assert "/torch/" not in mapped
    assert "/numpy/" not in mapped


def test_the_coordinator_ends_when_its_parent_is_killed(folder):
    script = (
        "import kvferry, os\nc = kvferry.Coordinator()\nc.start()\nprint(c.pid, flush=True)\nos.kill(os.getpid(), 9)"
    )
    pid = int(subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=WAIT).stdout)
    eventually(lambda: gone(pid))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_serve_runs_until_it_is_told_to_stop(folder, ending):
    address = folder / "a b.sock"
    command = [sys.executable, "-m", "kvferry", "serve", "--address", address, "--set", "host.size=1MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline() == f"Serving 1 MiB of host memory at {address}\n"
            assert f"Coordinator {server.pid}," in cli("status", "--address", address).stdout
        finally:
            server.send_signal(ending)
        assert server.wait(WAIT) == 0
    assert not address.exists()
