"""Serves other hosts. Each connection that has proved the fleet's key gets a thread, which puts its calls to the core.

Nothing else is hosted at this address, so a peer can make only the calls that `Fleet.answer` takes.
"""

import errno
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

import msgspec

from kvferry.core.fleet.fleet import Fleet
from kvferry.core.fleet.lending import LEASE, Lease
from kvferry.core.requests import Request
from kvferry.errors import AddressInUse, BadRequest, ConfigError
from kvferry.manager.address import HostPort
from kvferry.manager.deadline import Deadline
from kvferry.manager.replies import CARRIED_ERRORS
from kvferry.manager.stdlib import MsgspecManager
from kvferry.protocol.fleet import FLEET_VERSION, MAX_COUNT_KEYS, PeerCall, Read, ReadPayload
from kvferry.protocol.keys import KEY_SIZE
from kvferry.tiers.base import TierContext
from kvferry.tiers.peers.channel import SILENCE_LIMIT, Channel
from kvferry.tiers.peers.network import IDLE_TIMEOUT
from kvferry.tiers.peers.payloads import PAYLOAD_TIMEOUT, Payloads
from kvferry.tiers.peers.transport import StreamTransport

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048
# At one time. Each has a thread and needs no key, and thousands of threads that end together starve the event loop.
MAX_GREETINGS = 64
LARGEST_REQUEST = MAX_COUNT_KEYS * KEY_SIZE + (16 << 10)
_REQUEST_TIMEOUT = 1.0  # From a request's first byte to its last.
_KEEP_ALIVE_INTERVAL = 0.1
_KEEP_ALIVE_TIME = 2.0  # The core has answered a read by then, unless it is stuck.
_decode_call = msgspec.msgpack.Decoder(PeerCall).decode


class PeerServer:
    def __init__(
        self,
        address: HostPort,
        key: bytes,
        fleet: Fleet,
        transport: StreamTransport,
        payloads: Payloads,
        context: TierContext,
    ) -> None:
        self._fleet, self._transport, self._payloads, self._post = fleet, transport, payloads, context.post
        self._counters = context.counters
        self._channels: dict[Channel, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closed = False
        try:
            self._server = MsgspecManager(address, key).get_server()
        except (OSError, TypeError, UnicodeError) as error:
            kind = AddressInUse if getattr(error, "errno", None) == errno.EADDRINUSE else ConfigError
            raise kind(f"cannot listen on peers.address, {address}: {error}") from None
        self._server.opener, self._server.on_wrong_key = self._admit, self._count_refusal
        self._server.max_greetings, self._server.waits_when_full = MAX_GREETINGS, True
        self._server.greeting_timeout = SILENCE_LIMIT
        threading.Thread(target=self._server.serve_forever, name="kvferry-peers", daemon=True).start()

    def close(self) -> None:
        """When this returns, the address is free, and no thread is reading the pool."""
        self._server.close()
        with self._lock:
            self._closed = True
            threads = list(self._channels.values())
            for channel in self._channels:
                channel.hang_up()
        for thread in threads:
            thread.join()

    def _admit(self, version: object) -> tuple[object, Callable[[socket.socket], object] | None]:
        if version != FLEET_VERSION:
            refusal = f"speaks version {FLEET_VERSION} of the fleet's protocol; give all hosts compatible releases"
        elif len(self._channels) >= MAX_CONNECTIONS:
            refusal = f"has its limit of {MAX_CONNECTIONS} connections from peers"
        else:
            return None, self._take_over
        self._count_refusal()
        return refusal, None

    def _count_refusal(self) -> None:
        self._post(partial(self._counters.update, ["refused_peers"]))

    def _take_over(self, connected: socket.socket) -> None:
        channel = Channel(connected)
        thread = threading.Thread(target=self._serve, args=(channel,), name="kvferry-peer", daemon=True)
        with self._lock:
            with suppress(RuntimeError):
                if not self._closed:
                    thread.start()
                    self._channels[channel] = thread
            if channel not in self._channels:
                channel.close()

    def _serve(self, channel: Channel) -> None:
        try:
            while channel.wait_for_input(2 * IDLE_TIMEOUT):
                channel.deadline = Deadline(_REQUEST_TIMEOUT)
                self._handle(channel, channel.receive(LARGEST_REQUEST))
        except ConnectionResetError:
            pass
        except OSError as error:
            log.debug("ending a peer's connection: %s", error)
            self._count_refusal()
        finally:
            with self._lock:
                del self._channels[channel]
                channel.close()

    def _handle(self, channel: Channel, frame: bytearray) -> None:
        try:
            call: PeerCall = _decode_call(frame)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            channel.send_reply(BadRequest(f"a peer cannot make that call: {error}"))
            return
        outcome = self._ask_core(channel, call)
        channel.deadline = Deadline(PAYLOAD_TIMEOUT if isinstance(call, ReadPayload) else LEASE)
        if isinstance(outcome, Lease):
            sent = False
            try:
                self._transport.send(channel, outcome.call, outcome.pages)
                sent = True
            finally:
                self._post(partial(self._fleet.lender.release, outcome, sent=sent))
        elif isinstance(call, ReadPayload) and isinstance(outcome, bytes):
            self._payloads.send(channel, outcome)
        else:
            channel.send_reply(outcome)

    def _ask_core(self, channel: Channel, call: PeerCall) -> object:
        """It waits even if the caller has gone, because the answer may be a lease, which must be released."""
        answers: SimpleQueue[object] = SimpleQueue()
        request = Request(lambda error, value: answers.put(error or value))

        def ask() -> None:
            try:
                self._fleet.answer(request, call, partial(self._hang_up, channel))
            except CARRIED_ERRORS as error:
                request.fail(error)

        self._post(ask)
        channel.deadline = Deadline(_KEEP_ALIVE_TIME)
        while not self._closed:
            try:
                return answers.get(timeout=_KEEP_ALIVE_INTERVAL)
            except Empty:
                with suppress(OSError):
                    if isinstance(call, Read):
                        channel.send_keep_alive()
        raise ConnectionResetError("this coordinator is stopping")

    def _hang_up(self, channel: Channel) -> None:
        with self._lock:  # Its descriptor's number must not have been reused.
            if channel in self._channels:
                channel.hang_up()
