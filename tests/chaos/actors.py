"""The ranks and the engines of a chaos run."""

import logging
import random
import time
import traceback
import zlib
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy

import kvferry
from chaos.world import BLOCKS, MODEL, NOT_FILLING
from kvferry.device import copy_engine
from kvferry.manager.link import REPLY_TIMEOUT

LOOKUP_DEADLINE = 1 + 2  # what is promised, and an allowance for a busy machine
TRANSFER_DEADLINE = REPLY_TIMEOUT + 1 + 2
IN_FLIGHT = 8


def act(role, world, *arguments):
    logging.disable()
    try:
        role(world, *arguments)
    except kvferry.Unavailable:
        pass  # a fault struck while it was starting, and it will be started again
    except BaseException:
        world.violate(traceback.format_exc())


def rank(world, dp_rank, tp_rank):
    state, real_copy = world.states[dp_rank], copy_engine.Copy

    def copy(*arguments):
        if state.copies_to_fail[tp_rank] > 0:
            state.copies_to_fail[tp_rank] -= 1
            raise RuntimeError("injected")
        return real_copy(*arguments)

    copy_engine.Copy = copy
    kv = state.kv(tp_rank)
    with kv.worker(state.replica(), tp_rank) as worker:
        while True:
            if (asked := state.drains_asked[0]) > state.drains_done[tp_rank]:
                worker.drain()
                state.drains_done[tp_rank] = asked
            if state.reattach[tp_rank]:
                state.reattach[tp_rank] = 0
                worker.release()
                worker.attach(kv.tensors)
            time.sleep(0.01)


@dataclass
class Request:
    keys: kvferry.Keys
    blocks: list[int]


class Engine:
    """Loads and stores prompts that share prefixes, and holds the cache to each of its promises."""

    def __init__(self, world, dp_rank, seed):
        self.world, self.state, self.rng = world, world.states[dp_rank], random.Random(seed)
        self.kv = [self.state.kv(rank) for rank in range(self.state.tp)]
        self.state.filling[0] = NOT_FILLING
        self.fence()
        self.scrub()
        with kvferry.Client(self.state.replica()) as self.client:
            while True:
                if world.resting[0]:
                    time.sleep(0.01)
                else:
                    self.step()

    def step(self):
        assert not any(layer.any() for kv in self.kv for layer in kv.tensors), "a copy wrote to blocks after its end"
        free, share = self.rng.sample(range(BLOCKS), BLOCKS), BLOCKS // IN_FLIGHT
        requests = [self.request(free[start : start + share]) for start in range(0, BLOCKS, share)]
        try:
            self.load(requests)
            self.store(requests)
            self.hand_off(requests[0], self.rng.choice(requests[1:]))
        except kvferry.Unavailable:
            self.state.unavailable[0] += 1
            self.fence()
        self.scrub()

    def request(self, blocks):
        turns = [self.rng.randrange(4) for _ in range(4)]
        tokens = numpy.repeat(turns, len(blocks) // 4 * MODEL.block_tokens)
        keys = self.client.keys(tokens)[: self.rng.randint(1, len(blocks))]
        return Request(keys, blocks[: len(keys)])

    def load(self, requests):
        with self.deadline("a lookup", LOOKUP_DEADLINE):
            self.client.lookup(requests[0].keys)
        oldest = self.world.cleared[0]
        counts = self.outcomes([self.client.load(request.keys, request.blocks) for request in requests])
        keys = b"".join(request.keys[:count].packed for request, count in zip(requests, counts, strict=True))
        blocks = [block for request, count in zip(requests, counts, strict=True) for block in request.blocks[:count]]
        versions = range(oldest, self.world.version[0] + 1)
        for kv in self.kv:
            right = sum(len(blocks) - kv.count_wrong(salted(keys, version), blocks) for version in versions)
            assert right == len(blocks), f"wrong bytes: {len(blocks) - right} blocks were not stored, or were cleared"
        self.state.verified[0] += len(blocks)

    def store(self, requests):
        keys = b"".join(request.keys.packed for request in requests)
        with self.weights() as version:
            for kv in self.kv:
                kv.fill(salted(keys, version), [block for request in requests for block in request.blocks])
            futures = [self.client.store(request.keys, request.blocks) for request in requests]
        self.outcomes(futures)

    def hand_off(self, request, spare):
        """Publish to one replica, and claim what another has published. Either may fail, but never quietly."""
        ended = kvferry.StaleHandle, kvferry.AlreadyRead, kvferry.HandoffFailed, kvferry.Overloaded
        with suppress(*ended), self.weights() as version:
            blocks, marks = (
                [*request.blocks, spare.blocks[0]],
                salted(request.keys.packed, version) + self.rng.randbytes(16),
            )
            for kv in self.kv:
                kv.fill(marks, blocks)
            keys = kvferry.Keys(salted(request.keys.packed, version + 1 << 32))  # so that all of it is of this version
            publishing = self.client.publish(keys, blocks, marks, ticket=self.client.admit(ttl=1))
            self.state.filling[0] = NOT_FILLING
            [handoff] = self.outcomes([publishing])
            message = f"{version} {handoff.to_json()}".encode()
            self.world.states[self.state.dp_rank - 1].inbox.value = b"%08x %s" % (zlib.crc32(message), message)
        self.scrub()
        message = self.state.inbox.value
        if zlib.crc32(message[9:]) != int(message[:8] or "1", 16):  # empty, or half written
            return
        with suppress(*ended):
            version, handle = message[9:].split(maxsplit=1)
            handoff, oldest = kvferry.Handoff.from_json(handle), self.world.cleared[0]
            with self.deadline("a claim", TRANSFER_DEADLINE):
                claiming = self.client.claim(handoff, range(handoff.blocks))
            [marks] = self.outcomes([claiming])
            assert int(version) >= oldest, "wrong bytes: a handoff outlived a clear"
            assert not any(kv.count_wrong(marks, range(handoff.blocks)) for kv in self.kv), "wrong bytes in a handoff"
            self.state.delivered[0] += 1

    @contextmanager
    def weights(self):
        """The version of the weights, which no clear follows until the block ends."""
        self.state.filling[0] = 0
        version = self.state.filling[0] = self.world.version[0]
        try:
            yield version
        finally:
            self.state.filling[0] = NOT_FILLING

    def outcomes(self, futures):
        if self.state.cancel[0] > 0:
            self.state.cancel[0] -= 1
            for future in self.rng.sample(futures, (len(futures) + 1) // 2):
                time.sleep(self.rng.random() / 5000)
                future.cancel()
        with self.deadline("a transfer", TRANSFER_DEADLINE):
            wait(futures, 4 * TRANSFER_DEADLINE)
        return [future.result() for future in futures]

    def fence(self):
        self.state.drains_asked[0] += 1
        while min(self.state.drains_done) < self.state.drains_asked[0]:
            time.sleep(0.005)

    def scrub(self):
        for kv in self.kv:
            kv.scrub(range(BLOCKS))

    @contextmanager
    def deadline(self, what, seconds):
        stopped, started = self.state.stopped_ms[0], time.monotonic()
        yield
        took = time.monotonic() - started - (self.state.stopped_ms[0] - stopped) / 1000
        assert took < seconds, f"{what} waited {took:.1f} s, past its deadline"


def salted(keys, version):
    halves = numpy.frombuffer(keys, numpy.int64).reshape(-1, 2).copy()
    halves[:, 0] ^= version
    return halves.tobytes()
