"""The restore plan: what to load and what to compute, and how long each way should take."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from kvtier.core.chunks import ChunkInfo
from kvtier.policy.costs.model import Costs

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
    positions = [min(max(at, start), end) for at in (start, *edges, end)]
    sources, sizes = [None, *tiers, None], [0, *(chunk.size_bytes for chunk in chunks), 0]
    (a, b, *_), pressure = costs.prefill(namespace), costs.pressure(namespace, now)
    compute = [(e - s) * (a + b * (e + s)) * pressure for s, e in pairwise(positions)]
    places: defaultdict[str | None, list[int]] = defaultdict(list)
    for at, (first, last) in enumerate(pairwise(positions)):
        if first < last:
            places[sources[at]].append(at)
    missing = places.pop(None, [])

    # The seconds of each part: loaded on the way forward, loaded backward, and so on.
    loading, backward, lacking = ([0.0] * len(compute) for _ in range(3))
    for at in missing:
        lacking[at] = compute[at]
    forward, fast_seconds, fast_tiers = lacking.copy(), 0.0, set()
    for name, here in places.items():
        assert name is not None
        link = costs.link(name)
        delay = costs.queue_seconds(name) + link.latency_seconds
        for at in here:
            loading[at] = sizes[at] / link.bytes_per_second
        seconds = sum(map(loading.__getitem__, here)) + delay
        if seconds * FAST <= sum(map(compute.__getitem__, here)):
            fast_tiers.add(name)
            fast_seconds += seconds
        else:
            for at in here:
                backward[at], forward[at] = loading[at], compute[at]
            backward[here[-1]] += delay
        loading[here[0]] += delay

    def worker(ready: float, seconds: float) -> float:
        return max(ready, wait_seconds) + seconds if seconds > 0 else ready

    loaded_before, missing_after = _before(loading), _after(lacking)
    computed_before = _before(forward)
    reach = missing[0] if missing else len(compute)
    by_prefix = list(map(worker, loaded_before[: reach + 1], _after(compute)))
    by_meet = [
        worker(max(worker(fast_seconds, computing), slow + fast_seconds), rest)
        for computing, slow, rest in zip(
            computed_before, _after(backward), missing_after, strict=True
        )
    ]
    prefix, meet = by_prefix.index(min(by_prefix)), by_meet.index(min(by_meet))
    return RestoreEstimate(
        recompute_seconds=by_prefix[0],
        load_seconds=worker(loaded_before[-1], missing_after[0]),
        prefix_end=positions[prefix],
        prefix_seconds=by_prefix[prefix],
        meet=positions[meet],
        split_seconds=by_meet[meet],
        fast_tiers=frozenset(fast_tiers),
        split_compute_seconds=computed_before[meet] + missing_after[meet],
    )


def _before(seconds: list[float]) -> list[float]:
    """For each position, the sum of the parts before it."""
    return list(accumulate(seconds, initial=0.0))


def _after(seconds: list[float]) -> list[float]:
    return _before(seconds[::-1])[::-1]
