"""`kvferry bench`."""

import sys
from argparse import Namespace
from importlib import import_module

from kvferry.cli.benchmarks import QUICK_SUITES, SUITES, Measurement
from kvferry.cli.common import Output
from kvferry.errors import ConfigError


def bench(arguments: Namespace) -> None:
    for name in arguments.suites:
        if name not in (*SUITES, "all"):
            raise ConfigError(f"there is no suite named {name!r}; choose from {', '.join(SUITES)} or all")
    output = Output(arguments)
    measurements: list[Measurement] = []
    for name in SUITES if "all" in arguments.suites else arguments.suites or QUICK_SUITES:
        print(f"Measuring {name}...", file=sys.stderr)
        measurements += import_module(f"kvferry.cli.benchmarks.{name}").measure(arguments)
    header = "", "kvferry", "Against", "", "Ratio"
    output.show({"figures": measurements}, map(Measurement.row, measurements), header)
