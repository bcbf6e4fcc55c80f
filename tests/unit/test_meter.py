import random
import time

import numpy
import pytest

from kvferry.server.meter import Histogram, Meter, between, percentiles_ms


@pytest.mark.parametrize("scale", [1e-5, 3e-3, 2.0])
def test_percentiles_are_close_to_the_true_ones(scale):
    rng, histogram = random.Random(0), Histogram()
    latencies = [scale * rng.lognormvariate(0, 1) for _ in range(20_000)]
    for latency in latencies:
        histogram.record(latency)
    true = numpy.percentile(latencies, [50, 90, 99]) * 1e3
    assert list(percentiles_ms(histogram.counts).values()) == pytest.approx(list(true), rel=0.03)


@pytest.mark.parametrize(("latency", "shown_ms"), [(-1.0, 0), (0.0, 0), (1e9, 80_000)])
def test_a_latency_beyond_the_buckets_counts_as_their_end(latency, shown_ms):
    histogram = Histogram()
    histogram.record(latency)
    assert percentiles_ms(histogram.counts)["p99"] == pytest.approx(shown_ms, abs=1e-3)


def test_the_recent_period_forgets_what_is_over_ten_seconds_old(monkeypatch):
    now, counters = 0.0, {}
    monkeypatch.setattr(time, "monotonic", lambda: now)
    meter = Meter(counters.copy)
    counters["loaded_bytes"] = 60 * 10**9
    meter.record_latency("load", -5.0)
    for _ in range(120):
        now += 0.25
        counters["loaded_bytes"] += 250 * 10**6
        meter.tick()
    recent, ever = (between(start, meter.read(), ["host"]) for start in (meter.latest[0], meter.first))
    assert (recent.seconds, recent.gb_per_s["load"], recent.calls["load"]) == (9, 1, 0)
    assert (ever.seconds, ever.gb_per_s["load"], ever.calls["load"]) == (30, 3, 1)
