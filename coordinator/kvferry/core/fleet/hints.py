"""Which keys the directory is told about, and when.

A hint for every block would cost the directory too much. Of each stretch of blocks that it gains, a host advertises the
first key, the last key and a sample. The sample depends only on the keys' own bytes, so a reader can tell which keys of
its prompt are worth asking about. One hint is enough, since the holder then counts the whole prompt.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

from kvferry.core.fleet.ports import HINT_LIFETIME, Directory
from kvferry.core.index.index import Index
from kvferry.core.tier import Flushed
from kvferry.core.timers import Timer, TimerQueue
from kvferry.protocol.keys import KEY_SIZE

_SAMPLED = re.compile(rb"[\x00-\x0f]")  # A key's last byte puts it in the sample, which has one key in 16.
_BATCH = 128
_MAX_QUEUED = 1 << 16
_WALK_PAUSE = 0.02  # Seconds between two batches of a walk, which keeps it to about 6,000 hints a second.


def key_at(keys: bytes, position: int) -> bytes:
    return keys[position * KEY_SIZE : (position + 1) * KEY_SIZE]


def sampled_positions(keys: bytes) -> list[int]:
    return [match.start() for match in _SAMPLED.finditer(keys[KEY_SIZE - 1 :: KEY_SIZE])]


class Advertiser:
    """Sends one batch of hints at a time.

    It also walks through all that the host holds, and advertises it anew: when the host has started, when hints may
    have been lost, and before they expire.
    """

    def __init__(self, timers: TimerQueue, directory: Directory, address: str, counters: Counter[str]) -> None:
        self.indexes: Sequence[Index] = ()  # Those of the pool and of the disk.
        self.failure: Exception | None = None  # Why the last batch failed, if it did.
        self.has_lost_hints = False
        self._timers, self._directory, self._address, self._counters = timers, directory, address, counters
        self._queued: deque[bytes] = deque()
        self._added = self._ended = 0  # Keys that have been queued, and that have been sent or dropped.
        self._sending = False
        self._flushes: deque[tuple[int, Flushed]] = deque()  # Each waits until so many keys have ended.
        self._walk_timer: Timer | None = None

    def add(self, stretches: Iterable[bytes]) -> None:
        if len(self._queued) > _MAX_QUEUED:
            self.has_lost_hints = True
            return
        hints: dict[bytes, None] = {}
        for keys in filter(None, stretches):
            sample = [keys[at * KEY_SIZE : (at + 1) * KEY_SIZE] for at in sampled_positions(keys)]
            hints |= dict.fromkeys([keys[:KEY_SIZE], keys[-KEY_SIZE:], *sample])
        self._queued += hints
        self._added += len(hints)
        self._send()

    def flush(self, then: Flushed) -> None:
        """Report when the directory has all the hints that have been added so far."""
        self._flushes.append((self._added, then))
        self._timers.soon(self._send)

    def walk(self) -> None:
        self.has_lost_hints = False
        self._timers.cancel(self._walk_timer)
        self._take_step(chain.from_iterable(index.keys_by_run() for index in self.indexes))

    def _take_step(self, runs: Iterator[bytes]) -> None:
        for _ in range(_BATCH):
            if len(self._queued) >= _BATCH:
                break
            if (keys := next(runs, None)) is None:
                self._walk_timer = self._timers.after(HINT_LIFETIME / 3, self.walk)
                return
            self.add([keys])
        self._walk_timer = self._timers.after(_WALK_PAUSE, partial(self._take_step, runs))

    def _send(self) -> None:
        while self._flushes and self._flushes[0][0] <= self._ended:
            self._timers.soon(partial(self._flushes.popleft()[1], None))
        if self._queued and not self._sending:
            batch = [self._queued.popleft() for _ in range(min(len(self._queued), _BATCH))]
            self._sending = True
            self._directory.advertise(self._address, batch, partial(self._on_sent, len(batch)))

    def _on_sent(self, count: int, failure: Exception | None) -> None:
        self._sending, self.failure = False, failure
        self._ended += count
        if failure:
            self._counters["peers_errors"] += 1
            self.has_lost_hints, self._ended = True, self._added
            self._queued.clear()
            self._timers.cancel(self._walk_timer)
            while self._flushes:
                self._timers.soon(partial(self._flushes.popleft()[1], failure))
        else:
            self._counters["advertised_hints"] += count
        self._send()
