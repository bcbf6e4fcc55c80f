"""The transport for RDMA: the reader's NIXL agent fetches the pages from the holder's pool.

The call, the addresses and the checksums still travel over the authenticated channel. NIXL cannot stop a transfer from
a holder that has stalled, and its bytes land whenever that holder goes on. So the reader gives up in two steps: the
load ends at once, and its pages stay in quarantine until NIXL reports that the transfer has ended.
"""

import ctypes
import os
import secrets
import threading
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy
from msgspec.structs import replace

from kvferry.core.fleet.lending import LEASE
from kvferry.core.fleet.ports import ReadResult
from kvferry.core.index.pages import Pages
from kvferry.errors import ConfigError, missing_extra
from kvferry.manager.deadline import Deadline
from kvferry.protocol.fleet import Offer, Read
from kvferry.protocol.keys import split
from kvferry.tiers.peers.channel import SILENCE_LIMIT, Channel
from kvferry.tiers.peers.transport import StreamTransport, compare

_POLL_INTERVAL = 0.0002
_LATE_POLL_INTERVAL = 0.05
_KEEP_ALIVE_INTERVAL = 0.2


class NixlTransport(StreamTransport):
    """A host that has it still streams to, and from, the hosts that do not."""

    name = "nixl"

    def __init__(self, pool: memoryview, pool_fd: int) -> None:
        super().__init__(pool, pool_fd)
        os.environ.setdefault("NIXL_TELEMETRY_ENABLE", "n")
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")  # Its plug-in for object stores would ask for it.
        try:
            from nixl_cu12._api import nixl_agent, nixl_agent_config
        except ImportError:
            raise missing_extra('peers.transport = "nixl"', "NIXL", "nixl") from None
        self._name = f"kvferry-{secrets.token_hex(8)}"  # A restarted host is a new agent.
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(pool))
        try:
            config = nixl_agent_config(enable_prog_thread=True, enable_listen_thread=False, backends=["UCX"])
            self._agent: Any = nixl_agent(self._name, config)
            self._agent.register_memory([(self._base, len(pool), 0, "")], "DRAM")
            self._metadata = self._agent.get_agent_metadata()
        except Exception as error:
            raise ConfigError(f'NIXL cannot start: {error}; mend that, or set peers.transport to "tcp"') from None
        self._remote_agents: dict[str, str] = {}  # By address.
        self._lock = threading.Lock()  # An agent is not safe for several threads.
        self._closed = False

    def prepare(self, address: str, call: Read) -> Read:
        return replace(call, known_agent=self._remote_agents.get(address, ""))

    def send(self, channel: Channel, call: Read, pages: Pages) -> None:
        if call.known_agent is None or not pages:
            super().send(channel, call, pages)
            return
        checksums = array("Q", self._checksums(call, split(call.keys), self._views(call.namespace.page_size, pages)))
        addresses = array("Q", [self._base + page for page in pages])
        metadata = b"" if call.known_agent == self._name else self._metadata
        channel.send_reply(Offer(len(pages), self._name, metadata, addresses.tobytes(), checksums.tobytes()))
        while not channel.wait_for_input(_KEEP_ALIVE_INTERVAL):
            channel.send_keep_alive()  # The reader cannot see a transfer's progress, but it can see these.
        channel.receive(1)
        channel.send(None)

    def receive(
        self, channel: Channel, address: str, call: Read, offer: Offer, pages: Pages, gave_up: Callable[[], object]
    ) -> ReadResult:
        if not offer.agent:
            return super().receive(channel, address, call, offer, pages, gave_up)
        if not offer.count or {len(offer.addresses), len(offer.checksums)} != {8 * offer.count}:
            raise ConnectionError("its offer makes no sense")
        size, pages = call.namespace.page_size, pages[: offer.count]
        transfer = self._start(address, offer, size, pages)
        try:
            state = self._await(transfer, channel)
        except OSError:
            gave_up()
            while self._state(transfer) == "PROC" and not self._closed:
                time.sleep(_LATE_POLL_INTERVAL)
            raise
        finally:
            with self._lock, suppress(Exception):
                self._agent.release_xfer_handle(transfer)
        if state != "DONE":
            self._forget(address)
            raise ConnectionError("the NIXL transfer failed")
        channel.send(None)
        channel.receive(1)  # Any keep-alives come before this.
        found = array("Q", self._checksums(call, split(call.keys), self._views(size, pages)))
        return compare(found, offer.checksums)._replace(transport=self.name)

    def close(self) -> None:
        """Destroying the agent is the only way to stop a late transfer."""
        self._closed = True
        with self._lock:
            self._agent = None

    def _start(self, address: str, offer: Offer, size: int, pages: Pages) -> Any:
        local, remote = numpy.zeros((2, len(pages), 3), numpy.uint64)
        local[:, 0] = numpy.array(pages, numpy.uint64) + numpy.uint64(self._base)
        remote[:, 0] = numpy.frombuffer(offer.addresses, numpy.uint64)
        local[:, 1] = remote[:, 1] = size
        if self._remote_agents.get(address, offer.agent) != offer.agent:
            self._forget(address)
        try:
            with self._lock:
                agent = self._agent
                if address not in self._remote_agents:
                    agent.add_remote_agent(offer.metadata)
                    self._remote_agents[address] = offer.agent
                descriptors = agent.get_xfer_descs(local, "DRAM"), agent.get_xfer_descs(remote, "DRAM")
                transfer = agent.initialize_xfer("READ", *descriptors, offer.agent)
                agent.transfer(transfer)
        except Exception as error:
            self._forget(address)
            raise ConnectionError(f"NIXL cannot read from it: {error}") from None
        return transfer

    def _await(self, transfer: Any, channel: Channel) -> str:
        deadline, silence = Deadline(LEASE), Deadline(SILENCE_LIMIT)
        while (state := self._state(transfer)) == "PROC":
            if channel.wait_for_input(0):
                channel.receive_keep_alive()
                silence = Deadline(SILENCE_LIMIT)
            if not (deadline.remaining and silence.remaining):
                raise TimeoutError("a NIXL transfer did not end in time")
            time.sleep(_POLL_INTERVAL)
        return state

    def _state(self, transfer: Any) -> str:
        with self._lock:
            try:
                state: str = self._agent.check_xfer_state(transfer)
            except Exception:  # NIXL raises for a holder that has died.
                return "ERR"
        return state

    def _forget(self, address: str) -> None:
        """The next read from that address gets its agent's metadata anew."""
        with self._lock, suppress(Exception):
            self._agent.remove_remote_agent(self._remote_agents.pop(address))
