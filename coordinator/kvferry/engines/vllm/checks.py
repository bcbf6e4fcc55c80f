"""Decides in which steps the workers look at their weights."""

import time

from kvferry.engines.vllm.messages import WeightCheck

_SHARE_OF_TIME = 0.003  # what samples may cost a busy engine
_BURST = 16  # samples that can be saved up while none is needed


class CheckSchedule:
    """A token bucket for samples. A step that starts a transfer gets one if the bucket allows.

    Otherwise its stores wait for a later check, so a busy engine stores a little later and never stores unchecked.
    """

    def __init__(self, replicas_in_lockstep: int) -> None:
        self._share = _SHARE_OF_TIME / replicas_in_lockstep  # each replica's sample holds up all the others
        self.sample_seconds = 0.0
        self._allowance, self._refilled = 0.0, 0.0
        self._required = WeightCheck.NONE

    def require(self, check: WeightCheck) -> None:
        """Make this check in the next step, whatever it costs."""
        self._required = max(self._required, check)

    def next_check(self, *, wanted: bool) -> WeightCheck:
        check, self._required = self._required, WeightCheck.NONE
        if not check and not wanted:
            return check
        now = time.monotonic()
        earned, self._refilled = (now - self._refilled) * self._share, now
        self._allowance = min(self._allowance + earned, _BURST * self.sample_seconds) if self.sample_seconds else earned
        if not check and self._allowance < self.sample_seconds:
            return check
        self._allowance = max(self._allowance - self.sample_seconds, 0.0)
        return max(check, WeightCheck.SAMPLE)
