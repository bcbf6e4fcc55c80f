"""What the launcher asks of a rank's process, in place of running a model."""

from typing import Any

import msgspec


class Assignment(msgspec.Struct):
    config: dict[str, Any]
    address: str
    engine: str
    dp_rank: int
    tp_rank: int
    spare_memory: int  # this rank's share of main memory


class Blocks(msgspec.Struct):
    keys: bytes = b""
    ids: list[int] = []


class Chore(msgspec.Struct):
    """Answered with how many of the checked blocks are wrong."""

    drain: bool = False
    scrub: list[int] = []  # so that a load which does nothing cannot pass
    check: Blocks = msgspec.field(default_factory=Blocks)
    fill: Blocks = msgspec.field(default_factory=Blocks)
