"""The disk tier. Nothing on disk is trusted, so no order of writes has to survive a crash."""

import hashlib
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

import numpy

from kvferry.core.index.index import WriteReservation
from kvferry.core.index.pages import Pages
from kvferry.core.index.policy import Lru
from kvferry.core.index.runs import NamespaceIndex
from kvferry.core.ledger import Ledger
from kvferry.core.tier import Cleared, Counted, Flushed
from kvferry.protocol.keys import KEY_SIZE, split
from kvferry.tiers.base import ThreadedTier, TierContext, checksum
from kvferry.tiers.catalogue import Catalogue
from kvferry.tiers.files import ENTRY, SECTOR, Entries, Files

_TABLES = "tables"  # one thread writes them all, so a clear comes after every entry that it must strike out


@lru_cache(maxsize=256)
def _model_tag(model: str) -> bytes:
    return hashlib.sha256(model.encode()).digest()[:8]


class DiskTier(ThreadedTier):
    name = "disk"
    indexed = waits_when_busy = True

    def __init__(self, context: TierContext, folders: Sequence[str], size: int, ledger: Ledger, policy: Lru) -> None:
        self.readers = self.max_writes = 4 * len(folders)
        super().__init__(context)
        self._files = Files(folders, size)
        ledger.add_pool(self.name, self._files.capacity)
        self.index = Catalogue(self._files, ledger, policy, context.misses)

    def holds(self, shelf: NamespaceIndex, keys: bytes) -> int:
        return self.index.lookup(self._shelf(shelf), keys)

    def read(self, shelf: NamespaceIndex, keys: bytes, pages: Pages, then: Counted) -> None:
        hold = self.index.pin(self._shelf(shelf), keys[: len(pages) * KEY_SIZE])
        slots, size = hold.pages, hold.namespace.page_size
        expected = self.index.checksums(size)[numpy.array(slots, numpy.int64) // size].tolist()

        def fetch() -> tuple[int, OSError | None]:
            failure = None
            try:
                self._transfer(shelf, pages[: len(slots)], slots, write=False)
            except OSError as error:  # the pages before it may be good all the same
                failure = error
            found = zip(self._checksums(shelf, keys, pages), expected, strict=False)
            return next((at for at, (ours, theirs) in enumerate(found) if ours != theirs), len(slots)), failure

        def fetched(outcome: tuple[int, OSError | None] | Exception) -> None:
            good, failure = (0, outcome) if isinstance(outcome, Exception) else outcome
            if good < len(slots):
                self._report_error(failure or "a page failed its checksum")
                self._condemn(hold.namespace, keys[good * KEY_SIZE :])
            self.index.release(hold)
            then(good)

        self._run(next(self._read_threads), fetch, fetched)

    def write(
        self, shelf: NamespaceIndex, keys: bytes, pages: Pages, parent: bytes, since: float, then: Counted
    ) -> None:
        claim = self.index.reserve(self._shelf(shelf), keys, parent, "write-behind")
        if not claim.pages:
            self.index.release(claim)
            then(0)
            return
        gaps = [slice(gap.start * KEY_SIZE, gap.stop * KEY_SIZE) for gap in claim.gaps]
        missing, parents = (b"".join(row[gap] for gap in gaps) for row in (keys, parent.rjust(KEY_SIZE, b"\0") + keys))
        entries = self.index.new_entries(claim.namespace, missing, parents)
        sources = [pages[position] for gap in claim.gaps for position in gap]

        def put() -> None:
            entries["checksum"] = self._checksums(shelf, missing, sources)
            self._transfer(shelf, sources, claim.pages, write=True)

        self._run(next(self._write_threads), put, partial(self._written, claim, entries, then))

    def clear(self, model: str | None, then: Cleared) -> None:
        self.index.clear(model and _model_tag(model).hex())
        while self.index.collect():
            pass

        def strike_out() -> None:
            for size in list(self._files.slot_sizes):
                offsets, entries = self._files.read_table(size)
                if model:
                    offsets = offsets[entries["shelf"][:, 1] == int.from_bytes(_model_tag(model), "little")]
                self._files.write_table(size, offsets, numpy.zeros(len(offsets), ENTRY))
            self._files.sync()

        self._run(_TABLES, strike_out, then)

    def flush(self, then: Flushed) -> None:
        self._run(_TABLES, self._files.sync, then)

    def close(self) -> None:
        super().close()
        with suppress(OSError):
            self._files.sync()
        self._files.close()

    def _shelf(self, shelf: NamespaceIndex) -> NamespaceIndex:
        slot_size = -(-shelf.page_size // SECTOR) * SECTOR
        return self.index.shelf_named(shelf.digest[:8] + _model_tag(shelf.model), slot_size)

    def _checksums(self, shelf: NamespaceIndex, keys: bytes, pages: Sequence[int]) -> list[int]:
        pairs = zip(split(keys[: len(pages) * KEY_SIZE]), pages, strict=True)
        return [checksum(shelf.digest + key, self._page(shelf, page)) for key, page in pairs]

    def _transfer(self, shelf: NamespaceIndex, pages: Sequence[int], slots: Pages, *, write: bool) -> None:
        views = [self._page(shelf, page) for page in pages]
        padding = -shelf.page_size % SECTOR
        if not padding or not pages:
            self._files.transfer(slots, views, write=write)
            return
        # Direct I/O takes whole, aligned sectors only.
        size = shelf.page_size + padding
        bounce = memoryview(mmap.mmap(-1, size * len(pages), mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        padded = [bounce[start : start + size] for start in range(0, len(bounce), size)]
        for view, slot in zip(views, padded, strict=True) if write else ():
            slot[:-padding] = view
        try:
            self._files.transfer(slots, padded, write=write)
        finally:
            for view, slot in () if write else zip(views, padded, strict=True):
                view[:] = slot[:-padding]

    def _written(self, claim: WriteReservation, entries: Entries, then: Counted, failure: Exception | None) -> None:
        size, written = claim.namespace.page_size, not failure and not claim.namespace.cleared
        if failure:
            self._report_error(failure)
        if written:
            self.index.checksums(size)[numpy.array(claim.pages, numpy.int64) // size] = entries["checksum"]
            self.index.commit(claim)
            self._update(partial(self._files.write_table, size, claim.pages, entries))
        self.index.release(claim)
        then(len(entries) if written else 0)

    def _condemn(self, shelf: NamespaceIndex, keys: bytes) -> None:
        """Damage seldom stops at one page, so the rest of the prompt goes too, and storing it again repairs it all."""
        slots = self.index.forget(shelf, keys)
        self.context.counters["corrupt_blocks"] += len(slots)
        self.context.misses.note(keys, "corrupt")
        self._update(partial(self._files.write_table, shelf.page_size, slots, numpy.zeros(len(slots), ENTRY)))

    def _update(self, work: Callable[[], None]) -> None:
        self._run(_TABLES, work, lambda failure: self._report_error(failure) if failure else None)
