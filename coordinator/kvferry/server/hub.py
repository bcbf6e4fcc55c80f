"""What all replicas share. Everything in the server runs on the switchboard's thread."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from kvferry.config import Config
from kvferry.core.index.index import Index
from kvferry.core.index.misses import Misses
from kvferry.core.index.policy import POLICIES
from kvferry.core.ledger import Ledger
from kvferry.core.tier import Flushed as Cleared
from kvferry.device.host_pool import PoolMapping, create_pool
from kvferry.errors import ConfigError
from kvferry.server.ghosts import Ghost
from kvferry.server.handoffs import Handoffs
from kvferry.server.hosting import GroupName, PlainGroup
from kvferry.server.limits import headroom
from kvferry.server.lower import Lower
from kvferry.server.meter import Meter
from kvferry.tiers.base import ThreadedTier as Tier
from kvferry.tiers.base import TierContext
from kvferry.units import Size

if TYPE_CHECKING:
    from kvferry.server.replicas import HostedReplica
    from kvferry.server.timeline import Timeline
    from kvferry.server.transfers import Transfer

log = logging.getLogger(__name__)

TICK = 0.25  # seconds between checks of the transfers' deadlines
SPARE_MEMORY = 128 << 20  # for the coordinator itself
_STAGING = 8 << 30  # for all ranks' staging buffers on their GPUs, of which one rank takes at most 64 MiB


class Hub:
    def __init__(self, config: Config, post: Callable[[Callable[[], object]], None]) -> None:
        available, set_by = headroom()
        memory = max(available - SPARE_MEMORY, 0)
        self.ledger = Ledger({"memory": memory, "host": config.host.size, "staging": _STAGING})
        if self.ledger.reserve("host pool", {"memory": config.host.size}) is None:
            raise ConfigError(
                f"host.size is {config.host.size} but {set_by} has only {Size(self.ledger.free('memory'))} to spare; "
                "lower host.size, or make more memory available"
            )
        self.pool = create_pool(config.host.size)
        self.counters: Counter[str] = Counter()
        misses = Misses()
        self.index = Index("host", self.ledger, POLICIES[config.host.policy](), misses)
        mapping = PoolMapping(self.pool, populate=bool(config.disk.path or config.remote.url))
        site = TierContext(mapping.buffer, post, self.counters, misses)
        self.lower = Lower(
            self._open_tiers(config, site), site, self.index, lambda: post(self.wake) if self.waiting else None
        )
        self.meter = Meter(lambda: {**self.counters, "evicted_blocks": self.index.evicted_blocks}, self.lower.lookups)
        self.timeline: Timeline | None = None
        self.metrics_url: str | None = None
        self._post = post
        self.stall_timeout = config.coordinator.stall_timeout
        self.socket_path = ""
        self.groups: dict[GroupName, PlainGroup] = {}
        self.replicas: dict[GroupName, HostedReplica] = {}
        self.handoffs = Handoffs(self, config.handoff.capacity)
        self.ghosts: list[Ghost] = []
        self.waiting: dict[Transfer, float] = {}  # for pages that others hold, and since when
        self.now = 0.0  # counts ticks, so a coordinator that was itself stopped blames no rank for the lost time
        self.paused: dict[str | None, bool] = {None: False}  # by model; None stands for all the others
        self._cleared_at: dict[str | None, float] = {None: 0.0}

    def is_paused(self, model: str) -> bool:
        return self.paused.get(model, self.paused[None])

    def set_paused(self, model: str | None, paused: bool) -> None:
        log.info("%s %s", "paused" if paused else "resumed", "all models" if model is None else repr(model))
        self.paused = {None: paused} if model is None else self.paused | {model: paused}
        for replica in list(self.replicas.values()):
            replica.start_held()

    def cleared_at(self, model: str) -> float:
        """A transfer that was submitted before this moment must come to nothing, however late it arrives."""
        return self._cleared_at.get(model, self._cleared_at[None])

    def clear(self, model: str | None, then: Cleared) -> None:
        """Takes effect at once. `then` says when it is durable in the lower tiers."""
        log.info("cleared %s", "all models" if model is None else repr(model))
        moment = time.monotonic()
        self._cleared_at = {None: moment} if model is None else self._cleared_at | {model: moment}
        self.index.clear(model)
        while self.index.collect():
            pass
        self.lower.clear(model, then)
        self.handoffs.clear(model)
        for replica in list(self.replicas.values()):
            if model in (None, replica.terms.model):
                replica.stop_transfers()

    def spread(self, actions: Iterator[Callable[[], object]]) -> None:
        """Do a long job one action at a time, answering calls between them."""
        if action := next(actions, None):
            action()
            self._post(partial(self.spread, actions))

    def wake(self) -> None:
        for transfer in list(self.waiting):
            transfer.advance()

    def tick(self) -> None:
        self.now += TICK
        self.ghosts = [ghost for ghost in self.ghosts if not ghost.lay_to_rest(self.now)]
        for replica in list(self.replicas.values()):
            replica.check_deadlines()
        self.handoffs.tick()
        self.meter.tick()
        self.lower.tick()
        self.wake()

    def _open_tiers(self, config: Config, site: TierContext) -> list[Tier]:
        """Their modules are imported only when they are used, which keeps the start quick."""
        tiers: list[Tier] = []
        if config.disk.folders:
            from kvferry.tiers.disk import DiskTier

            policy = POLICIES[config.host.policy]()
            tiers.append(DiskTier(site, config.disk.folders, config.disk.size, self.ledger, policy))
        if config.remote.url:
            from kvferry.tiers.remote import RemoteTier

            tiers.append(RemoteTier(site, config.remote.url))
        return tiers
