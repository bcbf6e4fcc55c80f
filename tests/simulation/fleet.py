"""Several hosts on one clock. Each is a world of its own, whose coordinators are members of one fleet."""

import heapq
import math
from collections import Counter
from itertools import count

from kvferry.core.fleet.fleet import Fleet
from kvferry.core.fleet.tier import PeerTier
from kvferry.protocol.fleet import Signer
from simulation.coordinator import Coordinator
from simulation.network import DIRECTORY, DirectoryClient, DirectoryServer, Network
from simulation.tiers import SimulatedTier
from simulation.world import EVENT_TIME, World

_LONGEST_GAP = 0.5  # The event loop counts this much of a stop as ordinary time.


class Site:
    """The clock, the directory, and the links between the hosts."""

    def __init__(self, rng, lease, has_late_reads):
        self.rng, self.lease, self.has_late_reads = rng, lease, has_late_reads
        self.now = 0.0
        self.hosts = {}  # By address.
        self.running = None  # The host whose coordinator had the last event.
        self.seen = Counter()
        self.directory = DirectoryServer(self)
        self._cut_until = {}  # By the pair of addresses.
        self._agenda, self._sequence = [], count()

    def after(self, delay, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay, next(self._sequence), action, arguments))

    def cut(self, address, others, seconds):
        self._cut_until |= {frozenset([address, other]): self.now + seconds for other in others}

    def is_cut(self, address, other):
        return self.now < self._cut_until.get(frozenset([address, other]), 0)

    def run_for(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self.now < end and not until():
            awake = [host.coordinator for host in self.hosts.values() if host.coordinator.is_awake]
            due = [self.now + coordinator.core.timers.time_to_next() for coordinator in awake]
            outside = self._agenda[0][0] if self._agenda else math.inf
            step = max(min(outside, end, *due) - self.now, 0) + EVENT_TIME
            self.now += step
            for host in self.hosts.values():
                host.now = self.now
            for coordinator, at in zip(awake, due, strict=True):
                coordinator.core.timers.advance(step)
                if at <= self.now:
                    coordinator.run(coordinator.core.timers.run_next)
            if outside <= self.now:
                _, _, action, arguments = heapq.heappop(self._agenda)
                action(*arguments)


class Host(World):
    def __init__(self, site, address, pool_size, largest_page, has_disk):
        self.site, self.address = site, address
        self.disk_checkpoint = b""
        site.hosts[address] = site.running = self
        super().__init__(
            site.rng,
            pool_size,
            largest_page,
            site.rng.choice(["adaptive", "lru"]),
            stall_timeout=2.0,
            make_tiers=lambda host: [SimulatedTier(host, "disk", 100_000)] * has_disk,
        )
        self.seen = site.seen

    def make_coordinator(self, size):
        return Member(self, size)

    def after(self, delay, action, *arguments):
        self.site.after(delay, action, *arguments)

    def run_for(self, seconds, until=lambda: False):
        self.site.run_for(seconds, until)


class Member(Coordinator):
    """A coordinator, with what `PeerService` does around it."""

    def __init__(self, host, size):
        self.host, self.listening, self.farewell = host, False, None
        self.unknown_members = set(host.site.hosts)  # Those that it could not put back into an emptied directory.
        self._backlog = None  # While the process is stopped, the events that wait for it.
        super().__init__(host, size)
        record = self.core.record
        # A host that starts empty and without the directory is beyond a clear's promise, so here none counts as empty.
        self.found = [record.notes.get("fleet", b"")] * bool(host.site.now)
        self.found += [host.disk_checkpoint for disk in host.tiers if disk.pages]
        self.fleet = Fleet(self.core, self.peers, host.site.lease, Signer(b"key"), self, [self])

    @property
    def is_awake(self):
        return self.alive and self._backlog is None

    def save(self, checkpoint):
        self.core.record.note("fleet", checkpoint)
        if not self.host.chance(0.1):
            self.host.disk_checkpoint = checkpoint

    def keys_by_run(self):
        """Those of the disk."""
        return [key for disk in self.host.tiers for _, _, key in disk.pages]

    def start(self):
        self.listening = True
        self.fleet.membership.start()
        super().start()

    def hand_over(self, then):
        def leave():
            if not (self.peers.outage or self.host.site.is_cut(self.host.address, DIRECTORY)):
                self.farewell = self.fleet.membership.farewell()
            then()

        super().hand_over(leave)

    def end(self):
        if self.farewell and self.host.site.directory.is_up:
            self.host.site.directory.poll(self.farewell)
        return super().end()

    def stop_for(self, seconds):
        def go_on():
            backlog, self._backlog = self._backlog, None
            self.core.timers.note_absence(max(seconds - _LONGEST_GAP, 0))
            self.core.timers.advance(min(seconds, _LONGEST_GAP))
            for event in backlog:
                self.run(*event)

        if self.is_awake:
            self._backlog = []
            self.host.after(seconds, go_on)

    def run(self, action, *arguments):
        if self._backlog is not None:
            self._backlog.append((action, *arguments))
            return
        self.host.site.running = self.host
        super().run(action, *arguments)
        if self.listening and self.peers.retired:
            self.listening = False
            self.fleet.membership.stop()

    def _open_tiers(self, timers, counters):
        self.peers = PeerTier(timers, DirectoryClient(self), Network(self), self.host.address, counters)
        return [*self.host.tiers, self.peers]
