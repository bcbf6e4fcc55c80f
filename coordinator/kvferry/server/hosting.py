"""A group as the manager hosts it, and the sessions of its members."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Generic, TypeVar

from msgspec import Raw

from kvferry.core.sync import Barriers, Locks
from kvferry.core.task_list import MAX_PAYLOAD, Settled, TaskList
from kvferry.errors import Overloaded, Unavailable
from kvferry.manager.calls import Call, Session
from kvferry.manager.wire import Wire
from kvferry.protocol.ranks import check_group, describe, replica_label
from kvferry.units import Size

MAX_TASKS = 1 << 20  # unsettled tasks and uncollected results in one group
MAX_LISTED_SIZE = 1 << 30
_first_ids = count(0, 1 << 40)  # no two groups share an id, so one from another group is refused

GroupName = tuple[str, int]  # engine, dp_rank


class HostedGroup:
    """One data-parallel replica's task list, barriers and locks. What becomes of a settled task is up to subclasses."""

    def __init__(self, name: GroupName, size: int) -> None:
        self.name = name
        self.label = replica_label(*name)
        self.size = size
        self.tasks = TaskList(size, next(_first_ids))
        self.barriers = Barriers(self.tasks.everyone)
        self.locks = Locks()
        self.ranks: dict[int, Session] = {}
        self.members: set[Session] = set()
        self.fetching: dict[Call, int] = {}  # parked fetches, and their ranks

    def put(self, payloads: Sequence[Raw]) -> None:
        if settled := self.tasks.put(payloads):
            self.settled(settled)
        for call, rank in list(self.fetching.items()):
            first, fetched = self.tasks.fetch(rank)
            if fetched:
                del self.fetching[call]
                call.reply((first, fetched))

    def acknowledge(self, rank: int, done: Sequence[int], failed: Sequence[int]) -> None:
        if settled := self.tasks.acknowledge(rank, done, failed):
            self.settled(settled)

    def rank_left(self, rank: int) -> list[int]:
        """Returns the tasks that it had fetched and not answered for."""
        del self.ranks[rank]
        self.fetching = {call: other for call, other in self.fetching.items() if other != rank}
        settled, held = self.tasks.leave(rank)
        self.settled(settled)
        return held

    def settled(self, tasks: Settled) -> None:
        raise NotImplementedError


G = TypeVar("G", bound=HostedGroup)


