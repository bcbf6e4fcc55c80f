"""What names a replica, and what its ranks must agree on."""

import hashlib
from dataclasses import KW_ONLY, dataclass, field

import msgspec

from kvferry.protocol.ranks import check_group

_NAMESPACE_VERSION = 1
_ALIGNMENT = 64  # Pages start on cache lines. So do shards, except in a portable page, which has no gaps.


class Geometry(msgspec.Struct, frozen=True):
    """One rank's KV memory. Two ranks can exchange a block's bytes exactly when their `layout`s are equal.

    A portable page does not depend on the tensor-parallel size. It holds the model's KV heads end to end, each once,
    and its `layout` describes all of them. Any other page holds a shard for each rank, which `layout` describes.
    """

    layout: str
    shard_size: int  # The bytes that this rank holds of one block.
    blocks: int
    portable_shards: int = 0  # How many shards of this size a portable page has. It is 0 for any other page.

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

    def terms(self, geometry: Geometry) -> dict[str, object]:
        """The fields that the pages depend on."""
        if geometry.portable_shards:
            return {"model": self.model, "block_tokens": self.block_tokens}
        return msgspec.structs.asdict(self)

    def namespace(self, geometry: Geometry) -> bytes:
        """Equal for two replicas exactly when each can use what the other stores."""
        fields = {"version": _NAMESPACE_VERSION, "terms": self.terms(geometry), "layout": geometry.layout}
        return hashlib.sha256(msgspec.json.encode(fields)).digest()

    def ranks_per_shard(self, geometry: Geometry) -> int:
        """How many consecutive ranks hold the same KV."""
        return self.tp_size // (geometry.portable_shards or (1 if self.replicated else self.tp_size))

    def shard_offset(self, geometry: Geometry, tp_rank: int) -> int:
        """Where a rank's shard starts in a page."""
        spacing = geometry.shard_size if geometry.portable_shards else _aligned(geometry.shard_size)
        return tp_rank // self.ranks_per_shard(geometry) * spacing

    def page_size(self, geometry: Geometry) -> int:
        return _aligned(self.shard_offset(geometry, self.tp_size - 1) + geometry.shard_size)

    def blocks_to_store(self, geometry: Geometry, tp_rank: int, count: int) -> range:
        """Which of a store's `count` blocks a rank copies. Ranks that hold the same KV divide the blocks among them."""
        ranks = self.ranks_per_shard(geometry)
        turn = tp_rank % ranks
        return range(count * turn // ranks, count * (turn + 1) // ranks)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
