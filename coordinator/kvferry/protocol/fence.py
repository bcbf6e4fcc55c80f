"""A rank's side of a fence: which copies it must refuse after `Worker.drain`.

    asked ── its `FenceTask` arrives in time ──▶ seen
      └── the rank stops waiting ──▶ overdue ── its `FenceTask` arrives ──▶ seen

While a fence is overdue, the rank cannot tell old copies from new ones, and so refuses them all.
"""

from kvferry.protocol.messages import CopyTask, FenceTask


class RankFence:
    def __init__(self) -> None:
        self._asked = self._seen = self._overdue = 0  # Fences are numbered from 1.
        self._oldest_epoch = 0

    def ask(self) -> int:
        """Returns the number to send with the `fence` call."""
        self._asked += 1
        return self._asked

    def see(self, task: FenceTask) -> None:
        self._seen = max(self._seen, task.number)
        self._oldest_epoch = max(self._oldest_epoch, task.epoch)

    def has_seen(self, number: int) -> bool:
        return self._seen >= number

    def stop_waiting_for(self, number: int) -> None:
        self._overdue = max(self._overdue, number)

    def refuses(self, copy: CopyTask) -> bool:
        return copy.epoch < self._oldest_epoch or self._seen < self._overdue
