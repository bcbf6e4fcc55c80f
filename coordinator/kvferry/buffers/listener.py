"""Where an owner's readers connect: a Unix socket that survives the deletion of its folder, or on Windows a pipe."""

import multiprocessing.connection
import os
import secrets
import socket
import sys
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from kvferry.buffers.segment import connect
from kvferry.manager.address import private_folder, sweep_buffer_sockets

_BACKLOG = 128


class Listener:
    """One thread calls `accept`, which raises `OSError` if interrupted. The rest is for one thread at a time."""

    address: str

    if sys.platform == "win32":

        def __init__(self, folder: Path | None) -> None:
            self._pipe = multiprocessing.connection.Listener(backlog=_BACKLOG)
            self.address = self._pipe.address

        def accept(self) -> Connection:
            return self._pipe.accept()

        def restore(self) -> None:
            """A pipe cannot be deleted."""

        def close(self) -> None:
            with suppress(OSError):
                connect(self.address, 0).close()  # This wakes `accept`.
            self._pipe.close()

    else:

        def __init__(self, folder: Path | None) -> None:
            folder = folder or private_folder()
            sweep_buffer_sockets(folder)
            self._path = folder / f"kvferry-{secrets.token_hex(4)}.buf"
            self.address = str(self._path)
            self._socket = self._listen()
            self._unlink = weakref.finalize(self, _unlink, self._path, os.getpid())  # It also runs at exit.

        def accept(self) -> Connection:
            reader, _ = self._socket.accept()
            reader.setblocking(True)
            return Connection(reader.detach())

        def restore(self) -> None:
            """Make the socket again if it was deleted. It keeps its path, so earlier handles still lead to it."""
            with suppress(OSError):  # The next call tries again.
                if not self._path.exists():
                    self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    deleted, self._socket = self._socket, self._listen()
                    _stop_listening(deleted)

        def close(self) -> None:
            with suppress(OSError):  # Outside Linux, only a connection wakes `accept`.
                connect(self.address, 0).close()
            _stop_listening(self._socket)
            self._unlink()

        def _listen(self) -> socket.socket:
            with socket.socket(socket.AF_UNIX) as listening:
                listening.bind(self.address)
                listening.listen(_BACKLOG)
                return socket.socket(fileno=listening.detach())


def _stop_listening(listening: socket.socket) -> None:
    with listening, suppress(OSError):
        listening.shutdown(socket.SHUT_RDWR)


def _unlink(path: Path, creator: int) -> None:
    if os.getpid() == creator:  # A forked child leaves its parent's socket alone.
        with suppress(OSError):
            path.unlink()
