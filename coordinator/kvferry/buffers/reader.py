"""The consumer's side of a shared buffer: copies or borrows the payload, then acknowledges it."""

import io
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import numpy

from kvferry.buffers.segment import (
    ACKNOWLEDGED,
    HEADER,
    MAGIC,
    STILL_MAPPED,
    BufferHandle,
    Segment,
    connect,
    fill,
)
from kvferry.errors import AlreadyRead, DamagedBuffer, StaleHandle, TimedOut

_TIMEOUT = 10.0


def read_buffer(handle: BufferHandle, timeout: float = _TIMEOUT) -> Any:
    """A copy of the payload, as `bytes` or a tensor. The buffer is acknowledged."""
    with mapped(handle, timeout) as view:
        return copy_of(view, handle)


@contextmanager
def borrow_buffer(handle: BufferHandle, timeout: float = _TIMEOUT) -> Iterator[Any]:
    """The payload in place, as a `memoryview` or a tensor. The buffer is acknowledged when the block ends.

    A tensor that outlives the block stays valid: the owner does not reuse that memory.
    """
    with mapped(handle, timeout) as view:
        yield view if handle.dtype is None else _as_tensor(numpy.frombuffer(view, numpy.uint8), handle)


def copy_of(view: Any, handle: BufferHandle) -> Any:
    if handle.dtype is not None:
        return _as_tensor(numpy.frombuffer(view, numpy.uint8).copy(), handle)
    copy = io.BytesIO(bytes(len(view)))  # BytesIO lets several threads fill a `bytes` with no second copy.
    with copy.getbuffer() as target:
        fill(target, view)
    return copy.getvalue()


def _as_tensor(data: Any, handle: BufferHandle) -> Any:
    import torch

    dtype = getattr(torch, handle.dtype or "")
    return (
        torch.from_numpy(data).view(dtype).view(handle.shape) if len(data) else torch.empty(handle.shape, dtype=dtype)
    )


@contextmanager
def mapped(handle: BufferHandle, timeout: float, *, confirm: bool = True) -> Iterator[memoryview]:
    """Map the payload, and acknowledge it when the block ends. With `confirm`, also wait until the owner frees it."""
    try:
        owner = connect(handle.address, timeout)
    except BlockingIOError:
        raise _owner_timed_out(handle, timeout) from None
    except OSError as error:
        raise StaleHandle(f"the owner of buffer {handle.generation} has gone: {error.strerror}") from None
    with owner:
        memory = _request_memory(owner, handle, timeout)
        _check(memory, handle)
        view = memoryview(memory)[HEADER.size : HEADER.size + handle.length]
        try:
            yield view
        finally:
            try:
                view.release()
                memory.close()
                answer = ACKNOWLEDGED
            except BufferError:
                answer = STILL_MAPPED
            with suppress(OSError, EOFError):
                owner.send_bytes(answer)
                owner.poll(timeout if confirm else 0)


def _request_memory(owner: Connection, handle: BufferHandle, timeout: float) -> mmap.mmap:
    def await_owner() -> Connection:
        if not owner.poll(timeout):
            raise _owner_timed_out(handle, timeout)
        return owner

    try:
        owner.send_bytes(msgspec.msgpack.encode((handle.secret.encode(), handle.generation)))
        refusal = await_owner().recv_bytes()
        if not refusal:
            return Segment.receive(await_owner())
    except (ConnectionError, EOFError):
        raise StaleHandle(f"the owner of buffer {handle.generation} has gone") from None
    if refusal == AlreadyRead.__name__.encode():
        raise AlreadyRead(f"buffer {handle.generation} has already been read; a handle is for one reader")
    raise StaleHandle(f"generation {handle.generation} is stale: its buffer has expired, or was revoked")


def _owner_timed_out(handle: BufferHandle, timeout: float) -> TimedOut:
    return TimedOut(f"the owner of buffer {handle.generation} did not answer in {timeout:g} s")


def _check(memory: mmap.mmap, handle: BufferHandle) -> None:
    found, expected = HEADER.unpack_from(memory), (MAGIC, handle.generation, handle.length)
    if found != expected or HEADER.size + handle.length > len(memory):
        memory.close()
        raise DamagedBuffer(f"a buffer's header is damaged: magic, generation and length are {found}, not {expected}")
