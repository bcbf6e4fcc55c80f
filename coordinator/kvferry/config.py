"""The config: a TOML file and overrides, decoded into structs. Every key has a default."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from kvferry.core.index.policy import DEFAULT_POLICY, POLICIES
from kvferry.errors import ConfigError
from kvferry.protocol.ranks import MAX_RANKS
from kvferry.units import Size

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "int8": 1, "uint8": 1}


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class CoordinatorConfig(Section, frozen=True):
    address: str | None = None
    key: str | None = None
    stall_timeout: Annotated[float, Meta(gt=0)] = 10.0
    linger: Annotated[float, Meta(gt=0)] = 600.0  # seconds that one started by an engine outlasts its last connection
    timeline: str | None = None  # a file for each task's path through the ranks

    def __repr__(self) -> str:
        return f"CoordinatorConfig(address={self.address!r}, stall_timeout={self.stall_timeout!r})"  # not the key


class ParallelConfig(Section, frozen=True):
    tp: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 2
    dp: Positive = 2
    prefill: Count = 0


class ModelConfig(Section, frozen=True):
    name: Annotated[str, Meta(min_length=1)] = "example"
    layers: Positive = 4
    kv_heads: Positive = 8
    head_dim: Positive = 64
    dtype: str = "bfloat16"
    block_tokens: Positive = 16
    mla: bool = False

    def block_shape(self, tp: int) -> tuple[int, ...]:
        """One layer of one block on one rank."""
        if self.mla:
            return 1, self.block_tokens, 1, self.head_dim
        return 2, self.block_tokens, self.kv_heads // tp, self.head_dim

    def shard_size(self, tp: int) -> int:
        """Bytes of one block on one rank."""
        planes, tokens, heads, width = self.block_shape(tp)
        return self.layers * planes * tokens * heads * width * ITEM_SIZES[self.dtype]


class DeviceConfig(Section, frozen=True):
    kind: Literal["auto", "cpu", "cuda"] = "auto"
    size: Size = Size(128 << 20)


class HostConfig(Section, frozen=True):
    size: Size = Size(512 << 20)
    policy: str = DEFAULT_POLICY


class DiskConfig(Section, frozen=True):
    path: str | tuple[str, ...] | None = None
    size: Size = Size(32 << 30)

    @property
    def folders(self) -> tuple[str, ...]:
        return (self.path,) if self.path and isinstance(self.path, str) else tuple(self.path or ())


class RemoteConfig(Section, frozen=True):
    url: str | None = None

    def __repr__(self) -> str:
        return f"RemoteConfig(url={self.url and '...'!r})"  # it may hold a password


class HandoffConfig(Section, frozen=True):
    capacity: Positive = 256


class MetricsConfig(Section, frozen=True):
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None  # off without one; 0 takes any that is free
    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"


class WorkloadConfig(Section, frozen=True):
    engine: Literal["synthetic", "transformers"] = "synthetic"
    document_tokens: Positive = 2000  # under Transformers
    trace: str | None = None
    requests: Positive | None = None
    seed: int = 0
    in_flight: Annotated[int, Meta(ge=1, le=1024)] = 16
    restarts: Count = 3


class Config(Section, frozen=True):
    coordinator: CoordinatorConfig = field(default_factory=CoordinatorConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    device: DeviceConfig = field(default_factory=DeviceConfig)
    host: HostConfig = field(default_factory=HostConfig)
    disk: DiskConfig = field(default_factory=DiskConfig)
    remote: RemoteConfig = field(default_factory=RemoteConfig)
    handoff: HandoffConfig = field(default_factory=HandoffConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    workload: WorkloadConfig = field(default_factory=WorkloadConfig)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | None = None, overrides: Mapping[str, object] | None = None
    ) -> "Config":
        """Read a TOML file, if there is one, then apply overrides such as `{"host.size": "8GiB"}`."""
        return cls.from_builtins(_overridden(_read(Path(path).expanduser()) if path else {}, overrides or {}))

    def replace(self, overrides: Mapping[str, object]) -> "Config":
        return self.from_builtins(_overridden(self.to_builtins(), overrides))

    def to_builtins(self) -> dict[str, Any]:
        sections: dict[str, Any] = msgspec.to_builtins(self, enc_hook=int)
        return sections

    @classmethod
    def from_builtins(cls, sections: dict[str, Any]) -> "Config":
        _check_names(sections)
        try:
            config = msgspec.convert(sections, cls, dec_hook=lambda _, value: Size.parse(value))
        except msgspec.ValidationError as error:
            raise ConfigError(re.sub(r"(?s)(.*) - at `\$\.(.*)`", r"\2: \1", str(error))) from None
        config._check()
        return config

    def _check(self) -> None:
        choices = {"model.dtype": (self.model.dtype, list(ITEM_SIZES)), "host.policy": (self.host.policy, [*POLICIES])}
        for key, (value, allowed) in choices.items():
            if value not in allowed:
                raise ConfigError(f"{key} is {value!r}; choose from {', '.join(allowed)}")
        if not self.host.size:
            raise ConfigError("host.size is 0; the pool needs room for at least one block")
        if self.parallel.prefill >= self.parallel.dp:
            raise ConfigError(f"parallel.prefill leaves none of the {self.parallel.dp} replicas to decode")
        if self.model.kv_heads % self.parallel.tp and not self.model.mla:
            raise ConfigError(
                f"model.kv_heads is {self.model.kv_heads}, which parallel.tp, {self.parallel.tp}, does not divide"
            )


def key_types() -> dict[str, Any]:
    """Every key, as `section.key`, with its type."""
    fields = msgspec.structs.fields
    return {f"{section.name}.{key.name}": key.type for section in fields(Config) for key in fields(section.type)}


def _read(path: Path) -> dict[str, Any]:
    try:
        sections: dict[str, Any] = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    _check_names(sections)
    return sections


def _overridden(sections: dict[str, Any], overrides: Mapping[str, object]) -> dict[str, Any]:
    types = key_types()
    for name, value in overrides.items():
        if name not in types:
            raise _unknown(name)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, list | tuple):
            value = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
        elif isinstance(value, str) and types[name] is not Size:  # the command line has only text
            try:
                listed = name == "disk.path" and value.startswith("[")
                value = msgspec.toml.decode(f"v={value}")["v"] if listed else value
                value = msgspec.convert(value, types[name], strict=False)
            except msgspec.DecodeError as error:
                raise ConfigError(f"{name} cannot be {value!r}: {error}") from None
        section, key = name.split(".")
        sections.setdefault(section, {})[key] = value
    return sections


def _check_names(sections: dict[str, Any]) -> None:
    known = key_types()
    for section, keys in sections.items():
        names = [f"{section}.{key}" for key in keys] if isinstance(keys, dict) else [section]
        for name in names:
            if name not in known:
                raise _unknown(name)


def _unknown(name: str) -> ConfigError:
    known = list(key_types())
    misplaced = [key for key in known if key.endswith(f".{name}")]
    nearest = misplaced or difflib.get_close_matches(name, known, n=1, cutoff=0)
    return ConfigError(f"unknown config key {name!r}; the nearest valid one is {nearest[0]!r}")
