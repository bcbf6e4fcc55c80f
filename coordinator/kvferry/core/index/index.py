"""Which blocks one tier holds, where, and which go next. No socket, thread or clock is inside.

claim ──▶ pending ── commit ──▶ ready ── evicted, or cleared and unpinned ──▶ free
             │
          abandon ──▶ quarantined ── release ──▶ free
"""

from dataclasses import dataclass, field

from kvferry.core.index.misses import Misses
from kvferry.core.index.pages import PageAllocator, Pages, no_pages
from kvferry.core.index.policy import Lru, Use
from kvferry.core.index.runs import Match, NamespaceIndex, Run, Stamp
from kvferry.core.ledger import Ledger, Token
from kvferry.protocol.keys import KEY_SIZE


@dataclass(slots=True, eq=False)
class ReadPin:
    """Pins, for as long as a transfer lasts. `Index.release` ends it."""

    shelf: NamespaceIndex
    runs: list[Run] = field(default_factory=list)
    pages: Pages = field(default_factory=no_pages)  # to read, or for a claim, to write


@dataclass(slots=True, eq=False)
class WriteReservation(ReadPin):
    """A store's hold: the runs that it found, and pending runs for the blocks that it must copy."""

    gaps: list[range] = field(default_factory=list)  # the positions in the prompt that `pages` are for
    fresh: list[Run] = field(default_factory=list)
    awaited: list[Run] = field(default_factory=list)  # pending under other claims
    token: Token | None = None
    reach: int = 0  # how many leading blocks its pins cover


