import os
import pickle
import shutil
from contextlib import suppress
from multiprocessing.connection import Client, Listener
from pathlib import Path

import msgspec
import psutil
import pytest
import torch

import kvferry
from kvferry import BufferHandle, BufferOwner, borrow_buffer, read_buffer
from kvferry.manager.child import Child
from support import WAIT, eventually


@pytest.fixture
def owner(stack):
    return stack.enter_context(BufferOwner("1MiB", 4))


def child(stack, role, message=None):
    process = Child(role, f"members:{role}")
    stack.callback(process.stop, 0)
    process.send(message)
    return process


@pytest.mark.parametrize("size", [0, 1, 4032, 4033, 500_000])
def test_another_process_reads_exactly_the_bytes_and_the_owner_wakes(owner, stack, size):
    payload = os.urandom(size)
    handle = owner.write(payload)
    assert not owner.wait(handle, timeout=0)
    reader = child(stack, "borrow", handle)
    assert reader.receive(bytes, WAIT) == payload
    assert owner.held_count == 1
    reader.send(None)
    assert owner.wait(handle, WAIT)
    assert owner.held_count == 0


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(24.0).view(2, 3, 4).bfloat16().transpose(0, 2),
        torch.arange(9)[::2],
        torch.tensor(True),
        torch.ones(0, 3),
    ],
    ids=["transposed", "strided", "scalar", "empty"],
)
def test_tensors_keep_their_dtype_and_shape(owner, tensor):
    with borrow_buffer(pickle.loads(pickle.dumps(owner.write(tensor)))) as view:
        for found in view, read_buffer(owner.write(tensor)):
            assert found.dtype == tensor.dtype
            assert torch.equal(found, tensor)


def test_memory_is_reused_but_never_under_a_view_or_a_copy(owner):
    copy = read_buffer(owner.write(torch.full((1000,), 1)))
    held = owner.held_bytes
    with borrow_buffer(owner.write(torch.full((1000,), 2))) as kept:
        assert owner.held_bytes == held
    with borrow_buffer(owner.write(bytes(8000))) as view:
        pass
    owner.write(torch.full((1000,), 3))
    assert (copy.unique().tolist(), kept.unique().tolist()) == ([1], [2])
    with pytest.raises(ValueError, match="released"):
        view[0]


def test_a_second_read_is_refused(owner):
    handle = owner.write(b"x")
    with borrow_buffer(handle), pytest.raises(kvferry.AlreadyRead):
        read_buffer(handle)
    with pytest.raises(kvferry.AlreadyRead, match="already been read"):
        read_buffer(handle)


def test_a_stale_generation_is_refused_though_its_memory_is_in_use_again(owner):
    revoked, expired = owner.write(b"old"), owner.write(b"old", ttl=0.01)
    owner.revoke(revoked)
    assert not owner.wait(expired, WAIT)
    new = owner.write(b"new")
    for handle in revoked, expired, msgspec.structs.replace(new, secret="guess"):
        with pytest.raises(kvferry.StaleHandle, match="is stale"):
            read_buffer(handle)
    assert read_buffer(new) == b"new"


@pytest.mark.parametrize("offset", [0, 8, 16], ids=["magic", "generation", "length"])
def test_a_damaged_header_is_refused(owner, offset):
    handle = owner.write(b"x")
    owner._buffers[handle.generation].segment.memory[offset] ^= 0x40
    with pytest.raises(kvferry.DamagedBuffer, match="header is damaged"):
        read_buffer(handle)
    assert not owner.wait(handle, WAIT)


def test_the_limits_hold_while_no_reader_comes(owner):
    with pytest.raises(kvferry.Overloaded, match="would pass max_bytes"):
        owner.write(bytes(1 << 20))
    read_buffer(owner.write(bytes(900_000)))
    handles = [owner.write(bytes(200_000)) for _ in range(4)]
    with pytest.raises(kvferry.Overloaded, match="max_count is 4"):
        owner.write(b"")
    read_buffer(handles[0])
    with pytest.raises(kvferry.Overloaded, match="would pass max_bytes"):
        owner.write(bytes(500_000))
    assert owner.held_bytes <= 1 << 20


def test_a_killed_readers_buffer_comes_back(owner, stack):
    handle = owner.write(bytes(500_000))
    reader = child(stack, "borrow", handle)
    reader.receive(bytes, WAIT)
    reader.process.kill()
    assert not owner.wait(handle, WAIT)
    assert owner.held_bytes == 0


def test_a_killed_producer_leaves_no_memory_and_no_charge(coordinator, stack):
    producer = child(stack, "produce", coordinator.address)
    handle = producer.receive(BufferHandle, WAIT)
    assert coordinator.status().ledger.owners[f"buffers of pid {producer.process.pid}"] == {"memory": 2 << 20}
    mappings = Path(f"/proc/{producer.process.pid}/maps").read_text().splitlines()
    assert [line.endswith("(deleted)") for line in mappings if "/dev/shm/" in line] == [True]  # it has no name to leak
    producer.stop(0)
    with pytest.raises(kvferry.StaleHandle, match="has gone"):
        read_buffer(handle)
    eventually(lambda: list(coordinator.status().ledger.owners) == ["host pool"])


def test_a_limit_that_the_ledger_cannot_cover_is_refused(coordinator):
    with pytest.raises(kvferry.Overloaded, match="the ledger has"):
        BufferOwner("900TiB", coordinator=coordinator.address)


def test_a_burst_of_payloads_leaves_few_descriptors_behind(stack):
    owner, process = stack.enter_context(BufferOwner("16MiB", 1000)), psutil.Process()
    before = process.num_fds()
    for handle in [owner.write(b"x") for _ in range(200)]:
        owner.revoke(handle)
    assert process.num_fds() - before <= 64


def test_an_owner_whose_backlog_is_full_gives_a_timeout_and_not_a_hang(stack, folder):
    address = str(folder / "stalled.buf")
    stack.enter_context(Listener(address, backlog=0))
    stack.enter_context(Client(address))
    with pytest.raises(kvferry.TimedOut, match="did not answer"):
        read_buffer(BufferHandle(address, "secret", 1, 1), timeout=0.1)


def test_a_payload_that_threads_copy_arrives_whole(stack):
    owner, payload = stack.enter_context(BufferOwner()), os.urandom((17 << 20) + 1)
    assert read_buffer(owner.write(payload)) == payload
    assert (
        read_buffer(owner.write(torch.frombuffer(bytearray(payload), dtype=torch.uint8))).numpy().tobytes() == payload
    )


def test_a_deleted_socket_is_made_again_for_earlier_handles_and_for_new_ones(owner):
    earlier = owner.write(b"earlier")
    sockets = Path(earlier.address).parent
    shutil.rmtree(sockets)

    def read_earlier():
        with suppress(kvferry.StaleHandle):
            return read_buffer(earlier)

    assert eventually(read_earlier) == b"earlier"
    shutil.rmtree(sockets)
    assert read_buffer(owner.write(b"later")) == b"later"


def test_an_owner_whose_socket_was_deleted_closes_and_leaves_no_thread(owner, folder):
    shutil.rmtree(next(folder.iterdir()))
    owner.close()
    eventually(lambda: not any(thread.is_alive() for thread in owner._threads))
    assert not list(folder.iterdir())
