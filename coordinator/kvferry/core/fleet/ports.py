"""What the fleet's logic needs from outside the core. `kvferry.tiers.peers` and the simulator each supply it.

No method waits. Each calls its `then` exactly once, as a later event, and gives it an exception if it failed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from kvferry.core.index.pages import Pages
from kvferry.core.timers import Action
from kvferry.protocol.fleet import Member, PeerCall, Read

HINT_LIFETIME = 3600  # Seconds.


class Registry(NamedTuple):
    """All that the directory has besides hints. It can lose any of it, and the hosts then put it back."""

    members: dict[str, Member]  # By address.
    clears: dict[str, int]  # See `ClearTable`.
    strangers: list[str]  # The addresses of hosts that have another key.


class Update(NamedTuple):
    """What one poll writes, and what it asks for."""

    members: list[Member]  # This host's own entry, and then any that it puts back. The directory sets `seen_at`.
    clears: dict[str, int]  # They are added, and never replace a higher stamp.
    announce: bool  # Whether to change the version, so that every host reads the registry again.
    known_version: str | None  # The reply leaves out the registry if it still has this version.
    check_hints: bool = False  # Whether to make sure that every node with hints answers promptly.


class View(NamedTuple):
    """What one poll read, after its own writes."""

    identity: str  # It changes whenever the directory may have lost something: by a restart, a failover or a flush.
    version: str  # It changes with the identity, and with each announcement.
    time: int  # Microseconds on the directory's clock, after the poll began and before it wrote.
    registry: Registry | None
    hints_problem: str | None = None  # What `Update.check_hints` found.


class Directory(Protocol):
    def find(self, keys: Sequence[bytes], then: Callable[[list[str | None] | Exception], object]) -> None:
        """For each key, the address of the host that advertised it last."""

    def advertise(self, address: str, keys: Sequence[bytes], then: Callable[[Exception | None], object]) -> None: ...

    def poll(self, update: Update, then: Callable[[View | Exception], object]) -> None: ...


class ReadResult(NamedTuple):
    good: int  # How many leading pages arrived and passed their checksums.
    corrupt: bool = False  # Whether the page after those failed its checksum.
    transport: str = "tcp"


class Network(Protocol):
    """A host that says nothing for most of a second gives `TimedOut`, and one that is not there `Unavailable`."""

    def call(self, address: str, call: PeerCall, then: Callable[[Any], object]) -> None:
        """The reply to `ReadPayload` is the encoded handle of a shared buffer on this host, which has the payload."""

    def read(
        self, address: str, call: Read, pages: Pages, then: Callable[[ReadResult | Exception], object], gave_up: Action
    ) -> None:
        """Fill `pages`, and call `then` when nothing can write to them any more.

        A transport that cannot stop a transfer from a silent host calls `gave_up` first, and `then` maybe never.
        """

    def drop_payload(self, handle: bytes) -> None:
        """Free a buffer that `ReadPayload` gave, unless it has been read."""


class Checkpoints(Protocol):
    """Keeps a few bytes with the pool and the disk, which outlive the process. They say which clears those have had."""

    found: list[bytes]  # At the start, one for each of the two that had entries. It is empty if it was missing.

    def save(self, checkpoint: bytes) -> None:
        """One that is lost or late only costs entries."""
