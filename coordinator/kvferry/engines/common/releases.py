"""The releases of each engine that its adapter supports."""

import re
from typing import NamedTuple


class Releases(NamedTuple):
    name: str
    oldest: str
    before: str

    def has(self, version: str) -> bool:
        return _numbers(self.oldest) <= _numbers(version) < _numbers(self.before)

    def __str__(self) -> str:
        return f"{self.name}>={self.oldest},<{self.before}"


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


VLLM = Releases("vllm", "0.32", "0.37")
SGLANG = Releases("sglang", "1.0.1", "1.1")
TRANSFORMERS = Releases("transformers", "5.27", "6")
