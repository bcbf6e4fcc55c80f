"""`kvferry bench`."""

import sys
from argparse import Namespace
from importlib import import_module

from kvferry.cli.benchmarks import QUICK_SUITES, SUITES, Figure
from kvferry.cli.common import Output
from kvferry.errors import ConfigError


def bench(arguments: Namespace) -> None:
    for name in arguments.suites:
        if name not in (*SUITES, "all"):
            raise ConfigError(f"there is no suite named {name!r}; choose from {', '.join(SUITES)} or all")
    output = Output(arguments)
    figures: list[Figure] = []
    for name in SUITES if "all" in arguments.suites else arguments.suites or QUICK_SUITES:
        print(f"Measuring {name}...", file=sys.stderr)
        figures += import_module(f"kvferry.cli.benchmarks.{name}").measure(arguments)
    output.show({"figures": figures}, map(Figure.row, figures), ("", "kvferry", "Against", "", "Ratio"))
