"""The coordinator that `ensure_coordinator` starts, which belongs to no one process."""

import os
from typing import Any

from kvferry.config import Config
from kvferry.logs import log_as_service
from kvferry.manager.address import Address, HostPort
from kvferry.manager.child import Parent
from kvferry.manager.wire import Wire
from kvferry.server.main import serve


def serve_detached(parent: Parent) -> None:
    config = Config.from_builtins(parent.receive(Any))
    kept = parent.wire.socket.dup()  # A fork closes every wire.
    if os.fork():  # Engines kill their whole process tree when they stop.
        os._exit(0)
    parent.wire = Wire(kept)

    def ready(address: Address) -> None:
        # Whoever reads the starter's output would wait for this process too, if it kept those descriptors.
        socket = address.local() if isinstance(address, HostPort) else address
        log_file = os.open(f"{socket}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        for stream in 1, 2:
            os.dup2(log_file, stream)
        log_as_service()
        parent.answer(str(address))

    serve(config, ready, lambda idle_time: idle_time > config.coordinator.linger)
