"""What the launcher asks of a rank's process, in place of running a model."""

from typing import Any

import msgspec


class RankSpec(msgspec.Struct):
    """The first message to a rank's process, which tells it who it is."""

    config: dict[str, Any]
    address: str
    engine: str
    dp_rank: int
    tp_rank: int
    spare_memory: int  # this rank's share of main memory


class Blocks(msgspec.Struct):
    keys: bytes = b""
    ids: list[int] = []


class RankCommand(msgspec.Struct):
    """Work on a rank's device blocks. The rank answers with how many of the checked blocks are wrong."""

    drain: bool = False
    scrub: list[int] = []  # Blocks to zero, so that a load which does nothing fails the check.
    check: Blocks = msgspec.field(default_factory=Blocks)
    fill: Blocks = msgspec.field(default_factory=Blocks)
