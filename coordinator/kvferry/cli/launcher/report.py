"""What a run measured."""

import time
from dataclasses import dataclass, field

import msgspec
import numpy

from kvferry.units import Size


@dataclass
class Timings:
    busy: float = 0.0  # seconds with any of these in flight
    latencies: list[float] = field(default_factory=list)

    def note_end(self, started: float, _: object) -> None:
        self.latencies.append(time.perf_counter() - started)

    def percentiles_ms(self) -> dict[str, float]:
        return {f"p{p}": float(numpy.percentile(self.latencies or [0], p)) * 1e3 for p in (50, 90, 99)}

    def gb_per_s(self, size: int) -> float:
        return size / self.busy / 1e9 if size else 0.0


class Report(msgspec.Struct):
    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    hit_rate: float = 0.0
    stored_bytes: int = 0
    loaded_bytes: int = 0
    peer_bytes: int = 0  # that hosts read from each other
    verified_bytes: int = 0
    mismatches: int = 0  # blocks, counted on each rank
    failed_transfers: int = 0
    handoffs: int = 0
    handoffs_lost: int = 0
    restarts: int = 0
    seconds: float = 0.0
    store_gb_per_s: float = 0.0
    load_gb_per_s: float = 0.0
    latency_ms: dict[str, dict[str, float]] = {}

    def conclude(self, lookups: Timings, loads: Timings, stores: Timings) -> None:
        self.hit_rate = self.hit_tokens / max(self.prompt_tokens, 1)
        self.load_gb_per_s = loads.gb_per_s(self.loaded_bytes)
        self.store_gb_per_s = stores.gb_per_s(self.stored_bytes)
        timings = {"lookup": lookups, "load": loads, "store": stores}
        self.latency_ms = {name: timing.percentiles_ms() for name, timing in timings.items()}

    def rows(self) -> list[tuple[str, str]]:
        latency = {
            name: "  ".join(f"{p} {ms:.2f}" for p, ms in percentiles.items()) + " ms"
            for name, percentiles in self.latency_ms.items()
        }
        return [
            ("Requests", f"{self.requests:,} in {self.seconds:.1f} s"),
            ("Hit rate", f"{self.hit_rate:.1%} of {self.prompt_tokens:,} prompt tokens"),
            ("Lookup", latency["lookup"]),
            ("Load", f"{latency['load']}, {Size(self.loaded_bytes)} at {self.load_gb_per_s:.1f} GB/s"),
            ("Store", f"{latency['store']}, {Size(self.stored_bytes)} at {self.store_gb_per_s:.1f} GB/s"),
            *([("Peers", f"{Size(self.peer_bytes)} read from other hosts")] if self.peer_bytes else []),
            ("Verified", f"{Size(self.verified_bytes)}, {self.mismatches} mismatches"),
            *([("Handoffs", f"{self.handoffs:,} delivered, {self.handoffs_lost} lost")] if self.handoffs else []),
            ("Faults", f"{self.failed_transfers} failed transfers, {self.restarts} restarts"),
        ]
