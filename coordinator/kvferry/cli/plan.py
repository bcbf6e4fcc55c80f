"""`kvferry plan`."""

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from kvferry.cli.common import Output, load_config
from kvferry.cli.launcher.replay import Replay
from kvferry.cli.launcher.trace import TRACE_BLOCK_TOKENS, trace_lines
from kvferry.core.index.policy import DEFAULT_POLICY, POLICIES
from kvferry.errors import ConfigError, missing_extra
from kvferry.units import Size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PERCENTS = (1, 2, 5, 10, 20, 50)


class Point(msgspec.Struct):
    blocks: int
    bytes: int
    policy: str
    default: bool
    hit_rate: float


class Plan(msgspec.Struct):
    model: str
    requests: int
    distinct_blocks: int
    ceiling: float  # The hit rate if nothing is evicted.
    block_tokens: int
    used_timestamps: bool
    points: list[Point]


def plan(arguments: Namespace) -> None:
    model = load_config(arguments).model
    block_tokens = TRACE_BLOCK_TOKENS if arguments.block_tokens is None else arguments.block_tokens
    if block_tokens < 1:
        raise ConfigError(f"--block-tokens is {block_tokens}; give the tokens in one of the trace's blocks, such as 16")
    sizes = _sizes("--blocks", arguments.blocks, int, 1, "whole numbers from 1 up, such as 1708,3417")
    figure = _blank_figure(arguments.plot) if arguments.plot else None
    replay = Replay.of(trace_lines(arguments.trace, block_tokens), model.shard_size(1) // model.block_tokens)
    block_size = replay.block_bytes
    example = f"sizes of at least one block, which is {Size(block_size)} for this model, such as 64GiB,1TiB"
    sizes |= _sizes("--sizes", arguments.sizes, Size.parse, block_size, example)
    if not any(replay.requests):
        raise ConfigError(f"no request in {arguments.trace} has {replay.block_tokens} tokens, so none can be cached")
    output = Output(arguments)
    if replay.times is None and arguments.json != "-":
        print(
            "kvferry: not every line has a timestamp of its own, so one is taken to come each second", file=sys.stderr
        )

    best, distinct, distinct_size = replay.ceiling()
    result = Plan(model.name, len(replay.requests), distinct, best, replay.block_tokens, replay.times is not None, [])
    rows = []
    for blocks in sorted(sizes or {max(distinct_size // block_size * percent // 100, 1) for percent in _PERCENTS}):
        size = blocks * block_size
        rates = {name: replay.hit_rate(size, name) if size < distinct_size else best for name in POLICIES}
        result.points += [Point(blocks, size, name, name == DEFAULT_POLICY, rate) for name, rate in rates.items()]
        cells = [f"{rate:.3f}" for rate in (*rates.values(), best)]
        rows.append([f"{blocks:,}", f"{size / distinct_size:.1%}", str(Size(size)), *cells])
    names = [f"{name} (default)" if name == DEFAULT_POLICY else name for name in POLICIES]
    output.show(result, rows, ["Blocks", "Of distinct", "Size", *names, "Ceiling"])
    if figure:
        _plot(figure, result, arguments.plot)


def _sizes(flag: str, text: str | None, parse: Callable[[str], int], unit: int, example: str) -> set[int]:
    try:
        sizes = set() if text is None else {parse(item) // unit for item in text.split(",")}
    except ValueError:
        sizes = {0}
    if min(sizes, default=1) < 1:
        raise ConfigError(f"{flag} is {text!r}; give {example}")
    return sizes


def _blank_figure(path: str) -> "Figure":
    """An empty chart. A missing library or a bad file name is refused here, before the slow replays."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise missing_extra("--plot", "matplotlib", "plot") from None
    figure = Figure(layout="constrained")
    if Path(path).suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"cannot tell an image format from {path}; end its name in .png, .svg or .pdf")
    return figure


def _plot(figure: "Figure", result: Plan, path: str) -> None:
    axes = figure.subplots()
    for name in POLICIES:
        points = [point for point in result.points if point.policy == name]
        axes.plot([point.bytes / 2**30 for point in points], [point.hit_rate for point in points], "o-", label=name)
    axes.axhline(result.ceiling, color="grey", linestyle="--", label="ceiling")
    axes.set(xscale="log", ylabel="Hit rate", ylim=(0, None))
    axes.set_xlabel(f"Cache size for {result.model}, GiB", parse_math=False)
    axes.legend()
    try:
        figure.savefig(Path(path).expanduser())
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
