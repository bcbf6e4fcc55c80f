import gc
import math
import random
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
        self.writers = []  # A reservation, the marks that it writes, and whether it was abandoned
        self.readers = []  # A pin, and the marks that it must see
        self.era = dict.fromkeys(PAGE_SIZES, 0)

    def marks(self, model, pages, packed):
        return {
            line: (model, self.era[model], key)
            for page, key in zip(pages, packed, strict=False)
            for line in range(page, page + PAGE_SIZES[model], 64)
        }

    @rule(model=models, text=prompts, start=st.sampled_from([0, 0, 0, 2]))
    def reserve(self, model, text, start):
        reservation, listed = self.cache.reserve(text, model, start), split(keys(text))[start:]
        assert sum(map(len, reservation.gaps)) == len(reservation.pages)
        marks = self.marks(model, reservation.pages, [listed[position] for gap in reservation.gaps for position in gap])
        assert all(0 <= line < CAPACITY for line in marks)
        self.lines.update(dict.fromkeys(marks, "half written"))
        self.writers.append([reservation, marks, False])

    @precondition(lambda self: self.writers)
    @rule(which=st.integers(0, 9), outcome=st.sampled_from(["commit", "commit", "commit", "abandon", "fail"]))
    def end_reservation(self, which, outcome):
        writer = reservation, marks, abandoned = self.writers[which % len(self.writers)]
        if outcome == "abandon":
            self.index.abandon(reservation)
            writer[2] = True
            return
        if outcome == "commit":
            self.lines.update({} if abandoned else marks)
            self.index.commit(reservation)
        self.index.release(reservation)
        self.writers.remove(writer)

    @rule(model=models, text=prompts)
    def store(self, model, text):
        self.reserve(model, text, 0)
        self.end_reservation(len(self.writers) - 1, "commit")

    @rule(model=models, text=prompts, start=st.sampled_from([0, 0, 1]))
    def pin(self, model, text, start):
        packed = keys(text)[start * 16 :]
        found = self.index.lookup(self.cache.namespace(model), packed)
        pin = self.index.pin(self.cache.namespace(model), packed)
        assert len(pin.pages) == found
        self.readers.append((pin, self.marks(model, pin.pages, split(packed))))

    @precondition(lambda self: self.readers)
    @rule(which=st.integers(0, 9))
    def unpin(self, which):
        self.index.release(self.readers.pop(which % len(self.readers))[0])

    @rule(model=st.sampled_from([None, *PAGE_SIZES]))
    def clear(self, model):
        self.index.clear(model)
        for name in [model] if model else PAGE_SIZES:
            self.era[name] += 1

    @rule()
    def collect(self):
        self.index.collect()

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
        self.index.check()
        host = self.cache.ledger.snapshot().pools["host"]
        held = [sum(64 * len(marks) for _, marks, gone in self.writers if gone == side) for side in (False, True)]
        assert [host.reserved, host.quarantined] == held
        assert host.free + host.cached + host.reserved + host.quarantined == CAPACITY

    def teardown(self):
        """Once all is released, one prompt can take the whole pool."""
        if hasattr(self, "index"):
            for pin, *_ in self.writers + self.readers:
                self.index.release(pin)
            assert self.index.pins == 0
            assert len(self.cache.store("z" * 30).pages) == CAPACITY // 64


TestIndex = IndexMachine.TestCase


def test_a_reservation_is_invisible_until_it_is_committed():
    cache = Cache(CAPACITY)
    reservation = cache.reserve("abc")
    assert cache.lookup("abc") == 0
    cache.index.commit(reservation)
    assert cache.lookup("abcd") == 3


def test_blocks_that_are_cached_or_on_their_way_are_not_reserved_again():
    cache = Cache(CAPACITY)
    cache.store("ab")
    pending = cache.reserve("abcd")
    second = cache.reserve("abcdef")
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
    reservation = cache.index.reserve(cache.namespace(), keys("ab") * 2, b"", "test")
    cache.index.commit(reservation)
    cache.index.release(reservation)
    assert len(cache.store("cccc").pages) == cache.index.blocks == 4


