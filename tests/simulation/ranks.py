"""A worker: it fetches tasks, takes its time over the copies, fails some, and stalls, leaves and dies."""

from array import array
from dataclasses import dataclass

import msgspec

from kvferry.core.sessions import WorkerSession
from kvferry.protocol.fence import RankFence
from kvferry.protocol.messages import EPOCH_TIMEOUT, CancelTask, CopyTask, RankTask
from simulation.world import Connection

_decode = msgspec.msgpack.Decoder(RankTask).decode


@dataclass
class _Copy:
    task: CopyTask
    pairs: list  # Of a device block and the offset of this rank's shard in the pool.
    marks: list
    cancelled: bool = False


class Rank:
    def __init__(self, world, engine, rank):
        self._world, self._engine, self._rank = world, engine, rank
        self._shard = engine.geometry.shard_size
        self._offset = engine.spec.shard_offset(engine.geometry, rank)
        self._copies = {}  # By connection and task id.
        self._drains = []  # Each is the set of tasks that it waits for, and what to call then.
        self._stalled_until = 0.0
        self._processes = 0
        self._new_process()

    # Faults

    def stall(self, seconds):
        self._stalled_until = self._connection.down.held_until = self._world.now + seconds

    def leave(self):
        """Close in order, as `Worker.release` does."""
        if connection := self._stop_serving():
            self._after_copies(lambda: connection.close(orderly=True, then=self._restart))

    def die(self):
        """The connection closes at once, but the device may go on copying for a while."""
        if connection := self._stop_serving():
            coordinator = connection.coordinator
            lost, worker_id, visible = coordinator.core.lost_ranks, self._id, self._world.rng.random() < 0.7
            self._stalled_until = 0.0
            for task in self._copies:
                self._world.after(self._world.rng.uniform(0, 2), self._end_copy, task)

            def on_close():
                coordinator.run(lost.note_hang_up, worker_id)
                if visible:  # The coordinator can see the process, and so learns of its death.
                    self._after_copies(lambda: coordinator.run(lost.confirm_stopped, worker_id))
                self._restart()

            connection.close(orderly=False, then=on_close)

    def be_dropped(self):
        """The coordinator ends the connection. The worker lives, stops its copies, and joins again."""
        if connection := self._stop_serving():
            connection.open = False
            connection.end(False)
            self._world.after(0.01, self._after_copies, self._join)

    def may_copy_for_other_than(self, coordinator):
        """What a worker's lease says."""
        connections = [connection for connection, _ in self._copies] + [self._connection] * (
            self._serving or self._joining
        )
        return any(connection.coordinator is not coordinator for connection in connections)

    # What an engine calls

    def drain(self, then):
        """`Worker.drain`. Without a service, it only waits for the copies that were left running."""
        if not self._serving:
            self._drained_while_joining = True
            self._after_copies(then)
            return
        fence, number = self._fence, self._fence.ask()
        self._connection.call("fence", number)

        def go_on(waited):
            if fence.has_seen(number) or waited >= EPOCH_TIMEOUT:
                fence.stop_waiting_for(number)
                self._after_copies(then)
            else:
                self._world.after(waited + 1e-3, go_on, 2 * waited + 1e-3)

        go_on(0.0)

    # The worker's own life

    def _new_process(self):
        self._processes += 1
        self._id = f"{self._engine.name} {self._rank} {self._processes}"
        self._join()

    def _restart(self):
        self._world.after(min(self._world.delay(0.2), 40), self._new_process)  # before the episode checks for rest

    def _join(self):
        engine = self._engine
        connection = self._connection = Connection(self._world, WorkerSession, self._on_coordinator_lost)
        self._joining = True
        self._serving = self._drained_while_joining = False
        self._fence = RankFence()

        def joined(error, _):
            assert not error, error
            self._serving, self._joining = True, False
            if self._drained_while_joining:
                self._fence.stop_waiting_for(number := self._fence.ask())
                connection.call("fence", number)
            self._fetch([])

        connection.call("join", engine.name, engine.spec, [], self._rank, engine.geometry, 1, self._id, then=joined)

    def _on_coordinator_lost(self):
        if self._stop_serving() or self._joining:  # Or else it is closing already.
            self._connection.open = self._joining = False
            self._world.after(0.02, self._after_copies, self._join)

    def _stop_serving(self):
        if not self._serving:
            return None
        self._serving = False
        for copy in self._copies.values():
            copy.cancelled = True
        return self._connection

    def _fetch(self, done):
        connection = self._connection
        connection.call("fetch", done, [], 30.0, then=lambda error, value: self._on_tasks(connection, *value))

    def _on_tasks(self, connection, first, payloads):
        done = []
        for task_id, task in enumerate(map(_decode, payloads), first):
            if not self._serving:  # It is closing, and answers for nothing more.
                return
            if isinstance(task, CopyTask):
                self._begin_copy(connection, task_id, task)
                continue
            done.append(task_id)
            if isinstance(task, CancelTask):
                if (connection, task.task) in self._copies:
                    self._copies[connection, task.task].cancelled = True
            elif task.rank == self._rank:
                self._fence.see(task)
        self._fetch(done)

    def _begin_copy(self, connection, task_id, task):
        if self._fence.refuses(task):
            self._world.seen["copies refused by a fence"] += 1
            connection.call("ack", [], [task_id])
            return
        blocks = [self._engine.blocks[block] for block in array("Q", task.blocks)]
        pairs = [(block, page + self._offset) for block, page in zip(blocks, array("q", task.pages), strict=True)]
        self._check_access(connection, task, pairs)
        marks = [self._world.pool.begin_write(at, self._shard) for _, at in pairs] if task.to_host else []
        self._copies[connection, task_id] = _Copy(task, pairs, marks)
        self._world.after(self._world.delay(1e-3), self._end_copy, (connection, task_id))

    def _end_copy(self, name):
        world, (connection, task_id) = self._world, name
        if name not in self._copies:
            return
        if world.now < self._stalled_until:
            world.after(self._stalled_until - world.now, self._end_copy, name)
            return
        copy = self._copies.pop(name)
        succeeded = not copy.cancelled and not world.chance(0.01)
        found = self._check_access(connection, copy.task, copy.pairs)
        for number, (block, at) in enumerate(copy.pairs):
            if copy.task.to_host:
                world.pool.end_write(at, self._shard, copy.marks[number], block.kv if succeeded else None)
            else:
                block.loaded[self._rank] = found[number] if succeeded else None
        connection.call("ack", *(([task_id], []) if succeeded else ([], [task_id])))
        for tasks, _ in self._drains:
            tasks.discard(name)
        drains, self._drains = self._drains, [drain for drain in self._drains if drain[0]]
        for tasks, then in drains:
            if not tasks:
                then()

    def _check_access(self, connection, task, pairs):
        assert not any(block.transfer.released for block, _ in pairs), "a copy touched blocks after its transfer's end"
        if not connection.coordinator.alive:  # Its successor may reuse what a load reads, since none will count it.
            return [None] * len(pairs)
        return [] if task.to_host else [self._world.pool.read(at, self._shard, block.kv.key) for block, at in pairs]

    def _after_copies(self, then):
        if self._copies:
            self._drains.append((set(self._copies), then))
        else:
            then()
