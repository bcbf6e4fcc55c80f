"""Simulated time and connections, and the checks that follow every event of the core."""

import heapq
import math
import sys
import zlib
from collections import Counter, deque
from itertools import count

import msgspec

from kvferry.core.core import Core
from kvferry.core.index.index import Index
from kvferry.core.index.misses import Misses
from kvferry.core.index.policy import POLICIES
from kvferry.core.ledger import Ledger
from kvferry.core.requests import Request
from kvferry.core.timers import TimerQueue
from kvferry.errors import BadRequest
from kvferry.manager.replies import CARRIED_ERRORS
from simulation.memory import PoolModel

EVENT_TIME = 20e-6  # Simulated seconds that the core spends on one event.
MOST_CALLS = 5000  # Python calls in one event of the core, whatever is queued. That is a millisecond or two.
CALLS_PER_EVICTION = 100  # A store may make this many more for each block that has to go to make its room.
LONGEST_ANSWER = 150.0  # Seconds from a request's arrival to its answer.


class CheckedIndex(Index):
    """Holds each reservation to the promise about how much it may evict."""

    largest_page = 0

    def reserve(self, namespace, keys, parent, owner):
        frees_cleared_pages, before = self.has_deferred_work, self.account.cached
        reservation = super().reserve(namespace, keys, parent, owner)
        evicted, reserved = before - self.account.cached, len(reservation.pages) * namespace.page_size
        # A page goes whole, so the smallest store may have to evict the largest page.
        allowed = 4 * reserved + self.largest_page * bool(reserved)
        assert frees_cleared_pages or evicted <= allowed, f"evicted {evicted} bytes to reserve {reserved}"
        return reservation


class World:
    def __init__(self, rng, pool_size, policy, stall_timeout, make_tiers):
        self.rng = rng
        self.now = 0.0
        self.events = 0
        self.digest = 0  # Of every answer and its time. Two runs of one seed must agree on it.
        self.faults = True  # False while the episode heals.
        self.seen = Counter()  # What has happened, to show that the episode reached the cases that matter.
        self.open_requests = 0
        self.pool = PoolModel(pool_size)
        self._agenda, self._sequence = [], count()
        ledger, misses = Ledger({"memory": 1 << 30, "host": pool_size, "staging": 1 << 30}), Misses()
        self.index = CheckedIndex("host", ledger, POLICIES[policy](), misses)
        self.index.account = ledger._accounts["host"]
        self.tiers = make_tiers(self)
        self.core = Core(
            TimerQueue(),
            ledger,
            self.index,
            self.tiers,
            counters=Counter(),
            misses=misses,
            stall_timeout=stall_timeout,
            handoff_capacity=8,
            record_latency=lambda *_: None,
        )

    def after(self, delay, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay, next(self._sequence), action, arguments))

    def delay(self, usual):
        """Usually about `usual`, and while there are faults, now and then far longer."""
        slow = self.faults and self.rng.random() < 0.01
        return self.rng.expovariate(1 / usual) * (300 if slow else 1)

    def chance(self, probability):
        return self.faults and self.rng.random() < probability

    def run_for(self, seconds, until=lambda: False):
        timers, end = self.core.timers, self.now + seconds
        while self.now < end and not until():
            outside = self._agenda[0][0] if self._agenda else math.inf
            inside = self.now + timers.time_to_next()
            step = max(min(outside, inside, end) - self.now, 0) + EVENT_TIME
            self.now += step
            timers.advance(step)
            # When both have something due they take turns, as the sockets and the timers of the real event loop do.
            if inside <= self.now:
                self.in_core(timers.run_next)
            if outside <= self.now:
                _, _, action, arguments = heapq.heappop(self._agenda)
                action(*arguments)

    def in_core(self, action, *arguments):
        """Run one event of the core, and check it."""
        calls = 0

        def count_call(*_):
            nonlocal calls
            calls += 1

        self.events += 1
        evicted, tracer = self.index.evicted_blocks, sys.gettrace()
        sys.settrace(count_call)
        try:
            action(*arguments)
        finally:
            sys.settrace(tracer)
        allowed = MOST_CALLS + CALLS_PER_EVICTION * (self.index.evicted_blocks - evicted)
        assert calls <= allowed, f"unbounded work: one event made {calls} calls"
        self.seen["calls"] += calls
        self.seen["most calls"] = max(self.seen["most calls"], calls)
        host = self.index.account
        assert host.free + host.cached + host.reserved + host.quarantined == host.ceiling
        assert min(host.free, host.cached, host.reserved, host.quarantined, self.index.pins) >= 0
        assert self.core.transfer_context.live_copies >= 0


class Channel:
    """One direction of a connection. It keeps its order, and can be held up, as a stopped process holds it up."""

    def __init__(self, world):
        self._world, self._queue, self.held_until = world, deque(), 0.0

    def send(self, action, *arguments):
        self._queue.append((action, arguments))
        if len(self._queue) == 1:
            self._world.after(self._world.delay(100e-6), self._deliver)

    def _deliver(self):
        if self._world.now < self.held_until:
            self._world.after(self.held_until - self._world.now, self._deliver)
            return
        action, arguments = self._queue.popleft()
        if self._queue:
            self._world.after(self._world.delay(10e-6), self._deliver)
        action(*arguments)


class Connection:
    """Carries calls to one of the core's sessions, and its answers back."""

    STANDING_CALLS = ("confirm_epoch", "fetch", "watch")  # These wait for news, so they need not be answered soon.

    def __init__(self, world, session):
        self.session = session
        self.open = True  # On the caller's side.
        self.ended = False  # On the core's side.
        self.up, self.down = Channel(world), Channel(world)
        self._world, self._ids, self._unanswered = world, count(1), 0

    def call(self, method, *arguments, then=lambda error, value: None, at_answer=None):
        """`then` runs when the answer arrives. `at_answer` runs as the core gives it, and may look into the core."""
        request_id = next(self._ids)
        if self.open:
            self.up.send(self._arrive, request_id, method, arguments, then, at_answer)
        return request_id

    def close(self, *, orderly, then=lambda: None):
        """What was sent before still arrives. `then` runs when the core has seen the end."""
        self.open = False
        self.up.send(self.end, orderly)
        self.up.send(then)

    def end(self, orderly):
        if not self.ended:
            self.ended = True
            self._world.open_requests -= self._unanswered
            self._world.in_core(lambda: self.session.close(orderly=orderly))

    def _arrive(self, request_id, method, arguments, then, at_answer):
        if self.ended:
            return
        world, awaited = self._world, method not in self.STANDING_CALLS
        arrived = world.now

        def answer(error, value):
            if self.ended:
                return
            assert not awaited or world.now - arrived < LONGEST_ANSWER, f"{method} waited {world.now - arrived:.0f} s"
            self._unanswered -= awaited
            world.open_requests -= awaited
            encoded = msgspec.msgpack.encode((world.now, method, error and str(error), value))
            world.digest = zlib.crc32(encoded, world.digest)
            if at_answer and not error:
                at_answer(value)
            self.down.send(lambda: then(error, value) if self.open else None)

        def handle():
            try:
                getattr(self.session, method)(request, *arguments)
            except CARRIED_ERRORS as error:
                assert not isinstance(error, BadRequest) or method in ("join", "claim"), error  # noqa: PT017
                request.fail(error)

        self._unanswered += awaited
        world.open_requests += awaited
        request = Request(answer, request_id, world.now)
        world.in_core(handle)
