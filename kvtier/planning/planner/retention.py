"""How long KV is worth keeping in each tier: the seconds that it saves, against its rent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvtier.planning.planner.catalog import MONTH_SECONDS, Prices
from kvtier.planning.planner.tiering import Tiering, TierShare
from kvtier.planning.planner.worker import WorkerModel

_ROUNDS = 3
_LEAST_PRICE = 1e-9
"""A tier that costs nothing has no break-even, and JSON no infinity."""


class RetentionTimes(NamedTuple):
    keep_seconds: float
    """The time-out that pays best for this workload, given the other tiers."""
    break_even_seconds: float
    """For a median session that is sure to return, against recomputing it."""


def retention_by_tier(
    worker: WorkerModel, tiering: Tiering, tiers: Sequence[TierShare], off: set[str], prices: Prices
) -> dict[str, RetentionTimes]:
    """`tiers` go from fast to slow. Those in `off` are priced, but stand in for no other."""
    second = prices.gpu(worker.gpu) * worker.gpus / 3600
    compute, loads, gaps = tiering.compute_seconds, tiering.load_bytes, tiering.gaps
    seconds = {tier.name: tiering.restore(compute, loads, tier.link)[1] for tier in tiers}
    bills = {tier.name: _bill(worker, tiering, tier.name, prices) for tier in tiers}
    reach = dict.fromkeys(seconds, 0)
    # Each tier's best time-out depends on the others', so go round until they have settled.
    for name in [*reversed(seconds)] * _ROUNDS:
        otherwise = compute.copy()
        for other in seconds.keys() - off - {name}:
            otherwise[: reach[other]] = np.minimum(otherwise, seconds[other])[: reach[other]]
        rent, put, get = bills[name]
        gains = np.maximum((otherwise - seconds[name]) * second - get * loads, 0)
        costs = rent * tiering.held_bytes(gaps) + put * tiering.written_bytes
        reach[name] = int(np.argmax([0.0, *(np.cumsum(gains) / tiering.count - costs)]))
    tokens = np.array([max(worker.workload.session_at(50), 1)], np.float64)
    cold, size_bytes = worker.prefill_seconds(0, tokens), tiering.stored_bytes(tokens)
    load = worker.model.kv_bytes(tokens, worker.gpus) + tiering.snapshots.size_bytes
    found = {}
    for tier in tiers:
        rent, put, get = bills[tier.name]
        gain = (cold - tiering.restore(cold, load, tier.link)[1]) * second / size_bytes
        keep = float(gaps[reach[tier.name] - 1]) if reach[tier.name] else 0.0
        found[tier.name] = RetentionTimes(keep, max(float(gain[0]) - put - get, 0.0) / rent)
    return found


def _bill(
    worker: WorkerModel, tiering: Tiering, tier: str, prices: Prices
) -> tuple[float, float, float]:
    """In dollars, for a byte: to hold it for a second, to write it, and to read it."""
    if tier == "gpu":
        # Where memory binds, a share of the KV memory is that share of the worker.
        capacity_bytes = worker.kv_bytes + worker.gpu_tier_bytes * worker.gpus
        return prices.gpu(worker.gpu) * worker.gpus / 3600 / capacity_bytes, 0.0, 0.0
    objects = (tier == "s3") * tiering.objects_per_byte
    return (
        max(getattr(prices, tier), _LEAST_PRICE) / 1e9 / MONTH_SECONDS,
        objects * prices.s3_put,
        objects * prices.s3_get,
    )
