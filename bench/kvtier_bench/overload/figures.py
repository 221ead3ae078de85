"""What a run recorded, and the four targets that are read from it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from kvtier_bench.overload.oracle import Holding, best_estimates
from kvtier_bench.overload.workload import Workload
from kvtier_bench.stats import percentile

_PHASES = ("before", "overload", "after")
MOST_ERROR = 0.2


@dataclass
class Request:
    """Times are in mean service times."""

    at: float
    is_paid: bool
    is_returning: bool
    wait: float = math.inf
    """Infinite if it was refused."""
    estimate: float | None = None
    """The first that it was given, if it was queued."""
    is_routed: bool = False
    yields: int = 0


class Reading(NamedTuple):
    at: float
    load: float
    step: int
    held_share: float
    """Of the KV memory, as the daemon counts it."""
    waiting: int


@dataclass
class Record:
    requests: list[Request] = field(default_factory=list)
    holdings: list[Holding] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    peak_share: float = 0.0
    """Of the KV memory, as the stand-ins count it at every change."""
    steps_up: int = 0
    steps_down: int = 0


def summarize(workload: Workload, record: Record) -> dict[str, Any]:
    phases = {
        name: _phase([it for it in record.requests if workload.phase_of(it.at) == number])
        for number, name in enumerate(_PHASES)
    }
    calm, busy = (phases[name]["existing_paid_p99_wait"] for name in _PHASES[:2])
    surge = (it for it in record.requests if workload.phase_of(it.at) == 1)
    queued = [it for it in surge if it.estimate is not None and it.wait < math.inf]
    error = _median_error(queued)
    peak = max([record.peak_share, *(reading.held_share for reading in record.readings)])
    steps = [step for step, _ in groupby(reading.step for reading in record.readings)]
    moves = [is_up for is_up, _ in groupby(later > step for step, later in pairwise(steps))]
    # The readings could miss a lower step that flaps under a higher one. The counts can't.
    is_once = moves == [True, False] and record.steps_up == record.steps_down == max(steps)
    bound = max(1.5 * calm, 1.0)
    return {
        "targets": {
            "existing_paid_p99_wait": {
                "measured": busy,
                "most": bound,
                "met": busy <= bound < math.inf,
            },
            "peak_admitted_share": {"measured": peak, "most": 1.0, "met": peak <= 1},
            "median_estimate_error": {
                "measured": error,
                "most": MOST_ERROR,
                "met": error <= MOST_ERROR,
            },
            "ladder": {
                "steps": steps,
                "ups": record.steps_up,
                "downs": record.steps_down,
                "met": is_once,
            },
        },
        "estimates": {
            "count": len(queued),
            "median_wait": statistics.median(it.wait for it in queued) if queued else 0.0,
            "median_error_of_waits_over_one_service": _median_error(
                [it for it in queued if it.wait > 1]
            ),
            "share_within_target": _share_within(queued),
            "oracle": _oracle(queued, record, workload.noise) if workload.noise else None,
        },
        "phases": phases,
    }


def _errors(queued: Sequence[Request]) -> list[float]:
    return [abs((it.estimate or 0.0) - it.wait) / max(it.wait, 1e-9) for it in queued]


def _median_error(queued: Sequence[Request]) -> float:
    return statistics.median(_errors(queued)) if queued else math.inf


def _share_within(queued: Sequence[Request]) -> float:
    return sum(error <= MOST_ERROR for error in _errors(queued)) / max(len(queued), 1)


def _oracle(queued: Sequence[Request], record: Record, noise: float) -> dict[str, float]:
    waits = [(it.at, it.wait) for it in queued]
    estimates = best_estimates(waits, record.holdings, noise, MOST_ERROR)
    told = [replace(it, estimate=best) for it, best in zip(queued, estimates, strict=True)]
    return {"median_error": _median_error(told), "share_within_target": _share_within(told)}


def _phase(requests: Sequence[Request]) -> dict[str, Any]:
    waits = [it.wait for it in requests if it.is_paid and it.is_returning]
    refused = [it for it in requests if it.wait == math.inf]
    return {
        "requests": len(requests),
        "existing_paid": len(waits),
        "existing_paid_p99_wait": percentile(waits, 99) if waits else math.inf,
        "refused_existing_paid": waits.count(math.inf),
        "refused_existing_free": sum(it.is_returning and not it.is_paid for it in refused),
        "refused_new": sum(not it.is_returning for it in refused),
        "routed": sum(it.is_routed for it in requests),
        "yields": sum(it.yields for it in requests),
    }


def finite(figures: dict[str, Any]) -> dict[str, Any]:
    """With None for the infinite, which JSON lacks."""
    return {
        key: finite(it) if isinstance(it, dict) else None if it == math.inf else it
        for key, it in figures.items()
    }
