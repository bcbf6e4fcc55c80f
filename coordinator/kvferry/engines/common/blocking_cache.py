"""`BlockingCache`: a one-rank replica for engines that wait for each transfer."""

import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import NamedTuple

import torch

from kvferry.client.client import Client
from kvferry.client.worker import Worker
from kvferry.engines.common.options import CoordinatorChoice
from kvferry.errors import Unavailable
from kvferry.protocol.keys import Keys
from kvferry.protocol.replica import Replica


class ModelNames(NamedTuple):
    """What `kvferry status`, `clear` and `pause` call a model."""

    label: str  # equal for copies of the model, and part of every key
    aliases: tuple[str, ...]

    @classmethod
    def of(cls, label: str, known_as: Iterable[str | None]) -> "ModelNames":
        return cls(label, tuple(dict.fromkeys(filter(None, known_as))))


class BlockingCache:
    """A client and its only worker, which join the chosen coordinator as soon as there is one.

    `load` and `store` return the number of blocks done. If the coordinator does not answer, every call raises
    `Unavailable`, as does asking the client for keys. Either way, nothing touches the blocks any more.
    """

    def __init__(
        self,
        coordinator: CoordinatorChoice,
        names: ModelNames,
        tensors: Sequence[torch.Tensor],
        block_dim: int,
        block_tokens: int,
    ) -> None:
        replica = Replica(
            coordinator.ensure(),
            names.label,
            block_tokens=block_tokens,
            engine=f"{os.getpid()}-{secrets.token_hex(4)}",
            aliases=names.aliases,
            key=coordinator.config.coordinator.key,
        )
        with ExitStack() as stack:
            self._worker = stack.enter_context(Worker(replica, 0, tensors, block_dim, required=False))
            self.client = stack.enter_context(Client(replica, required=False))
            self._stack = stack.pop_all()

    def lookup(self, keys: Keys) -> int:
        found = self.client.lookup(keys)
        self._check_connected()
        return found

    def lookup_each(self, keys: Keys) -> list[bool]:
        cached = self.client.lookup_each(keys)
        self._check_connected()
        return cached

    def load(self, keys: Keys, block_ids: Sequence[int]) -> int:
        return self.load_together([(keys, block_ids)])

    def store(self, keys: Keys, block_ids: Sequence[int]) -> int:
        return self.store_together([(keys, block_ids)])

    def load_together(self, transfers: Iterable[tuple[Keys, Sequence[int]]]) -> int:
        """Run several loads at once. Returns the least of their counts."""
        return self._wait(self.client.load(*transfer) for transfer in transfers)

    def store_together(self, transfers: Iterable[tuple[Keys, Sequence[int]]]) -> int:
        """Run several stores at once. Returns the least of their counts."""
        return self._wait(self.client.store(*transfer) for transfer in transfers)

    def close(self) -> None:
        self._stack.close()

    def _check_connected(self) -> None:
        if not self.client.connected:
            raise Unavailable(f"no coordinator answers at {self.client.replica.address}")

    def _wait(self, submissions: Iterator[Future[int]]) -> int:
        try:
            transfers = list(submissions)
            return min([transfer.result() for transfer in transfers])
        except BaseException:  # After a fault or Ctrl-C, the caller may use the blocks again.
            self._worker.drain()
            raise
