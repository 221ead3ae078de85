"""The last minutes' readings of the metrics, from which rates and percentiles follow."""

from collections import deque
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from prometheus_client.core import Metric

from kvtier.wire.v1.watch_pb2 import Latency

PERIOD_SECONDS = 5.0
_KEPT_SECONDS = 600.0
_WINDOW_SECONDS = 30.0

Buckets = dict[float, float]
"""How many observations were at most each bound, in the bounds' order."""


class Reading(NamedTuple):
    """Keys are as in the `Overview` message."""

    at: float
    totals: dict[str, float]
    gauges: dict[str, float]
    histograms: dict[str, Buckets]


def read(at: float, counters: Mapping[str, int], metrics: Iterable[Metric]) -> Reading:
    reading = Reading(at, dict(counters), {}, {})
    for metric in metrics:
        name = metric.name.removeprefix("kvtier_")
        for sample in metric.samples:
            key = ".".join([name, *(value for k, value in sample.labels.items() if k != "le")])
            if metric.type == "gauge":
                reading.gauges[key] = sample.value
            elif metric.type == "counter" and sample.name.endswith("_total"):
                reading.totals[key] = sample.value
            elif "le" in sample.labels:
                reading.histograms.setdefault(key, {})[float(sample.labels["le"])] = sample.value
    return reading


def rates(before: Reading, after: Reading) -> dict[str, float]:
    """Per second. Those that did not move are left out."""
    # Just after the start, a few calls would otherwise look like a flood.
    seconds = max(after.at - before.at, 1.0)
    gains = {key: total - before.totals.get(key, 0) for key, total in after.totals.items()}
    return {key: gain / seconds for key, gain in gains.items() if gain > 0}


def latencies(before: Reading, after: Reading) -> dict[str, Latency]:
    found = {}
    for key, buckets in after.histograms.items():
        earlier = before.histograms.get(key, {})
        gains = {bound: count - earlier.get(bound, 0) for bound, count in buckets.items()}
        if (count := int(max(gains.values()))) > 0:
            p50, p99 = (_quantile(gains, share * count) for share in (0.5, 0.99))
            found[key] = Latency(count=count, p50_seconds=p50, p99_seconds=p99)
    return found


def _quantile(buckets: Buckets, rank: float) -> float:
    """As Prometheus does it: linear within a bucket, and never past the last finite bound."""
    *finite, _ = [(0.0, 0.0), *buckets.items()]
    for (low, below), (high, within) in pairwise(finite):
        if within >= rank:
            return low + (high - low) * (rank - below) / (within - below)
    return finite[-1][0]


class Readings:
    def __init__(self, first: Reading) -> None:
        self.kept = deque([first], maxlen=int(_KEPT_SECONDS / PERIOD_SECONDS) + 1)

    def before(self, now: float) -> Reading:
        """The one at which the window starts."""
        older = (one for one in reversed(self.kept) if now - one.at >= _WINDOW_SECONDS)
        return next(older, self.kept[0])
