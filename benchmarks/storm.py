"""`scale.py storm`: one replica submits far more than the pool holds, all at once, while another replica looks up."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection

import kvferry
from kvferry.cli.benchmarks import cpu_seconds, p99, private_coordinator
from kvferry.core.loads import Load
from kvferry.core.sessions import MAX_TRANSFERS
from kvferry.core.stores import Store

BLOCKS = 4  # In one transfer.
PAGE_SIZE = 4096
POOL_PAGES = 256


@contextmanager
def engine(address: str, model: str, blocks: int) -> Iterator[kvferry.Client]:
    import torch  # The other cases of scale.py time the garbage collector, in a process without torch.

    replica = kvferry.Replica(address, model, engine=model)
    tensor = torch.zeros(blocks, PAGE_SIZE, dtype=torch.uint8)
    with kvferry.Worker(replica, 0, [tensor]), kvferry.Client(replica) as client:
        yield client


def bystander(address: str, parent: Connection) -> None:
    """From one message of the parent to the next, look up once a millisecond. Then send the times, in milliseconds."""
    with engine(address, "bystander", BLOCKS) as client:
        keys = client.keys(range(16 * BLOCKS))
        parent.send("ready")
        while parent.recv():
            times = []
            while not parent.poll(0.001):
                started = time.perf_counter()
                client.lookup(keys)
                times.append((time.perf_counter() - started) * 1e3)
            parent.recv()
            parent.send(times)


def storm(_: int) -> None:
    """The bystander has a process of its own, so that it does not wait for the busy replica's GIL."""
    spawn = get_context("spawn")
    ours, theirs = spawn.Pipe()
    with (
        tempfile.TemporaryDirectory(prefix="kvferry-") as folder,
        private_coordinator({"host.size": POOL_PAGES * PAGE_SIZE, "disk.path": folder, "disk.size": "1GiB"}) as server,
        engine(server.address, "busy", BLOCKS * MAX_TRANSFERS[Load]) as client,
    ):
        (other := spawn.Process(target=bystander, args=(server.address, theirs), daemon=True)).start()
        ours.recv()

        def run(name: str, submit: Callable[..., Future[int]], prompts: Sequence[kvferry.Keys]) -> None:
            ours.send("start")
            started, cpu = time.perf_counter(), cpu_seconds([server.pid])
            futures = [submit(keys, range(n * BLOCKS, (n + 1) * BLOCKS)) for n, keys in enumerate(prompts)]
            whole = sum(future.result() == BLOCKS for future in futures)
            seconds, cpu = time.perf_counter() - started, cpu_seconds([server.pid]) - cpu
            ours.send("stop")
            lookups = ours.recv()
            print(
                f"{len(prompts):,} {name}: {whole:,} whole in {seconds:.2f} s, with {cpu / len(prompts) * 1e3:.2f} ms "
                f"of CPU each; {len(lookups):,} lookups, p99 {p99(lookups):.1f} ms, longest {max(lookups):.1f} ms"
            )
            server.flush()

        def new_prompts(count: int, salt: str) -> list[kvferry.Keys]:
            return [client.keys(range(16 * BLOCKS), salt=f"{salt} {count} {n}") for n in range(count)]

        for count in 200, 1000, MAX_TRANSFERS[Store]:
            run("waiting stores", client.store, new_prompts(count, "store"))
        for count in 200, 1000, MAX_TRANSFERS[Load]:
            prompts = new_prompts(count + POOL_PAGES, "load")  # The last ones push the others out of the pool.
            for keys in prompts:
                client.store(keys, range(BLOCKS)).result()
            server.flush()
            run("disk loads", client.load, prompts[:count])
        ours.send(None)
        other.join()
