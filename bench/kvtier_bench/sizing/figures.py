"""What a load measured, and how far the predictions were from it."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

from kvtier_bench.errors import require
from kvtier_bench.report import Table, milliseconds
from kvtier_bench.stats import percentile

MOST_HIT_ERROR, MOST_LIMIT_ERROR = 0.05, 0.2


class Measured(NamedTuple):
    requests: int
    failed: int
    requests_per_second: float
    hit_ratio: float
    engine_hit_ratio: float
    """The part of it that the daemons count as the engines' own."""
    ttft_p90_seconds: float


class Row(NamedTuple):
    kind: str
    """calibration, prediction, or extra: one that only looks for the limit."""
    asked_per_second: float
    predicted: Mapping[str, Any]
    measured: Measured


def measured(
    log: Sequence[Mapping[str, Any]], since: float, until: float, engine_hit_ratio: float
) -> Measured:
    """Of the gateway's lines for requests that came between these Unix times."""
    lines = [
        it for it in log if since <= datetime.fromisoformat(it["timestamp"]).timestamp() < until
    ]
    good = [it for it in lines if it["status"] == 200 and "first_token_seconds" in it]
    require(bool(good), f"none of {len(lines)} requests was answered")
    prompts, cached = (
        sum(it["usage"][name] for it in good) for name in ("prompt_tokens", "cached_tokens")
    )
    failed = len(lines) - len(good)
    # One that failed has missed the goal, as if it had waited for the whole run.
    seconds = [it["first_token_seconds"] for it in good] + [until - since] * failed
    rate = len(lines) / (until - since)
    return Measured(
        len(lines), failed, rate, cached / prompts, engine_hit_ratio, percentile(seconds, 90)
    )


def measured_limit(loads: Sequence[Measured], goal_seconds: float) -> float | None:
    """The rate at which the goal first breaks, if the loads lie on both sides of it."""
    points = sorted((it.requests_per_second, it.ttft_p90_seconds) for it in loads)
    for (rate, seconds), (higher, slower) in pairwise(points):
        if seconds <= goal_seconds < slower:
            return rate + (higher - rate) * math.log(goal_seconds / seconds, slower / seconds)
    return None


def targets(rows: Sequence[Row], goal_seconds: float, limit: float) -> dict[str, dict[str, Any]]:
    error = max(
        abs(row.predicted["hit_ratio"] - row.measured.hit_ratio)
        for row in rows
        if row.kind == "prediction"
    )
    found = measured_limit([row.measured for row in rows], goal_seconds)
    off = abs(limit - found) / found if found else None
    return {
        "hit_ratio": {"worst_error": error, "most": MOST_HIT_ERROR, "met": error <= MOST_HIT_ERROR},
        "limit": {
            "goal_seconds": goal_seconds,
            "predicted_per_second": limit,
            "measured_per_second": found,
            "error": off,
            "most": MOST_LIMIT_ERROR,
            "met": off is not None and off <= MOST_LIMIT_ERROR,
        },
    }


def table(rows: Sequence[Row], found: Mapping[str, Mapping[str, Any]]) -> Table:
    header = "load, asked /s, came /s, requests, failed, hit ratio planned, measured, by the engine"
    cells = [
        (
            kind,
            f"{asked:.2f}",
            f"{one.requests_per_second:.2f}",
            one.requests,
            one.failed,
            *(f"{it:.1%}" for it in (plan["hit_ratio"], one.hit_ratio, one.engine_hit_ratio)),
            milliseconds(plan["ttft_p90_seconds"]) if plan["ttft_p90_seconds"] else "overload",
            milliseconds(one.ttft_p90_seconds),
        )
        for kind, asked, plan, one in rows
    ]
    hits, limit = found["hit_ratio"], found["limit"]
    broke = "it did not break between the loads that ran"
    if limit["error"] is not None:
        broke = f"it broke at {limit['measured_per_second']:.2f}: off by {limit['error']:.0%}"
    note = (
        f"Hit ratio: off by at most {100 * hits['worst_error']:.1f} points, of "
        f"{100 * hits['most']:g} allowed ({'pass' if hits['met'] else 'miss'}).\n"
        f"The goal of {milliseconds(limit['goal_seconds'])} ms at p90 was to break at "
        f"{limit['predicted_per_second']:.2f} requests a second, and {broke}, of "
        f"{limit['most']:.0%} allowed ({'pass' if limit['met'] else 'miss'})."
    )
    return Table([*header.split(", "), "p90 ms planned", "measured"], cells, note)
