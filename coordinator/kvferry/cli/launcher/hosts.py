"""Makes the hosts of a fleet on this machine: a directory of their own, and the settings of each coordinator."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

from kvferry.cli.launcher.redis_server import find_program, free_port, redis_server
from kvferry.config import Config
from kvferry.errors import ConfigError


def host_configs(config: Config, stack: ExitStack) -> Iterator[Config]:
    """One for each coordinator. The first keeps the address, the metrics and the timeline, so status finds it."""
    if not config.parallel.hosts:
        yield config
        return
    if not (program := find_program()):
        raise ConfigError(
            "parallel.hosts needs a directory server and its client; install valkey-server or redis-server, as with "
            '`apt install redis-server` or `conda install redis-server`, and in a checkout, pip install ".[remote]"'
        )
    url, _ = stack.enter_context(redis_server(program))
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvferry-"))
    config = config.replace({"peers.directory": url, "peers.key": secrets.token_hex(16)})
    for number in range(len(config.parallel.hosts)):
        own: dict[str, object] = {
            "peers.address": f"127.0.0.1:{free_port()}",
            "disk.path": [f"{path}/host-{number}" for path in config.disk.folders] or None,
        }
        if number:
            own |= {
                "coordinator.address": f"{folder}/{number}.sock",
                "coordinator.timeline": None,
                "metrics.port": None,
            }
        yield config.replace(own)
