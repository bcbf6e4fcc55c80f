"""`Worker`: one tensor-parallel rank of a replica."""

import atexit
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

import torch

from kvferry.client.joining import keep_trying, link_on_host
from kvferry.device.copy_engine import CopyEngine
from kvferry.device.host_pool import PoolMapping
from kvferry.device.layout import Layout
from kvferry.device.numa import confined
from kvferry.errors import TimedOut, Unavailable
from kvferry.logs import Tagged
from kvferry.manager.link import PATIENCE
from kvferry.protocol.messages import ID_SIZE, Cancel, Drain, Move, Order
from kvferry.protocol.ranks import check_group
from kvferry.protocol.replica import Replica

_FETCHED = tuple[int, list[Order]]
_IDLE_FETCH = 30.0
_CATCH_UP = 1.0  # how long `drain` lets transfers that are on their way arrive, before it refuses them

_mappings: list[tuple[tuple[int, int], PoolMapping]] = []  # once for each worker that uses one
_mapping = threading.Lock()


@contextmanager
def _shared_mapping(fd: int) -> Iterator[PoolMapping]:
    """The workers of one process share a mapping of each pool: its page tables are slow to fill, and large."""
    name = os.getpid(), os.fstat(fd).st_ino  # a forked child inherits this list, but no mapping
    with _mapping:
        pool = dict(_mappings).get(name) or PoolMapping(fd)
        _mappings.append((name, pool))
    try:
        yield pool
    finally:
        with _mapping:
            _mappings.remove((name, pool))
            if (name, pool) not in _mappings:
                pool.close()


class _Fence:
    """Moves that were submitted before `moment` are refused. It outlives a connection, as a late move can."""

    def __init__(self) -> None:
        self.moment = 0.0
        self.changed = threading.Condition()


