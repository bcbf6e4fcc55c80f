"""Requests through a launcher's cluster, whose ranks are processes of their own, as an engine's are."""

import random
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

from kvferry.cli.benchmarks import private_config
from kvferry.cli.launcher.cluster import Cluster
from kvferry.cli.launcher.commands import Blocks, RankCommand
from kvferry.cli.launcher.workload import device_blocks, pool_blocks
from kvferry.client.client import Client
from kvferry.errors import Unavailable
from kvferry.protocol.keys import Keys


class Request(NamedTuple):
    client: Client
    tokens: list[int]
    salt: str  # A new salt gives new keys without new tokens.
    keys: Keys
    blocks: list[int]


class Traffic:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.config = cluster, cluster.config
        self._random, self._salts = random.Random(0), map(str, count())

    def requests(self, tokens: int, each: int = 1) -> list[Request]:
        """Make `each` new prompts on every replica, in scattered blocks."""
        length, requests = tokens // self.config.model.block_tokens, []
        text = self._random.choices(range(128_000), k=tokens)
        for client in self.cluster.clients:
            blocks = self._random.sample(range(device_blocks(self.config)), each * length)
            for start, salt in zip(range(0, len(blocks), length), self._salts, strict=False):
                requests.append(
                    Request(client, text, salt, client.keys(text, salt=salt), blocks[start : start + length])
                )
        return requests

    def with_new_keys(self, request: Request) -> Request:
        """The same blocks under new keys, for stores that nobody will load."""
        salt = next(self._salts)
        return request._replace(salt=salt, keys=request.client.keys(request.tokens, salt=salt))

    def fill_pool(self) -> None:
        [request, *_] = self.requests(device_blocks(self.config) // 2 * self.config.model.block_tokens)
        for _ in range(pool_blocks(self.config) // len(request.blocks) + 1):
            store([self.with_new_keys(request)])

    def fill(self, requests: list[Request]) -> None:
        self._run_commands(requests, lambda blocks: RankCommand(fill=blocks))

    def scrub(self, requests: list[Request]) -> None:
        self._run_commands(requests, lambda blocks: RankCommand(scrub=blocks.ids))

    def check(self, requests: list[Request]) -> None:
        self._run_commands(requests, lambda blocks: RankCommand(check=blocks))

    def _run_commands(self, requests: list[Request], command: Callable[[Blocks], RankCommand]) -> None:
        commands = []
        for client in self.cluster.clients:
            mine = [request for request in requests if request.client is client]
            keys, ids = b"".join(one.keys.packed for one in mine), [block for one in mine for block in one.blocks]
            commands.append(command(Blocks(keys, ids)))
        if self.cluster.run_commands(commands):
            raise Unavailable("the benchmark loaded wrong bytes")


def store(requests: list[Request]) -> None:
    _finish(requests, [one.client.store(one.keys, one.blocks) for one in requests])


def load(requests: list[Request]) -> None:
    _finish(requests, [one.client.load(one.keys, one.blocks) for one in requests])


def look_up(requests: list[Request]) -> None:
    if any(one.client.lookup(one.client.keys(one.tokens, salt=one.salt)) != len(one.blocks) for one in requests):
        raise Unavailable("the benchmark's lookup missed")


def _finish(requests: list[Request], futures: list[Future[int]]) -> None:
    if any(future.result() != len(one.blocks) for one, future in zip(requests, futures, strict=True)):
        raise Unavailable("a transfer of the benchmark fell short")


@contextmanager
def traffic(overrides: Mapping[str, object]) -> Iterator[Traffic]:
    with private_config({"parallel.tp": 1, "parallel.dp": 1, **overrides}) as config, Cluster(config) as cluster:
        yield Traffic(cluster)
