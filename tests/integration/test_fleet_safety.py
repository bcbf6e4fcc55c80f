"""What a host does about peers that have another key, ask for too much, read slowly, or send damaged pages."""

import socket
import struct
import threading
from contextlib import ExitStack, closing, suppress
from multiprocessing import AuthenticationError

import psutil
import pytest

import kvferry
from fleets import KEY, Fleet
from kvferry.config import ModelConfig
from kvferry.errors import BadRequest
from kvferry.manager.address import parse_peer_address
from kvferry.manager.deadline import Deadline
from kvferry.protocol.fleet import MAX_READ_KEYS, Count, End, Offer, PeerNamespace, Ping, Read, Signer
from kvferry.tiers.peers.channel import Channel
from kvferry.tiers.peers.directory import HINT_PREFIX
from kvferry.tiers.peers.server import MAX_GREETINGS
from redis_servers import needs_redis
from support import PAGE, WAIT, eventually

pytestmark = needs_redis

LARGE = ModelConfig("large", layers=4, kv_heads=8, head_dim=128, block_tokens=64)  # Its pages have 1 MiB.


@pytest.fixture
def fleet(stack, folder):
    return Fleet(stack, folder)


@pytest.fixture
def connect(stack):
    def connect(host, key=KEY):
        channel = stack.enter_context(closing(Channel.open(parse_peer_address(host.address), key.encode())))
        channel.deadline = Deadline(WAIT)
        return channel

    return connect


def namespace_of(host):
    return PeerNamespace(host.client._namespace(), host.model.shard_size(1), host.model.name, 0)


def call(channel, message, returns=None):
    channel.send(message)
    return channel.receive_reply(returns)


def test_another_key_is_refused_and_status_says_so(fleet, connect):
    holder, stranger = fleet.host(), fleet.host({"peers.key": "the key of another fleet"})
    keys = holder.share(1)
    with pytest.raises(AuthenticationError):
        connect(holder, "the key of another fleet")
    eventually(lambda: holder.counter("refused_peers") == 1)
    assert (stranger.client.lookup(keys), stranger.load(keys)) == (0, 0)
    assert holder.states()[stranger.address] == "another key"
    assert f"nothing is shared with {stranger.address}" in holder.problems()


def test_a_peer_can_read_entries_and_nothing_else(fleet, connect):
    holder = fleet.host()
    keys, namespace = holder.share(1), namespace_of(holder)
    channel = connect(holder)
    assert call(channel, Count(namespace, keys.packed), int) == 40
    for refused in (
        [1, "clear", [None, 30.0]],
        Count(namespace, b"half a key"),
        Read(namespace, keys[0] * (MAX_READ_KEYS + 1)),
        Read(PeerNamespace(b"", 0, "", 0), keys[0]),
        End("some handoff", "in a made-up way"),
    ):
        with pytest.raises(BadRequest):
            call(channel, refused)
    larger_pages = PeerNamespace(namespace.digest, 2 * namespace.page_size, namespace.model, 0)
    assert call(connect(holder), Read(larger_pages, keys.packed), Offer).count == 0
    with pytest.raises(kvferry.Unavailable):
        kvferry.Admin(f"tcp://{holder.address}", key=KEY).clear()
    assert holder.load(keys) == 40


@pytest.mark.parametrize("start_of_request", [struct.pack("!I", 1 << 30), struct.pack("!I", 100) + b"half"])
def test_an_oversized_or_unfinished_request_ends_the_connection(fleet, connect, start_of_request):
    holder = fleet.host()
    channel = connect(holder)
    channel.send_bytes(memoryview(start_of_request))
    assert channel.wait_for_input(WAIT)
    with pytest.raises(ConnectionError):
        channel.receive(100)
    eventually(lambda: holder.counter("refused_peers") == 1)
    assert call(connect(holder), Ping()) is None


def test_connections_that_never_prove_the_key_get_few_threads_and_do_not_disturb_the_others(fleet, connect):
    holder = fleet.host()
    keys, channel, process = holder.share(1), connect(holder), psutil.Process(holder.coordinator.pid)
    address, threads = parse_peer_address(holder.address), process.num_threads()
    with ExitStack() as idle:
        for _ in range(3 * MAX_GREETINGS):
            last = idle.enter_context(socket.create_connection((address.host, address.port), WAIT))
        assert (holder.load(keys), call(channel, Count(namespace_of(holder), keys.packed), int)) == (40, 40)
        assert last.recv(1)  # It has waited for its turn, and now gets the challenge.
        assert process.num_threads() < threads + 2 * MAX_GREETINGS
    eventually(lambda: fleet.host().load(keys) == 40)


def test_silent_readers_pin_only_part_of_the_pool_and_not_for_long(fleet, connect):
    holder = fleet.host({"host.size": "32MiB"}, model=LARGE, blocks=32)
    keys = holder.share(1, 32)
    for start in 0, 8, 16, 24:
        connect(holder).send(Read(namespace_of(holder), keys[start : start + 8].packed))
        eventually(lambda: holder.coordinator.status().pins or holder.counter("refused_peers"))
    assert holder.store(holder.keys(2, 24)) >= 8
    eventually(lambda: holder.counter("refused_peers") + holder.counter("refused_peer_reads") == 4)
    holder.await_rest()
    assert holder.counter("lent_bytes") == 0


def test_a_reader_that_trickles_is_cut_off_when_its_lease_ends(fleet, connect):
    holder = fleet.host({"host.size": "32MiB"}, model=LARGE, blocks=8)
    channel = connect(holder)
    assert call(channel, Read(namespace_of(holder), holder.share(1, 8).packed), Offer).count == 8

    def is_still_lent():
        channel.send_keep_alive()
        channel.receive_bytes(16 << 10)
        return holder.coordinator.status().pins

    with pytest.raises(OSError):  # noqa: PT011
        eventually(lambda: not is_still_lent() and channel.receive_bytes(8 << 20))
    holder.await_rest()
    assert holder.counter("lent_bytes") == 0


def relay(listener, holder, damaged_byte):
    """Pass one connection on to the holder, and flip one of the bytes that come back."""

    def pump(source, target, flip):
        with suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if 0 <= flip < len(data):
                    data[flip] ^= 1
                flip -= len(data)
                target.sendall(data)

    address = parse_peer_address(holder.address)
    with listener.accept()[0] as near, socket.create_connection((address.host, address.port)) as far:
        threading.Thread(target=pump, args=(far, near, damaged_byte), daemon=True).start()
        pump(near, far, -1)


def test_a_page_that_is_damaged_on_the_way_is_a_counted_miss(fleet, stack):
    holder, reader = fleet.host(), fleet.host()
    keys = holder.share(1)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    threading.Thread(target=relay, args=(listener, holder, 5 * PAGE - 1), daemon=True).start()
    detour = Signer(KEY.encode()).sign_address(f"127.0.0.1:{listener.getsockname()[1]}")
    for name in fleet.directory.client.keys(HINT_PREFIX + b"*"):
        fleet.directory.client.set(name, detour)
    assert (reader.load(keys), reader.counter("corrupt_blocks")) == (4, 1)
    reader.await_rest()
