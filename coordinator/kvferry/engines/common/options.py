"""The config that a server gives its adapter on the command line."""

from collections.abc import Mapping
from typing import Any

from kvferry.config import Config
from kvferry.server.limits import headroom

_LARGEST_DEFAULT_POOL = 32 << 30  # reserving and pinning more would hold up the engine's start


def config_from(options: Mapping[str, Any]) -> Config:
    """`options` holds config keys, over those of the TOML file named by `config`."""
    overrides = dict(options)
    path = overrides.pop("config", None)
    if path is None:
        overrides.setdefault("host.size", min(headroom()[0] // 4, _LARGEST_DEFAULT_POOL) >> 20 << 20)
    return Config.load(path, overrides)
