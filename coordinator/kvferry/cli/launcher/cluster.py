"""Starts, supervises and stops a coordinator and its DP x TP ranks, or those of several hosts."""

import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack

from kvferry.cli.launcher.commands import RankCommand, RankSpec
from kvferry.cli.launcher.hosts import host_configs
from kvferry.client.client import Client
from kvferry.client.coordinator import Coordinator
from kvferry.config import Config
from kvferry.device.pool_file import PoolFile
from kvferry.errors import AddressInUse, Unavailable
from kvferry.manager.address import parse_address
from kvferry.manager.child import Child
from kvferry.protocol.replica import Replica
from kvferry.server.limits import headroom

log = logging.getLogger(__name__)

_START_TIMEOUT = 600.0  # many ranks may be importing torch on few cores
_COMMAND_TIMEOUT = 60.0


def replica_of(config: Config, address: str, engine: str, dp_rank: int) -> Replica:
    model = config.model
    return Replica(
        address,
        f"{model.name} (synthetic KV)",  # a real engine may share the coordinator, and must never be served this
        dp_rank,
        config.parallel.sizes[dp_rank],
        model.block_tokens,
        engine=engine,
        replicated=model.mla,
        key=config.coordinator.key,
    )


def start_coordinator(config: Config, stack: ExitStack) -> Coordinator:
    """Start a coordinator at the default address, where `kvferry status` looks. If that is taken, use a private one."""
    pool_file = PoolFile(parse_address(config.coordinator.address).local())
    pool_id = pool_file.adoptable_pool()
    try:
        # Engines that keep a pool there are waiting for their own coordinator. This one would adopt it, and resize it.
        if config.coordinator.address or pool_id is None or not pool_file.is_held(pool_id):
            return stack.enter_context(Coordinator(config))
    except AddressInUse:
        if config.coordinator.address:
            raise
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvferry-"))
    return stack.enter_context(Coordinator(config.replace({"coordinator.address": f"{folder}/run.sock"})))


class Cluster:
    """Coordinators and their ranks. Leaving the `with` block, in any way, stops all of their processes."""

    coordinators: list[Coordinator]  # One for all replicas, or in a fleet, one for each.
    clients: list[Client]

    def __init__(self, config: Config) -> None:
        self.config = config
        self.ranks: dict[tuple[int, int], Child] = {}  # by dp_rank and tp_rank
        self.restarts = 0
        self._engine = f"run-{os.getpid()}"
        self._rank_ids = [(dp_rank, rank) for dp_rank, tp in enumerate(config.parallel.sizes) for rank in range(tp)]

    @property
    def coordinator(self) -> Coordinator:
        return self.coordinators[0]

    def __enter__(self) -> "Cluster":
        with ExitStack() as stack:
            self.coordinators = [start_coordinator(config, stack) for config in host_configs(self.config, stack)]
            self._spare_memory = headroom().size // len(self._rank_ids)
            stack.callback(self._stop_ranks)
            self._start_ranks(self._rank_ids)
            self.clients = [
                stack.enter_context(Client(replica_of(self.config, self._address_of(dp_rank), self._engine, dp_rank)))
                for dp_rank in range(len(self.config.parallel.sizes))
            ]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self._stop_ranks()  # Otherwise the clients would wait for their transfers as they close.
        self._stack.close()

    def run_commands(self, commands: Sequence[RankCommand]) -> int:
        """Have each replica's ranks run its command. Returns how many blocks they found wrong."""
        for (dp_rank, _), child in self.ranks.items():
            child.send(commands[dp_rank])
        wrong, failure = 0, None
        for child in self.ranks.values():
            try:
                wrong += child.receive(int, _COMMAND_TIMEOUT)
            except Unavailable as error:
                child.stop(timeout=0)
                failure = error
        if failure and not wrong:
            raise failure
        return wrong

    def recover(self, cause: Exception) -> None:
        """Restart what has died or stalled, and wait until all is serving again with no copy in flight."""
        while True:
            if self.restarts >= self.config.workload.restarts:
                raise Unavailable(f"{cause}; giving up, as workload.restarts is {self.config.workload.restarts}")
            self.restarts += 1
            log.warning("%s; restarting", cause)
            try:
                for coordinator in self.coordinators:
                    self._stop_stalled(coordinator)
                    coordinator.start()
                self._start_ranks(
                    [rank_id for rank_id, child in self.ranks.items() if child.process.poll() is not None]
                )
                self.run_commands([RankCommand(drain=True)] * len(self.clients))
                for client in self.clients:
                    client.wait_until_serving(self.config.coordinator.stall_timeout)
            except Unavailable as error:
                cause = error
            else:
                return

    def _address_of(self, dp_rank: int) -> str:
        return self.coordinators[dp_rank % len(self.coordinators)].address

    def _stop_stalled(self, coordinator: Coordinator) -> None:
        try:
            replicas = [replica for replica in coordinator.status().replicas if replica.engine == self._engine]
        except Unavailable:
            coordinator.stop()
            return
        for replica in replicas:
            for tp_rank, rank in enumerate(replica.ranks):
                if rank.state != "alive":
                    self.ranks[replica.dp_rank, tp_rank].stop(timeout=0)

    def _start_ranks(self, rank_ids: list[tuple[int, int]]) -> None:
        threads = max(len(os.sched_getaffinity(0)) // len(self._rank_ids), 1)
        config = self.config.to_builtins()
        for dp_rank, tp_rank in rank_ids:
            if dead := self.ranks.get((dp_rank, tp_rank)):
                dead.stop()
            child = self.ranks[dp_rank, tp_rank] = Child(
                f"rank {tp_rank} of replica {dp_rank}",
                "kvferry.cli.launcher.rank:main",
                {"OMP_NUM_THREADS": str(threads)},
            )
            child.send(RankSpec(config, self._address_of(dp_rank), self._engine, dp_rank, tp_rank, self._spare_memory))
        starting = [self.ranks[rank_id] for rank_id in rank_ids]
        try:
            while starting:
                starting[0].receive(int, _START_TIMEOUT)
                del starting[0]
        finally:
            for child in starting:
                child.stop(timeout=0)

    def _stop_ranks(self) -> None:
        with ExitStack() as stack:
            for child in self.ranks.values():
                child.dismiss()
                stack.callback(child.stop, timeout=2)
