"""Settings as people write them, in a file, in JSON or on a command line, brought into one form: dotted keys."""

import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from kvferry.errors import ConfigError
from kvferry.units import Size

Settings = dict[str, object]  # Values by dotted key, such as "host.size".

# A size without a unit is in bytes. Below these, it was surely meant as gigabytes, which is how other caches read it.
_SMALLEST_BARE_SIZES = {"host.size": 4 << 10, "device.size": 4 << 10, "disk.size": 32 << 10}


def read_file(path: Path, types: Mapping[str, Any]) -> Settings:
    """The settings in a TOML file. `types` has the type of each valid key."""
    try:
        tables = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    return _with_units_checked(flatten(tables, types))


def parse_overrides(overrides: Mapping[str, object], types: Mapping[str, Any]) -> Settings:
    """Overrides may also hold paths, and text in place of any type, since a command line has only text."""
    settings = flatten(overrides, types)
    return _with_units_checked({name: _parse_value(name, value, types[name]) for name, value in settings.items()})


def flatten(settings: Mapping[str, object], known: Collection[str]) -> Settings:
    """Turn nested tables into dotted keys. Refuses a key that is unknown, or that is given two different values."""
    flat: Settings = {}
    for name, value in _dotted_items(settings, "", known):
        if name not in known:
            raise ConfigError(describe_unknown_key(name, known))
        if name in flat and flat[name] != value:
            raise ConfigError(f"{name} is given twice, both nested and dotted, with different values; remove one")
        flat[name] = value
    return flat


def nest(settings: Settings) -> dict[str, dict[str, object]]:
    sections: dict[str, dict[str, object]] = {}
    for name, value in settings.items():
        section, key = name.split(".")
        sections.setdefault(section, {})[key] = value
    return sections


def is_section(name: str, known: Collection[str]) -> bool:
    return any(key.startswith(f"{name}.") for key in known)


def describe_unknown_key(name: str, known: Collection[str]) -> str:
    shown = re.sub(r"(?s)[^\w. -].*", "...", name)  # A mistyped `--set` may have run the key into a secret value.
    in_section = [key for key in known if key.startswith(f"{name}.")]
    without_section = [key for key in known if key.endswith(f".{name}")]
    nearest = in_section or without_section or difflib.get_close_matches(shown, known, n=1, cutoff=0)
    return f"unknown config key {shown!r}; the nearest valid one is {nearest[0]!r}"


def _dotted_items(table: Mapping[str, object], prefix: str, known: Collection[str]) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and name not in known and (value or is_section(name, known)):
            yield from _dotted_items(value, f"{name}.", known)
        else:
            yield name, value


def _parse_value(name: str, value: object, expected: Any) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
    if not isinstance(value, str) or expected is Size:
        return value
    try:
        if name == "tenants.named":
            return msgspec.toml.decode(f"v={value}")["v"]
        is_list = name in ("disk.path", "parallel.hosts") and value.startswith("[")
        return msgspec.convert(msgspec.toml.decode(f"v={value}")["v"] if is_list else value, expected, strict=False)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{name} cannot be {value!r}: {error}") from None


def _with_units_checked(settings: Settings) -> Settings:
    for name, smallest in _SMALLEST_BARE_SIZES.items():
        number = Size.bare_number(settings.get(name))
        if number is not None and 0 < number < smallest:
            raise ConfigError(
                f"{name} is {number:g} with no unit, which would be that many bytes; write the unit, "
                f'as in "{number:g}GiB"'
            )
    return settings
