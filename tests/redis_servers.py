"""Real Valkey or Redis servers on loopback."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress

import pytest
import redis

from kvferry.cli.launcher.redis_server import free_port
from support import eventually

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")
needs_redis = pytest.mark.skipif(not PROGRAM and not os.environ.get("CI"), reason="needs valkey-server or redis-server")


class Server:
    """`arguments` are the server's, and `options` are for the test's own client. It saves only when told to."""

    def __init__(self, stack, folder, *arguments, port=None, **options):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._stack = stack
        self._settings = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--dir", folder, *arguments]
        self._settings += ["--repl-diskless-sync-delay", 0]
        self.client = stack.enter_context(redis.Redis("127.0.0.1", self.port, retry=None, **options))
        self.start()

    def start(self, *arguments):
        command = [PROGRAM, *map(str, [*self._settings, *arguments])]
        self.process = self._stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        self._stack.callback(self.process.kill)
        eventually(self.answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, *arguments):
        """Kill it, and start it again from whatever it last saved."""
        self.kill()
        self.start(*arguments)

    def answers(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def pages(self):
        return [name for name in self.client.scan_iter() if b"token" not in name]

    def follow(self, primary):
        self.client.replicaof("127.0.0.1", primary.port)
        self.catch_up(primary)

    def catch_up(self, primary):
        def position(server):
            info = server.client.info("replication")
            return info.get("master_link_status", "up"), info["master_replid"], info["master_repl_offset"]

        eventually(lambda: position(self) == position(primary))

    def promote(self):
        self.client.replicaof("NO", "ONE")


def start_cluster(stack, folder, primaries, spares=0):
    """The primaries share the slots evenly. The spares, which come after them in the list, have none."""
    buses = [free_port() for _ in range(primaries + spares)]
    options = "--cluster-enabled", "yes", "--cluster-port"
    nodes = [Server(stack, tempfile.mkdtemp(dir=folder), *options, bus) for bus in buses]
    for number, node in enumerate(nodes):
        if number < primaries:
            slots = range(16384 * number // primaries, 16384 * (number + 1) // primaries)
            node.client.execute_command("CLUSTER", "ADDSLOTS", *slots)
        node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
    for node in nodes[1:]:
        node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
    eventually(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes))
    return nodes
