"""The tokens in the names of remote pages: one for all models, and one for each model.

`clear` replaces a token with a random one, after which no host can name the old pages. A restart from a snapshot, or a
failover to a lagging replica, can bring the old token back. So a host uses a token only if one of these holds:

- The token has a seal (see `seals.py`).
- The host trusted the same token less than `CLEAR_WAIT` ago. It looks several times a second, so the pages survive a
  quick restart or a planned failover, and the host then seals the token again.

Any other token gives misses, and the next write replaces it. A token that lacks a clear which this host has made or
seen is replaced at once, sealed or not.
"""

import hashlib
import logging
import math
import secrets
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import redis

from kvferry.tiers.remote.seals import CLEAR_WAIT, TOKEN_LIFETIME_MS, Seals, Token, Verdict, allowed_seals
from kvferry.tiers.remote.server import KEY_PREFIX, Command, Connection, Server, raise_refusals

log = logging.getLogger(__name__)

_RANDOM_BYTES = 16
# A token that a clear made has one of these before its random bytes. Its age is then the age of that clear.
_CLEARED = b"cleared-"
_CLEARED_UNUSED = b"unused-"  # No page has been stored for the model, so the server does not count as knowing it.
_ROUNDING = 0.005  # Seconds. The server tells a token's age in milliseconds.
_NEVER = -math.inf


class Scope(NamedTuple):
    """What a model's pages are named under at the moment."""

    tokens: list[bytes]
    cleared_at: float  # The time of the model's last clear on any host, on this host's monotonic clock.


@dataclass(frozen=True)
class _Known:
    """What this host knows of one token. The times are on its monotonic clock."""

    value: bytes | None = None  # None if the server has no token that can be trusted.
    first_seen: float = _NEVER
    last_seen: float = _NEVER
    cleared_at: float = _NEVER

    def confirms(self, value: bytes | None) -> bool:
        return value == self.value and time.monotonic() - self.last_seen < CLEAR_WAIT


class Tokens:
    """Any of the tier's threads may call these methods. All but `has_stood` talk to the server."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._known = {_token_name(None): _Known()}
        self._lock = threading.Lock()  # Held while `_known` is brought up to date.
        self._seal_options: dict[str, bool] | None = None
        self._reported: dict[bytes, bytes] = {}  # By name, the last token that was logged as not trusted.
        self.changes = 0  # Rises whenever a token that this host trusted is gone, and its pages with it.

    def scope(self, model: str, *, for_writing: bool = False) -> Scope | None:
        """None if the model has no pages that can be trusted. Only `for_writing` makes a model known to the server."""
        names = _token_name(None), _token_name(model)
        values = raise_refusals(self._server.execute([("GET", name) for name in names]))
        known = [self._known.get(name, _Known()) for name in names]
        if not all(map(_Known.confirms, known, values)) or (for_writing and any(map(_is_unused, values))):
            known = self._verify(names, for_writing=for_writing)
        tokens = [one.value for one in known if one.value]
        return Scope(tokens, max(one.cleared_at for one in known)) if len(tokens) == len(names) else None

    def refresh(self) -> None:
        """Look again at every token that this host has used."""
        self._verify(list(self._known), for_writing=False)

    def clear(self, model: str | None) -> bool:
        """Replace the model's token. Returns whether the server knew the model."""
        name = _token_name(model)
        [node] = self._server.group_by_node([name])
        with self._lock, self._server.connection(node) as connection:
            [value] = raise_refusals(connection.execute([("GET", name)]))
            seals, unused = self._seals(connection), _is_unused(value)
            # Even an unknown model gets a token, whose age tells other hosts to drop their stores from before now.
            written = _write(connection, seals, name, value, time.monotonic(), unused=unused, overwrite=True)
            self._remember(name, written)
        return not unused

    def has_stood(self, model: str | None) -> bool:
        """Whether the model's token has been seen unchanged for long enough that a clear may report success."""
        known = self._known[_token_name(model)]
        return known.value is not None and known.last_seen - known.first_seen >= CLEAR_WAIT

    def _verify(self, names: Sequence[bytes], *, for_writing: bool) -> list[_Known]:
        with self._lock:
            for node, positions in self._server.group_by_node(names).items():
                with self._server.connection(node) as connection:
                    self._verify_on_node(connection, [names[position] for position in positions], for_writing)
            return [self._known[name] for name in names]

    def _verify_on_node(self, connection: Connection, names: list[bytes], for_writing: bool) -> None:
        asked = time.monotonic()
        replies = self._read(connection, names, asked)
        answered = time.monotonic()
        found = {
            name: Token(name, value, (TOKEN_LIFETIME_MS - time_left + 1) / 1000)
            for name, value, time_left in zip(names, replies[::2], replies[1::2], strict=True)
            if value
        }
        seals = self._seals(connection)
        verdicts = dict(zip(found, seals.check(list(found.values())), strict=True))
        for name in names:
            token, verdict = found.get(name), verdicts.get(name, Verdict(sealed=False, renewals=[]))
            value = token.value if token else None
            known, lacks_a_clear = _assess(self._known.get(name, _Known()), token, verdict.sealed, asked, answered)
            self._remember(name, known)
            if value and not known.value:
                self._report_distrust(name, value)
            if lacks_a_clear or (for_writing and _is_unused(known.value)):
                self._replace(connection, seals, name, value, for_writing)
            elif known.value and verdict.renewals:
                connection.execute(verdict.renewals)  # A full or read-only server refuses them, but can still be read.

    def _report_distrust(self, name: bytes, value: bytes) -> None:
        if self._reported.get(name) != value:
            self._reported[name] = value
            log.warning(
                "the remote server has restarted or failed over, and may have lost a clear; "
                "its pages under %s are misses until they are stored again",
                name.decode(),
            )

    def _read(self, connection: Connection, names: list[bytes], asked: float) -> list[Any]:
        try:
            return raise_refusals(connection.execute([(verb, name) for name in names for verb in ("GET", "PTTL")]))
        except redis.BusyLoadingError:
            # A server takes no clear while it loads its data, so this time does not count as time out of sight.
            for name in names:
                if (known := self._known.get(name)) and known.confirms(known.value):
                    self._known[name] = replace(known, last_seen=asked)
            raise

    def _replace(self, connection: Connection, seals: Seals, name: bytes, old: bytes | None, for_writing: bool) -> None:
        """Put a new token in place of one that is missing or not trusted. It keeps the time of the last known clear."""
        cleared_at, unused = self._known[name].cleared_at, _is_unused(old) and not for_writing
        try:
            written = _write(connection, seals, name, old, cleared_at, unused=unused, overwrite=old is not None)
        except redis.ResponseError:
            if for_writing:
                raise
            return  # Until the server takes writes, this model has no remote pages.
        self._remember(name, written)
        if written.value is None and for_writing:  # Another host created the token first.
            self._verify_on_node(connection, [name], for_writing=False)

    def _remember(self, name: bytes, known: _Known) -> None:
        self.changes += self._known.get(name, known).value not in (None, known.value)
        self._known[name] = known

    def _seals(self, connection: Connection) -> Seals:
        self._seal_options = self._seal_options or allowed_seals(connection)
        return Seals(connection, **self._seal_options)