class Index:
    """The contents of the ledger's pool named `tier`, which it has to itself. Keys are packed."""

    def __init__(self, tier: str, ledger: Ledger, policy: Lru, misses: Misses | None = None) -> None:
        self._misses = misses
        self._shelves: dict[bytes, NamespaceIndex] = {}
        self.tier = tier
        self.capacity = ledger.free(tier)
        self.pins = 0
        self.evicted_blocks = 0
        self._ledger = ledger
        self._policy = policy
        self._allocator = PageAllocator(ledger.free(tier))
        policy.start(ledger.free(tier))

    def __del__(self) -> None:
        for shelf in self._shelves.values():
            shelf.runs.clear()  # a shelf and its runs make a cycle that the garbage collector cannot see

    @property
    def blocks(self) -> int:
        return sum(len(shelf.runs) for shelf in self._shelves.values())

    def namespace(self, namespace: bytes, page_size: int, model: str) -> NamespaceIndex:
        """The namespace's shelf. Ask anew for each operation: an empty or cleared one is replaced."""
        if namespace not in self._shelves:
            self._shelves = {name: shelf for name, shelf in self._shelves.items() if shelf.runs}
            self._shelves[namespace] = NamespaceIndex(namespace, page_size, model)
        return self._shelves[namespace]

    def lookup(self, shelf: NamespaceIndex, keys: bytes) -> int:
        """How many leading blocks are ready."""
        return sum(stop - start for _, start, stop in shelf.ready_prefix(keys))

    def pin(self, shelf: NamespaceIndex, keys: bytes) -> ReadPin:
        """Hold the leading ready blocks for reading."""
        hold = ReadPin(shelf)
        for match in shelf.ready_prefix(keys):
            hold.pages += match.run.pages[match.start : match.stop]
            self._hold(hold, self._used_part(match))
        self._policy.use(hold.runs, Use.LOAD)
        return hold

    def pin_more(self, hold: ReadPin, keys: bytes) -> Pages:
        """Add the leading ready blocks to a hold, without counting that as a use, and return their pages."""
        pages = no_pages()
        for run, start, stop in hold.shelf.ready_prefix(keys):
            pages += run.pages[start:stop]
            self._hold(hold, run)
        return pages

    def reserve(self, shelf: NamespaceIndex, keys: bytes, parent: bytes, owner: str) -> WriteReservation:
        """Find pages for the blocks that are neither cached nor on their way, as far as eviction makes room.

        `parent` is the key before the first, if there is one.
        """
        claim = WriteReservation(shelf)
        if before := shelf.match(parent):
            self._hold(claim, self._used_part(before))
        position, total = 0, len(keys) // KEY_SIZE
        while position < total:
            if match := shelf.match(keys, position):
                run = self._used_part(match)
                if claim.runs and not (run.parent and run.parent.pages):
                    self._adopt(claim.runs[-1], run)
                self._hold(claim, run)
                if not match.run.ready and match.run not in claim.fresh:
                    claim.awaited.append(match.run)
                position = claim.reach = position + match.stop - match.start
                continue
            rest = keys[position * KEY_SIZE :]
            wanted = shelf.runs.absent_prefix(rest)
            pages = self._allocate(shelf.page_size, wanted)
            if pages:
                for start, stop, stamp in self._policy.recall(shelf, rest[: len(pages) * KEY_SIZE]):
                    self._add_pending(claim, rest[start * KEY_SIZE : stop * KEY_SIZE], pages[start:stop], stamp)
                claim.reach = position + len(pages)
                claim.gaps.append(range(position, claim.reach))
            position = position + wanted if len(pages) == wanted else total
        if claim.pages:
            claim.token = self._ledger.reserve(owner, {self.tier: len(claim.pages) * shelf.page_size})
        self._policy.use(claim.runs, Use.EXTEND if before else Use.STRAY if parent else Use.STORE)
        return claim

    def commit(self, claim: WriteReservation) -> None:
        """Make a claim's blocks visible: every rank has written them. Does nothing after `abandon`."""
        if claim.token and self._ledger.keep(claim.token):
            claim.token = None
            for run in claim.fresh:
                run.ready = True

    def abandon(self, claim: WriteReservation) -> None:
        """Give up on a claim's blocks, so that others can store them. Its pages are in quarantine until `release`."""
        if claim.token and self._ledger.release(claim.token, drained=False):
            for run in claim.fresh:
                claim.shelf.runs.remove(run.keys)
                run.keys, run.pages = b"", no_pages()

    def release(self, hold: ReadPin) -> None:
        """End a hold: no copy touches its pages any more. A claim that was not committed is given up."""
        if isinstance(hold, WriteReservation) and hold.token:
            self.abandon(hold)
            self._ledger.confirm_drained(hold.token)
            self._allocator.give(hold.shelf.page_size, hold.pages)
            hold.token = None
        self.pins -= len(hold.runs)
        for run in hold.runs:
            run.pins -= 1
        while hold.runs:
            self._settle(hold.runs.pop())

    def clear(self, model: str | None = None) -> None:
        """Forget one model's blocks, or all. Pages that are held come back when they are released."""
        for shelf in [shelf for shelf in self._shelves.values() if model in (None, shelf.model)]:
            del self._shelves[shelf.digest]
            shelf.cleared = True
            shelf.runs.clear()
        for run in self._policy.withdraw():
            self._settle(run)

    def _used_part(self, match: Match) -> Run:
        """The matched run, less any end that the prompt does not share: that must age on its own."""
        run = match.run
        return run.shelf.cut(run, match.stop) if run.ready and match.stop < len(run.pages) else run

    def _hold(self, hold: ReadPin, run: Run) -> None:
        run.pins += 1
        self.pins += 1
        hold.runs.append(run)

    def _adopt(self, parent: Run, stray: Run) -> None:
        """Put a run whose prefix was missing or abandoned under that prefix, which can then no longer go before it."""
        ancestor: Run | None = parent
        while ancestor and ancestor is not stray:
            ancestor = ancestor.parent
        if ancestor is None:  # keys given out of order must not make a cycle
            abandoned, stray.parent = stray.parent, parent
            parent.children += 1
            if abandoned:
                abandoned.children -= 1
                self._settle(abandoned)

    def _add_pending(self, claim: WriteReservation, keys: bytes, pages: Pages, stamp: Stamp) -> None:
        parent = claim.runs[-1] if claim.runs else None
        if parent:
            parent.children += 1
        run = Run(claim.shelf, keys, pages, parent, stamp)
        claim.shelf.runs.enter(keys, run)
        claim.fresh.append(run)
        claim.pages += pages
        self._hold(claim, run)

    def _allocate(self, page_size: int, wanted: int) -> Pages:
        pages = self._allocator.take(page_size, wanted)
        while len(pages) < wanted and self._evict((wanted - len(pages)) * page_size):
            pages += self._allocator.take(page_size, wanted - len(pages))
        return pages

    def _evict(self, size: int) -> bool:
        """Free up to about `size` bytes from the end of the leaf that the policy picks. False if there is none."""
        run = self._policy.victim(size)
        if run is None:
            return False
        blocks = min(-(-size // run.shelf.page_size), len(run.pages))
        self.evicted_blocks += blocks
        self._policy.evicted(run, blocks)
        self._trim(run, blocks)
        self._settle(run)
        return True

    def _trim(self, run: Run, blocks: int) -> None:
        kept, shelf = len(run.pages) - blocks, run.shelf
        if self._misses:
            self._misses.note(run.keys[kept * KEY_SIZE :], "cleared" if shelf.cleared else "evicted")
        if not shelf.cleared:
            shelf.runs.remove(run.keys[kept * KEY_SIZE :])
        self._allocator.give(shelf.page_size, run.pages[kept:])
        self._ledger.evict(self.tier, blocks * shelf.page_size)
        run.keys, run.pages = run.keys[: kept * KEY_SIZE], run.pages[:kept]

    def _settle(self, run: Run) -> None:
        """Offer `run` for eviction if nothing holds it. If it is empty or cleared, drop it and go on to its parent."""
        while not run.pins and not run.children:
            if run.pages and not run.shelf.cleared:
                self._policy.offer(run.shelf.join(run))
                return
            if run.pages:
                self._trim(run, len(run.pages))
            parent, run.parent = run.parent, None
            if parent is None:
                return
            parent.children -= 1
            run = parent
