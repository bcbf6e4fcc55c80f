"""Ways to break one of a coordinator's invariants on purpose, to show that the chaos run notices."""

from kvferry.core.index.index import Index
from kvferry.core.operations import Clear
from kvferry.core.transfers import Transfer
from kvferry.protocol.status import ClearReport


def trust_failed_copies():
    end_copy = Transfer._end_copy
    Transfer._end_copy = lambda self, task, succeeded: end_copy(self, task, True)


def forget_to_clear():
    Clear._apply = lambda self: self.end(ClearReport([], {}, 0))


def leak_pins():
    release = Index.release
    Index.release = lambda self, pin: release(self, pin) if hasattr(pin, "gaps") else None
