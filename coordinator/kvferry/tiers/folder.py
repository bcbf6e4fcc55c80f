"""One folder of the disk tier: who owns it, and whether it is still the folder that was opened."""

import errno
import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvferry.errors import ConfigError
from kvferry.manager.deadline import Deadline

VERSION = 1
FILE_NAME = re.compile(r"kvferry-v(?P<version>\d+)-(?:(?P<stripe>\d+of\d+)\.data|(?P<slot_size>[1-9]\d*)\.table|.*)")

_LOCK = "kvferry.lock"


class _Watched:
    """A file or folder that is kept open, so that no other can take its inode, and a move is told from a deletion."""

    def __init__(self, path: Path, fd: int) -> None:
        self.path, self.fd = path, fd
        self._identity = os.fstat(fd)

    @property
    def in_place(self) -> bool:
        try:
            return os.path.samestat(self.path.stat(), self._identity)
        except (FileNotFoundError, NotADirectoryError):
            return False

    @property
    def deleted(self) -> bool:
        with suppress(OSError):  # A file on a device that has gone may yet come back.
            return os.fstat(self.fd).st_nlink == 0
        return False


class Folder:
    """Opens files through a descriptor of the folder, so nothing is ever written to a mount point in its place.

    Any thread may call `open`. The other methods are for one thread at a time.
    """

    def __init__(self, path: str, stripe: int, stripes: int) -> None:
        self.path = Path(path).expanduser().absolute()
        self.data = f"kvferry-v{VERSION}-{stripe}of{stripes}.data"
        self._folder: _Watched | None = None
        self._lock: _Watched | None = None
        self._files: dict[str, _Watched] = {}

    @property
    def in_place(self) -> bool:
        return self._folder is not None and self._folder.in_place

    def refuse_foreign_files(self) -> None:
        """Refuse a folder that holds another format or another stripe, before anything in it is touched."""
        for path in self.path.iterdir() if self.path.exists() else ():
            name = FILE_NAME.fullmatch(path.name)
            if name and int(name["version"]) != VERSION:
                raise ConfigError(
                    f"{path} is of disk format {name['version']} but this kvferry reads format {VERSION}; "
                    "upgrade kvferry, or choose another disk.path"
                )
            if name and name["stripe"] and path.name != self.data:
                raise ConfigError(
                    f"{path} was written as stripe {name['stripe'].replace('of', ' of ')}; give disk.path the same "
                    "folders in the same order, or delete their kvferry-* files to start afresh"
                )

    def lock(self, timeout: float = 0.0) -> None:
        """Become the one owner of the folder that is at the path now."""
        if self._lock and self._lock.in_place:
            return
        fd = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            _lock_file(fd, Deadline(timeout))
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                raise ConfigError(f"another coordinator owns {self.path}, or disk.path names it twice") from None
            raise
        former, self._lock = self._lock, _Watched(self.path / _LOCK, fd)
        if former:
            os.close(former.fd)

    def attach(self) -> None:
        """From now on, use the folder that is at the path now. It must be locked."""
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        if self._folder:  # The descriptor keeps its number, because other threads may be using it.
            os.dup2(fd, self._folder.fd, inheritable=False)
            os.close(fd)
            fd = self._folder.fd
        self._folder = _Watched(self.path, fd)
        while self._files:
            os.close(self._files.popitem()[1].fd)
        self.watch(self.data)

    def watch(self, name: str) -> None:
        """Make a file if it is missing, and from now on notice if it goes."""
        with self.open(name, os.O_WRONLY | os.O_CREAT):
            pass
        self._files[name] = _Watched(self.path / name, self._open(name, os.O_PATH))

    def was_replaced(self) -> bool:
        """Whether the folder or a file in it is gone for good, so that the folder at the path must be attached anew.

        Raises `OSError` while what was opened is only away, and may come back.
        """
        if self.in_place:
            missing = [file for file in self._files.values() if not file.in_place]
            for file in missing:
                if not file.deleted:
                    raise OSError(f"{file.path} has been moved; put it back, or delete it to start afresh")
            return bool(missing)
        if not self.path.is_dir():
            raise OSError(f"{self.path} is missing; mount it, put it back or make it again")
        if not (self.path / _LOCK).exists() and not all(file.deleted for file in self._files.values()):
            raise OSError(
                f"{self.path} is not the folder that was opened; mount that again, or restart the coordinator"
            )
        return True

    def names(self) -> list[str]:
        with self.open(".", os.O_RDONLY) as fd:
            return sorted(os.listdir(fd))  # noqa: PTH208

    @contextmanager
    def open(self, name: str, flags: int) -> Iterator[int]:
        """A descriptor of one of the folder's files. An error from opening or using it names the file."""
        try:
            fd = self._open(name, flags)
            try:
                yield fd
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno:
                error.filename = str(self.path / name)
            raise

    def shorten(self, name: str, size: int) -> None:
        with self.open(name, os.O_WRONLY) as fd:
            if os.fstat(fd).st_size > size:
                os.ftruncate(fd, size)

    def sync(self, name: str = ".") -> None:
        with self.open(name, os.O_RDONLY) as fd:
            os.fsync(fd)

    def close(self) -> None:
        for watched in filter(None, [*self._files.values(), self._folder, self._lock]):
            os.close(watched.fd)
        self._files, self._folder, self._lock = {}, None, None

    def _open(self, name: str, flags: int) -> int:
        if self._folder is None:
            raise OSError(errno.EBADF, "the disk tier is closed")
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._folder.fd)


def _lock_file(fd: int, deadline: Deadline) -> None:
    while deadline.remaining:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.01)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
