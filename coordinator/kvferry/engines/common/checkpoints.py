"""Tells checkpoints apart without reading them, which would take minutes."""

import hashlib
from pathlib import Path
from typing import NamedTuple

_CHECKPOINT_FILES = {".bin", ".gguf", ".json", ".pt", ".pth", ".py", ".safetensors", ".tensors"}


class Files(NamedTuple):
    digest: str  # of what the file system records, which no rewrite leaves the same
    changed_ns: int  # a server that started before this may have read other contents


def identify_files(path: str) -> Files | None:
    """None unless `path` is a file, or a folder with a checkpoint in it."""
    root = Path(path).expanduser()
    try:
        files = [root] if root.is_file() else [file for file in root.rglob("*") if file.suffix in _CHECKPOINT_FILES]
        stats = [(str(file), file.stat()) for file in sorted(files)]
    except OSError:
        return None
    if not stats:
        return None
    records = [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return Files(hashlib.sha256(repr(records).encode()).hexdigest(), max(stat.st_ctime_ns for _, stat in stats))
