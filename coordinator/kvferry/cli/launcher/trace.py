"""Reads request traces in the Mooncake format: one JSON object a line."""

import gzip
import os
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec

from kvferry.errors import ConfigError

TRACE_BLOCK_TOKENS = 512


class TraceRequest(msgspec.Struct, gc=False):
    """`hash_ids` has one id for each 512 tokens. Equal ids mean an equal prefix; the last may be of a partial block."""

    input_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int | str]

    def __post_init__(self) -> None:
        whole = self.input_length // TRACE_BLOCK_TOKENS
        if len(self.hash_ids) - whole not in (0, 1):
            raise ValueError(
                f"{self.input_length} tokens do not match {len(self.hash_ids)} hash_ids of {TRACE_BLOCK_TOKENS} each"
            )


def read_trace(path: str | os.PathLike[str], limit: int | None = None) -> list[TraceRequest]:
    """The first `limit` requests of a trace, which is gzipped if its name ends in `.gz`."""
    file = Path(path).expanduser()
    try:
        requests = list(islice(_requests(file), limit))
    except UnicodeDecodeError:
        raise ConfigError(f"the trace {file} is not UTF-8 text; if it is gzipped, its name must end in .gz") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read the trace {file}: {getattr(error, 'strerror', None) or error}") from None
    if not requests:
        raise ConfigError(f"the trace {file} has no requests")
    return requests


def _requests(file: Path) -> Iterator[TraceRequest]:
    decode = msgspec.json.Decoder(TraceRequest, strict=False).decode  # data frames write 512 as 512.0
    with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield decode(line)
            except msgspec.DecodeError as error:
                form = "each line must be one JSON object, with input_length and hash_ids"
                raise ConfigError(f"{file}, line {number}: {error}; {form}") from None