def test_blocks_that_rode_on_a_failed_store_do_not_outlive_their_prefix():
    cache = Cache(4 * 64)
    failed, waiting = cache.reserve("ab"), cache.reserve("abcd")
    cache.index.release(failed)
    cache.index.commit(waiting)
    cache.index.release(waiting)
    cache.store("abcd")
    cache.store("xy")
    assert (cache.lookup("abcd"), cache.index.blocks) == (2, 4)


def test_the_chain_before_a_key_is_as_old_as_its_oldest_block_through_cuts_and_joins():
    cache = Cache(CAPACITY)
    for start, stop, stored_at in (0, 2, 7.0), (2, 4, 5.0), (4, 5, 9.0):
        reservation = cache.reserve("abcde"[:stop], start=start)
        cache.index.commit(reservation, stored_at)
        cache.index.release(reservation)
    cache.index.release(cache.index.pin(cache.namespace(), keys("abc")))
    cache.reserve("abcdef")
    *_, third, _, fifth, pending = split(keys("abcdef"))
    assert cache.index.prefix(cache.namespace(), third) == (keys("abc"), 5.0)
    assert cache.index.prefix(cache.namespace(), fifth) == (keys("abcde"), 5.0)
    assert cache.index.prefix(cache.namespace(), pending) == (b"", math.inf)


def test_a_clear_counts_one_models_blocks_and_an_empty_name_is_only_a_name():
    cache = Cache(CAPACITY)
    cache.store("abc")
    cache.store("ab", "large")
    assert cache.index.models() == {"small", "large"}
    assert [cache.index.clear(model) for model in ("", "typo", "small", "small")] == [0, 0, 3, 0]
    assert (cache.index.models(), cache.lookup("ab", "large"), cache.index.clear()) == ({"large"}, 2, 2)


def filled(blocks, prompt_blocks):
    cache, rng = Cache(64 * blocks), random.Random(0)
    for _ in range(blocks // prompt_blocks):
        cache.store_keys(rng.randbytes(16 * prompt_blocks), cache.namespace())
    return cache


@pytest.mark.parametrize("prompt_blocks", [1, 50, 10_000])
def test_a_clear_frees_its_pages_in_short_steps(prompt_blocks):
    cache = filled(10_000, prompt_blocks)
    assert cache.index.clear() == 10_000
    cached = [cache.cached]
    while cache.index.collect():
        cached.append(cache.cached)
    assert (cached[0], cache.cached, cache.index.has_deferred_work) == (64 * 10_000, 0, False)
    assert max(before - after for before, after in pairwise(cached)) <= 64 * 2048
    cache.index.check()


@pytest.mark.parametrize("page_size", [64, 96, 64 * 49])
def test_the_store_after_a_clear_finds_room_without_freeing_it_all(page_size):
    cache = Cache(64 * 12_000)
    cache.scatter(prompts=12, blocks=1000)
    cache.index.clear()
    assert cache.store_keys(keys("abcd"), cache.index.namespace(b"new", page_size, "new")) == 4
    assert (cache.index.evicted_blocks, cache.cached > 64 * 9000) == (0, True)
    cache.index.check()
    while cache.index.collect():
        pass
    assert cache.cached == 4 * page_size


def test_a_reader_keeps_its_pages_through_a_clear_and_a_cut():
    cache = Cache(CAPACITY)
    cache.store("a" * 24)
    reader = cache.index.pin(cache.namespace(), keys("a" * 24))
    cache.store("a" * 12)
    cache.index.clear()
    assert len(cache.store("bb", "large").pages) == 0
    cache.index.release(reader)
    assert cache.cached == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_the_garbage_collector_has_no_more_to_scan_in_a_full_index(policy):
    def references():
        gc.collect()
        return len(gc.get_referents(*gc.get_objects()))

    cache, before = Cache(64 * 5000, policy), references()
    for number in range(5000):
        cache.store_keys(keys("a") + number.to_bytes(16, "little"), cache.namespace())
    assert references() - before < 4000
