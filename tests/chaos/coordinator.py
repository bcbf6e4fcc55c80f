"""The coordinator of a chaos run. It is a real one, which can be told to kill itself at a chosen line of its code."""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import kvferry
from chaos import sabotage
from kvferry.server import main

# For each activity, the modules whose lines are its steps, and about how many of those lines it runs.
STEPS = {
    "a store": ({"stores", "index", "record"}, 400),
    "an eviction": ({"evictor"}, 200),
    "a clear": ({"operations"}, 150),
    "a hand-over": ({"hand_over", "succession", "main", "socket_owner", "pool_keeper"}, 300),
    "a take-over": ({"adoption", "succession", "main", "socket_owner", "pool_file", "pool_keeper", "record"}, 700),
}


def serve(parent):
    """SIGUSR1 makes it read an activity and a number of steps from the file `orders`."""
    settings, replacing, steps_to_live, orders, fault = parent.receive(tuple[Any, bool, int, str, str | None])
    if fault:
        getattr(sabotage, fault)()

    def obey(*_):
        activity, _, steps = Path(orders).read_text().rpartition(" ")
        die_after(activity, int(steps))

    def ready(address):
        has_started.set()  # Threads that began during the take-over are still traced, and must not end it later.
        sys.settrace(None)
        threading.settrace(None)
        parent.answer(str(address))

    has_started = threading.Event()
    signal.signal(signal.SIGUSR1, obey)
    if steps_to_live:
        die_after("a take-over", steps_to_live, is_spared=has_started.is_set)
    start = main.Start.REPLACING if replacing else main.Start.PLAIN
    main.serve(kvferry.Config.from_builtins(settings), ready, lambda: parent.wire.hung_up, start)


def die_after(activity, steps, is_spared=lambda: False):
    modules, _ = STEPS[activity]
    files = {str(path) for path in Path(kvferry.__file__).parent.rglob("*.py") if path.stem in modules}
    periodic = {"_tick", "tick", "still_owns", "_inode", "_check_ownership", "<listcomp>", "<dictcomp>", "<module>"}

    def on_line(frame, event, _):
        nonlocal steps
        steps -= event == "line"
        if not steps and not is_spared():
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    def on_call(frame, *_):
        code = frame.f_code
        return on_line if code.co_filename in files and code.co_name not in periodic else None

    sys.settrace(on_call)
    threading.settrace(on_call)
