"""Shows that a path has led to the same contents ever since an engine began to load them.

An adapter is built after the weights are loaded, so it has to reason from what the file system records:

- Writing to a file sets its modification time (mtime) and its change time (ctime). Only the mtime can be set back.
- Creating or renaming an entry sets the ctime of the entry and of the folder that holds it. So a name has kept its
  meaning if either of the two is older than the load.

Times alone cannot tell a `chmod` from a rewrite, or a busy folder inside another from one that was swapped. A record
of the path from before the load settles those cases. Without one they count as changes.
"""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

_SECOND = 10**9
_CLOCK_TICK = _SECOND // 100  # file times come from a clock that lags by up to one tick of the kernel
_MAX_LINKS = 40  # the kernel's own limit for one path


class FileState(msgspec.Struct, frozen=True, array_like=True):
    """What the file system records about a file, a folder or a link."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int
    mode: int
    owner: tuple[int, int]
    links: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileState":
        times, owner = (status.st_mtime_ns, status.st_ctime_ns), (status.st_uid, status.st_gid)
        return cls(status.st_ino, status.st_size, *times, status.st_mode, owner, status.st_nlink)

    @property
    def settled_ns(self) -> int:
        """The latest moment at which the last change can have happened. Some file systems keep only seconds."""
        return self.ctime_ns + (_CLOCK_TICK if self.ctime_ns % _SECOND else 2 * _SECOND)

    def has_contents_of(self, earlier: "FileState") -> bool:
        """Whether nothing has happened to the file since `earlier`, other than a `chmod`, `chown`, link or unlink."""
        if (self.inode, self.size, self.mtime_ns) != (earlier.inode, earlier.size, earlier.mtime_ns):
            return False
        explained = (self.mode, self.owner, self.links) != (earlier.mode, earlier.owner, earlier.links)
        # Archives and images give many files the same whole-second mtime, so such a time says nothing of contents.
        return self.ctime_ns == earlier.ctime_ns or (explained and self.mtime_ns % _SECOND != 0)


class LoadStart(msgspec.Struct, frozen=True):
    """A moment before any weight was read. It can be pickled, or encoded with msgspec, for another process."""

    time_ns: int
    host: str = ""  # where `entries` were recorded
    entries: dict[str, FileState] = {}

    @classmethod
    def record(cls, paths: Iterable[Path]) -> "LoadStart":
        """The present moment, with the state of every file, folder and link on the way to each of `paths`."""
        now, entries = time.time_ns(), {}
        for path in paths:
            with suppress(OSError):
                for entry, state, _ in _resolve(path):
                    entries[str(entry)] = state
        return cls(now, os.uname().nodename, entries)

    def find_change(self, path: Path, opened: FileState) -> Path | None:
        """The first entry on the way to `path` that may have changed. `opened` is the file that the caller holds."""
        recorded = self._recorded_here()
        for entry, state, parent in _resolve(path):
            if not self._is_unchanged(state, parent, recorded.get(str(entry))):
                return entry
        return None if state.has_contents_of(opened) else path

    def may_have_lost_files(self, folder: Path) -> bool:
        """Whether a file that was loaded from `folder` may since have been removed, leaving others to be found."""
        recorded, folder = self._recorded_here(), folder.resolve()
        if str(folder) not in recorded:
            return FileState.of(folder.stat()).settled_ns >= self.time_ns
        return any(entry.parent == folder and not entry.exists() for entry in map(Path, recorded))

    def _recorded_here(self) -> dict[str, FileState]:
        return self.entries if self.host == os.uname().nodename else {}

    def _is_unchanged(self, state: FileState, parent: FileState | None, earlier: FileState | None) -> bool:
        if not stat.S_ISDIR(state.mode):
            return state.has_contents_of(earlier) if earlier else state.settled_ns < self.time_ns
        if earlier and state.inode != earlier.inode:
            return False
        if parent is None or min(state.settled_ns, parent.settled_ns) < self.time_ns:
            return True
        # The same folder is here as before. If only its ctime is new, it may have been moved away and back.
        return earlier is not None and (
            state.ctime_ns in (earlier.ctime_ns, state.mtime_ns)
            or (state.mode, state.owner) != (earlier.mode, earlier.owner)
        )


def _resolve(path: Path) -> Iterator[tuple[Path, FileState, FileState | None]]:
    """Each entry that the kernel visits to open the absolute `path`, with its state and that of its folder.

    A mount point cannot be renamed, so it comes without its folder.
    """
    folder, remaining, links = Path("/"), list(reversed(path.parts)), 0
    while remaining:
        name = remaining.pop()
        if name == ".." or name.startswith("/"):
            folder = folder.parent if name == ".." else Path("/")
            continue
        entry = folder / name
        status, parent = entry.lstat(), folder.lstat()
        yield entry, FileState.of(status), FileState.of(parent) if parent.st_dev == status.st_dev else None
        if not stat.S_ISLNK(status.st_mode):
            folder = entry
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(f"{path} has too many levels of links")
        else:
            remaining.extend(reversed(entry.readlink().parts))
