"""Sets of ranks, one bit each, and how messages name ranks and replicas."""

from kvferry.errors import BadRequest

MAX_RANKS = 64

GroupName = tuple[str, int]  # The engine's name, and the data-parallel rank.


def check_group(dp_rank: int, tp_size: int, tp_rank: int | None = None) -> None:
    if dp_rank < 0:
        raise BadRequest(f"dp_rank must not be negative, got {dp_rank}")
    if not 1 <= tp_size <= MAX_RANKS:
        raise BadRequest(f"tp_size must be from 1 to {MAX_RANKS}, got {tp_size}")
    if tp_rank is not None and not 0 <= tp_rank < tp_size:
        raise BadRequest(f"tp_rank must be from 0 to {tp_size - 1}, got {tp_rank}")


def ranks_in(mask: int) -> list[int]:
    return [rank for rank in range(mask.bit_length()) if mask >> rank & 1]


def describe(mask: int) -> str:
    """Name the ranks for a message: `rank 1, rank 3`."""
    return ", ".join(f"rank {rank}" for rank in ranks_in(mask))


def replica_label(engine: str, dp_rank: int) -> str:
    return f"replica {dp_rank}" + (f" of {engine!r}" if engine else "")
