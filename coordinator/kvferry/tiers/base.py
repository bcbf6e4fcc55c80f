"""What the real tiers share: threads for their I/O, checksums, and the reporting of failures."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import cycle
from typing import TypeVar

import xxhash

from kvferry.core.index.misses import Misses
from kvferry.core.index.runs import NamespaceIndex
from kvferry.core.tier import Tier
from kvferry.device.affinity import AffinityPool

log = logging.getLogger(__name__)
T = TypeVar("T")

_OTHER_THREADS = 8  # for small operations, which must not queue behind pages


@dataclass(frozen=True)
class TierContext:
    """What a tier gets from the coordinator."""

    pool: memoryview
    post: Callable[[Callable[[], object]], None]  # runs a function on the coordinator's thread
    counters: Counter[str]
    misses: Misses


def checksum(identity: bytes, page: memoryview) -> int:
    """Bound to what the page is meant to be, so that a sound page in the wrong place is wrong too."""
    return xxhash.xxh3_64_intdigest(page, seed=xxhash.xxh3_64_intdigest(identity))


class ThreadedTier(Tier):
    """A tier whose I/O runs on threads of its own. All else runs on the core's thread."""

    readers: int
    max_writes: int

    def __init__(self, site: TierContext) -> None:
        self.site = site
        self._threads = AffinityPool(self.readers + self.max_writes + _OTHER_THREADS, f"kvferry-{self.name}")
        self._reader = cycle([("read", number) for number in range(self.readers)])
        self._writer = cycle([("write", number) for number in range(self.max_writes)])
        self._complaint = ""

    def on_overdue(self) -> None:
        self._complain("an operation is overdue")

    def tick(self) -> None:
        """Called a few times a second."""

    def close(self) -> None:
        self._threads.shutdown(wait=not self.overdue)

    def _run(self, thread: Hashable, work: Callable[[], T], then: Callable[[T | Exception], object]) -> None:
        """Do `work` on one of the tier's threads, and give `then` what it returns or raises."""

        def deliver(future: Future[T]) -> None:
            error = future.exception()
            self.site.post(lambda: then(error if isinstance(error, Exception) else future.result()))

        self._threads.submit(work, affinity_key=thread).add_done_callback(deliver)

    def _complain(self, problem: object) -> None:
        """Count a failure, and log it unless it is the same as the last."""
        self.site.counters[f"{self.name}_errors"] += 1
        if str(problem) != self._complaint:
            self._complaint = str(problem)
            log.warning("the %s tier: %s", self.name, problem)

    def _page(self, shelf: NamespaceIndex, page: int) -> memoryview:
        return self.site.pool[page : page + shelf.page_size]
