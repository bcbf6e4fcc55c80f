"""Follows the weights of each rank through updates, and gives the identity that goes into the keys."""

import concurrent.futures
import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from kvferry.engines.common.weights.fingerprints import Tensors, fingerprint, sample, unreadable, write_marks

log = logging.getLogger(__name__)

# `check_sample` reads everything when the last full check is this many times its own duration ago: 0.1% of the time.
_FULL_CHECK_SPACING = 1000


class RankWeights(NamedTuple):
    """What one rank knows about its weights. It is plain data, to be sent to whoever derives the keys."""

    files: str | None  # the digest of the checkpoints, if it is known and the rank's memory still holds them
    memory: str  # identifies this rank's share of the weights, and changes only when they do
    hashing: bool  # True until the files are hashed, when `files` may be filled in


def weights_identity(ranks: Sequence[RankWeights]) -> str:
    """The identity of a whole model, from all of its ranks in order.

    It is the files' digest, which does not depend on how the model is split, if every rank vouches for that.
    Otherwise it comes from the ranks' memory, so it is shared by servers that hold the same weights, split alike.
    """
    files = {rank.files for rank in ranks}
    if len(files) == 1 and None not in files:
        return f"files:{ranks[0].files}"
    return f"memory:{_join([rank.memory for rank in ranks])}"


class _Reading(NamedTuple):
    fingerprint: str
    complete: bool  # whether the fingerprint covers every weight
    unseen_update: str = ""  # a random name for the last update that the fingerprint may have missed


class WeightTracker:
    """One rank's weights. Build it after they are loaded, and before anything can have updated them.

    `tensors` returns the weights as they are at the time. `checkpoints` are the results of `Checkpoint.digest` for all
    the files that they were loaded from; with none, the weights are known by their values alone.

    The constructor and the checks read device memory. Call them on the thread that runs the model, and never while
    the weights are released for sleep. Any thread may read `state`.
    """

    def __init__(self, tensors: Callable[[], Tensors], checkpoints: Sequence[Future[str | None]] = ()) -> None:
        self._tensors = tensors
        self._checkpoints = checkpoints
        self._private = secrets.token_hex(16)
        self._unseen_update = ""
        self._loaded = self._current = self._read_all()

    @property
    def state(self) -> RankWeights:
        """The result of the latest check. This never waits, and never reads the weights."""
        current = self._current
        hashing = not all(checkpoint.done() for checkpoint in self._checkpoints)
        digests = [] if hashing else [checkpoint.result() for checkpoint in self._checkpoints]
        files = _join(digests) if digests and None not in digests else None
        as_loaded = current == self._loaded
        if current.complete:
            memory = current.fingerprint
        else:  # The weights that cannot be read are known only through their files.
            unread = files if files and not as_loaded else self._private
            memory = _join([current.fingerprint, unread, current.unseen_update])
        return RankWeights(files if as_loaded else None, memory, hashing)

    def wait_for_files(self, timeout: float) -> bool:
        """Wait until the checkpoints are hashed. Returns whether they are."""
        return not concurrent.futures.wait(self._checkpoints, timeout).not_done

    def check(self, *, after_update: bool = False) -> bool:
        """Read every weight. Returns whether any has changed since the last check.

        `after_update` says that the engine has been asked to change its weights. Any that cannot be read are then
        taken to have changed, and no other server shares this one's KV from then on.
        """
        previous, current = self._current, self._read_all()
        if after_update and not current.complete:
            self._unseen_update = secrets.token_hex(16)
        elif current.complete and self._loaded.complete:  # they were unreadable only while they were being replaced
            self._unseen_update = ""
        self._current = current._replace(unseen_update=self._unseen_update)
        if self._current != previous:
            log.info("the weights have changed; KV is now shared only with servers that hold the new ones")
        return self._current != previous

    def check_sample(self) -> bool:
        """`check`, at a small fraction of the cost. It sees any update that torch counts or that rewrites a tensor.

        A write through `.data` to a small part of a tensor is seen only by the full check, which this makes now and
        then.
        """
        tensors = self._tensors()
        if time.monotonic() < self._next_full_check and (write_marks(tensors), sample(tensors)) == self._sample:
            return False
        return self.check()

    def _read_all(self) -> _Reading:
        started, tensors = time.monotonic(), self._tensors()
        sampled = write_marks(tensors), sample(tensors)
        result = _Reading(fingerprint(tensors), bool(tensors) and not unreadable(tensors))
        self._sample = sampled  # only now, or a change would be forgotten if the fingerprint failed
        self._next_full_check = started + (time.monotonic() - started) * _FULL_CHECK_SPACING
        return result


def _join(digests: Sequence[str | None]) -> str:
    return hashlib.sha256(repr(digests).encode()).hexdigest()
