"""kvferry logs through the standard `logging`, under the name `kvferry`, and never for a transfer that goes well."""

import logging
from typing import TYPE_CHECKING, Any

from kvferry.protocol.ranks import replica_label
from kvferry.protocol.replica import Replica

if TYPE_CHECKING:
    _Adapter = logging.LoggerAdapter[logging.Logger]
else:
    _Adapter = logging.LoggerAdapter  # not subscriptable before Python 3.11


class Tagged(_Adapter):
    """Says who logs: in the message, and as the record's `engine`, `replica` and `rank`, which is None for a client."""

    def __init__(self, name: str, replica: Replica, rank: int | None = None) -> None:
        super().__init__(logging.getLogger(name), {"engine": replica.engine, "replica": replica.dp_rank, "rank": rank})
        member = "the client" if rank is None else f"rank {rank}"
        self._who = f"{member} of {replica_label(replica.engine, replica.dp_rank)}"

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        """The name is an argument, so a `%` in it stays text."""
        super().log(level, f"%s: {msg}", self._who, *args, **kwargs)


def log_as_service() -> None:
    """For a process that is a coordinator and nothing else."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("kvferry").setLevel(logging.INFO)
