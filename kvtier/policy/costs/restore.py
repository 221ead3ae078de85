"""The restore plan: what to load and what to compute, and how long each way should take."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvtier.core.chunks import ChunkInfo
from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.ages import Floats

# A split could gain a sixth at most over loading from a tier this many times faster than prefill.
FAST = 5.0


@dataclass(frozen=True)
class RestoreEstimate:
    """Predicted seconds until all of `start..end` is ready, by each way. Positions are tokens."""

    recompute_seconds: float
    load_seconds: float
    """Load all that is stored, and compute the rest."""
    prefix_end: int
    prefix_seconds: float
    """The best for an engine that takes only a prefix: load to `prefix_end`, and compute on."""
    meet: int
    split_seconds: float
    """Before `meet` the worker goes forward: it loads from `fast_tiers` and computes the rest.
    Meanwhile the slow tiers load backward to `meet`. What is missing after it is computed last."""
    fast_tiers: frozenset[str]
    split_compute_seconds: float
    """The part of a split that the worker spends computing."""


def plan_restore(
    costs: Costs,
    namespace: bytes,
    chunks: Sequence[ChunkInfo],
    tiers: Sequence[str | None],
    now: float,
    *,
    start: int = 0,
    end: int | None = None,
    wait_seconds: float = 0.0,
) -> RestoreEstimate:
    """`chunks` are consecutive, and `tiers` has the source of each, or None if it is missing.

    Tokens before `start` are the worker's own. Those after the last chunk, up to `end`, are
    missing. The worker can begin to compute after `wait_seconds`.
    """
    edges = [chunk.start for chunk in chunks]
    edges.append(chunks[-1].start + chunks[-1].tokens if chunks else start)
    end = max(edges[-1] if end is None else end, start)
    # A missing stretch on either side, which may be empty, makes the parts cover `start..end`.
    positions = np.array([start, *edges, end], np.float64).clip(start, end)
    tokens = np.diff(positions)
    sizes = np.array([0, *(chunk.size_bytes for chunk in chunks), 0], np.float64)
    names = [name for name in dict.fromkeys(tiers) if name is not None]
    numbers = {None: -1} | {name: at for at, name in enumerate(names)}
    sources = np.array([-1, *map(numbers.__getitem__, tiers), -1])
    curve = costs.prefill(namespace)
    compute = tokens * (curve.a + curve.b * (positions[1:] + positions[:-1]))
    compute *= costs.pressure(namespace, now)

    # Each of these is indexed by position: the seconds for what lies before it, or after it.
    loaded_before, slow_after = np.zeros(len(positions)), np.zeros(len(positions))
    fast_seconds, fast_tiers = 0.0, set()
    is_slow, is_missing = np.zeros(len(tokens), bool), (sources < 0) & (tokens > 0)
    for at, name in enumerate(names):
        is_here = (sources == at) & (tokens > 0)
        if not is_here.any():
            continue
        link = costs.link(name)
        delay = costs.queue_seconds(name) + link.latency_seconds
        moving = sizes * is_here / link.bytes_per_second
        before = _before(moving)
        loaded_before += before + delay * (before > 0)
        if (before[-1] + delay) * FAST <= compute[is_here].sum():
            fast_tiers.add(name)
            fast_seconds += before[-1] + delay
        else:
            after = _before(moving[::-1])[::-1]
            slow_after += after + delay * (after > 0)
            is_slow |= is_here

    def worker(ready: Floats | float, seconds: Floats) -> Floats:
        return np.where(seconds > 0, np.maximum(ready, wait_seconds), ready) + seconds

    computed_after = _before(compute[::-1])[::-1]
    missing_after = _before((compute * is_missing)[::-1])[::-1]
    reach = int(is_missing.argmax()) if is_missing.any() else len(tokens)
    by_prefix = worker(loaded_before, computed_after)[: reach + 1]
    forward = _before(compute * (is_slow | is_missing))
    by_meet = worker(
        np.maximum(worker(fast_seconds, forward), slow_after + fast_seconds), missing_after
    )
    prefix, meet = int(by_prefix.argmin()), int(by_meet.argmin())
    return RestoreEstimate(
        recompute_seconds=float(by_prefix[0]),
        load_seconds=float(worker(loaded_before[-1], missing_after[:1])[0]),
        prefix_end=int(positions[prefix]),
        prefix_seconds=float(by_prefix[prefix]),
        meet=int(positions[meet]),
        split_seconds=float(by_meet[meet]),
        fast_tiers=frozenset(fast_tiers),
        split_compute_seconds=float(forward[meet] + missing_after[meet]),
    )


def _before(seconds: Floats) -> Floats:
    return np.concatenate(([0.0], seconds.cumsum()))
