"""What the processes of a chaos run share. It is all plain shared memory, so that a kill leaves no lock held."""

import multiprocessing
from dataclasses import dataclass

import torch

import kvferry
from kvferry.cli.launcher.synthetic import SyntheticKv
from kvferry.config import ModelConfig

TP = DP = 2
MODEL = ModelConfig("chaos", layers=2, kv_heads=2, head_dim=64, block_tokens=16)
BLOCKS = 256
STALL_TIMEOUT = 0.5
NOT_FILLING = 1 << 40

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["chaos.actors"])  # so that a restart does not import torch again


def numbers(count=1, value=0):
    return context.RawArray("q", [value] * count)


@dataclass
class ReplicaState:
    """One replica. Its KV outlives its processes, so the client can check it even while a rank is stopped."""

    dp_rank: int
    address: str | None = None
    tp: int = TP
    model: ModelConfig = MODEL

    def __post_init__(self):
        self.memory = [numbers(BLOCKS * self.model.shard_size(self.tp) // 8) for _ in range(self.tp)]
        self.drains_asked, self.drains_done = numbers(), numbers(self.tp)
        self.copies_to_fail, self.reattach = numbers(TP), numbers(TP)
        self.cancel = numbers()
        self.filling = numbers(value=NOT_FILLING)  # the version of the weights in a store not yet submitted
        self.stopped_ms = numbers()  # how long the client has been, or is about to be, stopped
        self.verified, self.unavailable, self.delivered = numbers(), numbers(), numbers()
        self.inbox = context.RawArray("c", 1000)  # a handle from another replica, and what its blocks should hold

    def kv(self, rank):
        storage = torch.frombuffer(self.memory[rank], dtype=torch.uint8)
        return SyntheticKv(self.model, self.tp, rank, BLOCKS, storage=storage)

    def replica(self):
        return kvferry.Replica(self.address, MODEL.name, self.dp_rank, self.tp, MODEL.block_tokens)


class World:
    def __init__(self, states=None):
        self.states = states or [ReplicaState(dp_rank) for dp_rank in range(DP)]
        self.version = numbers()  # of the weights: it changes the KV but not the keys
        self.cleared = numbers()  # no older version may be served
        self.resting = numbers()
        self.violation = context.RawArray("c", 2000)

    def violate(self, message):
        self.violation.value = self.violation.value or message.encode()[:1999]
