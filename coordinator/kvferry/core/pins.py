"""The prefixes that clients have asked to keep in the host pool for a time.

    pinned ── it is unpinned, its time runs out, or its model is cleared ──▶ released
      └── it is pinned again under the same name ──▶ pinned, with the new prefix and the later of the two ends

A pin belongs to no connection, so it outlasts the engine that asked for it.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from kvferry.core.host_pool import HostPool
from kvferry.core.index.index import ReadPin
from kvferry.core.index.runs import NamespaceIndex
from kvferry.core.timers import Timer, TimerQueue
from kvferry.errors import Overloaded
from kvferry.protocol.keys import KEY_SIZE, split
from kvferry.protocol.messages import MAX_PIN_BLOCKS
from kvferry.units import Size

MAX_PINS = 1 << 14

_PinId = tuple[NamespaceIndex, bytes]  # With the pin's name.


@dataclass(slots=True)
class _Pin:
    keys: bytes
    hold: ReadPin
    ends: float
    timer: Timer


class PinTable:
    def __init__(self, timers: TimerQueue, host: HostPool, share: float) -> None:
        """Pinned blocks may take this `share` of the pool. A block counts once, however many pins have it."""
        self.ceiling = int(host.index.capacity * share)
        self.size = 0  # The bytes that are pinned.
        self._timers, self._host = timers, host
        self._pins: dict[_PinId, _Pin] = {}
        self._holders: dict[NamespaceIndex, Counter[bytes]] = {}  # How many pins have each key.

    def __len__(self) -> int:
        return len(self._pins)

    def add(self, namespace: NamespaceIndex, name: bytes, last_key: bytes, seconds: float) -> None:
        """Pin a ready block and all that lead to it, or raise `Overloaded` and change nothing."""
        keys, _ = self._host.index.prefix(namespace, last_key)
        former = self._pins.get((namespace, name))
        self._check_room(namespace, keys, former)
        hold = self._host.index.hold(namespace, keys)
        self._count(namespace, keys, 1)
        self.remove(namespace, name)
        ends = max(self._timers.now + seconds, former.ends if former else 0)
        timer = self._timers.after(ends - self._timers.now, partial(self.remove, namespace, name), for_caller=True)
        self._pins[namespace, name] = _Pin(keys, hold, ends, timer)

    def remove(self, namespace: NamespaceIndex, name: bytes) -> int:
        """Returns how many blocks the pin had, which is 0 if there was none."""
        if (pin := self._pins.pop((namespace, name), None)) is None:
            return 0
        self._timers.cancel(pin.timer)
        self._count(namespace, pin.keys, -1)
        self._host.release(pin.hold)
        return len(pin.keys) // KEY_SIZE

    def remove_cleared(self) -> None:
        cleared = [(namespace, name) for namespace, name in self._pins if namespace.cleared]
        self._timers.in_steps(partial(self.remove, *pin) for pin in cleared)

    def _check_room(self, namespace: NamespaceIndex, keys: bytes, former: _Pin | None) -> None:
        if former is None and len(self._pins) >= MAX_PINS:
            raise Overloaded(f"there are {MAX_PINS:,} pins already; unpin some, or give them shorter times")
        if len(keys) > MAX_PIN_BLOCKS * KEY_SIZE:
            raise Overloaded(f"a pin takes at most {MAX_PIN_BLOCKS:,} blocks, with all that lead to them")
        holders, wanted = self._holders.get(namespace, Counter()), set(split(keys))
        freed = [key for key in split(former.keys if former else b"") if holders[key] == 1 and key not in wanted]
        more = (len(wanted.difference(holders)) - len(freed)) * namespace.page_size
        if self.size + more > self.ceiling:
            raise Overloaded(
                f"pins may take {Size(self.ceiling)} and have {Size(self.size)}, so {Size(more)} more does not fit; "
                "unpin some, or raise host.pin_share"
            )

    def _count(self, namespace: NamespaceIndex, keys: bytes, change: int) -> None:
        holders = self._holders.setdefault(namespace, Counter())
        before = len(holders)
        if change > 0:
            holders.update(split(keys))
        else:
            for key in split(keys):
                if (left := holders.pop(key) - 1) > 0:
                    holders[key] = left
        self.size += (len(holders) - before) * namespace.page_size
        if not holders:
            del self._holders[namespace]
