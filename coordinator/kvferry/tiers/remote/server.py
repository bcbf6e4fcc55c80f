"""Connections to one Valkey or Redis server, or to a cluster of them."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AskError, RedisClusterException
from redis.retry import Retry

from kvferry.errors import ConfigError

KEY_PREFIX = b"kvferry:1:"  # The 1 is the version of the format.

Command = tuple[str | bytes | int, ...]

_TIMEOUT = 2.0
_OPTIONS: dict[str, Any] = {
    "socket_timeout": _TIMEOUT,
    "socket_connect_timeout": _TIMEOUT,
    "retry": Retry(NoBackoff(), 0),
    "socket_read_size": 1 << 20,
    "protocol": 2,  # Version 3 starts with HELLO, which some proxies lack and some operators disable.
}
_URL_FORM = "is not of the form redis[s]://[USER:PASSWORD@]HOST[:PORT][/DB]; percent-encode the password"


class Health(NamedTuple):
    slowest_reply: float  # In seconds.
    is_replica: bool


class Connection:
    """One connection to one node. It never reconnects, so all of its commands reach the same server process."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def execute(self, commands: Sequence[Command]) -> list[Any]:
        """Send commands in one round trip. The reply to one that the server refuses is a `ResponseError`."""
        self.send(commands)
        return [self.receive() for _ in commands]

    def send(self, commands: Sequence[Command]) -> None:
        self._raw.send_packed_command(self._raw.pack_commands(commands), check_health=False)

    def receive(self) -> Any:
        try:
            return self._raw.read_response()
        except redis.ResponseError as refusal:
            return refusal


class Server:
    """Any thread may send commands. Only one may call `connect`."""

    def __init__(self, url: str, setting: str = "remote.url") -> None:
        self._url = re.sub("^valkey", "redis", url.strip())
        self._client: Any = None
        self._must_reconnect = False
        self._reconnections = 0
        self.interruptions = 0  # Rises whenever a command may reach another server process than the last one did.
        try:
            pool: Any = redis.ConnectionPool.from_url(self._url)
            pool.make_connection()  # This checks the options, and opens nothing.
            parts = urlsplit(self._url)
        except (ValueError, TypeError, redis.RedisError):  # Their messages may quote the password.
            raise ConfigError(f"{setting} {_URL_FORM}") from None
        if parts.scheme != "unix" and "@" in parts.path + parts.fragment:  # Part of the password would be the host.
            raise ConfigError(f"{setting} {_URL_FORM}")
        password = pool.connection_kwargs.get("password") or ""
        self._secrets = sorted({password, quote(password, safe=""), parts.password or ""} - {""}, key=len, reverse=True)

    @property
    def is_cluster(self) -> bool:
        return isinstance(self._client, redis.RedisCluster)

    def redact(self, error: object) -> str:
        """An error's text without the password, which a server may quote."""
        text = str(error)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text.partition(", with args beginning with")[0][:300]  # A password may be cut short among those.

    def connect(self) -> None:
        """Connect for the first time, or again if `reconnect_later` has been called."""
        if self._client is not None and not self._must_reconnect:
            return
        self._reconnections += 1
        if self._client is None:
            self._client = self._open()
        elif self.is_cluster:
            try:
                self._client.nodes_manager.initialize()  # Asks any node that it knows, in case the URL's has died.
            except (redis.RedisError, RedisClusterException):
                self._client = self._open()
        else:
            self._client.connection_pool.disconnect(inuse_connections=False)
        self.interruptions += 1
        self._must_reconnect = False

    def reconnect_later(self) -> None:
        """After a failover, the URL or the cluster's map leads to a new primary, but open connections do not."""
        self._must_reconnect = True

    def check_health(self) -> Health:
        # A replica refuses every write, even one that changes nothing. A cluster's replica redirects it instead.
        probe: Command = ("PING",) if self.is_cluster else ("UNLINK", KEY_PREFIX + b"absent")
        slowest, reply = 0.0, None
        for node in self._primaries():
            with self.connection(node) as connection:
                started = time.monotonic()
                [reply] = connection.execute([probe])
                slowest = max(slowest, time.monotonic() - started)
        return Health(slowest, isinstance(reply, redis.ReadOnlyError))

    def execute(self, commands: Sequence[Command]) -> list[Any]:
        """Like `Connection.execute`, but each command goes to the node that has its key, which is its first argument.

        The nodes work at the same time. The library's cluster pipeline does the same at several times the CPU cost.
        """
        replies: list[Any] = [None] * len(commands)
        with ExitStack() as stack:
            nodes = self.group_by_node([command[1] for command in commands])
            batches = [(stack.enter_context(self.connection(node)), positions) for node, positions in nodes.items()]
            for connection, positions in batches:
                connection.send([commands[position] for position in positions])
            for connection, positions in batches:
                for position in positions:
                    replies[position] = connection.receive()
        for position, reply in enumerate(replies):
            if isinstance(reply, AskError) and self.is_cluster:  # MOVED is one too. The library follows both.
                self.interruptions += 1
                replies[position] = self._client.execute_command(*commands[position])
        return replies

    def group_by_node(self, keys: Sequence[Any]) -> dict[Any, list[int]]:
        """The positions in `keys` of each node's keys. A node is represented by its pool of connections."""
        if not self.is_cluster:
            return {self._client.connection_pool: list(range(len(keys)))}
        nodes, client = defaultdict(list), self._client
        for position, key in enumerate(keys):
            nodes[client.get_redis_connection(client.get_node_from_key(key)).connection_pool].append(position)
        return nodes

    @contextmanager
    def connection(self, node: Any) -> Iterator[Connection]:
        reconnections, raw = self._reconnections, node.get_connection()
        raw.register_connect_callback(self._note_reconnection)  # The pool reopens a closed connection silently.
        try:
            yield Connection(raw)
        except BaseException:
            raw.disconnect()  # Replies may still be on their way.
            raise
        finally:
            if reconnections != self._reconnections:  # It was in use when the others were closed.
                raw.disconnect()
            node.release(raw)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def _primaries(self) -> list[Any]:
        if not self.is_cluster:
            return [self._client.connection_pool]
        return [self._client.get_redis_connection(node).connection_pool for node in self._client.get_primaries()]

    def _note_reconnection(self, _: object) -> None:
        self.interruptions += 1

    def _open(self) -> Any:
        client: Any = redis.Redis.from_url(self._url, **_OPTIONS)
        try:
            client.execute_command("CLUSTER SLOTS")  # Unlike INFO, every user of a cluster is allowed this.
        except redis.ResponseError:
            return client
        client.close()
        return redis.RedisCluster.from_url(self._url, require_full_coverage=False, **_OPTIONS)


def raise_refusals(replies: Iterable[Any]) -> list[Any]:
    """Return the replies, or raise the first of them that is an error."""
    listed = list(replies)
    for reply in listed:
        if isinstance(reply, Exception):
            raise reply
    return listed
