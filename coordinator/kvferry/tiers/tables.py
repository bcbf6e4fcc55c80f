"""The disk tier's tables, which say what is in each slot. docs/disk-format.md describes them."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

import numpy
from numpy.typing import NDArray

from kvferry.protocol.keys import NO_TENANT
from kvferry.tiers.folder import FILE_NAME, VERSION, Folder

SECTOR = 4096
ENTRY = numpy.dtype(
    [("key", "V16"), ("parent", "V16"), ("namespace", "<u8"), ("model", "<u8"), ("checksum", "<u8"), ("serial", "<u8")]
)
# A slot's tenant is in a second file. The row counts only while it has its entry's checksum, so it is never erased.
_TENANT_ROW = numpy.dtype([("checksum", "<u8"), ("tenant", "<u8")])
Entries = NDArray[numpy.void]
Tenants = NDArray[numpy.uint64]
Integers = NDArray[numpy.int64]

_CHUNK_ENTRIES = 1 << 14  # A thread that works on this many holds the GIL for well under a millisecond.
_SECTOR_ENTRIES = SECTOR // ENTRY.itemsize


class Tables:
    """A table for each slot size, in one folder. For one thread at a time."""

    def __init__(self, folder: Folder, capacity: int) -> None:
        self.slot_sizes: list[int] = []
        self._folder, self._capacity = folder, capacity

    def attach(self) -> None:
        """Find the folder's tables, and cut off the entries for slots beyond the capacity."""
        self.slot_sizes = self._sizes_in_folder()
        for size in self.slot_sizes:
            self._folder.watch(_name(size))
            self._folder.shorten(_name(size), self._capacity // size * ENTRY.itemsize)
            with suppress(FileNotFoundError):
                self._folder.shorten(_tenants_name(size), self._capacity // size * _TENANT_ROW.itemsize)

    def read(self, slot_size: int) -> Iterator[tuple[Integers, Entries]]:
        """The offsets of the slots that are in use, and their entries, some at a time."""
        with self._folder.open(_name(slot_size), os.O_RDONLY) as fd:
            for first, entries in _chunks(fd):
                used = numpy.flatnonzero(entries["serial"])
                yield (first + used) * slot_size, entries if len(used) == len(entries) else entries.take(used)

    def read_tenants(self, offsets: Integers, slot_size: int, entries: Entries) -> Tenants:
        """The tenant of each entry that one step of `read` has given."""
        tenants, slots = numpy.zeros(len(entries), numpy.uint64), offsets // slot_size
        with suppress(FileNotFoundError), self._folder.open(_tenants_name(slot_size), os.O_RDONLY) as fd:
            first = int(slots[0]) if len(slots) else 0
            rows = _read(fd, first, _CHUNK_ENTRIES, _TENANT_ROW)
            rows = rows[slots[slots < first + len(rows)] - first]
            tenants[: len(rows)] = rows["tenant"] * (rows["checksum"] == entries["checksum"][: len(rows)])
        return tenants

    def write(self, slot_size: int, offsets: Integers, entries: Entries, tenant: int = NO_TENANT) -> None:
        """Write the entries of some slots, and erase those of the slots of other sizes that they overlap."""
        if slot_size not in self.slot_sizes:
            self._folder.watch(_name(slot_size))
            self.slot_sizes.append(slot_size)
        if tenant != NO_TENANT:
            self._write_tenant(slot_size, offsets // slot_size, entries, tenant)
        for size in sorted(self.slot_sizes, key=lambda size: size != slot_size):
            with self._folder.open(_name(size), os.O_RDWR) as fd:
                for start, stop in _consecutive(offsets // slot_size):
                    first = int(offsets[start]) // size
                    if size == slot_size:
                        _write(fd, first, entries[start:stop])
                    else:
                        overlapped = _read(fd, first, -(-(int(offsets[stop - 1]) + slot_size) // size) - first)
                        for begin, end in _consecutive(numpy.flatnonzero(overlapped["serial"]), as_values=True):
                            _write(fd, first + begin, numpy.zeros(end - begin, ENTRY))

    def erase(self, model: int | None) -> int:
        """Durably erase the entries that have a model's tag, and count them. None erases all, without counting.

        It only overwrites what is there, so it needs no free room.
        """
        erased = 0
        for size in self._sizes_in_folder():
            with self._folder.open(_name(size), os.O_RDWR) as fd:
                if model is None:
                    os.ftruncate(fd, 0)
                    with suppress(FileNotFoundError):
                        self._folder.shorten(_tenants_name(size), 0)
                else:
                    erased += sum(_erase_chunk(fd, first, entries, model) for first, entries in _chunks(fd))
                os.fsync(fd)
        self._folder.sync()  # A table that was deleted must stay deleted.
        return erased

    def sync(self) -> None:
        for size in self.slot_sizes:
            self._folder.sync(_name(size))
            with suppress(FileNotFoundError):
                self._folder.sync(_tenants_name(size))

    def _write_tenant(self, slot_size: int, slots: Integers, entries: Entries, tenant: int) -> None:
        rows = numpy.zeros(len(entries), _TENANT_ROW)
        rows["checksum"], rows["tenant"] = entries["checksum"], tenant
        with self._folder.open(_tenants_name(slot_size), os.O_WRONLY | os.O_CREAT) as fd:
            for start, stop in _consecutive(slots):
                _write(fd, int(slots[start]), rows[start:stop])

    def _sizes_in_folder(self) -> list[int]:
        names = filter(None, map(FILE_NAME.fullmatch, self._folder.names()))
        sizes = [int(name["slot_size"]) for name in names if name["slot_size"] and name["version"] == str(VERSION)]
        return [size for size in sizes if size % SECTOR == 0]


def _name(slot_size: int) -> str:
    return f"kvferry-v{VERSION}-{slot_size}.table"


def _tenants_name(slot_size: int) -> str:
    return f"kvferry-v{VERSION}-{slot_size}.tenants"


def _read(fd: int, first: int, count: int, row: numpy.dtype[numpy.void] = ENTRY) -> Entries:
    data = os.pread(fd, count * row.itemsize, first * row.itemsize)
    return numpy.frombuffer(data, row, len(data) // row.itemsize)


def _write(fd: int, first: int, entries: Entries) -> None:
    if os.pwrite(fd, entries.tobytes(), first * entries.itemsize) < entries.nbytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _chunks(fd: int) -> Iterator[tuple[int, Entries]]:
    first = 0
    while len(entries := _read(fd, first, _CHUNK_ENTRIES)):
        yield first, entries
        first += len(entries)


def _erase_chunk(fd: int, first: int, entries: Entries, model: int) -> int:
    erased = numpy.flatnonzero((entries["model"] == model) & (entries["serial"] != 0))
    if len(erased):
        words = entries.view("<u8").reshape(len(entries), -1).copy()
        words[erased] = 0
        sectors = numpy.flatnonzero(numpy.bincount(erased // _SECTOR_ENTRIES))
        for start, stop in _consecutive(sectors, as_values=True):
            rewritten = words[start * _SECTOR_ENTRIES : stop * _SECTOR_ENTRIES].view(ENTRY)
            _write(fd, first + start * _SECTOR_ENTRIES, rewritten)
    return len(erased)


def _consecutive(numbers: Integers, *, as_values: bool = False) -> list[tuple[int, int]]:
    """The stretches in which each number is one more than the last, as ranges of positions or of the numbers."""
    if not len(numbers):
        return []
    ranges = pairwise([0, *(numpy.flatnonzero(numpy.diff(numbers) != 1) + 1).tolist(), len(numbers)])
    return [(int(numbers[start]), int(numbers[stop - 1]) + 1) if as_values else (start, stop) for start, stop in ranges]
