"""What the connector's halves tell each other, through vLLM."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvferry.protocol.replica import Replica

Seat = tuple[int, int]  # pipeline stage, tensor-parallel rank


class Offer(NamedTuple):
    """A part that a worker serves."""

    group: int
    replica: Replica
    meaning: str  # a digest of which layers it holds, and how their kernels lay out a block


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    host: str
    offers: list[Offer]


@dataclass
class Orders(KVConnectorMetadata):
    step: int
    fence: bool = False  # some transfer's outcome is unknown, so drain
    failed_loads: set[str] = field(default_factory=set)  # vLLM takes this news only from workers


@dataclass
class Progress(KVConnectorWorkerMetadata):
    """For each worker, the last step whose orders and device work are done."""

    steps: dict[Seat, int]

    def aggregate(self, other: "Progress") -> "Progress":
        return Progress(self.steps | other.steps)
