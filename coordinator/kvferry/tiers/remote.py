"""The remote tier: pages that hosts share through Valkey or Redis.

A page's name includes two random tokens, one for all models and one for its own. `clear` replaces a token, after which
no host can name the old pages. A token that the server has lost is replaced too, so it cannot bring them back.
"""

import ctypes
import hashlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import cycle, takewhile
from typing import Any, TypeVar
from urllib.parse import urlsplit

from kvferry.core.index.pages import Pages
from kvferry.core.index.runs import NamespaceIndex
from kvferry.core.tier import Cleared, Counted, Flushed
from kvferry.errors import ConfigError, missing_extra
from kvferry.protocol.keys import KEY_SIZE, split
from kvferry.tiers.base import ThreadedTier, TierContext, checksum

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError:
    raise missing_extra("remote.url", "the Redis client", "remote") from None

log = logging.getLogger(__name__)
T = TypeVar("T")

_PREFIX = b"kvferry:1:"
_TIMEOUT = 2.0
_HEALTHY_PING = 0.25
_PROBE_INTERVAL = 0.5
_PAGE_LIFETIME = 7 * 24 * 3600  # seconds; bounds what a clear leaves behind on a server that never evicts
_TOKEN_LIFETIME = 10**12  # milliseconds; what is left of it tells a token's age, whatever the hosts' clocks say
_CONTROL = "control"


