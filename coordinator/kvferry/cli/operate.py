"""`kvferry pause`, `resume`, `clear`, `flush` and `forget`."""

from argparse import Namespace

from kvferry.cli.common import printable
from kvferry.client.admin import Admin


def step(arguments: Namespace) -> None:
    admin, name, timeout = Admin(arguments.address), arguments.model, arguments.timeout
    if arguments.command == "clear":
        report = admin.clear(name, timeout)
        removed = [f"{_blocks(count)} from the {tier} tier" for tier, count in report.blocks.items()]
        removed += [f"{report.handoffs:,} handoffs"] if report.handoffs else []
        where = f" on {report.hosts:,} hosts; on this one" if report.hosts > 1 else ""
        print(f"Cleared {_models(report.models)}{where}: removed {', '.join(removed)}")
    elif arguments.command == "pause":
        print(f"Paused {_models(admin.pause(name, timeout))}")
    else:
        print(f"Resumed {_models(admin.resume(name, timeout))}")


def flush(arguments: Namespace) -> None:
    admin = Admin(arguments.address)
    admin.flush(arguments.timeout)
    lower = list(admin.status().tiers)[1:]
    print(f"Flushed to {' and '.join(lower)}" if lower else "Nothing to flush: there is no disk or remote tier")


def forget(arguments: Namespace) -> None:
    for host in arguments.hosts:
        Admin(arguments.address).forget(host)
        print(f"Forgot {printable(host)}")


def _models(models: list[str]) -> str:
    return printable(", ".join(models)) or "all models"


def _blocks(count: int | None) -> str:
    return "all blocks" if count is None else "1 block" if count == 1 else f"{count:,} blocks"
