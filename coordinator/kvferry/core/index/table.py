"""Containers for millions of items, which never stop the process for long to grow, to be freed or to be scanned."""

import ctypes
import gc
from collections import deque
from collections.abc import Iterator
from itertools import compress, count, repeat
from operator import contains, setitem
from typing import Generic, TypeVar

from kvferry.protocol.keys import KEY_SIZE, split

Value = TypeVar("Value")

SHARDS = 256


def untracked(container: Value) -> Value:
    """Hide a list or dict from the garbage collector, whose full passes would otherwise visit every item.

    It is still freed when its last reference goes, but a reference cycle that runs through it is never collected.
    """
    if gc.is_tracked(container):
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(container))
    return container


class KeyTable(Generic[Value]):
    """A map from keys that is changed many keys at a time, with no Python step for each.

    It has a dict for each first byte, because one dict of ten million keys takes over a second to grow.
    """

    def __init__(self) -> None:
        self.shards: list[dict[bytes, Value]] = [untracked({}) for _ in range(SHARDS)]

    def __len__(self) -> int:
        return sum(map(len, self.shards))

    def get(self, key: bytes) -> Value | None:
        return self.shards[key[0]].get(key) if key else None

    def absent_prefix(self, keys: bytes) -> int:
        """How many leading keys are not here."""
        return next(compress(count(), map(contains, self._shards_of(keys), split(keys))), len(keys) // KEY_SIZE)

    def enter(self, keys: bytes, value: Value) -> None:
        deque(map(setitem, self._shards_of(keys), split(keys), repeat(value)), 0)

    def remove(self, keys: bytes) -> None:
        deque(map(dict.pop, self._shards_of(keys), split(keys), repeat(None)), 0)

    def dismantle(self, keys: int) -> bool:
        """Free about this many keys of a table that is no longer used, and say whether any are left."""
        while self.shards and keys > 0:
            shard = self.shards[-1]
            if len(shard) > keys:
                deque(map(dict.popitem, repeat(shard, keys)), 0)
                break
            keys -= len(shard) + shard.__sizeof__() // 1024  # An emptied dict still has a large table to free.
            self.shards.pop()
        return bool(self.shards)

    def _shards_of(self, keys: bytes) -> Iterator[dict[bytes, Value]]:
        return map(self.shards.__getitem__, keys[::KEY_SIZE])
