"""Replies, and the errors that they can carry to another process.

request: [id, method, arguments]                      An id of 0 asks for no reply.
reply:   [id, [error's class, message] or nil, value]
"""

from functools import cache
from typing import Any, NamedTuple

import msgspec

from kvferry import errors

Failure = tuple[str, str]

# Subclasses come before their bases.
CARRIED_ERRORS: tuple[type[Exception], ...] = (
    errors.TimedOut,
    errors.Refused,
    errors.BeingReplaced,
    errors.Unavailable,
    errors.Overloaded,
    errors.AlreadyRead,
    errors.StaleHandle,
    errors.HandoffFailed,
    errors.AddressInUse,
    errors.UnknownModel,
    errors.ConfigError,
    errors.BadRequest,
)
_LONGEST_MESSAGE = 4000  # A message may quote a name of any length.


class Reply(NamedTuple):
    id: int
    failure: Failure | None
    value: msgspec.Raw

    def result(self, returns: Any = Any) -> Any:
        """The value, decoded as the type `returns`. Raises the error instead if the reply carries one."""
        if self.failure:
            name, message = self.failure
            # A later release may have an error that this one does not know.
            raise next((kind for kind in CARRIED_ERRORS if kind.__name__ == name), errors.Unavailable)(message)
        return _decoder(returns).decode(self.value)


def make_reply(request_id: int, error: Exception | None, value: object = None) -> tuple[int, Failure | None, object]:
    return request_id, pack_error(error) if error else None, value


def pack_error(error: Exception) -> Failure:
    name = next(kind.__name__ for kind in CARRIED_ERRORS if isinstance(error, kind))
    return name, str(error)[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()


_decoder = cache(msgspec.msgpack.Decoder)
decode_reply = msgspec.msgpack.Decoder(Reply).decode
