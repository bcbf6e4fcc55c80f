"""`BlockingCache`: a one-rank replica for engines that wait for each transfer."""

import logging
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import NamedTuple

import torch

from kvferry.client.autostart import ensure_coordinator
from kvferry.client.client import Client
from kvferry.client.worker import Worker
from kvferry.config import Config
from kvferry.errors import Unavailable
from kvferry.protocol.keys import Keys
from kvferry.protocol.replica import Replica

log = logging.getLogger(__name__)


class ModelNames(NamedTuple):
    """What `kvferry status`, `clear` and `pause` call a model."""

    label: str  # equal for copies of the model, and part of every key
    aliases: tuple[str, ...]

    @classmethod
    def of(cls, label: str, known_as: Iterable[str | None]) -> "ModelNames":
        return cls(label, tuple(dict.fromkeys(filter(None, known_as))))


class BlockingCache:
    """A client and its only worker, connected to the config's coordinator, which is started if there is none.

    `load` and `store` return the number of blocks done, once nothing touches the blocks any more. A fault gives 0.
    """

    def __init__(
        self, config: Config, names: ModelNames, tensors: Sequence[torch.Tensor], block_dim: int, block_tokens: int
    ) -> None:
        replica = Replica(
            ensure_coordinator(config),
            names.label,
            block_tokens=block_tokens,
            engine=f"{os.getpid()}-{secrets.token_hex(4)}",
            aliases=names.aliases,
            key=config.coordinator.key,
        )
        with ExitStack() as stack:
            self._worker = stack.enter_context(Worker(replica, 0, tensors, block_dim))
            self.client = stack.enter_context(Client(replica))
            self._stack = stack.pop_all()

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

    def _wait(self, submissions: Iterator[Future[int]]) -> int:
        try:
            transfers = list(submissions)
            return min([transfer.result() for transfer in transfers])
        except Unavailable as error:
            log.info("going on without the cache: %s", error)
            self._worker.drain()
            return 0
        except BaseException:  # After Ctrl-C, for example, the caller may use the blocks again.
            self._worker.drain()
            raise
