"""Ranks whose connection ended without a goodbye while they had copies, which may therefore still be running.

    lost ── its end of the connection closes ──▶ hung up ── 10 s pass ──▶ stopped
      └───────────── its process dies, or the same worker joins again ───────┘

Until a rank has stopped, its tasks stay open, and so their pages stay out of use.
"""

from dataclasses import dataclass
from functools import partial

from kvferry.core.timers import Action, Timer, TimerQueue

# A worker closes its connection only after its copies have stopped, but a dying process may close it while its device
# is still at work. After this many seconds, neither can still be copying.
DYING_TIME = 10.0


@dataclass(slots=True)
class _LostRank:
    fail_tasks: Action
    timer: Timer | None = None  # It runs once the rank has hung up.


class LostRanks:
    """The table of lost ranks. A worker is known by the random id that it gives when it joins."""

    def __init__(self, timers: TimerQueue) -> None:
        self._timers = timers
        self._lost: dict[str, _LostRank] = {}

    def __contains__(self, worker_id: str) -> bool:
        return worker_id in self._lost

    def __len__(self) -> int:
        return len(self._lost)

    def add(self, worker_id: str, fail_tasks: Action) -> None:
        self.confirm_stopped(worker_id)  # A worker has one connection at a time.
        self._lost[worker_id] = _LostRank(fail_tasks)

    def note_hang_up(self, worker_id: str) -> None:
        if (lost := self._lost.get(worker_id)) and lost.timer is None:
            lost.timer = self._timers.after(DYING_TIME, partial(self.confirm_stopped, worker_id))

    def confirm_stopped(self, worker_id: str) -> None:
        if lost := self._lost.pop(worker_id, None):
            self._timers.cancel(lost.timer)
            lost.fail_tasks()
