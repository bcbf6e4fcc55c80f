"""What the coordinator says of itself."""

import os
import time
from collections.abc import Iterator

from kvferry.protocol.messages import RankStatus, ReplicaStatus, Status, TaskStatus
from kvferry.protocol.ranks import describe, ranks_in
from kvferry.server.hub import Hub
from kvferry.server.meter import between
from kvferry.server.replicas import HostedReplica

_STUCK = 2.0  # seconds; a task that old is worth a look, well before its rank counts as stalled


def status_of(hub: Hub) -> Status:
    replicas = [hub.replicas[name] for name in sorted(hub.replicas)]
    tiers = {"host": True} | {tier.name: tier.available for tier in hub.lower.tiers}
    gate, now = hub.handoffs.gate, hub.meter.read()
    problems = [problem for replica in replicas for problem in _problems(replica)]
    for tier in hub.lower.tiers:
        if tier.problem or not tier.available:
            state = "" if tier.available else " is unavailable"
            problems.append(f"the {tier.name} tier{state}: {tier.problem or 'the log says why'}")
    problems += [f"{models} paused; `kvferry resume` carries on" for models in _paused(hub.paused)]
    if gate.held >= gate.capacity:
        problems.append("the gate is full, so new handoffs are refused; add decode replicas, or raise handoff.capacity")
    return Status(
        pid=os.getpid(),
        problems=problems,
        replicas=list(map(_replica, replicas)),
        tiers=tiers,
        ledger=hub.ledger.snapshot(),
        blocks=hub.index.blocks,
        pins=hub.index.pins,
        handoffs=gate.held,
        gate_capacity=gate.capacity,
        counters=now.counters,
        recent=between(hub.meter.latest[0], now, list(tiers)),
        since_start=between(hub.meter.first, now, list(tiers)),
        metrics_url=hub.metrics_url,
    )


def _replica(replica: HostedReplica) -> ReplicaStatus:
    absent, stalled, model = replica.absent, replica.stalled, replica.terms.model
    ranks = [
        RankStatus(
            state="absent" if absent >> rank & 1 else "stalled" if stalled >> rank & 1 else "alive",
            backlog=sum(mask >> rank & 1 for mask in replica.tasks.unanswered.values()),
        )
        for rank in range(replica.size)
    ]
    paused = replica.hub.is_paused(model)
    return ReplicaStatus(*replica.name, model, paused, len(replica.transfers), ranks, _oldest_task(replica))


def _oldest_task(replica: HostedReplica) -> TaskStatus | None:
    for task, leg in replica.copying.items():
        kind, seconds = "store" if leg.transfer.to_host else "load", time.monotonic() - leg.transfer.submitted
        return TaskStatus(task, kind, seconds, ranks_in(replica.tasks.unanswered[task]))
    return None


def _problems(replica: HostedReplica) -> Iterator[str]:
    if replica.absent:
        yield f"{replica.label} is without {describe(replica.absent)}, and moves nothing until it has every rank"
    if replica.stalled:
        yield f"{describe(replica.stalled)} of {replica.label} has stalled; restart it if it does not recover"
    if (task := _oldest_task(replica)) and task.seconds >= _STUCK:
        ranks = describe(replica.tasks.unanswered[task.id])
        yield f"{ranks} of {replica.label} has not answered for task {task.id}, a {task.kind} {task.seconds:.0f} s old"


def _paused(paused: dict[str | None, bool]) -> list[str]:
    if not paused[None]:
        return [f"{model!r} is" for model in paused if paused[model]]
    return ["all models" + "".join(f", except {model!r}," for model in paused if not paused[model]) + " are"]