class RemoteTier(ThreadedTier):
    name = "remote"
    indexed = waits_when_busy = False
    readers, max_writes = 3, 2

    def __init__(self, context: TierContext, url: str) -> None:
        super().__init__(context)
        self._url = url.replace("valkey", "redis", 1) if url.startswith("valkey") else url
        _keep_freed_memory()
        self._client: Any = None
        self._asker = cycle([("count", number) for number in range(4)])
        self._up = False
        self._next_probe = 0.0
        self._clearing = 0  # clears on their first try, which a probe must not send again
        self._unsent_clears: dict[str | None, object] = {}  # while there are any, the old pages still have names
        try:
            redis.ConnectionPool.from_url(self._url).make_connection()
            self._password = urlsplit(self._url).password
        except (ValueError, TypeError, redis.RedisError):  # their messages may quote the password
            raise ConfigError("remote.url is not of the form redis[s]://[USER:PASSWORD@]HOST[:PORT][/DB]") from None
        try:
            self._up = self._probe([])
        except Exception as error:
            self._report_error(error)

    @property
    def available(self) -> bool:
        return self._up and not self._unsent_clears and super().available

    def holds(self, shelf: NamespaceIndex, keys: bytes) -> int:
        return len(keys) // KEY_SIZE

    def count(self, shelf: NamespaceIndex, keys: bytes, then: Counted) -> None:
        def ask() -> int:
            prefix, found = self._prefix(shelf)[0], 0
            batch = 1  # most lookups end in a miss, so ask for little at first
            while names := self._names(prefix, keys[found * KEY_SIZE : (found + batch) * KEY_SIZE]):
                if self._client.exists(*names) < len(names):
                    return found + len(list(takewhile(bool, self._each("exists", names[:-1]))))
                found, batch = found + len(names), min(batch * 32, 1024)
            return found

        self._try(next(self._asker), ask, then, 0)

    def read(self, shelf: NamespaceIndex, keys: bytes, pages: Pages, then: Counted) -> None:
        def fetch() -> tuple[int, bool]:
            names = self._names(self._prefix(shelf)[0], keys[: len(pages) * KEY_SIZE])
            values = self._each("get", names)
            for good, (name, page, value) in enumerate(zip(names, pages, values, strict=True)):
                if value is None:
                    return good, False
                body = memoryview(value)[:-8]
                if len(body) != shelf.page_size or value[-8:] != _trailer(name, body):
                    self._client.unlink(*names[good:])
                    return good, True
                self._page(shelf, page)[:] = body
            return len(pages), False

        def fetched(outcome: tuple[int, bool]) -> None:
            good, corrupt = outcome
            if corrupt:
                self._report_error("a page failed its checksum")
                self.context.counters["corrupt_blocks"] += 1
                self.context.misses.note(keys[good * KEY_SIZE :], "corrupt")
            then(good)

        self._try(next(self._read_threads), fetch, fetched, (0, False))

    def write(
        self, shelf: NamespaceIndex, keys: bytes, pages: Pages, parent: bytes, since: float, then: Counted
    ) -> None:
        def put() -> int:
            prefix, cleared_at = self._prefix(shelf)
            if since < cleared_at or shelf.cleared:
                return 0
            pipeline = self._client.pipeline(transaction=False)
            for name, page in zip(self._names(prefix, keys), pages, strict=True):
                body = self._page(shelf, page)
                pipeline.set(name, b"".join([body, _trailer(name, body)]), ex=_PAGE_LIFETIME)
            return len(pipeline.execute())

        self._try(next(self._write_threads), put, then, 0)

    def clear(self, model: str | None, then: Cleared) -> None:
        def sent(outcome: bool | Exception) -> None:
            self._clearing -= 1
            if isinstance(outcome, Exception):
                self._fail(outcome)
                then(ConnectionError(self._redacted(outcome)))
            else:
                self._up = outcome
                self._strike_off(clears)
                then(None)

        clears = {model: object()}  # tells this clear from a later one of the same model
        self._unsent_clears |= clears
        self._clearing += 1
        self._run(_CONTROL, partial(self._probe, [model]), sent)

    def flush(self, then: Flushed) -> None:
        self.context.post(partial(then, None))

    def on_overdue(self) -> None:
        super().on_overdue()
        self._up = False

    def tick(self) -> None:
        if (self._up and not self._unsent_clears) or self._clearing or time.monotonic() < self._next_probe:
            return
        clears, self._next_probe = dict(self._unsent_clears), math.inf

        def probed(outcome: bool | Exception) -> None:
            self._next_probe = time.monotonic() + _PROBE_INTERVAL
            if outcome is True:
                self._strike_off(clears)
                self._up, self._last_error = True, ""
                log.warning("the remote tier is back")

        self._run(_CONTROL, partial(self._probe, clears), probed)

    def _strike_off(self, sent: dict[str | None, object]) -> None:
        self._unsent_clears = dict(self._unsent_clears.items() - sent.items())

    def _probe(self, clears: Iterable[str | None]) -> bool:
        """Connect and send `clears`. Returns whether every server answers promptly."""
        if self._client is None:
            options = {
                "socket_timeout": _TIMEOUT,
                "socket_connect_timeout": _TIMEOUT,
                "retry": Retry(NoBackoff(), 0),
                "socket_read_size": 1 << 20,
            }
            single: Any = redis.Redis.from_url(self._url, **options)
            if single.info("cluster").get("cluster_enabled"):
                single.close()
                single = redis.RedisCluster.from_url(self._url, **options)
            self._client = single
        for model in clears:
            self._client.set(_token_name(model), b"cleared-" + secrets.token_bytes(16), px=_TOKEN_LIFETIME)
        self._client.ping()
        started = time.monotonic()
        self._client.ping()
        return time.monotonic() - started < _HEALTHY_PING

    def _prefix(self, shelf: NamespaceIndex) -> tuple[bytes, float]:
        """What the shelf's names start with now, and when on this host's clock it was last cleared."""
        pipeline, asked = self._client.pipeline(transaction=False), time.monotonic()
        for name in _token_name(None), _token_name(shelf.model):
            pipeline.set(name, secrets.token_bytes(16), px=_TOKEN_LIFETIME, nx=True).get(name).pttl(name)
        replies = pipeline.execute(raise_on_error=False)  # a full server refuses SET, yet can still be read
        tokens, lives = replies[1::3], replies[2::3]
        for reply in tokens + lives:
            if not isinstance(reply, bytes | int):
                raise reply or redis.ResponseError("the server keeps nothing; is it full?")
        ages = [
            (_TOKEN_LIFETIME - left + 1) / 1000 for token, left in zip(tokens, lives, strict=True) if len(token) > 16
        ]
        digest = hashlib.sha256(b"/".join([*tokens, shelf.digest])).hexdigest()[:32]
        return _PREFIX + digest.encode() + b":", asked - min(ages, default=math.inf)

    def _names(self, prefix: bytes, keys: bytes) -> list[bytes]:
        return [prefix + key.hex().encode() for key in split(keys)]

    def _each(self, command: str, names: list[bytes]) -> list[Any]:
        pipeline = self._client.pipeline(transaction=False)
        for name in names:
            getattr(pipeline, command)(name)
        return list(pipeline.execute())

    def _try(self, thread: Hashable, work: Callable[[], T], then: Callable[[T], object], nothing: T) -> None:
        def ended(outcome: T | Exception) -> None:
            if isinstance(outcome, Exception):
                self._fail(outcome)
            then(nothing if isinstance(outcome, Exception) else outcome)

        self._run(thread, lambda: work() if self._up else nothing, ended)

    def _fail(self, error: Exception) -> None:
        self._report_error(error)
        if not isinstance(error, redis.OutOfMemoryError):
            self._up = False

    def _report_error(self, problem: object) -> None:
        super()._report_error(self._redacted(problem))

    def _redacted(self, problem: object) -> str:
        text = str(problem)[:300]
        return text.replace(self._password, "***") if self._password else text


def _keep_freed_memory() -> None:
    """Each page passes through buffers of the client's. Faulting them in anew would halve the speed of a load."""
    mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
    mallopt(trim_threshold, 64 << 20)
    mallopt(mmap_threshold, 32 << 20)


def _token_name(model: str | None) -> bytes:
    return _PREFIX + b"token:" + (b"all" if model is None else hashlib.sha256(model.encode()).hexdigest().encode())


def _trailer(name: bytes, body: memoryview) -> bytes:
    return checksum(name, body).to_bytes(8, "little")
