"""A map from keys that is changed many keys at a time, with no Python step for each."""

from collections import deque
from collections.abc import Iterator
from itertools import compress, count, repeat
from operator import contains, setitem
from typing import Generic, TypeVar

from kvferry.protocol.keys import KEY_SIZE, split

Value = TypeVar("Value")


class KeyTable(Generic[Value]):
    """A dict for each first byte. One dict of ten million keys stops the process for over a second to grow."""

    def __init__(self) -> None:
        self.clear()

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def get(self, key: bytes) -> Value | None:
        return self._shards[key[0]].get(key) if key else None

    def items(self) -> Iterator[tuple[bytes, Value]]:
        for shard in self._shards:
            yield from shard.items()

    def absent_prefix(self, keys: bytes) -> int:
        """How many leading keys are not here."""
        return next(compress(count(), map(contains, self._shards_of(keys), split(keys))), len(keys) // KEY_SIZE)

    def enter(self, keys: bytes, value: Value) -> None:
        deque(map(setitem, self._shards_of(keys), split(keys), repeat(value)), 0)

    def remove(self, keys: bytes) -> None:
        deque(map(dict.pop, self._shards_of(keys), split(keys), repeat(None)), 0)

    def clear(self) -> None:
        self._shards: list[dict[bytes, Value]] = [{} for _ in range(256)]

    def _shards_of(self, keys: bytes) -> Iterator[dict[bytes, Value]]:
        return map(self._shards.__getitem__, keys[::KEY_SIZE])
