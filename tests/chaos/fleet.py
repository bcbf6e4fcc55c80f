"""A chaos run over three hosts of two sizes, with partitions, stopped peers and a directory that restarts empty."""

import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

from msgspec.structs import replace

import kvferry
from chaos.host import Chaos
from chaos.world import MODEL, STALL_TIMEOUT, ReplicaState, World
from fleets import KEY
from namespaces import Network, can_make_namespaces
from redis_servers import Server, free_port
from support import at_rest

SIZES = 1, 2, 1
DURATIONS = [0.05, 0.2, 0.9] * 6 + [4.0]  # Seconds. A peer is given up after 0.7, and a clear fails after 3.


class FleetChaos(Chaos):
    """`Chaos` looks after the ranks and the engines, and this class after the coordinators and their directory."""

    def __init__(self, options, folder):
        self.rng, self._stack = random.Random(options.seed), ExitStack()
        self.processes, self.stopped, self.starts = {}, {}, 0
        self.names = [(host, part) for host, tp in enumerate(SIZES) for part in [*range(tp), "engine"]]
        self.faults = {"kill": 2, "stop": 2, "fail_copies": 1, "cancel": 1, "clear": 2}
        self.faults |= {"kill_host": 3, "stop_host": 4, "restart_directory": 2, "stop_directory": 1}
        self._network = Network(self._stack) if can_make_namespaces() else None
        if self._network:
            self.faults |= {"cut_off_host": 3, "cut_link": 2}
            self._stack.enter_context(self._network.entered())
        else:
            print("It cannot make network namespaces, so the hosts are on loopback, and there are no partitions")
        self._namespaces = [self._network.add_host() if self._network else None for _ in SIZES]
        address = self._network.address if self._network else "127.0.0.1"
        self._directory = Server(self._stack, folder, "--bind", *{"127.0.0.1", address}, "--protected-mode", "no")
        self._hosts = [
            self._configure(number, folder, f"redis://{address}:{self._directory.port}") for number in range(3)
        ]
        model = replace(MODEL, portable=True)
        self.world = World([ReplicaState(n, self._hosts[n].address, tp, model) for n, tp in enumerate(SIZES)])
        self._lasting = {}  # For each fault that is in force: until when, and what undoes it.
        self._saw_everyone = set()  # The coordinators' processes that are known to have had the whole roster.
        self._totals, self._counters = Counter(), {}

    def _configure(self, number, folder, url):
        namespace, page = self._namespaces[number], MODEL.shard_size(1)
        settings = {
            "coordinator.address": folder / f"kvferry-{number}" / "coordinator.sock",
            "coordinator.stall_timeout": STALL_TIMEOUT,
            "host.size": 400 * page,
            "peers.address": f"{namespace.address if namespace else '127.0.0.1'}:{free_port()}",
            "peers.directory": url,
            "peers.key": KEY,
        }
        settings["coordinator.address"].parent.mkdir(mode=0o700)
        disk = {} if number else {"disk.path": folder / "disk", "disk.size": 1500 * page}
        return kvferry.Coordinator(kvferry.Config.load(None, settings | disk))

    # Processes

    def supervise(self, seconds=0):
        end = time.monotonic() + seconds
        while True:
            for name in [name for name, (until, _) in self._lasting.items() if until <= time.monotonic()]:
                self._lasting.pop(name)[1]()
            for host, namespace in zip(self._hosts, self._namespaces, strict=True):
                if not host.running:
                    status = host._child and host._child.process.returncode
                    assert status in (None, -signal.SIGKILL), f"a coordinator crashed: status {status}"
                    with namespace.entered() if namespace else nullcontext():
                        self._without_blocking(host.start)
            super().supervise()
            if time.monotonic() >= end:
                return
            time.sleep(0.01)

    def _without_blocking(self, call, *arguments):
        """Stopped ranks and engines must be continued on time. The new thread is in its starter's namespace."""
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(call, *arguments)
            while not future.done():
                self.continue_stopped()
                time.sleep(0.01)
        return future.result()

    def _for_a_while(self, name, do, undo):
        if name not in self._lasting:
            do()
            self._lasting[name] = time.monotonic() + self.rng.choice(DURATIONS), undo

    def _stop_process(self, process):
        self._for_a_while(
            process, lambda: process.send_signal(signal.SIGSTOP), lambda: process.send_signal(signal.SIGCONT)
        )

    def _note_counters(self, host):
        if host._child.process not in self._lasting:
            self._counters[host.pid] = Counter(host.status().counters)

    # Faults

    def choose_faults(self, count):
        """Each kind comes once at the start, so that a short run has them all."""
        return [*self.rng.sample(list(self.faults), len(self.faults)), *super().choose_faults(count)][:count]

    def kill_host(self):
        self._note_counters(host := self.rng.choice(self._hosts))
        os.kill(host.pid, signal.SIGKILL)
        host._child.process.wait()

    def stop_host(self):
        self._stop_process(self.rng.choice(self._hosts)._child.process)

    def stop_directory(self):
        self._stop_process(self._directory.process)

    def restart_directory(self):
        self._for_a_while("no directory", self._directory.kill, self._directory.start)

    def cut_off_host(self):
        namespace, undo = self.rng.choice(self._namespaces), ExitStack()
        self._for_a_while(namespace, lambda: undo.enter_context(self._network.without(namespace)), undo.close)

    def cut_link(self):
        """One side's packets to the other are dropped. Either may be the directory."""
        near, far = self.rng.sample([self._network, *self._namespaces], 2)
        route = f"blackhole {far.address}/32"
        self._for_a_while((near, far), lambda: near.ip(f"route add {route}"), lambda: near.ip(f"route del {route}"))

    def clear(self):
        """A weight update. The clear may fail, but then it says who may not have had it."""
        self.world.version[0] += 1
        version = self.world.version[0]
        self.until(lambda: all(one.filling[0] >= version for one in self.world.states), "an engine never submitted")
        host = self.rng.choice(self._hosts)
        self.until(lambda: host._child.process not in self._lasting, "a coordinator was never continued")
        with ThreadPoolExecutor(1) as thread:
            clearing = thread.submit(host.clear, self.rng.choice([None, MODEL.name]), 0.3)
            self.until(clearing.done, "a clear never ended")
        if error := clearing.exception():
            assert str(error).startswith("cleared on this host, but"), f"a clear failed: {error!r}"
            self._totals["failed clears"] += 1
        elif clearing.result().hosts == len(self._hosts):
            self.world.cleared[0] = version
            self._saw_everyone.add(host.pid)
            self._totals["confirmed clears"] += 1
        else:  # The directory has lost a host that is cut off, and this coordinator started after that.
            assert host.pid not in self._saw_everyone, "a clear left out a host that it had known"
            self._totals["clears that knew too few hosts"] += 1

    # Checks

    def rest(self):
        self.until(lambda: not self._lasting, "a fault never ended")
        descriptors = super().rest()
        self.until(lambda: all(len(host.hosts()) == len(SIZES) for host in self._hosts), "the fleet did not recover")
        before = [host.status().counters.get("peers_read_bytes", 0) for host in self._hosts]
        for host, earlier in zip(self._hosts, before, strict=True):
            self.until(
                lambda host=host, earlier=earlier: host.status().counters.get("peers_read_bytes", 0) > earlier,
                "a host never read from a peer again",
            )
        return descriptors

    def is_at_rest(self):
        return all(at_rest(host.status()) for host in self._hosts)

    def report(self):
        for host in self._hosts:
            self._note_counters(host)
        blocks = sum(self._counters.values(), Counter())["peers_read_bytes"] // MODEL.shard_size(1)
        print(f"Hosts read {blocks:,} blocks from each other. {dict(self._totals)}")

    def finish(self):
        for name in self.names:
            self.end(name)
        time.sleep(1.1)  # A coordinator sweeps only those sockets of dead engines that are over a second old.
        for host in self._hosts:
            host.stop()

    def close(self):
        super().close()
        for host in self._hosts:
            if host._child:
                host._child.stop(timeout=0)
        self._stack.close()
