"""The run on a real model: one replica reads a document, and the next answers another question about it."""

import random
import statistics
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import msgspec

from kvferry.cli.launcher.cluster import start_coordinator
from kvferry.config import Config
from kvferry.errors import ConfigError, missing_extra
from kvferry.manager.child import Child
from kvferry.units import Size

_REPLICA_TIMEOUT = 3600.0  # a replica may be downloading a large model, or running one on a CPU
_DOCUMENTS = 3
_QUESTIONS = "Which ferry is named first?", "What cargo is in this log?"
_FERRIES = "Heron", "Marigold", "Petrel", "Juniper", "Tern", "Old Bess"
_PORTS = "Northwick", "Saltby", "Gull Point", "Eastmere", "Long Quay"
_CARGO = "apples", "timber", "wool", "bricks", "letters", "salt", "bicycles"
_WEATHER = "fog", "light rain", "a strong wind", "calm water", "sleet"


class Question(msgspec.Struct):
    seed: str  # of the document
    text: str
    cached: bool


class Answer(msgspec.Struct):
    prompt: list[int]
    tokens: list[int]
    text: str
    ttft_s: float
    hit_tokens: int
    block_size: int
    blocks: list[bytes]  # a digest of each whole block of the prompt's KV


class ChatReport(msgspec.Struct):
    model: str
    requests: int  # those that used the cache: two for each document
    prompt_tokens: int
    hit_tokens: int
    stored_bytes: int
    loaded_bytes: int
    verified_bytes: int
    mismatches: int  # blocks that the second replica held, and that differ from what the first computed
    failed_transfers: int
    tokens_identical: bool
    cold_ttft_s: float  # medians over the documents: without kvferry,
    miss_ttft_s: float  # on the replica that reads a document first,
    hit_ttft_s: float  # and on the next
    answer: str

    def rows(self) -> list[tuple[str, str]]:
        return [
            ("Model", self.model),
            ("Requests", f"{self.requests}, of {self.prompt_tokens // self.requests:,} prompt tokens each"),
            ("Reused", f"{self.hit_tokens:,} tokens, {Size(self.loaded_bytes)}"),
            ("First token, cold", f"{self.cold_ttft_s * 1e3:,.0f} ms without kvferry"),
            ("First token, miss", f"{self.miss_ttft_s * 1e3:,.0f} ms"),
            ("First token, hit", f"{self.hit_ttft_s * 1e3:,.0f} ms, {self.cold_ttft_s / self.hit_ttft_s:.1f}x sooner"),
            ("Tokens", "the same as without kvferry" if self.tokens_identical else "DIFFERENT"),
            ("Verified", f"{Size(self.verified_bytes)}, {self.mismatches} mismatches"),
            ("Last answer", self.answer),
        ]

    def failure(self) -> str | None:
        if self.mismatches:
            return f"{self.mismatches} loaded blocks differ from what was computed"
        if not self.tokens_identical:
            return 'a hit gave other tokens than a cold run; rounding alone can, unless model.dtype is "float32"'
        return None if self.verified_bytes else "no replica reused another's KV; raise host.size"


def document(seed: str, lines: int) -> str:
    """Generate a long text to ask questions about: a harbour's log, with one line a day."""
    pick = random.Random(seed).choice
    return "\n".join(
        f"On day {day} the {pick(_FERRIES)} carried {pick(range(2, 90))} crates of {pick(_CARGO)} "
        f"to {pick(_PORTS)} through {pick(_WEATHER)}."
        for day in range(1, lines + 1)
    )


def run(config: Config) -> ChatReport:
    _check(config)
    with ExitStack() as stack:
        coordinator = start_coordinator(config, stack)
        joined = config.replace({"coordinator.address": coordinator.address}).to_builtins()
        replicas = [_start(stack, number, joined) for number in range(config.parallel.dp)]
        rounds = []
        for number in range(config.workload.requests or _DOCUMENTS):
            first, second = (replicas[(number + step) % len(replicas)] for step in range(2))
            seed = f"{config.workload.seed}/{number}"
            miss = _ask(first, Question(seed, _QUESTIONS[0], cached=True))
            cold = _ask(second, Question(seed, _QUESTIONS[1], cached=False))
            rounds.append((miss, cold, _ask(second, Question(seed, _QUESTIONS[1], cached=True))))
        return _report(config, rounds, coordinator.status().counters)


def _check(config: Config) -> None:
    if config.parallel.tp != 1:
        raise ConfigError(f"parallel.tp is {config.parallel.tp} but a Transformers replica has one rank; set it to 1")
    if config.workload.trace:
        raise ConfigError("a Transformers run makes its own prompts; remove workload.trace")
    if "float" not in config.model.dtype or "float8" in config.model.dtype:
        raise ConfigError(f"a Transformers model cannot run in {config.model.dtype}; change model.dtype to float32")
    if not find_spec("transformers"):
        raise missing_extra("this run", "Transformers", "transformers")


def _start(stack: ExitStack, number: int, config: dict[str, Any]) -> Child:
    child = Child(f"replica {number}", "kvferry.cli.launcher.chat_replica:main")
    stack.callback(child.stop)
    child.send(config)
    child.receive(
        None, _REPLICA_TIMEOUT
    )  # one at a time, so that a model is downloaded once and nothing is timed meanwhile
    return child


def _ask(replica: Child, question: Question) -> Answer:
    replica.send(question)
    answer: Answer = replica.receive(Answer, _REPLICA_TIMEOUT)
    return answer


def _report(config: Config, rounds: list[tuple[Answer, Answer, Answer]], counters: dict[str, int]) -> ChatReport:
    misses, colds, hits = zip(*rounds, strict=True)
    same: list[bool] = []
    for miss, _, hit in rounds:
        for block, end in enumerate(range(config.model.block_tokens, hit.hit_tokens + 1, config.model.block_tokens)):
            if miss.prompt[:end] == hit.prompt[:end]:  # the rest can only be from an earlier run, through a lower tier
                same.append(miss.blocks[block] == hit.blocks[block])
    return ChatReport(
        model=config.model.name,
        requests=len(misses + hits),
        prompt_tokens=sum(len(answer.prompt) for answer in misses + hits),
        hit_tokens=sum(answer.hit_tokens for answer in misses + hits),
        stored_bytes=counters.get("stored_bytes", 0),
        loaded_bytes=counters.get("loaded_bytes", 0),
        verified_bytes=len(same) * hits[0].block_size,
        mismatches=same.count(False),
        failed_transfers=counters.get("failed_transfers", 0),
        tokens_identical=all(cold.tokens == hit.tokens for _, cold, hit in rounds),
        cold_ttft_s=statistics.median(answer.ttft_s for answer in colds),
        miss_ttft_s=statistics.median(answer.ttft_s for answer in misses),
        hit_ttft_s=statistics.median(answer.ttft_s for answer in hits),
        answer=hits[-1].text,
    )