def _assess(before: _Known, token: Token | None, sealed: bool, asked: float, answered: float) -> tuple[_Known, bool]:
    """Combine what was known with a token that the server showed at some time from `asked` to `answered`.

    Returns what is known now, and whether the server lacks a clear that this host knows of.
    """
    value = token.value if token else None
    clear_age = token.age if token and len(token.value) > _RANDOM_BYTES else math.inf
    unchanged = value is not None and value == before.value
    lacks_a_clear = not unchanged and answered - clear_age + _ROUNDING < before.cleared_at
    trusted = not lacks_a_clear and (sealed or before.confirms(value))
    known = _Known(
        value=value if trusted else None,
        first_seen=before.first_seen if unchanged else answered,
        last_seen=asked,
        cleared_at=max(before.cleared_at, asked - clear_age),
    )
    return known, lacks_a_clear


def _write(
    connection: Connection,
    seals: Seals,
    name: bytes,
    old: bytes | None,
    cleared_at: float,
    *,
    unused: bool,
    overwrite: bool,
) -> _Known:
    """Write a new token with its seals. No old value is ever written again, so a race can only lose pages."""
    asked = time.monotonic()
    mark = b"" if cleared_at == _NEVER else _CLEARED_UNUSED if unused else _CLEARED
    token = Token(name, mark + secrets.token_bytes(_RANDOM_BYTES))
    lifetime = TOKEN_LIFETIME_MS - (int((asked - cleared_at) * 1000) if mark else 0)
    command: Command = ("SET", name, token.value, "PX", lifetime) + (() if overwrite else ("NX",))
    [stored] = raise_refusals(connection.execute([*seals.for_new(token), command])[-1:])
    if old:
        connection.execute([seals.removal(Token(name, old))])
    return _Known(token.value if stored else None, time.monotonic(), asked, cleared_at)


def _token_name(model: str | None) -> bytes:
    return KEY_PREFIX + b"token:" + (b"all" if model is None else hashlib.sha256(model.encode()).hexdigest().encode())


def _is_unused(value: bytes | None) -> bool:
    return value is None or value.startswith(_CLEARED_UNUSED)
