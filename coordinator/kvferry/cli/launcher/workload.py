"""The prompts of a run: a trace, or generated chat."""

import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from kvferry.cli.launcher.trace import TraceRequest, read_trace
from kvferry.config import Config
from kvferry.errors import ConfigError
from kvferry.protocol.replica import Geometry, KVSpec
from kvferry.units import Size

Prompt = NDArray[numpy.uint32]

_CHAT_REQUESTS = 1000
_CONVERSATIONS = 32
_SYSTEM_PROMPTS = 4
_LONGEST_CHAT = 4096
_VOCABULARY = 128_000


class Workload(NamedTuple):
    requests: int
    prompts: Iterator[Prompt]


def device_blocks(config: Config) -> int:
    return config.device.size // config.model.shard_size(min(config.parallel.sizes))


def pool_blocks(config: Config) -> int:
    model = config.model
    tp = 1 if model.portable else config.parallel.sizes[0]
    return config.host.size // KVSpec("", tp, 0, model.mla).page_size(Geometry("", model.shard_size(tp), 0))


def blocks_for(config: Config, tokens: int) -> int:
    """A handoff carries the last partial block too."""
    whole, rest = divmod(tokens, config.model.block_tokens)
    return whole + bool(rest and config.parallel.prefill)


def make_workload(config: Config) -> Workload:
    """Refuses a workload whose longest prompt does not fit the device."""
    settings, block_tokens = config.workload, config.model.block_tokens
    if settings.trace:
        trace = read_trace(settings.trace, settings.requests)
        _check_room(config, max(request.input_length for request in trace))
        return Workload(len(trace), _replay(trace))
    _check_room(config, block_tokens)
    requests = settings.requests or _CHAT_REQUESTS
    longest = min(max(_LONGEST_CHAT, 8 * block_tokens), device_blocks(config) * block_tokens)
    _check_room(config, longest)
    return Workload(requests, _chat(settings.seed, requests, longest))


def _check_room(config: Config, tokens: int) -> None:
    if config.parallel.prefill and blocks_for(config, tokens) > pool_blocks(config):
        raise ConfigError(f"a handoff of {tokens} tokens does not fit host.size, {config.host.size}; raise host.size")
    needed = max(blocks_for(config, tokens), 1) * config.model.shard_size(min(config.parallel.sizes))
    if needed > config.device.size:
        raise ConfigError(
            f"a prompt of {tokens} tokens needs {Size(needed)} on each rank but device.size is {config.device.size}; "
            "raise device.size, or choose a smaller model"
        )


def _replay(trace: list[TraceRequest]) -> Iterator[Prompt]:
    """Each of the trace's ids becomes a token of its own, repeated, so prompts share just what the trace says."""
    tokens: defaultdict[int | str, int] = defaultdict(count().__next__)
    for request in trace:
        ids = numpy.array([tokens[hash_id] for hash_id in request.hash_ids], numpy.uint32)
        yield ids.repeat(request.block_tokens)[: request.input_length]


def _chat(seed: int, requests: int, longest: int) -> Iterator[Prompt]:
    """Conversations that begin with one of a few system prompts, and come back longer until they end."""
    rng = random.Random(seed)

    def text(most: int) -> Prompt:
        return numpy.frombuffer(rng.randbytes(4 * rng.randint(most // 4, most)), numpy.uint32) % _VOCABULARY

    systems = [text(longest // 8) for _ in range(_SYSTEM_PROMPTS)]
    conversations = [rng.choice(systems) for _ in range(_CONVERSATIONS)]
    for _ in range(requests):
        conversation = rng.randrange(_CONVERSATIONS)
        prompt = numpy.concatenate([conversations[conversation], text(max(longest // 8, 4))])[:longest]
        ended = len(prompt) == longest or rng.random() < 0.15
        conversations[conversation] = rng.choice(systems) if ended else prompt
        yield prompt
