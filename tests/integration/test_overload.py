"""A coordinator at its stated limits. The simulator checks how the work grows; these check the real processes."""

import resource
from concurrent.futures import wait
from contextlib import ExitStack, closing

import pytest
import torch

import kvferry
from kvferry.manager.admission import MAX_CONNECTIONS
from kvferry.manager.link import Link
from support import PAGE, WAIT, Engine, at_rest, eventually


def test_stores_and_loads_that_far_exceed_the_pool_all_succeed(start, stack, folder):
    coordinator = start({"host.size": 64 * PAGE, "disk.path": folder / "disk", "disk.size": "64MiB"})
    engine, bystander = Engine(stack, None, blocks=4000), Engine(stack, None, name="bystander")
    prompts = [(engine.keys(number, 4), range(4 * number, 4 * number + 4)) for number in range(1000)]
    packed = b"".join(keys.packed for keys, _ in prompts)
    engine.kv[0].fill(packed, range(4000))
    for batch in range(0, 1000, 250):
        stores = [engine.client.store(keys, blocks) for keys, blocks in prompts[batch : batch + 250]]
        assert [store.result(WAIT) for store in stores] == [4] * 250
        coordinator.flush()

    engine.kv[0].scrub(range(4000))
    loads = [engine.client.load(keys, blocks) for keys, blocks in prompts]
    while wait(loads, 0.01).not_done:
        bystander.client.lookup(prompts[0][0])
        assert bystander.client.connected
    assert [load.result() for load in loads] == [4] * 1000
    assert engine.kv[0].count_wrong(packed, range(4000)) == 0
    eventually(lambda: at_rest(coordinator.status()))


def test_an_operator_can_clear_when_engines_have_taken_every_connection(coordinator, stack):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    engine = Engine(stack, None)
    engine.store(keys := engine.keys(1, 4))
    with ExitStack() as links:
        for number in range(1, MAX_CONNECTIONS - 2):  # Each is a replica of its own.
            link = links.enter_context(closing(Link(None, None, "client", WAIT)))
            link.call("join", ("", number), engine.replica.spec, (), False)
        with pytest.raises(kvferry.Refused, match="limit of 2048 connections"):
            kvferry.Worker(kvferry.Replica(None, "one too many", engine="x"), 0, [torch.zeros(1, 16)]).start()
        coordinator.pause()
        assert coordinator.clear().blocks == {"host": 4}
        coordinator.resume()
        assert (engine.load(keys), engine.store(keys)) == (0, 4)