class _Shift:
    """A rank's service to one coordinator, from joining it to losing it."""

    def __init__(self, replica: Replica, rank: int, layout: Layout, fence: _Fence, timeout: float) -> None:
        self._replica, self._rank, self._fence = replica, rank, fence
        # Closed in reverse: the coordinator takes the end of the link as proof that the copies have stopped.
        with ExitStack() as stack:
            self._link = stack.enter_context(closing(link_on_host(replica, "worker", timeout)))
            pool = self._map_pool(stack)
            offset = replica.terms.shard_offset(layout.geometry, rank)
            self.ferry = stack.enter_context(closing(CopyEngine(layout, pool, offset, self._report)))
            self.ferry.log = Tagged(__name__, replica, rank)
            name = replica.engine, replica.dp_rank
            staging = self.ferry.staging_size
            self._last_task: int = self._link.call("join", name, replica.terms, rank, layout.geometry, staging)
            self._stack = stack.pop_all()
        self._ended = False
        self._ending = threading.Lock()

    def serve(self) -> None:
        """Carry out orders until the coordinator is lost, or `close` is called."""
        done: list[int] = []
        while not self._ended:
            first, orders = self._link.call(
                "fetch", done, (), _IDLE_FETCH, returns=_FETCHED, patience=_IDLE_FETCH + PATIENCE
            )
            done = []
            with self._fence.changed:
                for task, order in enumerate(() if self._ended else orders, first):
                    self._last_task = task
                    if isinstance(order, Move):
                        self._move(task, order)
                        continue
                    done.append(task)
                    if isinstance(order, Cancel):
                        self.ferry.cancel(order.task)
                    else:
                        threading.Thread(target=self._meet, args=(order,), name="kvferry-drain", daemon=True).start()
                self._fence.changed.notify_all()

    def catch_up(self, deadline: float) -> None:
        """Try to take up every transfer that the replica's clients have sent so far."""
        with suppress(Unavailable):
            while (left := deadline - time.monotonic()) > 0:
                if (last := self._link.call("last_task", patience=left)) is not None:
                    with self._fence.changed:
                        self._fence.changed.wait_for(lambda: self._last_task >= last or self._ended, left)
                    return

    def close(self) -> None:
        with self._fence.changed:
            self._ended = True
        with self._ending:
            self._stack.close()

    def _map_pool(self, stack: ExitStack) -> PoolMapping:
        self._link.send(0, "pool")
        try:
            fd = self._link.wire.receive_descriptor(PATIENCE)
        except OSError as error:
            raise Unavailable(f"the coordinator at {self._link.address} did not pass its pool: {error}") from None
        try:
            return stack.enter_context(_shared_mapping(fd))
        finally:
            os.close(fd)

    def _move(self, task: int, move: Move) -> None:
        if move.submitted < self._fence.moment:
            self._report(task, False)
            return
        share = slice(None)
        if move.to_host and self._replica.replicated:  # every rank has the same bytes, so each stores a part
            count, ranks = len(move.blocks) // ID_SIZE, self._replica.tp_size
            share = slice(count * self._rank // ranks * ID_SIZE, count * (self._rank + 1) // ranks * ID_SIZE)
        self.ferry.submit(task, move.blocks[share], move.pages[share], move.to_host)

    def _report(self, task: int, succeeded: bool) -> None:
        with suppress(Unavailable):  # `serve` notices too
            self._link.send(0, "ack", *(([task], ()) if succeeded else ((), [task])))

    def _meet(self, drain: Drain) -> None:
        with suppress(Unavailable):  # the operator reports it
            if self.ferry.drain(drain.timeout):
                self._link.call("barrier", drain.barrier, 1, drain.timeout, wait=drain.timeout)


class Worker:
    """Moves one rank's blocks, in the background, in the process that owns the tensors.

    `kv_caches` has one tensor for each layer, of any dtype and strides, with blocks along `block_dim`. Entering waits
    up to `timeout` for the coordinator and joins the replica. If the coordinator is lost later, the worker rejoins by
    itself.
    """

    def __init__(
        self,
        replica: Replica,
        tp_rank: int,
        kv_caches: Sequence[torch.Tensor],
        block_dim: int = 0,
        *,
        timeout: float = 120.0,
    ) -> None:
        check_group(replica.dp_rank, replica.tp_size, tp_rank)
        self.replica = replica
        self.tp_rank = tp_rank
        self._block_dim = block_dim
        self._timeout = timeout
        self._layout: Layout | None = Layout(kv_caches, block_dim)
        self._fence = _Fence()
        self._closing = threading.Event()
        self._shift: _Shift | None = None
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def start(self) -> None:
        if self._thread:
            return
        if self._layout is None:
            raise RuntimeError("the worker has released its tensors; attach new ones")
        join = partial(_Shift, self.replica, self.tp_rank, self._layout, self._fence)
        self._shift = join(self._timeout)
        self._closing.clear()
        self._thread = threading.Thread(target=self._serve, args=(join,), name="kvferry-worker", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # no copy may outlive the tensors

    def drain(self, timeout: float = 60.0) -> None:
        """The fence before blocks are reused: once this returns, no transfer submitted before it touches this rank.

        It needs no coordinator. Raises `TimedOut` if the device does not finish its copies.
        """
        moment = time.monotonic()
        if self._shift:
            self._shift.catch_up(moment + min(_CATCH_UP, timeout))
        with self._fence.changed:
            self._fence.moment = max(self._fence.moment, moment)
            shift = self._shift
        if shift and not shift.ferry.drain(max(moment + timeout - time.monotonic(), 0)):
            raise TimedOut(f"rank {self.tp_rank} of replica {self.replica.dp_rank} did not drain in {timeout:g} s")

    def close(self) -> None:
        """Stop the copies and leave the replica. No tensor is touched after this returns."""
        thread, self._thread = self._thread, None
        if thread is None or os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        with self._fence.changed:
            self._closing.set()
            shift = self._shift
        if shift:
            shift.close()
        thread.join()
        self._shift = None
        self._fence.moment = time.monotonic()

    def release(self) -> None:
        """Close, and let go of the tensors so that their memory can be freed. What was stored stays cached."""
        self.close()
        if self._layout:
            self._layout.tensors.clear()  # now, and not when the collector reaches what refers to the layout
        self._layout = None

    def attach(self, kv_caches: Sequence[torch.Tensor], block_dim: int | None = None) -> None:
        """Serve new tensors. If their geometry is new, every rank must `release` first."""
        self._block_dim = self._block_dim if block_dim is None else block_dim
        layout = Layout(kv_caches, self._block_dim)
        self.release()
        self._layout = layout
        self.start()

    def __enter__(self) -> "Worker":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self, join: "partial[_Shift]") -> None:
        shift, log = self._shift, Tagged(__name__, self.replica, self.tp_rank)
        while shift:
            with closing(shift), confined(shift.ferry.cpus):
                try:
                    if not self._closing.is_set():
                        shift.serve()
                except Unavailable as error:
                    if not self._closing.is_set():
                        log.warning("will rejoin: %s", error)
            shift = keep_trying(partial(join, 0), self._closing, log)
            with self._fence.changed:
                self._shift = shift
