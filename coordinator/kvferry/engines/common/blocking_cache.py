"""`BlockingCache`: a one-rank replica for engines that wait for each transfer."""

import logging
import os
import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack

import torch

from kvferry.client.client import Client
from kvferry.client.coordinator import ensure_coordinator
from kvferry.client.worker import Worker
from kvferry.config import Config
from kvferry.errors import Unavailable
from kvferry.protocol.keys import Keys
from kvferry.protocol.replica import Replica

log = logging.getLogger(__name__)


class BlockingCache:
    """A client and its only worker, on the config's coordinator, which is started if there is none.

    `load` and `store` return when nothing touches the blocks any more. A fault gives a count of 0.
    """

    def __init__(
        self, config: Config, model: str, tensors: Sequence[torch.Tensor], block_dim: int, block_tokens: int
    ) -> None:
        engine = f"{os.getpid()}-{secrets.token_hex(4)}"
        address, key = ensure_coordinator(config), config.coordinator.key
        replica = Replica(address, model, block_tokens=block_tokens, engine=engine, key=key)
        with ExitStack() as stack:
            self._worker = stack.enter_context(Worker(replica, 0, tensors, block_dim))
            self.client = stack.enter_context(Client(replica))
            self._stack = stack.pop_all()

    def load(self, keys: Keys, block_ids: Sequence[int]) -> int:
        return self._count(self.client.load(keys, block_ids))

    def store(self, keys: Keys, block_ids: Sequence[int]) -> int:
        return self._count(self.client.store(keys, block_ids))

    def close(self) -> None:
        self._stack.close()

    def _count(self, transfer: Future[int]) -> int:
        try:
            return transfer.result()
        except Unavailable as error:
            log.info("going on without the cache: %s", error)
            self._worker.drain()
            return 0
        except BaseException:  # such as Ctrl-C, after which the caller may use the blocks again
            self._worker.drain()
            raise
