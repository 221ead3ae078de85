"""Admission's metrics. All but the waits are read from its state, at each scrape."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kvtier.policy.admission.admission import Admission
from kvtier.policy.admission.rules import Rank
from kvtier.server.admission.status import capacity_status

_BUCKETS = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300)
_SUMS = {
    "held_bytes": "KV bytes that tickets hold, of models whose capacity is known.",
    "capacity_bytes": "KV memory that workers report.",
    "held_slots": "Slots that tickets hold, of models whose capacity is known.",
    "capacity_slots": "Slots that workers report.",
}


def queue_seconds(registry: CollectorRegistry) -> dict[Rank, Histogram]:
    histogram = Histogram(
        "kvtier_admission_queue_seconds",
        "How long requests waited for their slots.",
        ["class"],
        buckets=_BUCKETS,
        registry=registry,
    )
    return {rank: histogram.labels(rank.label) for rank in Rank}


class AdmissionCollector(Collector):
    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    def collect(self) -> Iterator[Metric]:
        status = capacity_status(self._admission)
        models = status.models
        for field, text in _SUMS.items():
            # What is held without a limit would make a ratio of the two sums meaningless.
            limited = (m for m in models if m.HasField(field.replace("held", "capacity")))
            total = sum(getattr(model, field) for model in limited)
            yield GaugeMetricFamily(f"kvtier_admission_{field}", text, total)
        waiting = GaugeMetricFamily("kvtier_admission_waiting", "In the queue.", labels=["class"])
        for rank in Rank:
            waiting.add_metric([rank.label], sum(model.waiting[rank.label] for model in models))
        yield waiting
        for name, label, counts, text in (
            ("refused", "reason", status.refused, "Requests that were refused."),
            ("routed", "model", status.routed, "Requests that went to a fallback model."),
        ):
            counter = CounterMetricFamily(f"kvtier_admission_{name}", text, labels=[label])
            for key in sorted(counts):
                counter.add_metric([key], counts[key])
            yield counter
        yield GaugeMetricFamily(
            "kvtier_admission_load",
            "Demand over capacity, for the busiest model.",
            max((model.load for model in models), default=0.0),
        )
        yield GaugeMetricFamily(
            "kvtier_ladder_step", "The highest step that is on: 0 to 8.", status.step
        )
        yield GaugeMetricFamily("kvtier_gate_open", "0 if a gate is closed.", status.is_open)
        yield GaugeMetricFamily(
            "kvtier_workers_needed",
            "How many workers would carry the demand at a load of 0.8.",
            sum(model.workers_needed for model in models),
        )
