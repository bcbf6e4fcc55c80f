"""Calls to other hosts. Each runs on a thread, and has a channel to itself, which is then kept for the next call."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.managers import RemoteError
from typing import Any, NamedTuple, TypeVar

import msgspec

from kvferry.core.fleet.lending import LEASE
from kvferry.core.fleet.ports import ReadResult
from kvferry.core.index.pages import Pages
from kvferry.core.timers import Action
from kvferry.errors import Refused, TimedOut, Unavailable
from kvferry.manager.address import parse_peer_address
from kvferry.manager.deadline import Deadline
from kvferry.manager.replies import CARRIED_ERRORS
from kvferry.protocol.fleet import (
    AskStage,
    Claim,
    Claimed,
    Count,
    CountEach,
    End,
    Offer,
    PeerCall,
    Ping,
    Read,
    ReadPayload,
    Renew,
)
from kvferry.tiers.peers.channel import Channel
from kvferry.tiers.peers.payloads import PAYLOAD_TIMEOUT, Payloads
from kvferry.tiers.peers.threads import Post, Threads
from kvferry.tiers.peers.transport import StreamTransport

T = TypeVar("T")

IDLE_TIMEOUT = 15.0  # A channel that has not been used for this long is closed.
_MAX_IDLE = 256
_CALL_TIMEOUT = 2.0
_READ_TIMEOUT = LEASE + 1.0  # It is below the core's deadline for a read, which would make the whole tier unavailable.
_REPLIES: dict[type, Any] = {
    Ping: None,
    Count: int,
    CountEach: bytes,
    Claim: Claimed,
    Renew: str,
    End: str,
    AskStage: str,
}


class _Idle(NamedTuple):
    address: str
    channel: Channel
    since: float


class PeerNetwork:
    def __init__(self, key: bytes, transport: StreamTransport, payloads: Payloads, post: Post) -> None:
        self._key, self._transport, self._payloads, self._post = key, transport, payloads, post
        self._callers, self._readers = Threads(128, "peer-calls", post), Threads(128, "peer-reads", post)
        self._idle: deque[_Idle] = deque()  # The oldest is first.
        self._busy: set[Channel] = set()
        self._lock = threading.Lock()

    def call(self, address: str, call: PeerCall, then: Callable[[Any], object]) -> None:
        if isinstance(call, ReadPayload):
            exchange = partial(self._exchange, address, call, PAYLOAD_TIMEOUT, self._payloads.receive)
        else:
            receive = partial(Channel.receive_reply, returns=_REPLIES[type(call)])
            exchange = partial(self._exchange, address, call, _CALL_TIMEOUT, receive)
        self._callers.run(exchange, then)

    def read(
        self, address: str, call: Read, pages: Pages, then: Callable[[ReadResult | Exception], object], gave_up: Action
    ) -> None:
        def receive(channel: Channel) -> ReadResult:
            offer = channel.receive_reply(Offer)
            if not 0 <= offer.count <= len(pages):
                raise ConnectionError("it offered more pages than were asked for")
            return self._transport.receive(channel, address, call, offer, pages, partial(self._post, gave_up))

        request = self._transport.prepare(address, call)
        self._readers.run(partial(self._exchange, address, request, _READ_TIMEOUT, receive), then)

    def drop_payload(self, handle: bytes) -> None:
        self._payloads.drop(handle)

    def close_idle_channels(self, timeout: float = IDLE_TIMEOUT) -> None:
        with self._lock:
            while self._idle and (len(self._idle) > _MAX_IDLE or self._idle[0].since <= time.monotonic() - timeout):
                self._idle.popleft().channel.close()

    def close(self) -> None:
        """When this returns, nothing more is written to the pool."""
        self._callers.close(wait=False)
        self._readers.close(wait=False)
        with self._lock:
            for channel in self._busy:
                channel.hang_up()
        self._transport.close()
        self._readers.close(wait=True)
        self.close_idle_channels(0)

    def _exchange(self, address: str, call: PeerCall, timeout: float, receive: Callable[[Channel], T]) -> T:
        deadline = Deadline(timeout)
        try:
            channel = self._take_channel(address)
            in_step = False  # Whether the next thing to arrive on the channel will be the reply to its next call.
            try:
                channel.deadline = deadline
                channel.send(call)
                outcome = receive(channel)
                in_step = True
                return outcome
            finally:
                self._give_back(address, channel, keep=in_step)
        except CARRIED_ERRORS:
            raise
        except AuthenticationError:
            raise Refused("its peers.key differs from this host's") from None
        except TimeoutError as error:
            raise TimedOut(f"the host at {address} does not answer: {error}") from None
        except OSError as error:
            raise Unavailable(f"cannot reach the host at {address}: {error.strerror or error}") from None
        except (AssertionError, RemoteError, msgspec.DecodeError):
            raise Refused(f"{address} is not a kvferry peer") from None

    def _take_channel(self, address: str) -> Channel:
        while channel := self._take_idle_channel(address):
            if not channel.wait_for_input(0):  # Any input means that the other side has closed it.
                break
            channel.close()
        if channel is None:
            channel = Channel.open(parse_peer_address(address), self._key)
        with self._lock:
            self._busy.add(channel)
            if self._readers.closed:
                channel.hang_up()
        return channel

    def _take_idle_channel(self, address: str) -> Channel | None:
        with self._lock:
            idle = next((idle for idle in reversed(self._idle) if idle.address == address), None)
            if idle:
                self._idle.remove(idle)
        return idle.channel if idle else None

    def _give_back(self, address: str, channel: Channel, *, keep: bool) -> None:
        with self._lock:
            self._busy.remove(channel)
            if keep and not self._readers.closed:
                self._idle.append(_Idle(address, channel, time.monotonic()))
            else:
                channel.close()
