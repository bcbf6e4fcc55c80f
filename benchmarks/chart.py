"""The chart of the targets: a bar for each ratio, with a mark where its target is."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from tables import BASELINE, COPY, IDLE, LMCACHE, RAW, Verdict

from kvferry.cli.benchmarks import rounded

_MET, _MISSED, _INK = "#2f7ebc", "#e8a13c", "#222222"
_PANELS = [  # title, references, and whether the scale is logarithmic
    ("Times as fast as LMCache, both without a GPU", {LMCACHE}, True),
    ("Times as fast as a polling manager queue", {BASELINE}, True),
    ("Share of the limit: a contiguous copy, raw direct I/O, or an idle cache", {COPY, RAW, IDLE}, False),
]


def draw(verdicts: list[Verdict], path: Path) -> None:
    """Leaves out what was not measured. The same verdicts give the same file."""
    panels = [
        (title, shown, logarithmic)
        for title, references, logarithmic in _PANELS
        if (shown := [verdict for verdict in verdicts if verdict.measurement and verdict.against in references])
    ]
    heights = [len(shown) for _, shown, _ in panels]
    with matplotlib.rc_context({"svg.hashsalt": "kvferry", "svg.fonttype": "none", "font.size": 9}):
        figure = Figure((9, 0.5 + 0.22 * sum(heights) + 0.6 * len(panels)), layout="constrained", facecolor="white")
        if panels:
            grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
            for axes, panel in zip(grid[:, 0], panels, strict=True):
                _draw_panel(axes, *panel)
        keys = [
            Patch(color=_MET, label="target met"),
            Patch(color=_MISSED, label="target not met"),
            Line2D([], [], color=_INK, marker="|", markersize=10, markeredgewidth=2, linestyle="", label="target"),
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Axes, title: str, verdicts: list[Verdict], logarithmic: bool) -> None:
    rows, start = range(len(verdicts)), int(logarithmic)  # bars on a logarithmic scale grow from parity
    colours = [_MET if verdict.met else _MISSED for verdict in verdicts]
    axes.barh(rows, [verdict.ratio - start for verdict in verdicts], 0.7, start, color=colours)
    axes.scatter([verdict.target for verdict in verdicts], rows, 130, _INK, marker="|", linewidths=2, zorder=3)
    ends = [max(verdict.ratio, verdict.target, start) for verdict in verdicts]
    for row, verdict, end in zip(rows, verdicts, ends, strict=True):
        label = rounded(verdict.ratio) + ("\N{MULTIPLICATION SIGN}" if logarithmic else "")
        axes.annotate(label, (end, row), (6, 0), textcoords="offset points", va="center")
    if logarithmic:
        axes.set_xscale("log")
        axes.set_xlim(min(1, *(verdict.ratio * 0.9 for verdict in verdicts)), max(ends) * 2)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.tick_params(which="minor", labelbottom=False)
    else:
        axes.set_xlim(0, max(1, *ends) * 1.1)
    axes.set_yticks(rows, [verdict.name for verdict in verdicts])
    axes.set_ylim(len(verdicts) - 0.4, -0.6)
    axes.set_title(title, loc="left", fontsize=9.5, fontweight="bold")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
