from itertools import pairwise

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvferry.core.index.policy import POLICIES
from kvferry.protocol.keys import split
from lettered import PAGE_SIZES, Cache, keys

CAPACITY = 64 * 24
models = st.sampled_from(list(PAGE_SIZES))
prompts = st.text("ab", min_size=1, max_size=9)


class IndexMachine(RuleBasedStateMachine):
    """Keeps a picture of the pool, in which a writer leaves its mark on every line of its pages."""

    @initialize(policy=st.sampled_from(list(POLICIES)))
    def create(self, policy):
        self.cache = Cache(CAPACITY, policy)
        self.index = self.cache.index
        self.lines = {}
        self.writers = []  # claim, the marks that it writes, whether it was abandoned
        self.readers = []  # hold, the marks that it must see
        self.era = dict.fromkeys(PAGE_SIZES, 0)

    def marks(self, model, pages, packed):
        return {
            line: (model, self.era[model], key)
            for page, key in zip(pages, packed, strict=False)
            for line in range(page, page + PAGE_SIZES[model], 64)
        }

    @rule(model=models, text=prompts, start=st.sampled_from([0, 0, 0, 2]))
    def claim(self, model, text, start):
        claim, listed = self.cache.claim(text, model, start), split(keys(text))[start:]
        assert sum(map(len, claim.gaps)) == len(claim.pages)
        marks = self.marks(model, claim.pages, [listed[position] for gap in claim.gaps for position in gap])
        assert all(0 <= line < CAPACITY for line in marks)
        self.lines.update(dict.fromkeys(marks, "half written"))
        self.writers.append([claim, marks, False])

    @precondition(lambda self: self.writers)
    @rule(which=st.integers(0, 9), outcome=st.sampled_from(["commit", "commit", "commit", "abandon", "fail"]))
    def end_claim(self, which, outcome):
        writer = claim, marks, abandoned = self.writers[which % len(self.writers)]
        if outcome == "abandon":
            self.index.abandon(claim)
            writer[2] = True
            return
        if outcome == "commit":
            self.lines.update({} if abandoned else marks)
            self.index.commit(claim)
        self.index.release(claim)
        self.writers.remove(writer)

    @rule(model=models, text=prompts)
    def store(self, model, text):
        self.claim(model, text, 0)
        self.end_claim(len(self.writers) - 1, "commit")

    @rule(model=models, text=prompts, start=st.sampled_from([0, 0, 1]))
    def pin(self, model, text, start):
        packed = keys(text)[start * 16 :]
        found = self.index.lookup(self.cache.namespace(model), packed)
        hold = self.index.pin(self.cache.namespace(model), packed)
        assert len(hold.pages) == found
        self.readers.append((hold, self.marks(model, hold.pages, split(packed))))

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 9))
    def unpin(self, which):
        self.index.release(self.readers.pop(which % len(self.readers))[0])

    @rule(model=st.sampled_from([None, *PAGE_SIZES]))
    def clear(self, model):
        self.index.clear(model)
        for name in [model] if model else PAGE_SIZES:
            self.era[name] += 1

    @invariant()
    def readers_see_what_was_stored_since_the_last_clear(self):
        for _, marks in self.readers:
            assert {line: self.lines.get(line) for line in marks} == marks

    @invariant()
    def no_page_has_two_writers(self):
        lines = [line for _, marks, _ in self.writers for line in marks]
        assert len(lines) == len(set(lines))

    @invariant()
    def the_ledger_agrees(self):
        host = self.cache.ledger.snapshot().pools["host"]
        held = [sum(64 * len(marks) for _, marks, gone in self.writers if gone == side) for side in (False, True)]
        assert [host.reserved, host.quarantined] == held
        assert host.free + host.cached + host.reserved + host.quarantined == CAPACITY

    def teardown(self):
        """Once all is released, one prompt can take the whole pool."""
        if hasattr(self, "index"):
            for hold, *_ in self.writers + self.readers:
                self.index.release(hold)
            assert self.index.pins == 0
            assert len(self.cache.store("z" * 30).pages) == CAPACITY // 64


TestIndex = IndexMachine.TestCase


def test_a_claim_is_invisible_until_it_is_committed():
    cache = Cache(CAPACITY)
    claim = cache.claim("abc")
    assert cache.lookup("abc") == 0
    cache.index.commit(claim)
    assert cache.lookup("abcd") == 3


def test_blocks_that_are_cached_or_on_their_way_are_not_claimed_again():
    cache = Cache(CAPACITY)
    cache.store("ab")
    pending = cache.claim("abcd")
    second = cache.claim("abcdef")
    assert (pending.gaps, second.gaps, second.awaited) == ([range(2, 4)], [range(4, 6)], pending.fresh)


def test_the_least_recently_used_prompt_goes_first_and_from_its_end():
    cache = Cache(64 * 8)
    cache.store("aaaa")
    cache.store("bbbb")
    cache.index.release(cache.index.pin(cache.namespace(), keys("aaaa")))
    cache.store("ccc")
    assert [cache.lookup(text) for text in ("aaaa", "bbbb", "ccc")] == [4, 1, 3]


def test_a_shared_prefix_does_not_keep_the_rest_of_its_first_prompt():
    cache = Cache(64 * 8)
    for text in "ssaaa", "bb", "ssc", "ddd":
        cache.store(text)
    assert [cache.lookup(text) for text in ("ssaaa", "bb", "ssc", "ddd")] == [2, 2, 3, 3]


@pytest.mark.parametrize("policy", POLICIES)
def test_pinned_blocks_are_not_evicted(policy):
    cache = Cache(64 * 4, policy)
    cache.store("aaa")
    cache.index.pin(cache.namespace(), keys("aaa"))
    assert len(cache.store("bbb").pages) == 1
    assert cache.lookup("aaa") == 3


@pytest.mark.parametrize("policy", POLICIES)
def test_a_prompt_stored_in_slices_is_evicted_from_its_end(policy):
    cache = Cache(64 * 6, policy)
    for start, stop in pairwise([0, 2, 4, 6]):
        cache.store("a" * stop, start=start)
    cache.store("bbb")
    assert cache.lookup("aaaaaa") == cache.index.blocks - cache.lookup("bbb") == 3


def test_repeated_keys_lose_no_page():
    cache = Cache(64 * 4)
    claim = cache.index.reserve(cache.namespace(), keys("ab") * 2, b"", "test")
    cache.index.commit(claim)
    cache.index.release(claim)
    assert len(cache.store("cccc").pages) == cache.index.blocks == 4


def test_blocks_that_rode_on_a_failed_store_do_not_outlive_their_prefix():
    cache = Cache(4 * 64)
    failed, rider = cache.claim("ab"), cache.claim("abcd")
    cache.index.release(failed)
    cache.index.commit(rider)
    cache.index.release(rider)
    cache.store("abcd")
    cache.store("xy")
    assert (cache.lookup("abcd"), cache.index.blocks) == (2, 4)
