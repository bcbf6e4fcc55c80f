"""The coordinator that `ensure_coordinator` starts, which belongs to no one process."""

import os
from typing import Any

from kvferry.config import Config
from kvferry.logs import log_as_service
from kvferry.manager.address import Address
from kvferry.manager.child import Parent
from kvferry.manager.wire import Wire
from kvferry.server.main import Start, serve

_LONGEST_KEPT_LOG = 16 << 20


def serve_detached(parent: Parent) -> None:
    settings, after_crash = parent.receive(tuple[Any, bool])
    config = Config.from_builtins(settings)
    kept = parent.wire.socket.dup()  # A fork closes every wire.
    if os.fork():  # Engines kill their whole process tree when they stop.
        os._exit(0)
    parent.wire = Wire(kept)

    def ready(address: Address) -> None:
        # Whoever reads the starter's output would wait for this process too, if it kept those descriptors.
        log_file = os.open(f"{address.local()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        if not after_crash or os.fstat(log_file).st_size > _LONGEST_KEPT_LOG:
            os.ftruncate(log_file, 0)
        for stream in 1, 2:
            os.dup2(log_file, stream)
        log_as_service()
        parent.answer(str(address))

    serve(config, ready, start=Start.AFTER_CRASH if after_crash else Start.BY_ENGINE)
