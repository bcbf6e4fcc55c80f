"""How a fleet scales and fails, with real coordinators and a real directory on loopback.

    fleet_scale.py hits TRACE         four hosts' hit rate, against that of one host of their total size
    fleet_scale.py directory TRACE    what each request costs the directory, from 2 to 64 hosts
    fleet_scale.py costs              the costs that grow with the number of hosts
    fleet_scale.py faults             what a stopped or dead peer or directory costs a lookup, and a local hit

A trace's requests go to hosts at random, one at a time, and each of its blocks takes one page.
"""

import argparse
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, chain
from queue import SimpleQueue
from typing import Any

import torch

import kvferry
from kvferry.cli.benchmarks import median_time, timed
from kvferry.cli.launcher.redis_server import REQUIREMENTS, find_program, free_port, redis_server
from kvferry.cli.launcher.trace import TRACE_BLOCK_TOKENS, read_trace
from kvferry.core.fleet.ports import Update
from kvferry.manager.address import parse_peer_address
from kvferry.protocol.fleet import Member, Signer
from kvferry.tiers.peers.channel import Channel
from kvferry.tiers.peers.directory import RedisDirectory
from kvferry.units import Size

Prompts = Sequence[list[str]]  # The hashes of each request's whole blocks.

FLEET_SIZES = 2, 8, 64
HOST_SIZE = 32 << 20  # In those fleets. A prompt is cut to what fits.
IDLE_TIME = 3.0
MANY_HOSTS = 1000


class Fleet(ExitStack):
    def __init__(self, page_size: int, longest_prompt: int) -> None:
        super().__init__()
        program = find_program() or sys.exit(f"It needs {REQUIREMENTS}.")
        self.url, self.directory = self.enter_context(redis_server(program))
        self.key = secrets.token_hex(16)
        self.hosts: list[kvferry.Coordinator] = []
        self.clients: list[kvferry.Client] = []
        self._folder = self.enter_context(tempfile.TemporaryDirectory(prefix="kvferry-"))
        self._blocks = torch.zeros(longest_prompt, page_size, dtype=torch.uint8)  # The hosts take turns to use them.

    def add_host(self, size: int) -> kvferry.Client:
        port = free_port()
        settings = {"host.size": size, "coordinator.address": f"{self._folder}/{port}.sock", "remote.url": None}
        settings |= {"peers.address": f"127.0.0.1:{port}", "peers.directory": self.url, "peers.key": self.key}
        self.hosts.append(self.enter_context(kvferry.Coordinator(kvferry.Config.load(None, settings))))
        replica = kvferry.Replica(self.hosts[-1].address, "trace")
        self.enter_context(kvferry.Worker(replica, 0, [self._blocks]))
        self.clients.append(self.enter_context(kvferry.Client(replica)))
        return self.clients[-1]

    def replay(self, prompts: Prompts, salt: str = "") -> float:
        """Returns the share of the blocks that were loaded."""
        loaded, rng = 0, random.Random(0)
        for prompt in prompts:
            client = rng.choice(self.clients)
            loaded += serve(client, keys := client.keys_from_hashes(prompt, salt=salt))
            client.store(keys, range(len(keys))).result()
        return loaded / sum(map(len, prompts))

    def directory_totals(self) -> Counter[str]:
        """Hints are all that it gets and sets. Every other command belongs to a poll, and each poll has one TIME."""
        commands, cpu = self.directory.info("commandstats"), self.directory.info("cpu")
        totals = Counter({name.removeprefix("cmdstat_"): stats["calls"] for name, stats in commands.items()})
        totals["microseconds"] = int((cpu["used_cpu_sys"] + cpu["used_cpu_user"]) * 1e6)
        return totals

    def cost(self, action: Callable[[], object], times: int) -> tuple[float, float]:
        """The microseconds of CPU that an action takes in the directory, and in this process."""
        before, began = self.directory_totals(), time.process_time()
        for _ in range(times):
            action()
        here = (time.process_time() - began) * 1e6
        return (self.directory_totals() - before)["microseconds"] / times, here / times


def serve(client: kvferry.Client, keys: kvferry.Keys) -> int:
    found = client.lookup(keys)
    return found and client.load(keys[:found], range(found)).result()


