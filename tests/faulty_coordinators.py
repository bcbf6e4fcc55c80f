"""Coordinator processes with a fault built in."""

import threading

from kvferry.core.handoffs import HandoffTable
from kvferry.core.index.index import Index
from kvferry.server.main import serve_parent
from kvferry.tiers.disk import DiskTier


def _broken(*_, **__):
    raise ValueError("a broken invariant")


def fail_in_a_request(parent):
    Index.reserve = _broken
    serve_parent(parent)


def fail_in_a_timer(parent):
    HandoffTable.end = _broken
    serve_parent(parent)


def fail_to_start_threads(parent):
    start, failures = threading.Thread.start, [RuntimeError("can't start new thread")] * 3

    def start_or_fail(thread):
        if thread.name == "kvferry-greet" and failures:
            raise failures.pop()
        start(thread)

    threading.Thread.start = start_or_fail
    serve_parent(parent)


def never_write_to_disk(parent):
    DiskTier.write = lambda *_: None
    serve_parent(parent)
