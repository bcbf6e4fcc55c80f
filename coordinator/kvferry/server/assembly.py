"""Builds a core from a config, with the things that it may not hold itself: the pool, the real tiers and the meter."""

from collections import Counter
from contextlib import ExitStack, closing
from typing import Any

from kvferry.config import Config
from kvferry.core.core import Core
from kvferry.core.index.index import Index
from kvferry.core.index.misses import Misses
from kvferry.core.index.policy import POLICIES
from kvferry.core.ledger import Ledger
from kvferry.device.host_pool import PoolMapping, create_pool
from kvferry.errors import ConfigError
from kvferry.manager.event_loop import EventLoop
from kvferry.protocol.status import Status
from kvferry.server.limits import SPARE_MEMORY, headroom
from kvferry.server.meter import Meter, Reading
from kvferry.server.status import status_of
from kvferry.tiers.base import ThreadedTier, TierContext
from kvferry.units import Size

_STAGING = 8 << 30  # For all ranks' staging buffers on their GPUs. One rank takes at most 64 MiB.


class Assembly:
    """Modules for what the config leaves off are not imported, which keeps the start quick."""

    def __init__(self, config: Config, loop: EventLoop, stack: ExitStack) -> None:
        """What has to be closed at the end goes on `stack`."""
        ledger = _open_ledger(config)
        self.pool_fd = create_pool(config.host.size)
        counters, misses = Counter[str](), Misses()
        index = Index("host", ledger, POLICIES[config.host.policy](), misses)
        mapping = PoolMapping(self.pool_fd, populate=bool(config.disk.path or config.remote.url))
        self.tiers = _open_tiers(config, TierContext(mapping.buffer, loop.post, counters, misses), ledger)
        self.meter = Meter(lambda: {**counters, "evicted_blocks": index.evicted_blocks})
        options: dict[str, Any] = {}
        if config.coordinator.timeline:
            from kvferry.server.timeline import Timeline

            timeline = stack.enter_context(closing(Timeline(config.coordinator.timeline)))
            options["replica_task_list"] = timeline.task_list
        self.core = Core(
            loop.timers,
            ledger,
            index,
            self.tiers,
            counters=counters,
            misses=misses,
            stall_timeout=config.coordinator.stall_timeout,
            handoff_capacity=config.handoff.capacity,
            record_latency=self.meter.record_latency,
            **options,
        )
        self._metrics_url: str | None = None
        if config.metrics.port is not None:
            from kvferry.server.endpoint import serving_metrics

            self._metrics_url = stack.enter_context(serving_metrics(config.metrics, self._read, loop.post))

    def status(self) -> Status:
        return status_of(self.core, self.meter, self._metrics_url)

    def tick(self) -> None:
        """Call a few times a second."""
        self.meter.tick()
        for tier in self.tiers:
            tier.tick()

    def _read(self) -> tuple[Status, Reading]:
        return self.status(), self.meter.read()


def _open_ledger(config: Config) -> Ledger:
    available, set_by = headroom()
    ledger = Ledger({"memory": max(available - SPARE_MEMORY, 0), "host": config.host.size, "staging": _STAGING})
    if ledger.reserve("host pool", {"memory": config.host.size}) is None:
        raise ConfigError(
            f"host.size is {config.host.size} but {set_by} has only {Size(ledger.free('memory'))} to spare; "
            "lower host.size, or make more memory available"
        )
    return ledger


def _open_tiers(config: Config, context: TierContext, ledger: Ledger) -> list[ThreadedTier]:
    tiers: list[ThreadedTier] = []
    if config.disk.folders:
        from kvferry.tiers.disk import DiskTier

        tiers.append(DiskTier(context, config.disk.folders, config.disk.size, ledger, POLICIES[config.host.policy]()))
    if config.remote.url:
        from kvferry.tiers.remote import RemoteTier

        tiers.append(RemoteTier(context, config.remote.url))
    return tiers
