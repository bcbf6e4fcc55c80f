"""What the connector's two halves tell each other, through vLLM."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

from kvferry.engines.common.weights import RankWeights
from kvferry.protocol.replica import Replica

# Methods that the worker half adds to vLLM's worker, for the scheduler half to call between steps.
HANDSHAKE_METHOD = "kvferry_handshake"
CHECK_METHOD = "kvferry_check_weights"
DRAIN_METHOD = "kvferry_drain"


class RankId(NamedTuple):
    stage: int
    tp_rank: int


class GroupInfo(NamedTuple):
    """A cache group that a worker serves."""

    number: int  # its position among vLLM's KV cache groups
    replica: Replica
    stage: int
    settings: dict[
        str, str
    ]  # by name: the engine's settings, the group's layers, and how their kernels lay out a block


class Handshake(NamedTuple):
    rank: RankId
    host: str
    groups: list[GroupInfo]
    weights: RankWeights


class WeightCheck(enum.IntEnum):
    NONE = 0
    SAMPLE = 1
    FULL = 2
    AFTER_CALL = 3  # a full check, after the user's own code has run in the worker
    AFTER_UPDATE = 4  # a full check, after vLLM has been asked to change the weights


@dataclass
class StepMetadata(KVConnectorMetadata):
    step: int
    runs_model: bool = False
    check: WeightCheck = WeightCheck.NONE  # how closely to look at the weights before the step runs
    fence: bool = False  # the outcome of some transfer is unknown, so stop all that were submitted before now
    failed_loads: set[str] = field(default_factory=set)  # vLLM takes the news of a failed load only from workers


class RankReport(NamedTuple):
    finished_step: int  # up to this step, all device work is queued ahead of any later copy, and all fences are done
    checked: bool  # whether `weights` comes from a look at them in this step
    weights: RankWeights
    sample_seconds: float  # what one sample of the weights costs this rank
    adapters: dict[int, str] | None  # the identity of each loaded LoRA adapter by its id, or None if nothing changed


@dataclass
class StepReport(KVConnectorWorkerMetadata):
    step: int
    ranks: dict[RankId, RankReport]

    def aggregate(self, other: "StepReport") -> "StepReport":
        return StepReport(max(self.step, other.step), self.ranks | other.ranks)