class Member(Session, Generic[G]):
    """A connection that belongs to one of `groups`: as a rank, or on the engine's side."""

    def __init__(self, groups: dict[GroupName, G], wire: Wire) -> None:
        super().__init__(wire)
        self.rank: int | None = None
        self._groups = groups
        self._group: G | None = None

    @property
    def group(self) -> G:
        if self._group is None:
            raise ValueError("this connection has not joined a group")
        return self._group

    @property
    def bit(self) -> int:
        return 0 if self.rank is None else 1 << self.rank

    @property
    def label(self) -> str:
        return f"{describe(self.bit) or 'the engine'} of {self.group.label}"

    def find(self, name: GroupName, size: int, rank: int | None, create: Callable[[], G]) -> G:
        """The group that this connection may enter under that name, which is new if there is none."""
        check_group(name[1], size, rank)
        if self._group is not None:
            raise ValueError("this connection has already joined a group")
        # A restarted process can get here before its earlier connections have been read to their end.
        for member in list(self._groups[name].members) if name in self._groups else []:
            if member.wire.hung_up:
                member.end(orderly=False)
        group = self._groups.get(name) or create()
        if group.size != size:
            raise ValueError(f"{group.label} has tp_size {group.size}, not {size}; another server needs its own engine")
        if rank in group.ranks:
            raise ValueError(f"rank {rank} of {group.label} has already joined; another server needs its own engine")
        return group

    def enter(self, group: G, rank: int | None) -> None:
        self._group = self._groups[group.name] = group
        self.rank = rank
        group.members.add(self)
        if rank is not None:
            group.ranks[rank] = self
            group.tasks.join(rank)

    def settle(self, *, orderly: bool) -> None:
        if (group := self._group) is None:
            return
        group.barriers.leave(self, "left" if orderly else "died")
        group.locks.leave(self, orderly=orderly)
        self.let_go(orderly=orderly)
        group.members.remove(self)
        if not group.members:
            del self._groups[group.name]

    def let_go(self, *, orderly: bool) -> None:
        """Give up the member's tasks."""

    def fetch(self, call: Call, done: list[int], failed: list[int], timeout: float) -> None:
        rank, group = self._own_rank(), self.group
        if done or failed:
            group.acknowledge(rank, done, failed)
        first, payloads = group.tasks.fetch(rank)
        if payloads:
            call.reply((first, payloads))
        else:
            group.fetching[call] = rank
            call.park_until(timeout, self._fetch_nothing)

    def ack(self, call: Call, done: list[int], failed: list[int]) -> None:
        self.group.acknowledge(self._own_rank(), done, failed)

    def barrier(self, call: Call, name: str, engines: int, timeout: float) -> None:
        if gone := self.group.tasks.gone:
            raise Unavailable(f"barrier {name!r} cannot open: {describe(gone)} of {self.group.label} left or died")
        self.group.barriers.arrive(name, engines, self, call)
        call.park_until(timeout, partial(self.group.barriers.expire, name))

    def acquire(self, call: Call, name: str, timeout: float) -> None:
        self.group.locks.acquire(name, self, call)
        call.park_until(timeout, partial(self.group.locks.expire, name))

    def release(self, call: Call, name: str) -> None:
        self.group.locks.release(name, self)

    def _own_rank(self) -> int:
        if self.rank is None:
            raise ValueError("only a rank fetches and acknowledges tasks; give tp_rank")
        return self.rank

    def _fetch_nothing(self, call: Call) -> None:
        del self.group.fetching[call]
        call.reply((0, ()))


class PlainGroup(HostedGroup):
    """A group for any payload: settled tasks go to a result list."""

    def __init__(self, name: GroupName, size: int) -> None:
        super().__init__(name, size)
        self.results: Settled = []
        self.collecting: dict[Call, None] = {}  # parked calls for results, oldest first

    def settled(self, tasks: Settled) -> None:
        self.results += tasks
        if self.results and self.collecting:
            self.hand_over(next(iter(self.collecting)))

    def hand_over(self, call: Call) -> None:
        self.collecting.pop(call, None)
        call.reply(self.results)
        self.results.clear()


class PlainMember(Member[PlainGroup]):
    def join(self, call: Call, name: GroupName, size: int, rank: int | None) -> None:
        self.enter(self.find(name, size, rank, lambda: PlainGroup(name, size)), rank)

    def put(self, call: Call, payloads: list[Raw]) -> int:
        """Returns the first task's id."""
        group, sizes = self.group, list(map(len, payloads))
        if max(sizes, default=0) > MAX_PAYLOAD:
            raise ValueError(f"a payload of {Size(max(sizes))} is over the limit of {Size(MAX_PAYLOAD)}")
        if len(group.tasks.unanswered) + len(group.results) + len(payloads) > MAX_TASKS:
            raise Overloaded(f"{group.label} holds at most {MAX_TASKS} tasks and results; collect some first")
        if group.tasks.listed_size + sum(sizes) > MAX_LISTED_SIZE:
            raise Overloaded(f"{group.label} holds at most {Size(MAX_LISTED_SIZE)} of tasks that are not yet fetched")
        first = group.tasks.next_id
        group.put(payloads)
        return first

    def results(self, call: Call, timeout: float) -> None:
        if self.group.results:
            self.group.hand_over(call)
        else:
            self.group.collecting[call] = None
            call.park_until(timeout, self.group.hand_over)

    def let_go(self, *, orderly: bool) -> None:
        group = self.group
        group.collecting = {call: None for call in group.collecting if call.session is not self}
        if self.rank is not None:
            group.acknowledge(self.rank, (), group.rank_left(self.rank))
