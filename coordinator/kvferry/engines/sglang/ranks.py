"""How the ranks of a server tell each other about their weights.

One rank's KV depends on the weights of all of them. They post reports in torch.distributed's key-value store, and read
each other's before every transfer. No rank ever waits for another, so this cannot hang a server.
"""

import logging
from typing import Any, NamedTuple

import msgspec
import torch

from kvferry.engines.common.weights import RankWeights, weights_identity

log = logging.getLogger(__name__)


class RankReport(NamedTuple):
    updates: int  # how many update requests the rank has begun; every rank gets the same ones
    weights: RankWeights | None  # None while the rank's cache may hold KV from other weights
    extras: str  # a digest of its adapters and side files


class RankReports:
    """The latest report of each rank. Any thread may read them."""

    def __init__(self, store: Any = None, rank: int = 0, size: int = 1) -> None:
        self.size = size
        self._store = store
        self._keys = [f"kvferry/weights/{one}" for one in range(size)]
        self._rank = rank
        self._own = RankReport(0, None, "")

    @classmethod
    def of_this_server(cls) -> "RankReports":
        distributed = torch.distributed
        if not distributed.is_initialized() or distributed.get_world_size() == 1:
            return cls()
        store = distributed.distributed_c10d._get_default_store()
        return cls(store, distributed.get_rank(), distributed.get_world_size())

    def post(self, report: RankReport) -> None:
        if self._store is not None and report != self._own:
            try:
                self._store.set(self._keys[self._rank], msgspec.json.encode(report))
            except RuntimeError as error:
                log.warning("cannot reach the server's other ranks, so this rank stops caching: %s", error)
                report = report._replace(weights=None)
        self._own = report

    def identity(self) -> str | None:
        """The identity of the whole model. None unless every rank is past the same update and holds no older KV."""
        reports = [self._own] if self._store is None or not self._own.weights else self._read_all()
        weights = [report.weights for report in reports if report.weights]
        if len(weights) < self.size or len({report.updates for report in reports}) > 1:
            return None
        return " ".join([weights_identity(weights), *dict.fromkeys(report.extras for report in reports)])

    def _read_all(self) -> list[RankReport]:
        try:
            # Reading a key waits until it exists, so first make sure that every rank has reported.
            posted = self._store.multi_get(self._keys) if self._store.check(self._keys) else []
        except RuntimeError as error:
            log.warning("cannot hear from the server's other ranks, so this transfer is skipped: %s", error)
            return []
        return [msgspec.json.decode(data, type=RankReport) for data in posted]
