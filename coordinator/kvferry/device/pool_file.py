"""The small file beside a coordinator's socket that says which pool belongs to that address.

A worker that was stopped for a while may come back with a pool that later coordinators never had, and whose entries
their clears therefore never reached. So a coordinator adopts only the pool that its predecessor named here. The file
also has a stamp of the key file, which every release writes anew, in case the predecessor was one that named no pool.

Each holder of the pool locks a byte of the file, so a new coordinator waits for the pool only if someone has it.
"""

import os
import struct
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from kvferry.device import byte_locks
from kvferry.manager.address import SocketPath

_CONTENTS = struct.Struct("<QQQ")  # The pool's id, and the key file's inode and time of change.

_pool_files: "weakref.WeakSet[PoolFile]" = weakref.WeakSet()


def _let_go_of_inherited() -> None:
    """A forked child does not have the pool, so no coordinator must wait for it."""
    for pool_file in list(_pool_files):
        pool_file.let_go()


os.register_at_fork(after_in_child=_let_go_of_inherited)


class PoolFile:
    def __init__(self, socket: SocketPath) -> None:
        self.path, self._key_file = Path(f"{socket}.pool"), socket.key_file
        self._held: BinaryIO | None = None
        self._written_stamp: list[int] | None = None
        _pool_files.add(self)

    @property
    def is_outdated(self) -> bool:
        """Whether the key file has changed since this process wrote the stamp, as it does when it is touched."""
        return self._written_stamp not in (None, self._stamp())

    def write(self, pool_id: int) -> None:
        """It is rewritten in place, because the holders' locks are on this very file."""
        fd = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            stamp = self._stamp()
            os.write(fd, _CONTENTS.pack(pool_id, *stamp))
            self._written_stamp = stamp
        finally:
            os.close(fd)

    def adoptable_pool(self) -> int | None:
        """The id of the last coordinator's pool, if it is certain. Ask before the key file is written anew."""
        with suppress(OSError, struct.error):
            pool_id, *stamp = _CONTENTS.unpack(self.path.read_bytes())
            return int(pool_id) if stamp == self._stamp() else None
        return None

    def is_held(self, pool_id: int) -> bool:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return byte_locks.is_locked(file.fileno(), pool_id)
        return False

    def hold(self, pool_id: int) -> bool:
        """Say that this process has the pool. False if the file is gone or names another, so none will adopt it."""
        try:
            file = self.path.open("rb", buffering=0)
        except FileNotFoundError:
            return False
        byte_locks.try_lock(file.fileno(), pool_id, shared=True)
        self.let_go()
        self._held = file
        return file.read(8) == pool_id.to_bytes(8, "little")

    def let_go(self) -> None:
        if self._held:
            self._held.close()

    def _stamp(self) -> list[int]:
        found = self._key_file.stat()
        return [found.st_ino, found.st_mtime_ns]
