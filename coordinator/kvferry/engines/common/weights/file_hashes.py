"""The SHA-256 of a large file, computed once for a host and remembered in the user's cache folder."""

import hashlib
import logging
import os
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock

from kvferry.engines.common.weights.files import UnknownFiles
from kvferry.engines.common.weights.provenance import FileState

log = logging.getLogger(__name__)

_READ_SIZE = 8 << 20  # the GIL is released while this much is read or hashed, so serving threads rarely wait for it
_SAMPLES, _SAMPLE_SIZE = 16, 4096
_LOCK_TIMEOUT = 600.0  # after this many seconds, the process that is hashing the file is taken to be stuck
_LONGEST_SETTLING = 2.0


class OpenFile:
    """A file that is held open, so that it can be hashed later even if its path has come to mean another file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._real_path = path.resolve()
        self._file = path.open("rb", buffering=0)
        self.state = FileState.of(os.fstat(self._file.fileno()))

    def close(self) -> None:
        self._file.close()

    def sample(self) -> bytes:
        """A digest of the size and of a few evenly spaced pieces."""
        digest, last = hashlib.sha256(b"%d" % self.state.size), max(self.state.size - _SAMPLE_SIZE, 0)
        for offset in sorted({last * piece // (_SAMPLES - 1) for piece in range(_SAMPLES)}):
            digest.update(os.pread(self._file.fileno(), _SAMPLE_SIZE, offset))
        return digest.digest()

    def sha256(self, wait: bool = True) -> str | None:
        """The hash of the contents that the file had when it was opened. Raises `UnknownFiles` if they have changed.

        If another process is hashing the file, this waits for its result, or returns None if `wait` is false.
        """
        # A write within one clock tick of the last would leave the file's times as they are.
        time.sleep(min(max(self.state.settled_ns - time.time_ns(), 0) / 1e9, _LONGEST_SETTLING))
        with ExitStack() as stack:
            record = self._record_path()
            if record and not _recall(record):
                try:
                    stack.enter_context(filelock.FileLock(f"{record}.lock", timeout=_LOCK_TIMEOUT if wait else 0))
                except filelock.Timeout:
                    if not wait:
                        return None
                except OSError as error:
                    log.debug("cannot lock %s: %s", record, error)
            remembered = record and _recall(record)
            digest = remembered or self._read_into(hashlib.sha256())
            self._check_unchanged()
            if record and not remembered:
                _remember(record, digest)
            return digest

    def git_hash(self) -> str:
        """The name that Git, and so the Hub, gives to a small file with these contents."""
        digest = self._read_into(hashlib.sha1(b"blob %d\0" % self.state.size, usedforsecurity=False))
        self._check_unchanged()
        return digest

    def _read_into(self, digest: "hashlib._Hash") -> str:
        buffer = memoryview(bytearray(min(self.state.size, _READ_SIZE)))
        self._file.seek(0)
        while count := self._file.readinto(buffer):
            digest.update(buffer[:count])
        return digest.hexdigest()

    def _check_unchanged(self) -> None:
        if not FileState.of(os.fstat(self._file.fileno())).has_contents_of(self.state):
            raise UnknownFiles(f"{self.path} was rewritten after it was loaded")

    def _record_path(self) -> Path | None:
        """Where this file's hash is remembered. Any change to the file leads to another path."""
        try:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvferry", "file-hashes")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
        except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home folder
            log.info("cannot remember the hash of %s, so each start reads it again: %s", self.path, error)
            return None
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            log.warning("ignoring the hashes in %s, because another user can write there; remove that folder", folder)
            return None
        state = self.state
        facts = str(self._real_path), state.inode, state.size, state.mtime_ns, state.ctime_ns, self.sample()
        return folder / hashlib.sha256(repr(facts).encode()).hexdigest()


def _recall(record: Path) -> str | None:
    """A record holds the hash twice, so that one that is cut short or damaged is not believed."""
    with suppress(OSError):
        if found := re.fullmatch(rb"([0-9a-f]{64}) \1\n", record.read_bytes()):
            return found[1].decode()
    return None


def _remember(record: Path, digest: str) -> None:
    try:
        record.write_text(f"{digest} {digest}\n")
    except OSError as error:
        log.info("cannot write %s, so the next start hashes the file again: %s", record, error)
