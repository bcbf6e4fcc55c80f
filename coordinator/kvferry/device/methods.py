"""The ways of copying between a GPU and the pool, and which of them suits a layout."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from kvferry.device.layout import Fragment
from kvferry.errors import ConfigError

SETTING = "KVFERRY_COPY_METHOD"

# The driver spends 0.4 µs on each DMA of a batch, and several on one that comes alone. From these sizes on, that is
# less than the time which the DMA takes on a PCIe 5 link. Direct DMA is then best, as it takes nothing from the model.
_DIRECT_IN_BATCHES = 32 << 10
_DIRECT_ALONE = 1 << 20


class Method(NamedTuple):
    staged: bool  # It goes through the kernel and the staging buffers, and not straight between blocks and pool.
    batched: bool  # It gives the driver many DMAs in one call.

    def __str__(self) -> str:
        return ("staged" if self.staged else "direct") + ("-batched" if self.batched else "")


METHODS = [Method(staged, batched) for staged in (False, True) for batched in (False, True)]
PLAIN = Method(staged=False, batched=False)


def forced_method() -> Method | None:
    """The method that the environment names, if any. Raises `ConfigError` for an unknown one."""
    by_name, name = {str(method): method for method in METHODS}, os.environ.get(SETTING)
    if name and name not in by_name:
        raise ConfigError(f"{SETTING} is {name!r}; unset it, or choose from {', '.join(by_name)}")
    return by_name[name] if name else None


def preferred_methods(fragments: Sequence[Fragment], can_batch: bool) -> list[Method]:
    """The methods to try, best first."""
    if forced := forced_method():
        return [forced]
    row_size = sum(fragment.size for fragment in fragments) / sum(fragment.rows for fragment in fragments)

    def is_slow(method: Method) -> bool:
        return not method.staged and row_size < (_DIRECT_IN_BATCHES if method.batched else _DIRECT_ALONE)

    methods = [method for method in METHODS if can_batch or not method.batched]
    return sorted(methods, key=lambda method: (is_slow(method), method.staged, not method.batched))
