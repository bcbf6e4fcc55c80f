"""Inflicts faults, restarts what they kill, and checks at the end that nothing is left over."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil
from msgspec.structs import replace

import kvferry
from chaos import actors
from chaos.coordinator import STEPS
from chaos.world import DP, MODEL, STALL_TIMEOUT, TP, World, context
from kvferry.buffers.owner import SPARE_LIFETIME
from kvferry.manager.child import Child
from kvferry.manager.link import REPLY_TIMEOUT
from support import Engine, at_rest

COORDINATOR = "coordinator"
HISTORY = 25_000  # requests
FAULTS = {"kill": 6, "stop": 6, "fail_copies": 3, "cancel": 2, "clear": 2, "pause": 1, "reattach": 1, "damage_disk": 1}
FAULTS |= {"kill_at_a_step": 3, "replace": 2}
POOL_SIZES = [blocks * MODEL.shard_size(1) for blocks in (600, 600, 400, 900)]


class Chaos:
    faults = FAULTS

    def __init__(self, options, folder):
        self.rng, self.world, self.admin = random.Random(options.seed), World(), kvferry.Admin()
        self.sabotage, self.orders, self.kills = options.sabotage, folder / "orders", Counter()
        self.may_end = False  # Whether the coordinator has been told to kill itself, or has met a successor.
        settings = {"host.size": POOL_SIZES[0], "coordinator.stall_timeout": STALL_TIMEOUT}
        self.disk = folder / "disk"
        settings |= {"disk.path": self.disk, "disk.size": 1500 * MODEL.shard_size(1)}
        self.config = kvferry.Config.load(None, settings)
        self.names = [COORDINATOR, *((dp, tp) for dp in range(DP) for tp in [*range(TP), "engine"])]
        self.processes = {}
        self.stopped = {}  # by name, until when
        self.starts = 0

    # Processes

    def pid(self, name):
        return self.processes[name].process.pid if name == COORDINATOR else self.processes[name].pid

    def is_alive(self, name):
        process = self.processes.get(name)
        return process and (process.process.poll() is None if name == COORDINATOR else process.is_alive())

    def start(self, name):
        self.starts += 1
        if name == COORDINATOR:
            while not self.start_coordinator(self.config, replacing=False):
                pass
            return
        dp_rank, part = name
        role = (
            (actors.Engine, self.world, dp_rank, self.starts) if part == "engine" else (actors.rank, self.world, *name)
        )
        self.processes[name] = context.Process(target=actors.act, args=role, daemon=True)
        self.processes[name].start()

    def start_coordinator(self, config, *, replacing):
        """Returns False if it was killed in the middle of its take-over, as some are meant to be."""
        steps = self.rng.randint(1, STEPS["a take-over"][1]) if self.starts > 1 and self.rng.random() < 0.3 else 0
        child = Child(COORDINATOR, "chaos.coordinator:serve")
        child.send((config.to_builtins(), replacing, steps, str(self.orders), self.sabotage))
        try:
            child.receive(str, 60)
        except (kvferry.Unavailable, kvferry.ConfigError) as error:
            child.stop(timeout=0)
            assert steps and "SIGKILL" in str(error), f"a coordinator could not start: {error}"  # noqa: PT017, PT018
            self.kills["a take-over"] += 1
            return False
        if old := self.processes.get(COORDINATOR):
            self.check_ending(old.process.wait(30))
            old.stop()
        self.processes[COORDINATOR], self.config, self.may_end = child, config, False
        return True

    def check_ending(self, status):
        assert self.may_end and status in (0, -signal.SIGKILL), f"the coordinator crashed: status {status}"  # noqa: PT018

    def end(self, name):
        self.stopped.pop(name, None)
        if name == COORDINATOR:
            self.processes.pop(name).stop(timeout=0)
        else:
            self.processes[name].kill()
            self.processes.pop(name).join()

    def supervise(self, seconds=0):
        """Let time pass, continuing and restarting processes."""
        end = time.monotonic() + seconds
        while True:
            self.continue_stopped()
            assert not self.world.violation.value, self.world.violation.value.decode()
            if COORDINATOR in self.processes and not self.is_alive(COORDINATOR):
                self.check_ending(self.processes[COORDINATOR].process.returncode)
                self.end(COORDINATOR)
            for name in self.names:
                if not self.is_alive(name):
                    self.start(name)
            if time.monotonic() >= end:
                return
            time.sleep(0.01)

    def continue_stopped(self):
        for name in [name for name, until in self.stopped.items() if until <= time.monotonic()]:
            del self.stopped[name]
            with suppress(ProcessLookupError):
                os.kill(self.pid(name), signal.SIGCONT)

    def until(self, condition, what, timeout=30):
        end = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < end, what
            self.supervise(0.02)

    def await_progress(self, what="verified"):
        """Every replica must get back to verified hits."""
        before = [getattr(state, what)[0] for state in self.world.states]
        self.until(
            lambda: all(
                getattr(state, what)[0] > count for state, count in zip(self.world.states, before, strict=True)
            ),
            "a replica did not recover",
        )

    # Faults

    def kill(self):
        self.end(self.rng.choice(self.names))
        time.sleep(self.rng.choice([0, 0, 0.1]))

    def doom(self, activity):
        """Have the coordinator kill itself at one of the activity's steps."""
        self.await_coordinator()
        self.orders.write_text(f"{activity} {self.rng.randint(1, STEPS[activity][1])}")
        self.may_end, process = True, self.processes[COORDINATOR].process
        process.send_signal(signal.SIGUSR1)
        return process

    def see_it_die(self, process, activity, timeout):
        """It may have finished the activity in fewer steps."""
        end = time.monotonic() + timeout
        self.until(lambda: process.poll() is not None or time.monotonic() > end, "")
        self.kills[activity] += process.poll() == -signal.SIGKILL
        process.kill()
        process.wait()

    def kill_at_a_step(self):
        process = self.doom(activity := self.rng.choice(["a store", "an eviction", "a clear"]))
        if activity == "a clear":
            self.clear()
        self.see_it_die(process, activity, 0 if activity == "a clear" else 3)

    def replace(self):
        """The successor may have another size. Either of the two may be killed on the way."""
        doomed = self.doom("a hand-over") if self.rng.random() < 0.3 else self.await_coordinator()
        self.may_end = True
        self.start_coordinator(self.config.replace({"host.size": self.rng.choice(POOL_SIZES)}), replacing=True)
        if doomed:
            self.see_it_die(doomed, "a hand-over", 0)

    def await_coordinator(self):
        self.until(lambda: COORDINATOR not in self.stopped, "the coordinator was never continued")
        self.operate(self.admin.status)

    def operate(self, call, *arguments, **options):
        """Make an operator's call, and make it again if it failed because the coordinator was meant to end."""
        end = time.monotonic() + 60
        while True:
            may_fail = self.may_end or not self.is_alive(COORDINATOR)
            try:
                return call(*arguments, **options)
            except kvferry.Unavailable:
                if not may_fail or time.monotonic() > end:
                    raise
                self.supervise(0.02)

    def stop(self):
        name = self.rng.choice(self.names)
        seconds = self.rng.choice([0.05, 0.3, 3 * STALL_TIMEOUT])
        if name == COORDINATOR and self.rng.random() < 0.1:
            seconds = REPLY_TIMEOUT + 3
        if name not in self.stopped:
            with suppress(ProcessLookupError):
                os.kill(self.pid(name), signal.SIGSTOP)
                self.stopped[name] = time.monotonic() + seconds
            if name[1] == "engine":
                self.world.states[name[0]].stopped_ms[0] += int(seconds * 1000) + 1000

    def fail_copies(self):
        self.rng.choice(self.world.states).copies_to_fail[self.rng.randrange(TP)] = self.rng.randint(1, 30)

    def cancel(self):
        self.rng.choice(self.world.states).cancel[0] = 6

    def reattach(self):
        self.rng.choice(self.world.states).reattach[self.rng.randrange(TP)] = 1

    def damage_disk(self):
        with self.rng.choice(sorted(self.disk.glob("kvferry-v*"))).open("r+b") as file:
            for _ in range(50):
                file.seek(self.rng.randrange(file.seek(0, os.SEEK_END) + 1))
                file.write(self.rng.randbytes(1))

    def clear(self):
        """A weight update. It waits only until no engine is about to submit KV from the old weights."""
        self.world.version[0] += 1
        version = self.world.version[0]
        self.until(
            lambda: COORDINATOR not in self.stopped and all(state.filling[0] >= version for state in self.world.states),
            "an engine never submitted its store",
        )
        self.operate(self.admin.clear, self.rng.choice([None, MODEL.name]), timeout=0.3)
        self.world.cleared[0] = version

    def pause(self):
        self.await_coordinator()
        with suppress(kvferry.Unavailable):
            self.admin.pause(timeout=0.3)
        self.supervise(self.rng.choice([0.05, 2 * STALL_TIMEOUT]))
        self.operate(self.admin.resume)

    # Checks

    def rest(self):
        """Stop the load. Returns the descriptors that each process then has open."""
        self.until(lambda: not self.stopped, "a process was never continued")
        self.await_progress()
        self.await_progress("delivered")
        self.world.resting[0] = 1
        self.supervise(1)
        self.until(self.is_at_rest, "pages or pins were left over", timeout=12)
        self.supervise(SPARE_LIFETIME + 1)
        descriptors = {name: psutil.Process(self.pid(name)).num_fds() for name in self.names}
        self.world.resting[0] = 0
        return descriptors

    def is_at_rest(self):
        return at_rest(self.admin.status())

    def footprint(self):
        """Each process's private memory in MB, and its threads."""
        processes = {name: psutil.Process(self.pid(name)) for name in self.names}
        return {
            name: ((p.memory_info().rss - p.memory_info().shared) / 1e6, p.num_threads())
            for name, p in processes.items()
        }

    def choose_faults(self, count):
        return self.rng.choices(list(self.faults), list(self.faults.values()), k=count)

    def inflict(self, count):
        before, inflicted = self.rest(), Counter()
        for number, fault in enumerate(self.choose_faults(count), 1):
            getattr(self, fault)()
            inflicted[fault] += 1
            self.supervise(self.rng.random() * 0.1)
            if self.rng.random() < 0.6:  # otherwise the next fault overlaps this one
                self.await_progress()
            if number % 100 == 0:
                print(f"{number} faults", flush=True)
        after = self.rest()
        assert after == before, f"descriptors were left over: {before} became {after}"
        print(f"Survived {count} faults: {dict(inflicted)}")
        self.report()

    def report(self):
        print(f"The coordinator was killed in the middle of: {dict(self.kills)}")

    def fill_histories(self):
        """The policies and the handoffs remember a bounded past, which the load alone takes many minutes to fill."""
        with ExitStack() as stack:
            engine = Engine(stack, None, model=replace(MODEL, name="filler"), name="filler")
            for number in range(HISTORY):
                engine.client.abort(engine.client.publish(engine.keys(number, 1), [0]).result())

    def soak(self, seconds):
        self.supervise(10)
        self.fill_histories()
        self.supervise(seconds / 10)
        before = self.footprint()
        self.supervise(seconds)
        after = self.footprint()
        for name, (memory, threads) in after.items():
            print(f"{name}: {before[name][0]:.1f} to {memory:.1f} MB, {before[name][1]} to {threads} threads")
        for name, (memory, threads) in after.items():
            assert memory < before[name][0] + 5, f"the memory of {name} grew"
            assert threads <= before[name][1], f"the threads of {name} grew"

    def finish(self):
        """End in order what has survived."""
        for name in self.names[1:]:
            self.end(name)
        time.sleep(1.1)  # the coordinator sweeps only those sockets of dead engines that are over a second old
        self.processes.pop(COORDINATOR).stop()

    def close(self):
        for name in list(self.processes):
            self.end(name)
