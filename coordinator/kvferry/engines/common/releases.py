"""The releases of each engine that its adapter supports."""

import importlib
import re
from typing import NamedTuple

from kvferry.errors import ConfigError


class Releases(NamedTuple):
    """The versions of the package `name` from `oldest` up to, but not including, `before`."""

    name: str
    oldest: str
    before: str

    def has(self, version: str) -> bool:
        return _numbers(self.oldest) <= _numbers(version) < _numbers(self.before)

    def check(self) -> None:
        """Raise `ConfigError` unless the installed release is supported. Call it before importing the internals."""
        version = importlib.import_module(self.name).__version__
        if not self.has(version):
            raise ConfigError(f'kvferry does not support {self.name} {version}; pip install "{self}"')

    def __str__(self) -> str:
        return f"{self.name}>={self.oldest},<{self.before}"


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


VLLM = Releases("vllm", "0.32", "0.37")
SGLANG = Releases("sglang", "1.0.1", "1.1")
TRANSFORMERS = Releases("transformers", "5.27", "6")
