"""Finds which hosts have the leading blocks of a prompt.

    ask the directory ──▶ ask the likeliest holders ──▶ take the longest answer ──▶ done
            ▲                                                   │ blocks are left
            └───────────────────────────────────────────────────┘

A hint only says whom to ask, so a wrong or missing one costs a hit and nothing more. The work does not depend on the
number of hosts: at most `_MOST_SAMPLED` + 2 hints in the first round, one in each later round, and `FAN_OUT` calls.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvferry.core.fleet.hints import key_at, sampled_positions
from kvferry.core.fleet.holders import Holders
from kvferry.core.fleet.ports import Directory
from kvferry.core.tier import Counted
from kvferry.core.timers import TimerQueue
from kvferry.protocol.fleet import MAX_COUNT_KEYS, Count, PeerNamespace
from kvferry.protocol.keys import KEY_SIZE

SEARCH_TIMEOUT = 0.5  # Seconds. It then ends with what it has found. The core's deadline for a count is a bit longer.
FAN_OUT = 3
_MOST_SAMPLED = 16
_MAX_ROUNDS = 8


class SearchContext(NamedTuple):
    timers: TimerQueue
    directory: Directory
    holders: Holders
    counters: Counter[str]
    own_address: str
    on_found: Callable[[str, bytes], object]  # Gets a holder's address, and the keys that it has.
    on_directory_failure: Callable[[str], object]


def likely_hints(keys: bytes) -> list[int]:
    """The positions of the keys that are worth asking the directory about, in order."""
    sample = sampled_positions(keys[: MAX_COUNT_KEYS * KEY_SIZE])
    return sorted({0, len(keys) // KEY_SIZE - 1, *sample[:: len(sample) // _MOST_SAMPLED + 1]})


class Search:
    def __init__(self, context: SearchContext, namespace: PeerNamespace, keys: bytes, then: Counted) -> None:
        self._context, self._namespace, self._keys = context, namespace, keys
        self._then: Counted | None = then  # None once the search has ended.
        self._found, self._total = 0, len(keys) // KEY_SIZE
        self._hints: dict[int, str | None] = {}  # By position.
        self._lacking: set[str] = set()  # The hosts that are known not to have the next block.
        self._rounds = 0
        self._asked: set[str] = set()  # In this round, and yet to answer.
        self._best = 0, ""  # In this round: the longest count, and whose it is.
        self._timer = context.timers.after(SEARCH_TIMEOUT, self._expire)
        self._ask_directory(likely_hints(keys))

    def _ask_directory(self, positions: list[int]) -> None:
        self._context.counters["looked_up_hints"] += len(positions)
        keys = [key_at(self._keys, position) for position in positions]
        self._context.directory.find(keys, partial(self._on_hints, positions))

    def _on_hints(self, positions: list[int], hints: list[str | None] | Exception) -> None:
        if self._then and isinstance(hints, Exception):
            self._context.on_directory_failure(str(hints))
            self._end()
        elif self._then and not isinstance(hints, Exception):
            self._hints.update(zip(positions, hints, strict=True))
            self._ask_holders(self._likeliest_holders())

    def _likeliest_holders(self) -> list[str]:
        """The host that advertised the very next key, and those that advertised the furthest ones."""
        ahead = sorted((position for position in self._hints if position > self._found), reverse=True)
        named = dict.fromkeys(filter(None, map(self._hints.get, [self._found, *ahead])))
        useless = {self._context.own_address, *self._lacking}
        return [one for one in named if one not in useless and not self._context.holders.is_silent(one)][:FAN_OUT]

    def _ask_holders(self, addresses: list[str]) -> None:
        asked = self._asked = set(addresses)
        call = Count(self._namespace, self._keys[self._found * KEY_SIZE : (self._found + MAX_COUNT_KEYS) * KEY_SIZE])
        for address in addresses:
            self._context.holders.call(address, call, partial(self._on_count, asked, address, call))
        if not addresses:
            self._end()

    def _on_count(self, asked: set[str], address: str, call: Count, count: object) -> None:
        if asked is not self._asked:
            return
        asked.remove(address)
        most = len(call.keys) // KEY_SIZE
        if not isinstance(count, int) or not 0 < count <= most:
            self._lacking.add(address)
        elif count > self._best[0]:
            self._best = count, address
        if not asked or count == most:
            self._end_round()

    def _end_round(self) -> None:
        count, address = self._take_best()
        self._rounds += count < MAX_COUNT_KEYS
        if self._found == self._total or self._rounds == _MAX_ROUNDS:
            self._end()
        elif count == MAX_COUNT_KEYS:
            self._ask_holders([address])
        elif count:
            self._lacking = {address}
            self._ask_directory([self._found])
        else:
            self._ask_holders(self._likeliest_holders())

    def _take_best(self) -> tuple[int, str]:
        (count, address), self._best, self._asked = self._best, (0, ""), set()
        if count:
            self._context.on_found(address, self._keys[self._found * KEY_SIZE : (self._found + count) * KEY_SIZE])
            self._found += count
        return count, address

    def _expire(self) -> None:
        if not self._hints:  # The directory has had all of the time to itself.
            self._context.on_directory_failure(f"it did not answer in {SEARCH_TIMEOUT:g} s")
        self._take_best()
        self._end()

    def _end(self) -> None:
        then, self._then = self._then, None
        assert then
        self._context.timers.cancel(self._timer)
        then(self._found)
