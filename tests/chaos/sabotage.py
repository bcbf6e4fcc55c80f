"""Coordinators that each break one invariant on purpose, to show that the chaos run notices."""

from kvferry.core.index.index import Index
from kvferry.server.hub import Hub
from kvferry.server.main import serve_parent
from kvferry.server.transfers import Transfer


def trust_failed_copies(parent):
    copied = Transfer.copied
    Transfer.copied = lambda self, *arguments, succeeded: copied(self, *arguments, succeeded=True)
    serve_parent(parent)


def forget_to_clear(parent):
    Hub.clear = lambda self, model, then: then(None)
    serve_parent(parent)


def leak_pins(parent):
    release = Index.release
    Index.release = lambda self, hold: release(self, hold) if hasattr(hold, "gaps") else None
    serve_parent(parent)
