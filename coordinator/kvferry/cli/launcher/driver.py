"""Drives a workload through a cluster, and checks every byte that is loaded.

Requests go in waves, many in flight on every replica at once. Only the calls to the clients are timed: the ranks
scrub, check and fill their blocks between them, when nothing else runs.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from kvferry.cli.launcher.cluster import Cluster
from kvferry.cli.launcher.commands import Blocks, RankCommand
from kvferry.cli.launcher.report import Report, Timings
from kvferry.cli.launcher.waves import Placement, Request, waves
from kvferry.cli.launcher.workload import Workload
from kvferry.config import Config
from kvferry.errors import HandoffFailed, StaleHandle, Unavailable

BlockSpan = tuple[Request, Placement, slice]  # some of a request's blocks, on one replica


def run(config: Config, workload: Workload, progress: Callable[[Cluster, Report], object]) -> Report:
    """`progress` is called after each wave. A mismatch ends the run."""
    with Cluster(config) as cluster:
        driver, started = _Driver(cluster), time.perf_counter()
        for wave in waves(config, workload.prompts):
            driver.serve(wave)
            progress(cluster, driver.report)
            if driver.report.mismatches:
                break
        return driver.finish(time.perf_counter() - started)


class _Driver:
    def __init__(self, cluster: Cluster) -> None:
        self.report = Report()
        self._cluster, self._clients, self._config = cluster, cluster.clients, cluster.config
        self._lookups, self._loads, self._stores = Timings(), Timings(), Timings()
        self._counters: dict[int, dict[str, int]] = {}  # by the pid of each coordinator that has served the run

    def serve(self, wave: list[Request]) -> None:
        while True:
            try:
                self._prefill(wave)
                (self._hand_off if self._config.parallel.prefill else self._store)(wave)
                statuses = [coordinator.status() for coordinator in self._cluster.coordinators]
                break
            except (Unavailable, HandoffFailed, StaleHandle) as error:
                self._cluster.recover(error)
        self._counters |= {status.pid: status.counters for status in statuses}
        self.report.requests += len(wave)
        self.report.prompt_tokens += sum(len(request.tokens) for request in wave)
        self.report.hit_tokens += sum(request.hit for request in wave) * self._config.model.block_tokens

    def finish(self, seconds: float) -> Report:
        report = self.report
        report.seconds, report.restarts = seconds, self._cluster.restarts
        report.stored_bytes = sum(counters.get("stored_bytes", 0) for counters in self._counters.values())
        report.peer_bytes = sum(counters.get("peers_read_bytes", 0) for counters in self._counters.values())
        report.conclude(self._lookups, self._loads, self._stores)
        return report

    def _prefill(self, wave: list[Request]) -> None:
        """Load what is cached, and fill in the rest."""
        for request in wave:
            started, client = time.perf_counter(), self._clients[request.source.replica]
            request.keys = client.keys(request.tokens)
            request.hit = client.lookup(request.keys)
            self._lookups.latencies.append(time.perf_counter() - started)
        hits = [request for request in wave if request.hit]
        self._run_commands(scrub=[(one, one.source, slice(one.hit)) for one in hits])
        loads = [
            partial(self._clients[one.source.replica].load, one.keys[: one.hit], one.source.blocks[: one.hit])
            for one in hits
        ]
        for request, loaded in zip(hits, self._timed(loads, self._loads), strict=True):
            self.report.failed_transfers += loaded < request.hit
            request.hit = loaded
        self._run_commands(
            check=[(one, one.source, slice(one.hit)) for one in hits],
            fill=[(one, one.source, slice(one.hit, None)) for one in wave],
        )

    def _store(self, wave: list[Request]) -> None:
        self._timed(
            [partial(self._clients[one.source.replica].store, one.keys, one.source.blocks) for one in wave],
            self._stores,
        )

    def _hand_off(self, wave: list[Request]) -> None:
        """Each request's payload is its tokens, which are checked too."""
        arrivals = [(one, one.destination, slice(None)) for one in wave if one.destination]
        self._run_commands(scrub=arrivals)
        tickets = [self._clients[one.source.replica].admit() for one in wave]
        try:
            publications = [
                partial(
                    self._clients[one.source.replica].publish,
                    one.keys,
                    one.source.blocks,
                    one.tokens.tobytes(),
                    ticket=ticket,
                )
                for one, ticket in zip(wave, tickets, strict=True)
            ]
            claims = [
                partial(self._clients[placement.replica].claim, handoff, placement.blocks)
                for (_, placement, _), handoff in zip(arrivals, self._timed(publications, self._stores), strict=True)
            ]
            payloads = self._timed(claims, self._loads)
        finally:
            for ticket in tickets:
                if not ticket.outcome.done():
                    self._clients[0].abort(ticket)
            wait([ticket.outcome for ticket in tickets])
            lost = sum(bool(ticket.outcome.exception()) or ticket.outcome.result() != "delivered" for ticket in tickets)
            self.report.handoffs += len(tickets) - lost
            self.report.handoffs_lost += lost
        self.report.mismatches += sum(got != one.tokens.tobytes() for one, got in zip(wave, payloads, strict=True))
        self._run_commands(check=arrivals)

    def _run_commands(
        self, scrub: Sequence[BlockSpan] = (), check: Sequence[BlockSpan] = (), fill: Sequence[BlockSpan] = ()
    ) -> None:
        commands = [
            RankCommand(scrub=_gather(scrub, replica).ids, check=_gather(check, replica), fill=_gather(fill, replica))
            for replica in range(len(self._clients))
        ]
        block_sizes = [tp * self._config.model.shard_size(tp) for tp in self._config.parallel.sizes]
        checked = sum(len(command.check.ids) * size for command, size in zip(commands, block_sizes, strict=True))
        self.report.loaded_bytes += checked
        self.report.mismatches += self._cluster.run_commands(commands)
        self.report.verified_bytes += checked

    def _timed(self, transfers: Iterable[Callable[[], Future[Any]]], timings: Timings) -> list[Any]:
        started, futures = time.perf_counter(), []
        for transfer in transfers:
            note_end = partial(timings.note_end, time.perf_counter())
            futures.append(transfer())
            futures[-1].add_done_callback(note_end)
        wait(futures)
        timings.busy += time.perf_counter() - started
        self.report.failed_transfers += sum(future.exception() is not None for future in futures)
        return [future.result() for future in futures]


def _gather(spans: Iterable[BlockSpan], replica: int) -> Blocks:
    mine = [
        (request.content_keys[span], placement.blocks[span])
        for request, placement, span in spans
        if placement.replica == replica
    ]
    return Blocks(
        b"".join(content_keys.packed for content_keys, _ in mine), [block for _, blocks in mine for block in blocks]
    )
