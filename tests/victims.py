"""Child processes for tests to kill or stop."""

import kvferry
from kvferry.cli.launcher.synthetic import SyntheticKv
from support import SMALL, prompt


def _replica(parent):
    [address] = parent.receive(list)
    return kvferry.Replica(address, SMALL.name, 0, 2, SMALL.block_tokens)


def rank_1(parent):
    kv = SyntheticKv(SMALL, 2, 1, 64)
    with kvferry.Worker(_replica(parent), 1, kv.tensors, kv.block_dim):
        parent.answer()
        parent.receive(None)


def client(parent):
    with kvferry.Client(_replica(parent)) as client:
        client.load(client.keys(prompt(1, 4)), range(4))
        client.store(client.keys(prompt(2, 4)), range(4, 8))
        parent.answer()
        parent.receive(None)


def producer(parent):
    with kvferry.Client(_replica(parent)) as client:
        parent.answer(client.publish(client.keys(prompt(1, 4)), range(5), b"payload").result())
        parent.receive(None)


def consumer(parent):
    with kvferry.Client(_replica(parent)) as client:
        client.claim(parent.receive(kvferry.Handoff), range(5))
        parent.receive(None)
