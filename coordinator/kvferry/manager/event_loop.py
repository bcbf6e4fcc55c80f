"""The one thread that answers every call, which makes each atomic without a lock.

A thread for each connection, as the standard server has, spends most of a call handing the GIL around.
"""

import logging
import os
import select
import time
from collections import deque
from collections.abc import Callable

import msgspec

from kvferry.manager.calls import Deadlines, Session

log = logging.getLogger(__name__)


class EventLoop:
    def __init__(self) -> None:
        self.sessions: dict[int, Session] = {}  # by descriptor
        self.idle_time = 0.0  # seconds served since there was last a session
        self.interrupted = self._closed = False
        self._end = 0.0
        self._deadlines = Deadlines()
        self._posted: deque[Callable[[], object]] = deque()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._ready = select.epoll()
        self._ready.register(self._bell, select.EPOLLIN)

    def post(self, action: Callable[[], object]) -> None:
        """Have `action` run between calls. This is the only way in for other threads."""
        self._posted.append(action)
        os.eventfd_write(self._bell, 1)

    def interrupt(self) -> None:
        """Make `serve` return now. For a signal handler."""
        self.interrupted, self._end = True, 0.0
        os.eventfd_write(self._bell, 1)

    def close(self) -> None:
        """End every session, and any that comes later. Posted actions still run."""
        self._closed = True
        for fd in list(self.sessions):
            self._drop(fd)

    def adopt(self, session: Session) -> None:
        if self._closed:
            session.wire.close()
            return
        self.idle_time = 0.0
        session.deadlines = self._deadlines
        self.sessions[session.wire.socket.fileno()] = session
        self._ready.register(session.wire.socket, select.EPOLLIN)

    def serve(self, seconds: float) -> None:
        """Answer calls for this long."""
        self.idle_time += 0 if self.sessions else seconds
        self._end = (now := time.monotonic()) + seconds
        while now < self._end:
            for fd, _ in self._ready.poll(max(min(self._end, self._deadlines.soonest) - now, 0)):
                if fd == self._bell:
                    self._run_posted()
                else:
                    self._answer(fd)
            self._deadlines.expire(now := time.monotonic())
        for fd in [fd for fd, session in self.sessions.items() if session.ended or session.cut_short(seconds)]:
            self._drop(fd)

    def _run_posted(self) -> None:
        os.eventfd_read(self._bell)
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    def _answer(self, fd: int) -> None:
        session = self.sessions[fd]
        try:
            session.answer_calls()
            if not session.ended:
                return
        except (OSError, msgspec.DecodeError, RecursionError) as error:
            log.debug("a connection ended: %s", error)
        except Exception:
            log.exception("dropped a connection after an internal error")
        self._drop(fd)

    def _drop(self, fd: int) -> None:
        session = self.sessions.pop(fd)
        self._ready.unregister(fd)
        session.end(orderly=False)
        session.wire.close()
