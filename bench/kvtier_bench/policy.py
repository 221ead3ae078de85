"""Measures the policies: hit ratios and times to first token in simulation, and their own cost."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kvtier.planning.inputs.synthetic import BLOCK_TOKENS, SHAPES, coarsened, synthetic_trace
from kvtier.planning.inputs.trace import TraceRequest, distinct_blocks, read_trace
from kvtier.planning.simulator.four_tiers import simulate_four_tiers
from kvtier.planning.simulator.hardware import Hardware
from kvtier.planning.simulator.hindsight import FOLDS, Hindsight
from kvtier.planning.simulator.one_tier import simulate_one_tier
from kvtier.planning.simulator.replay import Replay
from kvtier.planning.simulator.sweep import capacities, gap_closed
from kvtier.policy.eviction.factory import make_policy
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.policy.index import make_tier_states
from kvtier.policy.placement import PlacementIndex

Progress = Callable[[str], None]
PARTS = ("one_tier", "four_tiers", "synthetic", "eviction")

_HINDSIGHTS = {"hindsight": FOLDS, "hindsight_in_sample": 1}
_CHAIN_CHUNKS = 20
_SWAP_SECONDS = (60, 150, 300, 900, math.inf)
# Pairs of `large_tokens` and `cheap_seconds`. The first never drops for being cheap.
_DROPS = ((math.inf, 0.0), (0, 0.1), (0, 0.25), (0, 0.5), (8192, 2.0))
# The policies are compared at the speed of the drive, not of its write budget.
_HARDWARE = Hardware(disk_write_bytes_per_day=math.inf)
_SEARCH_BLOCKS = 300_000


def run(
    traces: Sequence[Path],
    progress: Progress,
    *,
    block_tokens: int = 512,
    parts: Sequence[str] = PARTS,
    has_hindsight: bool = False,
) -> dict[str, Any]:
    """All but `eviction` and each `seconds` is simulated, and so the same on every machine."""
    figures: dict[str, Any] = {part: {} for part in parts}
    for path in traces:
        requests = read_trace(path, block_tokens)
        if "one_tier" in parts:
            progress(f"{path.name} on one tier")
            figures["one_tier"][path.name] = one_tier(requests, block_tokens, has_hindsight)
        if "four_tiers" in parts:
            progress(f"{path.name} on four tiers")
            figures["four_tiers"][path.name] = four_tiers(requests, block_tokens, progress)
    for shape in SHAPES if "synthetic" in parts else ():
        progress(f"a synthetic trace: {shape}")
        figures["synthetic"][shape] = one_tier(synthetic_trace(shape, 8000), BLOCK_TOKENS)
    if "eviction" in parts:
        progress("evictions among ten thousand chunks, and among a million")
        small, large = eviction(10_000), eviction(1_000_000)
        ratio = large["eviction_seconds"] / small["eviction_seconds"]
        figures["eviction"] = {"small": small, "large": large, "ratio": ratio}
    return figures


def one_tier(
    requests: list[TraceRequest], block_tokens: int, has_hindsight: bool = False
) -> dict[str, Any]:
    sizes = capacities(distinct_blocks(requests))
    ratios: dict[str, list[float]] = {"lru": [], "learned": [], "belady": []}
    slowest_seconds = 0.0
    for name, row in ratios.items():
        for size in sizes:
            began = time.perf_counter()
            row.append(simulate_one_tier(requests, name, block_tokens, size).hit_ratio)
            slowest_seconds = max(slowest_seconds, time.perf_counter() - began)
    leads = [ours - lru for ours, lru in zip(ratios["learned"], ratios["lru"], strict=True)]
    figures = {
        "capacity_blocks": sizes,
        "hit_ratio": ratios,
        "gap_closed": gap_closed(ratios["learned"], ratios["lru"], ratios["belady"]),
        "least_lead_over_lru": min(leads),
        "seconds": slowest_seconds,
    }
    for name, folds in _HINDSIGHTS.items() if has_hindsight else ():
        hazard = Hindsight(requests, block_tokens, folds)
        row = ratios[name] = [
            simulate_one_tier(requests, "learned", block_tokens, size, hazard).hit_ratio
            for size in sizes
        ]
        figures[f"gap_closed_{name}"] = gap_closed(row, ratios["lru"], ratios["belady"])
    return figures


def four_tiers(
    requests: list[TraceRequest], block_tokens: int, progress: Progress
) -> dict[str, Any]:
    settings = best_threshold(requests, block_tokens, progress)
    outcomes = {}
    for name in ("learned", "lru", "lru-split", "recompute", "threshold"):
        progress(f"  {name}")
        outcomes[name] = simulate_four_tiers(
            requests, name, block_tokens, _HARDWARE, settings if name == "threshold" else None
        )
    rival = min(outcomes[name].ttft_mean_seconds for name in ("lru", "recompute", "threshold"))
    chosen = {
        name: getattr(settings, name) for name in ("swap_seconds", "large_tokens", "cheap_seconds")
    }
    return {
        "policies": {name: asdict(outcome) for name, outcome in outcomes.items()},
        "best_threshold": {name: None if it == math.inf else it for name, it in chosen.items()},
        "mean_ttft_to_best_baseline": outcomes["learned"].ttft_mean_seconds / rival,
    }


def best_threshold(
    requests: list[TraceRequest], block_tokens: int, progress: Progress
) -> PolicySettings:
    """Searches the time-out and then the drop rule, in longer blocks if the trace is large."""
    factor = max(sum(len(request.blocks) for request in requests) // _SEARCH_BLOCKS, 1)
    coarse = coarsened(requests, factor)
    tried: dict[PolicySettings, float] = {}

    def best(swaps: Sequence[float], drops: Sequence[tuple[float, float]]) -> PolicySettings:
        for swap, (large, cheap) in ((swap, drop) for swap in swaps for drop in drops):
            it = PolicySettings(swap_seconds=swap, large_tokens=large, cheap_seconds=cheap)
            if it not in tried:
                outcome = simulate_four_tiers(
                    coarse, "threshold", block_tokens * factor, _HARDWARE, it
                )
                tried[it] = outcome.ttft_mean_seconds
                progress(f"  threshold at {swap} s, {large} tokens, {cheap} s: {tried[it]:.4f} s")
        return min(tried, key=tried.__getitem__)

    return best([best(_SWAP_SECONDS, _DROPS[:1]).swap_seconds], _DROPS)


def eviction(chunks: int) -> dict[str, float]:
    """Fill a tier with conversations, and then time the room that each new one needs.

    An eviction is the choice of a victim and its removal. The longest call is of any kind.
    """
    tiers = make_tier_states([("host", chunks + _CHAIN_CHUNKS)])
    tier = tiers[0]
    replay = Replay(PlacementIndex(tiers, make_policy("learned", tiers)), 256, 1)
    placement = replay.placement
    filled = chunks // _CHAIN_CHUNKS
    spent, longest_seconds = [], 0.0
    # A full collection scans every chunk of any policy, and is the daemon's to schedule.
    gc.disable()
    try:
        for number in range(filled + 4000):
            now = number / 10
            blocks = list(range(number * _CHAIN_CHUNKS, (number + 1) * _CHAIN_CHUNKS))
            request = TraceRequest(now, 256 * _CHAIN_CHUNKS, blocks, number % 997)
            chain = replay.known(request)
            began = time.perf_counter()
            replay.save(request, chain, b"session", now)
            for chunk in chain:
                placement.add(chunk, tier, 1)
            saved = time.perf_counter()
            while tier.chunks > chunks:
                victim = placement.policy.victim(tier, now, lambda _: True)
                assert victim is not None
                placement.remove(victim, tier, 1)
            if number >= filled:
                spent.append(time.perf_counter() - saved)
                longest_seconds = max(longest_seconds, saved - began, spent[-1])
    finally:
        gc.enable()
    return {
        "chunks": chunks,
        "eviction_seconds": statistics.fmean(spent) / _CHAIN_CHUNKS,
        "longest_call_seconds": longest_seconds,
    }
