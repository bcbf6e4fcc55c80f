"""The fleet's clears, as one host remembers them.

A clear's stamp is a time on the directory's clock after the clear was asked for, and no host applies it before that
time. So applying a clear also does the work of every clear with a lower stamp, if it covers the same models. Only the
highest stamp of each name is kept, and two tables can be merged in any order with the same result.
"""

import hashlib
from collections.abc import Mapping

import msgspec

from kvferry.core.index.runs import NamespaceIndex
from kvferry.protocol.fleet import PeerNamespace

ALL_MODELS = ""  # No model has this name.
MAX_NAMES = 1024


class ClearTable:
    def __init__(self, stamps: Mapping[str, int]) -> None:
        self.stamps: dict[str, int] = {}  # By name.
        self.digest = b""  # Equal for two tables exactly when their stamps are.
        self.merge(stamps)

    def cleared_at(self, name: str) -> int:
        return max(self.stamps.get(name, 0), self.stamps.get(ALL_MODELS, 0))

    def describe(self, namespace: NamespaceIndex) -> PeerNamespace:
        return PeerNamespace(namespace.digest, namespace.page_size, namespace.model, self.cleared_at(namespace.model))

    def next_stamp(self, directory_time: int) -> int:
        """It is above every known stamp, even if the directory's clock has been set back."""
        return max(directory_time, max(self.stamps.values(), default=0) + 1)

    def merge(self, stamps: Mapping[str, int]) -> dict[str, int]:
        """Add clears, and return those of them that no known one covers."""
        floor = max(self.cleared_at(ALL_MODELS), stamps.get(ALL_MODELS, 0))
        news = {
            name: stamp
            for name, stamp in sorted(stamps.items() - self.stamps.items())
            if stamp > self.cleared_at(name) and (stamp > floor or name == ALL_MODELS)
        }
        if news:
            merged = sorted((self.stamps | news).items())
            self.stamps = {name: stamp for name, stamp in merged if stamp > floor or name == ALL_MODELS}
            self.digest = hashlib.sha256(msgspec.msgpack.encode(self.stamps)).digest()[:16]
        return news
