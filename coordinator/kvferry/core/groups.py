"""Groups: each data-parallel replica's task list, barriers and locks, and the members that use them.

    member:  connected ── join ──▶ joined ── close ──▶ gone

A group begins with its first member and ends with its last. `PayloadGroup` is the kind behind the public `Group`, and
`ReplicaGroup` is the kind whose tasks copy KV.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from msgspec import Raw

from kvferry.core.requests import Request
from kvferry.core.sync import Barriers, JoinBarrier, Locks
from kvferry.core.task_list import Settled, TaskList
from kvferry.core.timers import TimerQueue
from kvferry.errors import BadRequest, Overloaded, Unavailable
from kvferry.protocol.messages import MAX_PAYLOAD
from kvferry.protocol.ranks import GroupName, check_group, describe, replica_label
from kvferry.units import Size

MAX_TASKS = 1 << 20  # Unsettled tasks and uncollected results in one group.
MAX_LISTED_SIZE = 1 << 30  # Bytes of payloads that some rank of one group has yet to fetch.


class Group(ABC):
    def __init__(self, timers: TimerQueue, name: GroupName, tasks: TaskList) -> None:
        self.timers = timers
        self.name = name
        self.label = replica_label(*name)
        self.size = tasks.everyone.bit_length()
        self.tasks = tasks
        self.join_barrier = JoinBarrier(timers, tasks.everyone, self.label)
        self.barriers = Barriers(timers, tasks.everyone)
        self.locks = Locks(timers)
        self.ranks: set[int] = set()  # Those that have a member.
        self.member_count = 0
        self._fetching: dict[Request, int] = {}  # The fetches that wait for a task, each with its rank.

    def put(self, payloads: Sequence[Raw]) -> None:
        if settled := self.tasks.put(payloads):
            self._on_settled(settled)
        for request, rank in list(self._fetching.items()):
            first, fetched = self.tasks.fetch(rank)
            if fetched:
                del self._fetching[request]
                request.reply((first, fetched))

    def fetch(self, request: Request, rank: int, timeout: float) -> None:
        """Reply with the id of the rank's next task and the payloads from there on, once there is one."""
        first, payloads = self.tasks.fetch(rank)
        if payloads:
            request.reply((first, payloads))
        else:
            self._fetching[request] = rank
            request.expire_after(self.timers, timeout, partial(self._fetch_nothing, request))

    def acknowledge(self, rank: int, done: Sequence[int], failed: Sequence[int]) -> None:
        if settled := self.tasks.acknowledge(rank, done, failed):
            self._on_settled(settled)

    def remove_rank(self, rank: int) -> list[int]:
        """Returns the tasks that the rank has fetched and not answered for. It may still be working on them."""
        self.ranks.remove(rank)
        for request in [request for request, fetcher in self._fetching.items() if fetcher == rank]:
            self._fetch_nothing(request)
        settled, unanswered = self.tasks.leave(rank)
        self._on_settled(settled)
        return unanswered

    @abstractmethod
    def _on_settled(self, tasks: Settled) -> None:
        """Every rank has answered for these tasks."""

    def _fetch_nothing(self, request: Request) -> None:
        del self._fetching[request]
        request.reply((0, ()))


G = TypeVar("G", bound=Group)


