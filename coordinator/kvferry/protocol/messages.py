"""What the coordinator tells workers and operators."""

import msgspec

from kvferry.core.ledger import Snapshot

MAX_KEYS = 1 << 20  # in one call
ID_SIZE = 8  # block ids and pages travel as packed 64-bit integers


class Move(msgspec.Struct, array_like=True, tag=0):
    """Copy between device blocks and the pool's pages."""

    to_host: bool
    blocks: bytes
    pages: bytes
    submitted: float  # when the client was called, on the host's monotonic clock


class Cancel(msgspec.Struct, array_like=True, tag=1):
    task: int


class Drain(msgspec.Struct, array_like=True, tag=2):
    """Finish every earlier task, then meet the operator at a barrier."""

    barrier: str
    timeout: float


Order = Move | Cancel | Drain


class RankStatus(msgspec.Struct):
    state: str  # "alive", "stalled" or "absent"
    backlog: int  # tasks that it has yet to answer for


class TaskStatus(msgspec.Struct):
    id: int
    kind: str  # "load" or "store"
    seconds: float  # since its client was called
    unanswered: list[int]  # ranks


class ReplicaStatus(msgspec.Struct):
    engine: str
    dp_rank: int
    model: str
    paused: bool
    transfers: int
    ranks: list[RankStatus]
    oldest_task: TaskStatus | None


class Period(msgspec.Struct):
    """What happened in a span of time that ends now."""

    seconds: float
    lookup_blocks: int
    hit_rate: dict[str, float]  # each tier's share of the blocks that were looked up
    misses: dict[str, int]  # lookups that stopped short, by the reason for their first missing block
    calls: dict[str, int]  # lookups, loads and stores
    latency_ms: dict[str, dict[str, float]]  # percentiles, for the calls of which there were any
    gb_per_s: dict[str, float]  # over the whole span, idle time included
    events: dict[str, int]  # the other counters that moved: evictions, failures, sheds and handoffs


class Status(msgspec.Struct):
    pid: int
    problems: list[str]  # what an operator should look at; empty when all is well
    replicas: list[ReplicaStatus]
    tiers: dict[str, bool]  # whether each is available, nearest first
    ledger: Snapshot
    blocks: int
    pins: int
    handoffs: int  # in the gate
    gate_capacity: int
    counters: dict[str, int]
    recent: Period
    since_start: Period
    metrics_url: str | None