def read_prompts(options: argparse.Namespace) -> Prompts:
    trace = read_trace(options.trace or sys.exit("It needs a trace."), options.requests)
    ids = (request.hash_ids[: request.input_length // TRACE_BLOCK_TOKENS] for request in trace)
    return [list(map(str, prompt)) for prompt in ids if prompt]


def hits(options: argparse.Namespace) -> None:
    prompts = read_prompts(options)
    distinct = len(set(chain.from_iterable(prompts)))
    for share in options.shares:
        rates = []
        for hosts in 4, 1:
            with Fleet(options.page_size, max(map(len, prompts))) as fleet:
                for _ in range(hosts):
                    fleet.add_host(int(distinct * share / 100) // hosts * options.page_size)
                rates.append(fleet.replay(prompts))
        print(f"{share:g}%: four hosts {rates[0]:.3f}, one {rates[1]:.3f}, ratio {rates[0] / rates[1]:.2f}", flush=True)


def directory(options: argparse.Namespace) -> None:
    prompts = [prompt[: HOST_SIZE // options.page_size] for prompt in read_prompts(options)]
    with Fleet(options.page_size, max(map(len, prompts))) as fleet:
        for size in FLEET_SIZES:
            while len(fleet.clients) < size:
                fleet.add_host(HOST_SIZE)
            clear_time = timed(fleet.hosts[0].clear)
            time.sleep(1)  # Every host reads the roster after a clear.
            start = fleet.directory_totals()
            time.sleep(IDLE_TIME)
            middle = fleet.directory_totals()
            rate = fleet.replay(prompts, f"{size} hosts")
            idle, busy = middle - start, fleet.directory_totals() - middle
            poll_cost = idle["microseconds"] / idle["time"]
            request_cost = (busy["microseconds"] - busy["time"] * poll_cost) / len(prompts)
            print(
                f"{size} hosts: a request reads {busy['get'] / len(prompts):.2f} hints and writes "
                f"{busy['set'] / len(prompts):.2f}, for {request_cost:.0f} µs of the directory's CPU, with a hit rate "
                f"of {rate:.3f}; a host polls {idle['time'] / size / IDLE_TIME:.1f} times a second, for "
                f"{poll_cost:.0f} µs; a clear takes {clear_time:.2f} s",
                flush=True,
            )


def costs(options: argparse.Namespace) -> None:
    """A coordinator's own directory client stands for each of many hosts."""

    def wait_for(method: Callable[..., None], *arguments: object) -> None:
        outcomes = SimpleQueue[Any]()
        method(*arguments, outcomes.put)
        if isinstance(outcome := outcomes.get(), Exception):
            raise outcome

    def advertise() -> None:
        wait_for(client.advertise, members[0].address, [os.urandom(16) for _ in range(128)])

    def sent() -> int:
        return int(fleet.directory.info("stats")["total_net_output_bytes"])

    members = [Member(f"host-{number}.invalid:7700", 3600, applied=bytes(16)) for number in range(MANY_HOSTS)]
    with Fleet(options.page_size, 1) as fleet:
        client = RedisDirectory(fleet.url, Signer(fleet.key.encode()), lambda action: action() and None)
        fleet.callback(client.close, None)
        repair = fleet.cost(partial(wait_for, client.poll, Update(members, {}, False, None)), 20)
        before = sent()
        reading = fleet.cost(partial(wait_for, client.poll, Update(members[:1], {}, False, None)), 100)
        print(f"A roster of {MANY_HOSTS:,} hosts has {(sent() - before) / 100 / 1000:.0f} kB.")
        print("Reading it takes {:,.0f} µs of the directory's CPU, and {:,.0f} µs of the host's.".format(*reading))
        print("Putting it back takes {:,.0f} µs and {:,.0f} µs.".format(*repair))
        before = fleet.directory.info("memory")["used_memory"]
        batch, _ = fleet.cost(advertise, 500)
        memory = (fleet.directory.info("memory")["used_memory"] - before) / 500 / 128
        print(f"A hint in a full batch takes {batch / 128:.1f} µs of the directory's CPU, and {memory:.0f} bytes.")
        fleet.directory.flushall()
        fleet.add_host(HOST_SIZE)
        address = parse_peer_address(fleet.hosts[0].config.peers.address)

        def connect() -> None:
            with closing(Channel.open(address, fleet.key.encode())):
                pass

        print(f"A new connection to a peer takes {median_time(connect, 200) * 1e6:,.0f} µs.")


def faults(options: argparse.Namespace) -> None:
    """The prompt that misses is one that the other host has. The one that hits is wholly local."""
    for victim, ending in [(victim, ending) for victim in ("peer", "directory") for ending in ("SIGSTOP", "SIGKILL")]:
        with Fleet(options.page_size, 16) as fleet:
            holder, reader = fleet.add_host(HOST_SIZE * 4), fleet.add_host(HOST_SIZE * 4)
            theirs, ours = (reader.keys_from_hashes(list(accumulate(letter * 16))) for letter in "ab")
            holder.store(theirs, range(16)).result()
            reader.store(ours, range(16)).result()
            fleet.hosts[0].flush()
            assert reader.lookup(theirs) == 16
            hit = partial(median_time, partial(serve, reader, ours), 300)
            pid = fleet.hosts[0].pid if victim == "peer" else fleet.directory.info("server")["process_id"]
            before = hit()
            os.kill(pid, signal.Signals[ending])
            try:
                misses = [timed(partial(reader.lookup, theirs)) for _ in range(20)]
                during = hit()
                assert (reader.lookup(theirs), serve(reader, ours)) == (0, 16)
            finally:
                os.kill(pid, signal.SIGCONT)
        slowest = ", ".join(f"{seconds:.3f}" for seconds in sorted(misses)[-3:])
        hit_times = f"a local hit takes {during * 1e6:,.0f} µs, against {before * 1e6:,.0f} before"
        print(f"{ending} to the {victim}: the slowest of 20 misses take {slowest} s; {hit_times}")


if __name__ == "__main__":
    cases = {case.__name__: case for case in (hits, directory, costs, faults)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("trace", nargs="?", help="requests in the Mooncake format")
    parser.add_argument("--page-size", type=Size.parse, default="64KiB", help="default: 64KiB")
    parser.add_argument("--requests", type=int, help="only the trace's first requests")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[5], help="the fleet's size, in %% of the distinct blocks"
    )
    arguments = parser.parse_args()
    cases[arguments.case](arguments)
