"""`kvferry run`."""

import sys
from argparse import Namespace

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvferry.cli.common import Output, load_config
from kvferry.cli.launcher import chat, driver
from kvferry.cli.launcher.report import Report
from kvferry.cli.launcher.workload import make_workload
from kvferry.config import Config


def run(arguments: Namespace) -> int:
    config = load_config(arguments)
    if arguments.show_extra:
        print("remote" if config.parallel.hosts else "transformers" * (config.workload.engine == "transformers"))
        return 0
    if config.workload.engine == "transformers":
        return _chat(config, Output(arguments))
    workload = make_workload(config)
    output = Output(arguments)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    progress = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
    tp, dp, hosts = config.parallel.tp, config.parallel.dp, config.parallel.hosts
    shape = f"Hosts of TP={', '.join(map(str, hosts))}" if hosts else f"TP={tp} DP={dp}"
    bar = progress.add_task(shape, total=workload.requests)

    def show_progress(_: object, report: Report) -> None:
        progress.update(bar, completed=report.requests)
        progress.start()  # not before the first wave, so that an error at start stands alone

    try:
        report = driver.run(config, workload, show_progress)
    finally:
        if progress.live.is_started:
            progress.stop()
    output.show(report, report.rows())
    if report.mismatches:
        print(f"kvferry: FAILED: {report.mismatches} loaded blocks differ from what was stored", file=sys.stderr)
    return 1 if report.mismatches else 0


def _chat(config: Config, output: Output) -> int:
    report = chat.run(config)
    output.show(report, report.rows())
    if failure := report.failure():
        print(f"kvferry: FAILED: {failure}", file=sys.stderr)
    return 1 if failure else 0
