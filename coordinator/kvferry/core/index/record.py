"""The record of what the host pool holds. It lies in shared memory, so a successor can adopt the pool after a crash.

There is a table for each page size, with a row for each place where such a page can lie:

    FREE ── reserved ──▶ WRITING ── every rank has succeeded ──▶ READY ── evicted ──▶ FREE
                            └── given up, and no copy can touch it ──▶ FREE

The process may be killed between any two writes. So a row says WRITING before any copy is ordered, its state is written
after its other fields, and a row counts only while the header lists its namespace. A clear only changes the header.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Protocol

import msgspec

from kvferry._native import scatter
from kvferry.core.index.runs import NamespaceIndex, Run
from kvferry.protocol.keys import KEY_SIZE

FREE, WRITING, READY = b"\0", b"\1", b"\2"

ROW_SIZE = 64
# Where each field lies in a row. `serial` rises with each use. `owed` is 1 until the lower tiers have the page.
FIELDS = {"key": 0, "parent": 16, "serial": 32, "namespace": 40, "tenant": 48, "state": 56, "owed": 57}
_pack_serial = struct.Struct("<Q").pack
_pack_numbers = struct.Struct("<QQQ").pack  # The serial, the namespace and the tenant.


class RecordMemory(Protocol):
    """Memory that outlives the coordinator. It starts as zeros."""

    def load_header(self) -> bytes: ...

    def save_header(self, header: bytes) -> None:
        """Replace the header, whole or not at all."""

    def table(self, number: int, size: int) -> memoryview: ...

    def written_parts(self, number: int, size: int) -> Iterator[slice]:
        """The parts of a table that may not be zeros. They start and end on the edges of rows."""


class RecordedNamespace(msgspec.Struct):
    digest: bytes
    page_size: int
    model: str


class Header(msgspec.Struct):
    namespaces: dict[int, RecordedNamespace] = {}  # By number.
    last_number: int = 0  # Numbers are never used again, because rows of forgotten namespaces stay as they are.
    page_sizes: list[int] = []  # Of each table.
    notes: dict[str, bytes] = {}


class PoolRecord:
    """Pages are given as packed offsets. Without `memory`, and after `detach`, nothing is recorded."""

    def __init__(self, memory: RecordMemory | None = None, pool_size: int = 0) -> None:
        """`pool_size` is the largest that the pool has ever been."""
        saved = memory.load_header() if memory else b""
        self.header = msgspec.msgpack.decode(saved, type=Header) if saved else Header()
        self.serial = 0
        self._memory, self._pool_size = memory, pool_size
        self._columns: dict[int, dict[str, memoryview]] = {}  # By page size, then by field: the table from there on.

    @property
    def notes(self) -> dict[str, bytes]:
        return self.header.notes

    def note(self, name: str, value: bytes) -> None:
        """Keep a small value for as long as the pool lasts."""
        self.header.notes[name] = value
        self._save_header()

    def note_writing(self, page_size: int, pages: bytes) -> None:
        if self._memory:
            scatter(self._columns_for(page_size)["state"], ROW_SIZE, pages, page_size, WRITING + b"\0", 2)

    def note_free(self, page_size: int, pages: bytes) -> None:
        if self._memory:
            scatter(self._columns_for(page_size)["state"], ROW_SIZE, pages, page_size, FREE, 1)

    def note_ready(self, run: Run) -> None:
        if not self._memory:
            return
        namespace, pages = run.namespace, run.offsets
        size, columns = namespace.page_size, self._columns_for(namespace.page_size)
        if namespace.cleared:
            self.note_free(size, pages)
            return
        self.serial += 1
        numbers = _pack_numbers(self.serial, namespace.number_in_record or self._add(namespace), run.tenant)
        parent = (run.parent and run.parent.keys[-KEY_SIZE:]) or bytes(KEY_SIZE)
        scatter(columns["key"], ROW_SIZE, pages, size, run.keys, KEY_SIZE)
        scatter(columns["parent"], ROW_SIZE, pages, size, parent + run.keys[:-KEY_SIZE], KEY_SIZE)
        scatter(columns["serial"], ROW_SIZE, pages, size, numbers, len(numbers))
        scatter(columns["state"], ROW_SIZE, pages, size, READY, 1)

    def note_used(self, page_size: int, pages: bytes) -> None:
        if self._memory and pages:
            self.serial += 1
            scatter(self._columns_for(page_size)["serial"], ROW_SIZE, pages, page_size, _pack_serial(self.serial), 8)

    def note_owed(self, page_size: int, pages: bytes, owed: bool) -> None:
        if self._memory and pages:
            scatter(self._columns_for(page_size)["owed"], ROW_SIZE, pages, page_size, b"\1" if owed else b"\0", 1)

    def forget(self, namespaces: Iterable[NamespaceIndex]) -> None:
        self.forget_numbers(namespace.number_in_record for namespace in namespaces)

    def forget_numbers(self, numbers: Iterable[int]) -> None:
        if any([self.header.namespaces.pop(number, None) for number in list(numbers)]):  # noqa: C419
            self._save_header()

    def detach(self) -> None:
        """Write nothing more, because the record is another coordinator's from now on."""
        self._memory = None
        self._columns.clear()

    def written_rows(self) -> Iterator[tuple[int, int, memoryview]]:
        """Stretches of rows that may be in use, each with its page size and the number of its first row."""
        for number, page_size in enumerate(self.header.page_sizes):
            assert self._memory
            table = self._columns_for(page_size)["key"]
            for part in self._memory.written_parts(number, len(table)):
                yield page_size, part.start // ROW_SIZE, table[part]

    def _add(self, namespace: NamespaceIndex) -> int:
        number = namespace.number_in_record = self.header.last_number = self.header.last_number + 1
        self.header.namespaces[number] = RecordedNamespace(namespace.digest, namespace.page_size, namespace.model)
        self._save_header()
        return number

    def _columns_for(self, page_size: int) -> dict[str, memoryview]:
        if page_size not in self._columns:
            assert self._memory
            if page_size not in self.header.page_sizes:
                self.header.page_sizes.append(page_size)
                self._save_header()
            size = (self._pool_size // page_size + 1) * ROW_SIZE
            table = self._memory.table(self.header.page_sizes.index(page_size), size)
            self._columns[page_size] = {field: table[offset:] for field, offset in FIELDS.items()}
        return self._columns[page_size]

    def _save_header(self) -> None:
        if self._memory:
            self._memory.save_header(msgspec.msgpack.encode(self.header))
