"""The fleet's directory and network, which delay, lose and damage what they carry."""

from msgspec.structs import replace

from kvferry.core.fleet.ports import ReadResult, Registry, View
from kvferry.core.requests import Request
from kvferry.errors import BadRequest, TimedOut, Unavailable
from kvferry.manager.replies import CARRIED_ERRORS
from kvferry.protocol.fleet import Claim
from kvferry.protocol.keys import split

DIRECTORY = "directory"
SILENCE_LIMIT = 0.7
DIRECTORY_TIMEOUT = 2.0


class DirectoryServer:
    def __init__(self, site):
        self.hints, self.members, self.clears = {}, {}, {}
        self.lost_members = set()  # The hosts that have not polled since it last lost anything.
        self._site, self._identity, self._version, self._down_until = site, 0, 0, 0.0
        self._snapshot = {}, {}, {}

    @property
    def is_up(self):
        return self._site.now >= self._down_until

    def save(self):
        self._snapshot = dict(self.hints), dict(self.members), dict(self.clears)

    def restart(self, seconds):
        """It comes back empty, or with its last snapshot."""
        site = self._site
        self.hints, self.members, self.clears = map(dict, site.rng.choice([self._snapshot, ({}, {}, {})]))
        self._identity, self._down_until = self._identity + 1, site.now + seconds
        self.lost_members = set(site.hosts)
        for host in site.hosts.values():
            known = {member.address for member in host.coordinator.fleet.membership.members()}
            host.coordinator.unknown_members = set(site.hosts) - known

    def poll(self, update):
        time = int(self._site.now * 1e6)
        self.members |= {member.address: replace(member, seen_at=time) for member in update.members}
        self.lost_members.discard(update.members[0].address)
        self.clears |= {name: max(stamp, self.clears.get(name, 0)) for name, stamp in update.clears.items()}
        floor = self.clears.get("", 0)
        self.clears = {name: stamp for name, stamp in self.clears.items() if stamp > floor or not name}
        self._version += update.announce
        version = f"{self._identity} {self._version}"
        registry = None if version == update.known_version else Registry(dict(self.members), dict(self.clears), [])
        return View(str(self._identity), version, time, registry)


class DirectoryClient:
    def __init__(self, member):
        self._member, self._host = member, member.host
        self._site, self._server = member.host.site, member.host.site.directory

    def find(self, keys, then):
        self._ask(lambda: [self._hint(key) for key in keys], then)

    def advertise(self, address, keys, then):
        self._ask(lambda: self._server.hints.update(dict.fromkeys(keys, address)), then)

    def poll(self, update, then):
        self._ask(lambda: self._server.poll(update), then)

    def _hint(self, key):
        is_wrong = self._host.chance(0.02)
        return self._site.rng.choice([None, *self._site.hosts]) if is_wrong else self._server.hints.get(key)

    def _ask(self, work, then):
        def arrive():
            if not self._member.alive or self._is_cut():
                leave(None)
            else:
                outcome = work() if self._server.is_up else ConnectionError("refused")
                self._host.after(self._host.delay(200e-6), leave, outcome)

        def leave(outcome):
            if self._is_cut():
                self._host.after(DIRECTORY_TIMEOUT, self._member.run, then, ConnectionError("timed out"))
            else:
                self._member.run(then, outcome)

        self._host.after(self._host.delay(200e-6), arrive)

    def _is_cut(self):
        return self._site.is_cut(self._host.address, DIRECTORY)


class Network:
    """A stopped holder answers a call when it goes on, although the caller has given up by then."""

    def __init__(self, member):
        self._member, self._host, self._site = member, member.host, member.host.site

    def call(self, address, call, then):
        self._site.seen["claims between hosts"] += isinstance(call, Claim)
        outcome = Request(lambda error, value: self._member.run(then, error or value))

        def answered(holder, value):
            self._host.after(self._host.delay(200e-6), deliver, value)

        def deliver(value):
            if not self._is_cut(address):
                outcome.reply(value)

        self._host.after(SILENCE_LIMIT, outcome.fail, TimedOut("silent"))
        self._send(address, call, answered, lambda: None)

    def read(self, address, call, pages, then, gave_up):
        host, member, size = self._host, self._member, call.namespace.page_size
        marks = [host.pool.begin_write(page, size) for page in pages]
        member.tier_operations += 1
        is_under_way = is_revoked = False

        def finish(error, contents):
            member.tier_operations -= 1
            if member.alive:
                arrived = [*(contents or ()), *[None] * len(pages)]
                for page, mark, content in zip(pages, marks, arrived, strict=False):
                    host.pool.end_write(page, size, mark, content)
                good = arrived.index(None)
                self._site.seen["peer reads"] += bool(good)
                member.run(then, error or ReadResult(good, good < len(contents)))

        outcome = Request(finish)

        def revoke():
            nonlocal is_revoked
            is_revoked = True

        def lent(holder, lease):
            nonlocal is_under_way
            if isinstance(lease, Exception):
                host.after(host.delay(200e-6), outcome.fail, lease)
                return
            is_under_way = True
            host.after(host.delay(1e-3) + 2 * host.chance(0.05), sent, holder, lease, contents_of(holder, lease))

        def contents_of(holder, lease):
            keys = split(call.keys)
            return [holder.host.pool.read(page, size, key) for page, key in zip(lease.pages, keys, strict=False)]

        def sent(holder, lease, contents):
            assert not holder.alive or contents_of(holder, lease) == contents, "pages changed while they were lent"
            succeeded = holder.alive and not is_revoked and not self._is_cut(address)
            holder.run(lambda: holder.fleet.lender.release(lease, sent=succeeded))
            if contents and host.chance(0.02):
                contents[host.rng.randrange(len(contents))] = None
            outcome.reply(contents) if succeeded else outcome.fail(Unavailable("the connection closed"))

        def time_out():
            if is_under_way and self._site.has_late_reads and not outcome.answered:
                self._site.seen["late peer reads"] += 1
                member.run(gave_up)
            else:
                outcome.fail(TimedOut("silent"))

        host.after(SILENCE_LIMIT, time_out)
        self._send(address, call, lent, revoke)

    def drop_payload(self, handle):
        assert not handle

    def _is_cut(self, address):
        return self._site.is_cut(self._host.address, address)

    def _send(self, address, call, answered, revoke):
        def arrive():
            holder = self._site.hosts[address].coordinator
            request = Request(lambda error, value: answered(holder, error or value))
            if self._is_cut(address):
                return
            if holder.alive and holder.listening:
                holder.run(handle, holder, request)
            else:
                request.fail(Unavailable("connection refused"))

        def handle(holder, request):
            try:
                holder.fleet.answer(request, call, revoke)
            except CARRIED_ERRORS as error:
                assert not isinstance(error, BadRequest) or isinstance(call, Claim), error  # noqa: PT017
                request.fail(error)

        self._host.after(self._host.delay(200e-6), arrive)
