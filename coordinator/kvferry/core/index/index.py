"""Which blocks one tier holds, where, and which go next. No socket, thread or clock is inside.

claim ──▶ pending ── commit ──▶ ready ── evicted, or cleared and unpinned ──▶ free
             │
          abandon ──▶ quarantined ── release ──▶ free
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from kvferry.core.index.misses import Misses
from kvferry.core.index.pages import PageAllocator, Pages, no_pages
from kvferry.core.index.policy import Lru, Use
from kvferry.core.index.runs import Match, NamespaceIndex, Run, Stamp
from kvferry.core.ledger import Ledger, Token
from kvferry.protocol.keys import KEY_SIZE


@dataclass(slots=True, eq=False)
class ReadPin:
    """Pins, for as long as a transfer lasts. `Index.release` ends it."""

    namespace: NamespaceIndex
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
        self._namespaces: dict[bytes, NamespaceIndex] = {}
        self.tier = tier
        self.capacity = ledger.free(tier)
        self.pins = 0
        self.evicted_blocks = 0
        self._withdrawn: list[Run] = []  # Leaves that a clear took from the policy, for `collect` to look at.
        self._ledger = ledger
        self._policy = policy
        self._allocator = PageAllocator(ledger.free(tier))
        policy.start(ledger.free(tier))

    def __del__(self) -> None:
        for namespace in self._namespaces.values():
            namespace.runs.clear()  # a namespace and its runs make a cycle that the garbage collector cannot see

    @property
    def blocks(self) -> int:
        return sum(len(namespace.runs) for namespace in self._namespaces.values())

    def namespace(self, digest: bytes, page_size: int, model: str) -> NamespaceIndex:
        """The namespace's namespace. Ask anew for each operation: an empty or cleared one is replaced."""
        if digest not in self._namespaces:
            self._namespaces = {name: namespace for name, namespace in self._namespaces.items() if namespace.runs}
            self._namespaces[digest] = NamespaceIndex(digest, page_size, model)
        return self._namespaces[digest]

    def lookup(self, namespace: NamespaceIndex, keys: bytes) -> int:
        """How many leading blocks are ready."""
        return sum(stop - start for _, start, stop in namespace.ready_prefix(keys))

    def pin(self, namespace: NamespaceIndex, keys: bytes) -> ReadPin:
        """Hold the leading ready blocks for reading."""
        hold = ReadPin(namespace)
        for match in namespace.ready_prefix(keys):
            hold.pages += match.run.pages[match.start : match.stop]
            self._hold(hold, self._used_part(match))
        self._policy.use(hold.runs, Use.LOAD)
        return hold

    def pin_more(self, hold: ReadPin, keys: bytes) -> Pages:
        """Add the leading ready blocks to a hold, without counting that as a use, and return their pages."""
        pages = no_pages()
        for run, start, stop in hold.namespace.ready_prefix(keys):
            pages += run.pages[start:stop]
            self._hold(hold, run)
        return pages

    def reserve(self, namespace: NamespaceIndex, keys: bytes, parent: bytes, owner: str) -> WriteReservation:
        """Find pages for the blocks that are neither cached nor on their way, as far as eviction makes room.

        `parent` is the key before the first, if there is one.
        """
        claim = WriteReservation(namespace)
        if before := namespace.match(parent):
            self._hold(claim, self._used_part(before))
        position, total = 0, len(keys) // KEY_SIZE
        while position < total:
            if match := namespace.match(keys, position):
                run = self._used_part(match)
                if claim.runs and not (run.parent and run.parent.pages):
                    self._adopt(claim.runs[-1], run)
                self._hold(claim, run)
                if not match.run.ready and match.run not in claim.fresh:
                    claim.awaited.append(match.run)
                position = claim.reach = position + match.stop - match.start
                continue
            rest = keys[position * KEY_SIZE :]
            wanted = namespace.runs.absent_prefix(rest)
            pages = self._allocate(namespace.page_size, wanted)
            if pages:
                for start, stop, stamp in self._policy.recall(namespace, rest[: len(pages) * KEY_SIZE]):
                    self._add_pending(claim, rest[start * KEY_SIZE : stop * KEY_SIZE], pages[start:stop], stamp)
                claim.reach = position + len(pages)
                claim.gaps.append(range(position, claim.reach))
            position = position + wanted if len(pages) == wanted else total
        if claim.pages:
            claim.token = self._ledger.reserve(owner, {self.tier: len(claim.pages) * namespace.page_size})
        self._policy.use(claim.runs, Use.EXTEND if before else Use.STRAY if parent else Use.STORE)
        return claim

    def commit(self, claim: WriteReservation, stored_at: float = -math.inf) -> None:
        """Make a claim's blocks visible: every rank has written them. Does nothing after `abandon`."""
        if claim.token and self._ledger.keep(claim.token):
            claim.token = None
            for run in claim.fresh:
                run.ready, run.stored_at = True, stored_at

    def abandon(self, claim: WriteReservation) -> None:
        """Give up on a claim's blocks, so that others can store them. Its pages are in quarantine until `release`."""
        if claim.token and self._ledger.release(claim.token, drained=False):
            for run in claim.fresh:
                claim.namespace.runs.remove(run.keys)
                run.keys, run.pages = b"", no_pages()

    def release(self, hold: ReadPin) -> None:
        """End a hold: no copy touches its pages any more. A claim that was not committed is given up."""
        if isinstance(hold, WriteReservation) and hold.token:
            self.abandon(hold)
            self._ledger.confirm_drained(hold.token)
            self._allocator.give(hold.namespace.page_size, hold.pages)
            hold.token = None
        self.pins -= len(hold.runs)
        for run in hold.runs:
            run.pins -= 1
        while hold.runs:
            self._settle(hold.runs.pop())

    def prefix(self, namespace: NamespaceIndex, key: bytes) -> tuple[bytes, float]:
        """The keys of the ready chain that ends with `key`, and the earliest time at which one of them was stored."""
        match = namespace.match(key)
        if match is None or not match.run.ready:
            return b"", math.inf
        run = match.run
        pieces, stored_at = [run.keys[: match.stop * KEY_SIZE]], run.stored_at
        while run.parent and run.parent.ready:
            run = run.parent
            pieces.append(run.keys)
            stored_at = min(stored_at, run.stored_at)
        return b"".join(reversed(pieces)), stored_at

    def models(self) -> set[str]:
        """The models that have blocks here."""
        return {namespace.model for namespace in self._namespaces.values() if namespace.runs}

    def clear(self, model: str | None = None) -> int:
        """Forget one model's blocks, or all, and return how many there were. `collect` frees their pages."""
        blocks = 0
        for namespace in [one for one in self._namespaces.values() if model in (None, one.model)]:
            del self._namespaces[namespace.digest]
            blocks += len(namespace.runs)
            namespace.cleared = True
            namespace.runs.clear()
        self._withdrawn += self._policy.withdraw()
        return blocks

    @property
    def has_deferred_work(self) -> bool:
        return bool(self._withdrawn)

    def collect(self) -> bool:
        """Do one short step of the work that was put off, and say whether more is left."""
        for _ in range(min(len(self._withdrawn), 64)):
            run = self._withdrawn.pop()
            if run.pages:
                self._settle(run)
        return self.has_deferred_work

    def check(self) -> None:
        """Assert that the structure is sound. It takes time in proportion to the number of blocks."""
        runs = {run: None for namespace in self._namespaces.values() for _, run in namespace.runs.items()}
        spans = sorted((page, page + run.namespace.page_size) for run in runs for page in run.pages)
        assert all(end <= start for (_, end), (start, _) in pairwise([(0, 0), *spans, (self.capacity, 0)]))
        assert sum(end - start for start, end in spans) <= self.capacity - self._ledger.free(self.tier)
        assert sum(run.pins for run in runs) <= self.pins

    def _used_part(self, match: Match) -> Run:
        """The matched run, less any end that the prompt does not share: that must age on its own."""
        run = match.run
        return run.namespace.cut(run, match.stop) if run.ready and match.stop < len(run.pages) else run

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
        run = Run(claim.namespace, keys, pages, parent, stamp)
        claim.namespace.runs.enter(keys, run)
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
        if self._withdrawn:
            self.collect()
            return True
        run = self._policy.victim(size)
        if run is None:
            return False
        blocks = min(-(-size // run.namespace.page_size), len(run.pages))
        self.evicted_blocks += blocks
        self._policy.evicted(run, blocks)
        self._trim(run, blocks)
        self._settle(run)
        return True

    def _trim(self, run: Run, blocks: int) -> None:
        kept, namespace = len(run.pages) - blocks, run.namespace
        if self._misses:
            self._misses.note(run.keys[kept * KEY_SIZE :], "cleared" if namespace.cleared else "evicted")
        if not namespace.cleared:
            namespace.runs.remove(run.keys[kept * KEY_SIZE :])
        self._allocator.give(namespace.page_size, run.pages[kept:])
        self._ledger.evict(self.tier, blocks * namespace.page_size)
        run.keys, run.pages = run.keys[: kept * KEY_SIZE], run.pages[:kept]

    def _settle(self, run: Run) -> None:
        """Offer `run` for eviction if nothing holds it. If it is empty or cleared, drop it and go on to its parent."""
        while not run.pins and not run.children:
            if run.pages and not run.namespace.cleared:
                self._policy.offer(run.namespace.join(run))
                return
            if run.pages:
                self._trim(run, len(run.pages))
            parent, run.parent = run.parent, None
            if parent is None:
                return
            parent.children -= 1
            run = parent
