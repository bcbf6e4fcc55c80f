"""What is wrong with the disk tier, if anything. It is kept on the core's thread, and touches no file."""

import errno
import time
from collections.abc import Iterable

_SHOWN_FOR = 30.0  # Seconds for which a failure stays a problem, unless the same kind of operation succeeds.
_PASSING_FOR = 60.0  # Seconds after which a page that still cannot be read counts as damaged.
_MAX_UNREADABLE = 1024  # How many such pages are remembered.
_MEDIA_ERRORS = (errno.EIO, errno.EBADMSG, errno.ENODATA, errno.EILSEQ)


class DiskHealth:
    def __init__(self) -> None:
        self.outage: str | None = None  # Why the files cannot be used at all.
        self.full: str | None = None  # Why the tier has less room than its size.
        self._lost_write: str | None = None  # The first loss that no flush has reported yet.
        self._failures: dict[str, tuple[str, float]] = {}  # The last failure to "read" or "write", and its time.
        self._good_reads = 0
        self._unreadable: dict[bytes, tuple[float, int]] = {}  # When a page first failed, and the good reads then.

    @property
    def problem(self) -> str | None:
        recent = (reason for reason, at in self._failures.values() if time.monotonic() - at < _SHOWN_FOR)
        return self.outage or self.full or next(recent, None)

    def read_succeeded(self, keys: Iterable[bytes]) -> None:
        self._good_reads += 1
        for key in keys if self._unreadable else ():
            self._unreadable.pop(key, None)
        self._failures.pop("read", None)

    def read_failed(self, key: bytes, error: Exception) -> bool:
        """Note a failure, and say whether the page is damaged: it has kept failing while other pages could be read."""
        now = time.monotonic()
        self._failures["read"] = f"a read failed: {error}", now
        if not isinstance(error, OSError) or error.errno not in _MEDIA_ERRORS:
            return False
        since, good_reads = self._unreadable.setdefault(key, (now, self._good_reads))
        damaged = now - since >= _PASSING_FOR and self._good_reads > good_reads
        if damaged or len(self._unreadable) > _MAX_UNREADABLE:
            del self._unreadable[key if damaged else next(iter(self._unreadable))]
        return damaged

    def write_succeeded(self) -> None:
        self._failures.pop("write", None)

    def write_lost(self, reason: str) -> None:
        self._failures["write"] = reason, time.monotonic()
        self._lost_write = self._lost_write or reason

    def take_flush_failure(self) -> str | None:
        """Why a flush must fail. A write that was lost fails only the next flush, as it would for `fsync`."""
        lost, self._lost_write = self._lost_write, None
        return self.outage or self.full or lost
