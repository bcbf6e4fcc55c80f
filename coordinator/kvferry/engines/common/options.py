"""Turns the options that an engine's command line gives its adapter into a config."""

import logging
import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from kvferry.client.autostart import ensure_coordinator
from kvferry.config import Config, ServerConfig, key_types
from kvferry.config.server import SECRETS, warn_of_inline_secret
from kvferry.config.settings import Settings, describe_unknown_key, flatten, is_section
from kvferry.errors import ConfigError
from kvferry.server.limits import headroom
from kvferry.units import Size

log = logging.getLogger(__name__)

_LARGEST_DEFAULT_POOL = 32 << 30  # Reserving and pinning more would hold up the engine's start.
_SMALLEST_USEFUL_SIZE = 1 << 20  # About one block of a real model.


class CoordinatorChoice(NamedTuple):
    """The coordinator that an engine is to use."""

    config: Config
    chosen: tuple[str, ...] | None = None  # the keys that the user gave; None for all that are not at their defaults

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "CoordinatorChoice":
        """A pool size that was worked out from the free memory is not the user's choice, and is not compared."""
        config, given = config_from(options), flatten(options, [*key_types(), "config"])
        if given.get("config"):
            return cls(config)
        return cls(config, (*given, *(["remote.url"] if config.remote.url else [])))  # It may be from the environment.

    def ensure(self) -> str:
        """Join it, or start it if the config allows. Returns its address, even if nothing answers there yet."""
        return ensure_coordinator(self.config, required=False, chosen=self.chosen)


def config_from(options: Mapping[str, Any]) -> Config:
    """`options` holds config keys, dotted or nested. They override those of the TOML file named by `config`."""
    overrides = flatten(options, [*key_types(), "config"])
    path: Any = overrides.pop("config", None)
    if path and not isinstance(path, str | os.PathLike):
        raise ConfigError('"config" must be the path of a TOML file; give config keys beside it, not inside it')
    if not path:
        overrides.setdefault("host.size", Size(min(headroom()[0] // 4, _LARGEST_DEFAULT_POOL) >> 20 << 20))
    config = Config.load(path, overrides)
    _warn_of_likely_mistakes(overrides, config)
    return config


def without_engine_options(options: Mapping[str, Any], engine_keys: Collection[str]) -> dict[str, Any]:
    """Pick kvferry's options from a table that also holds the engine's own, which are `engine_keys`.

    Any other key that does not look like kvferry's gets only a warning, because a later engine may have added it.
    """
    ours = {}
    for name, value in options.items():
        if name in engine_keys:
            continue
        is_table = isinstance(value, Mapping) or is_section(name, key_types())
        is_key = "." in name or re.sub(r"[_-]", ".", name, count=1) in key_types()  # "host_size" is meant for us too.
        if name == "config" or is_table or is_key:
            ours[name] = value
        else:
            log.warning("kvferry ignores the %s", describe_unknown_key(name, [*key_types(), "config", *engine_keys]))
    return ours


def _warn_of_likely_mistakes(overrides: Settings, config: Config) -> None:
    for name, value in overrides.items():
        if name in SECRETS and value:
            warn_of_inline_secret(name)
        elif name not in key_types(ServerConfig):
            log.warning("%s has no effect in an engine; it is a setting of `kvferry run`", name)
        elif name == "disk.size" and not config.disk.folders:
            log.warning("disk.size has no effect without disk.path, which turns the disk tier on")
        elif (number := Size.bare_number(value)) and name.endswith(".size") and number < _SMALLEST_USEFUL_SIZE:
            log.warning('%s has no unit, so it is only %s; for more, write the unit, as in "8GiB"', name, Size(number))
