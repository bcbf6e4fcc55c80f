"""`kvferry pause`, `resume`, `clear` and `flush`."""

from argparse import Namespace

from kvferry.cli.common import printable
from kvferry.client.admin import Admin
from kvferry.errors import Unavailable

_DONE = {"pause": "Paused", "resume": "Resumed", "clear": "Cleared"}


def step(arguments: Namespace) -> None:
    getattr(Admin(arguments.address), arguments.command)(arguments.model, arguments.timeout)
    print(_DONE[arguments.command], printable(arguments.model or "all models"))


def flush(arguments: Namespace) -> None:
    admin = Admin(arguments.address)
    admin.flush(arguments.timeout)
    lower = list(admin.status().tiers.items())[1:]
    if missing := [tier for tier, available in lower if not available]:
        raise Unavailable(f"not flushed to the {' or '.join(missing)} tier, which is unavailable; the log says why")
    print(f"Flushed to {' and '.join(dict(lower))}" if lower else "Nothing to flush: there is no disk or remote tier")
