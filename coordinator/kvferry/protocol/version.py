"""The protocol's version, which is apart from the package's. Any two releases that have the same one work together.

It stays the same when a release adds a method, an error, or a field that has a default. It must rise when a method's
arguments change, or when a message comes to mean something else. tests/unit/test_protocol.py holds releases to that.
"""

import re
from typing import NamedTuple

from kvferry import __version__

PROTOCOL = 2

_GREETING = re.compile(r"(?s)(.*) \(protocol (\d{1,9})\)")


class Version(NamedTuple):
    """Each side of a connection says its own first, as text, which every release can at least show."""

    release: str = __version__
    protocol: int = PROTOCOL

    @classmethod
    def parse(cls, text: object) -> "Version":
        """Release 0.1.0 said only its number."""
        match = _GREETING.fullmatch(str(text))
        return cls(match[1][:40], int(match[2])) if match else cls(str(text)[:40], 1)

    def __str__(self) -> str:
        return f"{self.release} (protocol {self.protocol})"
