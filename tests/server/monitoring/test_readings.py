import prometheus_client as prometheus
import pytest

from kvtier.server.monitoring import readings


def test_rates_and_percentiles_cover_only_the_window():
    registry = prometheus.CollectorRegistry()
    waits = prometheus.Histogram("kvtier_wait", "", ["class"], buckets=(1, 2, 4), registry=registry)
    refused = prometheus.Counter("kvtier_refused", "", ["reason"], registry=registry)
    prometheus.Gauge("kvtier_step", "", registry=registry).set(3)
    waits.labels("free").observe(0.1)
    waits.labels("idle").observe(0.1)
    refused.labels("gate").inc(100)
    before = readings.read(10.0, {"saves": 5, "restores": 1}, registry.collect())
    for seconds in [1.5] * 80 + [3] * 20:
        waits.labels("free").observe(seconds)
    waits.labels("paid").observe(1000)
    refused.labels("gate").inc(10)
    after = readings.read(30.0, {"saves": 45, "restores": 1}, registry.collect())

    assert readings.rates(before, after) == {"saves": 2.0, "refused.gate": 0.5}
    assert after.gauges == {"step": 3}
    found = readings.latencies(before, after)
    assert {key: (one.count, one.p50_seconds, one.p99_seconds) for key, one in found.items()} == {
        "wait.free": (100, pytest.approx(1 + 50 / 80), pytest.approx(2 + 2 * 19 / 20)),
        "wait.paid": (1, 4, 4),
    }


def test_the_window_is_half_a_minute_or_all_that_there_is():
    kept = readings.Readings(readings.read(0.0, {}, []))
    assert kept.before(3.0).at == 0.0
    kept.kept.extend(readings.read(5.0 * number, {}, []) for number in range(1, 1001))
    assert kept.before(5002.0).at == 4970.0
    assert kept.kept[0].at == 4400.0
