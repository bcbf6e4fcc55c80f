"""The manager on CPython's undocumented names. It needs neither torch nor the native module; see tests/pythons."""

import multiprocessing
import pickle
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from multiprocessing.managers import BaseManager
from pathlib import Path

import pytest

from kvferry.client.group import Group
from kvferry.core.groups import PayloadGroup, PayloadMember
from kvferry.core.task_list import TaskList
from kvferry.errors import Refused, TimedOut
from kvferry.manager.address import parse_address
from kvferry.manager.admission import Admission
from kvferry.manager.event_loop import EventLoop
from kvferry.manager.manager import CoordinatorManager
from kvferry.protocol.version import Version

KEY = "a key"


@pytest.fixture(params=["unix", "tcp"])
def address(request, monkeypatch):
    """A manager that hosts groups, on a thread of this process."""
    loop, groups = EventLoop(), {}
    monkeypatch.setattr(CoordinatorManager, "_registry", {}, raising=False)
    CoordinatorManager.register(
        "group",
        lambda wire: PayloadMember(groups, lambda name, size: PayloadGroup(loop.timers, name, TaskList(size))),
        exposed=("join", "put", "fetch", "ack", "results", "wait_for_ranks", "barrier", "acquire", "release"),
        create_method=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        asked = Path(folder, "s") if request.param == "unix" else "tcp://127.0.0.1:0"
        admission = Admission(loop)
        admission.serving = True
        server = CoordinatorManager(parse_address(asked), KEY.encode()).listen(admission)
        thread = threading.Thread(target=loop.run)
        thread.start()
        yield str(server.address)
        server.close()
        loop.stop()
        thread.join()
        loop.close()


def test_it_is_a_base_manager_that_hosts_a_task_list_barriers_and_locks(address):
    assert issubclass(CoordinatorManager, BaseManager)
    with Group(address, key=KEY) as engine:
        with pytest.raises(TimedOut, match="waiting for a Worker as rank 0"):
            engine.wait_for_ranks(0.01)
        with Group(address, tp_rank=0, key=KEY) as rank:
            engine.wait_for_ranks(30)
            [task] = engine.put([{"blocks": bytes(1 << 20)}])
            assert [one.payload for one in rank.fetch()] == [{"blocks": bytes(1 << 20)}]
            rank.ack(failed=[task])
            assert [(result.id, result.failed_mask) for result in engine.results()] == [(task, 1)]
            rank.barrier("alone").wait()
            with rank.lock("x"), pytest.raises(TimedOut, match="rank 0 of replica 0 holds it"):
                engine.lock("x").acquire(0.01)


def test_a_wrong_key_is_refused(address):
    with pytest.raises(Refused, match="different key"):
        Group(address, key="another")


def test_another_release_is_refused_by_name(address):
    reply, wire = CoordinatorManager(parse_address(address), KEY.encode()).call_open("group", "0.1.0")
    wire.close()
    assert reply == str(Version())


def test_only_registered_types_can_be_opened(address):
    with pytest.raises(Refused, match="hosts no 'dict'"):
        CoordinatorManager(parse_address(address), KEY.encode()).open("dict")


def test_a_stranger_gets_no_traceback_and_nothing_is_unpickled(address):
    where = parse_address(address)
    if hasattr(where, "port"):
        stranger = socket.create_connection((where.host, where.port))
    else:
        stranger = socket.socket(socket.AF_UNIX)
        stranger.connect(address)
    with stranger:
        stranger.settimeout(30)
        body = pickle.dumps(multiprocessing.AuthenticationError("unpickled"))
        stranger.sendall(struct.pack("!I", len(body)) + body)
        said = b"".join(iter(lambda: stranger.recv(4096), b""))
    assert b"refused" in said
    assert b"Traceback" not in said
    Group(address, key=KEY).close()


def test_connecting_does_not_fix_the_start_method(address):
    script = (
        "import multiprocessing, sys; from kvferry.client.group import Group\n"
        f"Group(sys.argv[1], key={KEY!r}).close(); multiprocessing.set_start_method('fork')"
    )
    assert subprocess.run([sys.executable, "-c", script, address], timeout=60).returncode == 0
