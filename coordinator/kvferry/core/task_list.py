"""One group's task list.

put ──▶ listed ── every rank has fetched it ──▶ fetched ── every rank has answered ──▶ settled
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, repeat

from msgspec import Raw

from kvferry.errors import BadRequest
from kvferry.protocol.messages import MAX_PAYLOAD

Settled = list[tuple[int, int]]  # The id and the failed mask of each task that every rank has answered for.


class TaskList:
    """Gives every rank every task once, in order, and keeps each task's masks, one bit a rank.

    Ranks fetch in order, so a cursor for each stands for all the fetched masks. A task leaves the list when its
    fetched mask is full, and is settled when every rank has answered that it is done or has failed.

    Tasks wait for a rank that has yet to join. They fail at once for a rank that has left, until it rejoins.
    """

    def __init__(self, size: int, first_id: int = 0) -> None:
        self.everyone = (1 << size) - 1
        self.gone = 0  # The mask of the ranks that have left.
        self.next_id = self._first_id = first_id
        self.listed_size = 0
        self.unanswered: dict[int, int] = {}  # For each unsettled task, the ranks that owe an answer.
        self._failed: dict[int, int] = {}
        self._listed: list[Raw] = []  # The payloads of the tasks just before `next_id`.
        self._cursors = dict.fromkeys(range(size), first_id)  # The next task of each rank that has not left.

    def put(self, payloads: Sequence[Raw]) -> Settled:
        """Add tasks, with ids from `next_id` on."""
        ids = range(self.next_id, self.next_id + len(payloads))
        self.next_id = ids.stop
        if self.gone == self.everyone:
            return list(zip(ids, repeat(self.gone)))
        self._listed += payloads
        self.listed_size += sum(map(len, payloads))
        self.unanswered.update(zip(ids, repeat(self.everyone & ~self.gone)))
        if self.gone:
            self._failed.update(zip(ids, repeat(self.gone)))
        return []

    def fetch(self, rank: int) -> tuple[int, list[Raw]]:
        """The id of the rank's next task, and the payloads of as many from there on as fit in a reply."""
        first = self._cursors[rank]
        if first == self.next_id:
            return first, []
        payloads = self._listed[first - self.next_id :]
        if self.listed_size > MAX_PAYLOAD:
            del payloads[max(bisect_right(list(accumulate(map(len, payloads))), MAX_PAYLOAD), 1) :]
        self._cursors[rank] += len(payloads)
        self._unlist()
        return first, payloads

    def acknowledge(self, rank: int, done: Sequence[int], failed: Sequence[int]) -> Settled:
        """Record a rank's answers, of which the first for each task counts."""
        fetched = range(self._first_id, self._cursors.get(rank, self.next_id))
        for ids in done, failed:
            if ids and (min(ids) not in fetched or max(ids) not in fetched):
                stranger = next(task for task in ids if task not in fetched)
                raise BadRequest(f"rank {rank} has not fetched a task {stranger} from this group")
        bit, unanswered, settled = 1 << rank, self.unanswered, []
        for task in failed:
            if unanswered.get(task, 0) & bit:
                self._failed[task] = self._failed.get(task, 0) | bit
        for task in (*done, *failed):
            mask = unanswered.get(task, 0)
            if mask == bit:
                del unanswered[task]
                settled.append((task, self._failed.pop(task, 0)))
            elif mask & bit:
                unanswered[task] = mask ^ bit
        return settled

    def leave(self, rank: int) -> tuple[Settled, list[int]]:
        """Fail the tasks that the rank has not fetched. Also returns those that it has, and has not answered for.

        It may still be working on those: the caller acknowledges them as failed once it is known to have stopped.
        """
        cursor = self._cursors.pop(rank)
        held = [task for task, mask in self.unanswered.items() if task < cursor and mask >> rank & 1]
        self.gone |= 1 << rank
        self._unlist()
        return self.acknowledge(rank, (), range(cursor, self.next_id)), held

    def join(self, rank: int) -> None:
        self.gone &= ~(1 << rank)
        self._cursors.setdefault(rank, self.next_id)

    def _unlist(self) -> None:
        unfetched = self.next_id - min(self._cursors.values(), default=self.next_id)
        if (fetched := len(self._listed) - unfetched) > 0:
            self.listed_size -= sum(map(len, self._listed[:fetched]))
            del self._listed[:fetched]
