"""Why blocks are not cached."""

from array import array

from kvferry.protocol.keys import KEY_SIZE

REASONS = ("never stored", "evicted", "cleared", "corrupt", "tier unavailable")
_SLOTS = 1 << 18


class Misses:
    """Blocks go in runs, and a lookup stops at the first that has gone, so one key is enough to remember a run by.

    The table has a fixed size. A key picks its slot, which holds more of the key beside the reason.
    """

    def __init__(self) -> None:
        self._slots = array("Q", [0]) * _SLOTS

    def note(self, keys: bytes, reason: str) -> None:
        if keys:
            slot, mark = _place(keys)
            self._slots[slot] = mark * len(REASONS) + REASONS.index(reason)

    def explain(self, keys: bytes) -> str:
        """Why the first of `keys` is missing. One whose slot a later key has taken counts as never stored."""
        slot, mark = _place(keys)
        found, reason = divmod(self._slots[slot], len(REASONS))
        return REASONS[reason if found == mark else 0]


def _place(keys: bytes) -> tuple[int, int]:
    mark, slot = divmod(int.from_bytes(keys[: KEY_SIZE // 2], "little"), _SLOTS)
    return slot, mark
