"""One back end's series on SGLang's `/metrics`, which gathers them from all of the server's processes."""

from functools import cache
from typing import Any

from prometheus_client import Counter, Gauge

_LABELS = "model_name", "dp_rank", "pp_rank", "tp_rank"


class BackendMetrics:
    def __init__(self, storage_config: Any) -> None:
        labels = [getattr(storage_config, name) for name in _LABELS]
        connected, faulted_requests = _register()
        self._gauge, self._faults = connected.labels(*labels), faulted_requests.labels(*labels)
        self._connected: bool | None = None

    def set_connected(self, connected: bool) -> None:
        if connected != self._connected:
            self._connected = connected
            self._gauge.set(connected)

    def count_fault(self) -> None:
        self._faults.inc()


@cache
def _register() -> tuple[Gauge, Counter]:
    """Once in a process, which may attach a back end many times."""
    connected = Gauge(
        "sglang:kvferry_connected", "1 while the coordinator answers this rank.", _LABELS, multiprocess_mode="livemin"
    )
    faulted_requests = Counter(
        "sglang:kvferry_faulted_requests",
        "Requests that were computed because a lookup had no answer, or a load fell short.",
        _LABELS,
    )
    return connected, faulted_requests
