"""How much memory this process may still take."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

SPARE_MEMORY = 128 << 20  # What the coordinator leaves for itself, beside its pool.

# By the controller field of /proc/self/cgroup: the folder, its limit, its use, and what of that can be reclaimed.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


class Headroom(NamedTuple):
    size: int
    set_by: str


def headroom(root: Path = Path("/")) -> Headroom:
    """The least of what the machine has available and what each enclosing cgroup still allows."""
    machine = Headroom(psutil.virtual_memory().available, "this machine")
    return min([machine, *(Headroom(size, "this container") for size in _cgroup_headrooms(root))])


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, use_file, reclaimable = _CGROUP_FILES[controller]
        own = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents)):
            try:
                limit, use = int((folder / limit_file).read_text()), int((folder / use_file).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # not mounted in this container, or the limit is "max"
                continue
            yield max(limit - use + sum(int(stats.get(key, 0)) for key in reclaimable), 0)
