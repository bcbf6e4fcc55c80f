"""A rank's hold on the host pool. It lasts from one coordinator to the next, so nothing is mapped or pinned again."""

import os
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import NamedTuple

from kvferry.device.copy_engine import CopyEngine
from kvferry.device.host_pool import PoolMapping
from kvferry.device.layout import Layout
from kvferry.device.pool_file import PoolFile
from kvferry.device.shared import SharedResources
from kvferry.device.shared_pool import SharedPool
from kvferry.errors import NoCoordinator, Refused, TimedOut
from kvferry.manager.address import SocketPath
from kvferry.manager.link import open_wire


class _Shape(NamedTuple):
    """What a mapping is good for. A successor may resize the pool at any moment, so read it once, before mapping."""

    pid: int  # A forked child inherits no mapping.
    pool_id: int
    resizes: int
    size: int


# The workers of one process share a mapping of each pool, because its page tables are large and slow to fill.
_mappings: SharedResources[PoolMapping] = SharedResources()


def _map(pool: SharedPool, size: int, stack: ExitStack) -> PoolMapping:
    own = stack.enter_context(closing(pool.duplicate()))
    mapping = stack.enter_context(closing(PoolMapping(own.pool_fd, size, lambda: own.reserved)))
    mapping.populate()
    return mapping


class PoolAttachment:
    """For one thread at a time."""

    pool: SharedPool
    copy_engine: CopyEngine

    def __init__(self, layout: Layout, shard_offset: int) -> None:
        self._layout, self._shard_offset = layout, shard_offset
        self._shape: _Shape | None = None
        self._stack = ExitStack()

    def attach(self, pool: SharedPool, socket: SocketPath) -> None:
        """Use the pool that the coordinator at `socket` has passed. This takes it over."""
        shape = _Shape(os.getpid(), pool.id, pool.resizes, pool.size)
        if self._shape == shape:
            pool.close()
        else:
            # A pool that has shrunk and grown has other memory, in places, than a device may have pinned.
            with ExitStack() as stack:
                stack.callback(pool.close)
                self.close()
                self._socket, self._pool_file, self.pool = socket, PoolFile(socket), pool
                stack.callback(self._pool_file.let_go)
                mapping = stack.enter_context(_mappings.use(shape, partial(_map, pool, shape.size)))
                engine = CopyEngine(self._layout, mapping, self._shard_offset, lambda *_: None)
                self.copy_engine = stack.enter_context(closing(engine))
                self._shape, self._stack = shape, stack.pop_all()
        self._pool_file.hold(self.pool.id)

    def offer(self, key: str | None) -> None:
        """Pass the pool to a coordinator that is starting. Let go of it if none could adopt it, to free its memory."""
        if self._shape is None:
            return
        if not self._pool_file.hold(self.pool.id):
            self.close()
            return
        try:
            with suppress(NoCoordinator, TimedOut, OSError), closing(open_wire(self._socket, key, "pool", 0)) as wire:
                self.pool.send(wire)
        except Refused:  # A coordinator is there, and has done without this pool, or has it already.
            self.close()

    def close(self) -> None:
        self._shape = None
        self._stack.close()
