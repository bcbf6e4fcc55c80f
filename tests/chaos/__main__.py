"""A chaos run, on one host or on a fleet of three."""

import argparse
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

import psutil

from chaos.host import Chaos


def main():
    parser = argparse.ArgumentParser(prog="tests/chaos/run")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--soak", type=float, metavar="SECONDS", help="no faults: check memory and threads under load")
    parser.add_argument("--sabotage", choices=["trust_failed_copies", "forget_to_clear", "leak_pins"])
    parser.add_argument("--fleet", action="store_true", help="three hosts, in network namespaces if it can make them")
    options = parser.parse_args()
    if options.fleet and (options.soak or options.sabotage):
        parser.error("--soak and --sabotage are for one host")
    logging.disable()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvf-") as folder:
        os.environ.update(XDG_RUNTIME_DIR=folder, OMP_NUM_THREADS="1")
        if options.fleet:
            from chaos.fleet import FleetChaos
        chaos = (FleetChaos if options.fleet else Chaos)(options, Path(folder))
        try:
            chaos.soak(options.soak) if options.soak else chaos.inflict(options.faults)
            chaos.finish()
        except AssertionError as error:
            sys.exit(f"FAILED: {error}")
        finally:
            chaos.close()
        left = [path.name for path in Path(folder).glob("kvferry-*/*") if path.suffix != ".lock"]
        left += [
            p.pid
            for p in psutil.Process().children(recursive=True)
            if p.ppid() != os.getpid() or "multiprocessing" not in str(p.cmdline())
        ]
        if left:
            sys.exit(f"FAILED: files or processes were left over: {left}")
    states = chaos.world.states
    verified, unavailable = sum(state.verified[0] for state in states), sum(state.unavailable[0] for state in states)
    delivered = sum(state.delivered[0] for state in states)
    print(
        f"Verified {verified:,} blocks and {delivered:,} handoffs; engines were told Unavailable {unavailable:,} times"
    )


if __name__ == "__main__":
    main()
