"""Why blocks are not cached."""

from array import array

from kvferry.protocol.keys import KEY_SIZE

REASONS = ("never stored", "evicted", "cleared", "corrupt", "tier unavailable")
_SLOTS = 1 << 18


class Misses:
    """Remembers why runs have gone. A lookup stops at the first missing block, so a run's first key is enough.

    The table has a fixed size. Some bits of a key pick its slot, which holds a fingerprint of it and the reason.
    """

    def __init__(self) -> None:
        self._slots = array("Q", [0]) * _SLOTS

    def note(self, keys: bytes, reason: str) -> None:
        if keys:
            slot, fingerprint = _place(keys)
            self._slots[slot] = fingerprint * len(REASONS) + REASONS.index(reason)

    def explain(self, keys: bytes) -> str:
        """Why the first of `keys` is missing. One whose slot a later key has taken counts as never stored."""
        slot, fingerprint = _place(keys)
        found, reason = divmod(self._slots[slot], len(REASONS))
        return REASONS[reason if found == fingerprint else 0]


def _place(keys: bytes) -> tuple[int, int]:
    fingerprint, slot = divmod(int.from_bytes(keys[: KEY_SIZE // 2], "little"), _SLOTS)
    return slot, fingerprint
