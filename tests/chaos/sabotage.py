"""Coordinators that each break one invariant on purpose, to show that the chaos run notices."""

from kvferry.core.index.index import Index
from kvferry.core.operations import Clear
from kvferry.core.transfers import Transfer
from kvferry.protocol.status import ClearReport
from kvferry.server.main import serve_parent


def trust_failed_copies(parent):
    end_copy = Transfer._end_copy
    Transfer._end_copy = lambda self, task, succeeded: end_copy(self, task, True)
    serve_parent(parent)


def forget_to_clear(parent):
    Clear._apply = lambda self: self.end(ClearReport([], {}, 0))
    serve_parent(parent)


def leak_pins(parent):
    release = Index.release
    Index.release = lambda self, pin: release(self, pin) if hasattr(pin, "gaps") else None
    serve_parent(parent)