class Member(ABC, Generic[G]):
    """One connection's place in a group: as a rank, or on the engine's side. `groups` is the table of its kind."""

    def __init__(self, groups: dict[GroupName, G]) -> None:
        self.rank: int | None = None
        self._groups = groups
        self._group: G | None = None

    @property
    def group(self) -> G:
        if self._group is None:
            raise BadRequest("this connection has not joined a group")
        return self._group

    @property
    def has_left(self) -> bool:
        return self._group is None

    @property
    def bit(self) -> int:
        return 0 if self.rank is None else 1 << self.rank

    @property
    def label(self) -> str:
        return f"{describe(self.bit) or 'the engine'} of {self.group.label}"

    def fetch(self, request: Request, done: list[int], failed: list[int], timeout: float) -> None:
        rank, group = self._own_rank(), self.group
        if done or failed:
            group.acknowledge(rank, done, failed)
        group.fetch(request, rank, timeout)

    def ack(self, request: Request, done: list[int], failed: list[int]) -> None:
        self.group.acknowledge(self._own_rank(), done, failed)
        request.reply()

    def wait_for_ranks(self, request: Request, timeout: float) -> None:
        self.group.join_barrier.wait(request, self, timeout)

    def barrier(self, request: Request, name: str, engines: int, timeout: float) -> None:
        if gone := self.group.tasks.gone:
            raise Unavailable(f"barrier {name!r} cannot open: {describe(gone)} of {self.group.label} left or died")
        self.group.barriers.wait(request, self, name, engines, timeout)

    def acquire(self, request: Request, name: str, timeout: float) -> None:
        self.group.locks.acquire(request, self, name, timeout)

    def release(self, request: Request, name: str) -> None:
        self.group.locks.release(self, name)
        request.reply()

    def close(self, *, orderly: bool) -> None:
        """Give up all that the member holds. `orderly` is False unless its connection said goodbye."""
        if (group := self._group) is None:
            return
        group.join_barrier.leave(self)
        group.barriers.leave(self, "left" if orderly else "died")
        group.locks.leave(self, orderly=orderly)
        self._give_up_work(orderly=orderly)
        self._group = None
        group.member_count -= 1
        if not group.member_count:
            del self._groups[group.name]

    @abstractmethod
    def _give_up_work(self, *, orderly: bool) -> None:
        """Settle the tasks or transfers of a member that is leaving."""

    def _find_group(self, name: GroupName, size: int, rank: int | None, create: Callable[[], G]) -> G:
        """The group that this member may enter under `name`, which is a new one if there is none."""
        check_group(name[1], size, rank)
        if self._group is not None:
            raise BadRequest("this connection has already joined a group")
        group = self._groups.get(name) or create()
        if group.size != size:
            raise BadRequest(f"{group.label} has tp_size {group.size}, not {size}; another server needs its own engine")
        if rank in group.ranks:
            raise BadRequest(f"rank {rank} of {group.label} has already joined; another server needs its own engine")
        return group

    def _enter(self, group: G, rank: int | None) -> None:
        self._group = self._groups[group.name] = group
        self.rank = rank
        group.member_count += 1
        if rank is not None:
            group.ranks.add(rank)
            group.tasks.join(rank)

    def _own_rank(self) -> int:
        if self.rank is None:
            raise BadRequest("only a rank fetches and acknowledges tasks; give tp_rank")
        return self.rank


class PayloadGroup(Group):
    """A group for any payload. Its settled tasks go to a list of results."""

    def __init__(self, timers: TimerQueue, name: GroupName, tasks: TaskList) -> None:
        super().__init__(timers, name, tasks)
        self.results: Settled = []
        self.collecting: dict[Request, object] = {}  # The calls that wait for a result, each with its member.

    def hand_over_results(self, request: Request) -> None:
        self.collecting.pop(request, None)
        results, self.results = self.results, []
        request.reply(results)

    def _on_settled(self, tasks: Settled) -> None:
        self.results += tasks
        if self.results and self.collecting:
            self.hand_over_results(next(iter(self.collecting)))


class PayloadMember(Member[PayloadGroup]):
    """What a public `Group` talks to."""

    def __init__(self, groups: dict[GroupName, PayloadGroup], create: Callable[[GroupName, int], PayloadGroup]) -> None:
        super().__init__(groups)
        self._create = create

    def join(self, request: Request, name: GroupName, size: int, rank: int | None) -> None:
        self._enter(self._find_group(name, size, rank, partial(self._create, name, size)), rank)
        self.group.join_barrier.arrive(self)
        request.reply()

    def put(self, request: Request, payloads: list[Raw]) -> None:
        """Replies with the first task's id."""
        group, sizes = self.group, list(map(len, payloads))
        if max(sizes, default=0) > MAX_PAYLOAD:
            raise BadRequest(f"a payload of {Size(max(sizes))} is over the limit of {Size(MAX_PAYLOAD)}")
        if len(group.tasks.unanswered) + len(group.results) + len(payloads) > MAX_TASKS:
            raise Overloaded(f"{group.label} holds at most {MAX_TASKS} tasks and results; collect some first")
        if group.tasks.listed_size + sum(sizes) > MAX_LISTED_SIZE:
            raise Overloaded(f"{group.label} holds at most {Size(MAX_LISTED_SIZE)} of tasks that are not yet fetched")
        first = group.tasks.next_id
        group.put(payloads)
        request.reply(first)

    def results(self, request: Request, timeout: float) -> None:
        group = self.group
        if group.results:
            group.hand_over_results(request)
        else:
            group.collecting[request] = self
            request.expire_after(group.timers, timeout, partial(group.hand_over_results, request))

    def _give_up_work(self, *, orderly: bool) -> None:
        group = self.group
        for request in [request for request, member in group.collecting.items() if member is self]:
            group.hand_over_results(request)  # There are none, or it would not be waiting.
        if self.rank is not None:
            group.acknowledge(self.rank, (), group.remove_rank(self.rank))
