"""What names a replica, and what its ranks must agree on."""

import hashlib
from dataclasses import KW_ONLY, dataclass, field

import msgspec

from kvferry.protocol.ranks import check_group

_NAMESPACE_VERSION = 1
_ALIGNMENT = 64  # Shards start on cache lines, so that two ranks never write to the same one.


class Geometry(msgspec.Struct, frozen=True):
    """One rank's KV memory. Two ranks can exchange a block's bytes exactly when their `layout`s are equal."""

    layout: str
    shard_size: int  # The bytes that this rank holds of one block.
    blocks: int

    def __str__(self) -> str:
        return f"{self.blocks} blocks of {self.layout}"


@dataclass(frozen=True)
class Replica:
    """Plain, picklable data that names one data-parallel replica.

    `model` must change whenever the weights do. `engine` tells apart servers that were started separately.
    `replicated` says that every rank holds the same KV (as with MLA), which is then stored once. `aliases` are other
    names by which operators may pause or clear the model, such as its served name. They are not part of the keys.
    """

    address: str | None
    model: str
    dp_rank: int = 0
    tp_size: int = 1
    block_tokens: int = 16
    _: KW_ONLY
    engine: str = ""
    replicated: bool = False
    aliases: tuple[str, ...] = ()
    key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_group(self.dp_rank, self.tp_size)
        if not self.model:
            raise ValueError("model must name the model and its weights")
        if isinstance(self.aliases, str):
            raise ValueError("aliases takes a list of names")
        object.__setattr__(self, "aliases", tuple(self.aliases))
        if self.block_tokens < 1:
            raise ValueError(f"block_tokens must be at least 1, got {self.block_tokens}")

    @property
    def spec(self) -> "KVSpec":
        return KVSpec(self.model, self.tp_size, self.block_tokens, self.replicated)


class KVSpec(msgspec.Struct, frozen=True):
    """The part of a `Replica` that decides what its bytes mean."""

    model: str
    tp_size: int
    block_tokens: int
    replicated: bool

    def namespace(self, geometry: Geometry) -> bytes:
        """Equal for two replicas exactly when each can use what the other stores."""
        fields = {"version": _NAMESPACE_VERSION, "terms": self, "layout": geometry.layout}
        return hashlib.sha256(msgspec.json.encode(fields)).digest()

    def shard_offset(self, geometry: Geometry, tp_rank: int) -> int:
        """Where a rank's shard starts in a page."""
        return 0 if self.replicated else tp_rank * _aligned(geometry.shard_size)

    def page_size(self, geometry: Geometry) -> int:
        return self.shard_offset(geometry, self.tp_size - 1) + _aligned(geometry.shard_size)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
