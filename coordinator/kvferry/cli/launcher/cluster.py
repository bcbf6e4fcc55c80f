"""Starts, supervises and stops a coordinator and its DP x TP ranks."""

import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product

from kvferry.cli.launcher.commands import RankCommand, RankSpec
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
        config.parallel.tp,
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
    """A coordinator and its ranks. Leaving the `with` block, in any way, stops all of their processes."""

    coordinator: Coordinator
    clients: list[Client]

    def __init__(self, config: Config) -> None:
        self.config = config
        self.ranks: dict[tuple[int, int], Child] = {}  # by dp_rank and tp_rank
        self.restarts = 0
        self._engine = f"run-{os.getpid()}"
        self._rank_ids = list(product(range(config.parallel.dp), range(config.parallel.tp)))

    def __enter__(self) -> "Cluster":
        with ExitStack() as stack:
            self.coordinator = start_coordinator(self.config, stack)
            self._spare_memory = headroom().size // len(self._rank_ids)
            stack.callback(self._stop_ranks)
            self._start_ranks(self._rank_ids)
            self.clients = [
                stack.enter_context(Client(replica_of(self.config, self.coordinator.address, self._engine, dp_rank)))
                for dp_rank in range(self.config.parallel.dp)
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
                self._stop_stalled()
                self.coordinator.start()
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

    def _stop_stalled(self) -> None:
        try:
            replicas = [replica for replica in self.coordinator.status().replicas if replica.engine == self._engine]
        except Unavailable:
            self.coordinator.stop()
            return
        for replica in replicas:
            for tp_rank, rank in enumerate(replica.ranks):
                if rank.state != "alive":
                    self.ranks[replica.dp_rank, tp_rank].stop(timeout=0)

    def _start_ranks(self, rank_ids: list[tuple[int, int]]) -> None:
        threads = max(len(os.sched_getaffinity(0)) // len(self._rank_ids), 1)
        config, address = self.config.to_builtins(), self.coordinator.address
        for dp_rank, tp_rank in rank_ids:
            if dead := self.ranks.get((dp_rank, tp_rank)):
                dead.stop()
            child = self.ranks[dp_rank, tp_rank] = Child(
                f"rank {tp_rank} of replica {dp_rank}",
                "kvferry.cli.launcher.rank:main",
                {"OMP_NUM_THREADS": str(threads)},
            )
            child.send(RankSpec(config, address, self._engine, dp_rank, tp_rank, self._spare_memory))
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
