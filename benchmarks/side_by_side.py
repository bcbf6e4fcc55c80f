"""Runs suites of `kvferry bench` beside the peers, and rewrites the tables and the chart in docs/ from the figures."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import msgspec
import psutil
from chart import draw
from msgspec.structs import replace
from tables import SPEED_SUITES, Results, Run, judge, rewrite

from kvferry.cli.benchmarks import Measurement
from kvferry.units import Size

ROOT = Path(__file__).resolve().parent.parent
RESULTS, PAGE, CHART = ROOT / "benchmarks/figures.json", ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg"
PEER_FILES = dict.fromkeys(["copy", "lookup", "dispatcher", "disk"], "lmcache_peer.py") | {"peers": "fleet_peers.py"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument("suites", metavar="SUITE", nargs="*", help=f"default: {', '.join(SPEED_SUITES)}")
    parser.add_argument("--baseline", metavar="FILE", help="a Python file whose measure(tp) times a polling queue")
    parser.add_argument("--folder", default=".", help="where the disk suite makes about 15 GiB of files")
    parser.add_argument("--no-lmcache", action="store_true", help="leave out LMCache and Mooncake, which take 4 GB")
    parser.add_argument("--redraw", action="store_true", help="measure nothing; rewrite docs/ from the kept figures")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SPEED_SUITES):
        parser.error(f"cannot run {', '.join(sorted(unknown))}; choose from {', '.join(SPEED_SUITES)}")
    suites = () if arguments.redraw else arguments.suites or SPEED_SUITES
    with_peer = set() if arguments.no_lmcache else PEER_FILES.keys() & suites
    if with_peer:
        subprocess.run([ROOT / "launch/setup-vllm", "lmcache"], check=True)

    results = msgspec.json.decode(RESULTS.read_bytes(), type=Results) if RESULTS.exists() else {}
    failed = []
    for suite in suites:
        try:
            results[suite] = measure(suite, arguments, with_peer=suite in with_peer)
        except subprocess.CalledProcessError:
            failed.append(suite)
            results.pop(suite, None)  # an earlier run's figures must not stand in for it
        RESULTS.write_bytes(msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n")
    PAGE.write_text(rewrite(PAGE.read_text(), results))
    draw(judge(results), CHART)
    print(f"Wrote {PAGE} and {CHART}.")
    if failed:
        sys.exit(f"These suites failed, and have no figures: {', '.join(failed)}")


def measure(suite: str, arguments: argparse.Namespace, *, with_peer: bool) -> Run:
    """Each suite has a process of its own. Beside LMCache, kvferry runs in LMCache's environment too."""
    python = ROOT / ".venvs/lmcache/bin/python" if with_peer else Path(sys.executable)
    command = [str(python), "-m", "kvferry", "bench", suite, "--json", "-", "--folder", arguments.folder]
    command += ["--baseline", arguments.baseline] if arguments.baseline else []
    peer = ["--peer", str(ROOT / "benchmarks" / PEER_FILES[suite])] if with_peer else []
    if suite != "peers":
        return Run(machine(), run([*command, *peer]))
    isolated = str(ROOT / "benchmarks/isolated")
    figures = run([isolated, "unlimited", *command, *peer])
    figures += [replace(one, name=f"{one.name}, 5 Gbit/s") for one in run([isolated, "5gbit", *command])]
    return Run(machine(), figures)


def run(command: list[str]) -> list[Measurement]:
    started = time.monotonic()
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    figures = msgspec.json.decode(output, type=dict[str, list[Measurement]])["figures"]
    for measurement in figures:
        print(" ", *filter(None, measurement.row()), sep=" | ", flush=True)
    print(f"  in {time.monotonic() - started:.0f} s", flush=True)
    return figures


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", about := Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}"
        f"{' in a virtual machine' if 'hypervisor' in about else ''}, {Size(psutil.virtual_memory().total)} of memory, "
        f"Linux {platform.release().split('-')[0]}, Python {platform.python_version()}, torch {version('torch')}"
    )


if __name__ == "__main__":
    main()
