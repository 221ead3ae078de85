"""Where a chain is, whether it will return, what each option costs, and what happens next."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap

import numpy as np

from kvtier.policy.costs.model import Costs
from kvtier.policy.costs.restore import plan_restore
from kvtier.policy.eviction.ages import EDGES
from kvtier.policy.eviction.factory import expires_at, idle_seconds
from kvtier.policy.eviction.learned.policy import LearnedPolicy
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.placement import PlacementIndex

HORIZONS_SECONDS = (60, 600, 3600, 86400)


@dataclass(frozen=True)
class PlannedAction:
    tier: str
    action: str
    """"write" to the tier, "leave" it for a slower one that has a copy, "drop" or "stay"."""
    in_seconds: float | None
    """None where no time can be told."""
    reason: str


@dataclass(frozen=True)
class Explanation:
    tokens_by_tier: dict[str, int]
    """A token counts in each tier that has it."""
    idle_seconds: float | None
    return_chance: dict[int, float]
    """Within each of `HORIZONS_SECONDS` from now. Empty under a policy that does not learn."""
    restore_seconds: dict[str, float]
    """As things stand, by "recompute", "load" and "split"; and if all were in each tier."""
    prefill_source: str
    steps: list[PlannedAction]
    measured_prefill_seconds: float | None
    """The whole history on an idle worker. None until workers have reported timings."""


def explain(
    placement: PlacementIndex,
    costs: Costs,
    namespace: bytes,
    chain: Sequence[Chunk],
    tokens: int,
    now: float,
    scarce_tiers: Collection[str] = ("gpu",),
) -> Explanation:
    """`tokens` is the history's length. `scarce_tiers` are those that have idle time-outs."""
    infos = [chunk.info for chunk in chain]
    sources = [
        tier_state.name if tier_state else None for tier_state in map(placement.fastest, chain)
    ]
    plan = plan_restore(costs, namespace, infos, sources, now, end=tokens)
    seconds = {
        "recompute": plan.recompute_seconds,
        "load": plan.load_seconds,
        "split": plan.split_seconds,
    }
    held: Counter[str] = Counter()
    steps = []
    size_bytes = sum(info.size_bytes for info in infos)
    covered = infos[-1].start + infos[-1].tokens if infos else tokens
    rest_seconds = costs.prefill_seconds(namespace, min(covered, tokens), tokens, now)
    for tier_state in placement.tiers if chain else ():
        seconds[tier_state.name] = costs.load_seconds(tier_state.name, size_bytes) + rest_seconds
        is_written = tier_state.name not in ("host", "peer")
        if here := [chunk for chunk in chain if chunk.tiers & tier_state.bit]:
            held[tier_state.name] = sum(chunk.info.tokens for chunk in here)
            if tier_state.name != "peer":
                steps.append(
                    _leaving(
                        placement, _tail(here), tier_state, now, tier_state.name in scarce_tiers
                    )
                )
        elif held and is_written and _is_written(placement, _tail(chain), tier_state, now):
            steps.append(
                PlannedAction(tier_state.name, "write", None, "a copy there pays for the write")
            )
    chances = {}
    if chain and isinstance(placement.policy, LearnedPolicy):
        idle = max(now - chain[-1].used_at, 0.0)
        chance = placement.policy.forecast([_tail(chain)], now).chance[0]
        ahead = np.maximum(EDGES - idle, 0)
        chances = {s: float(np.interp(s, ahead, [0.0, *chance])) for s in HORIZONS_SECONDS}
    return Explanation(
        dict(held),
        now - chain[-1].used_at if chain else None,
        chances,
        seconds,
        costs.prefill(namespace).source,
        steps,
        costs.prefill(namespace).seconds(0, tokens) if costs.is_measured(namespace) else None,
    )


def hybrid_restore_seconds(
    placement: PlacementIndex,
    costs: Costs,
    namespace: bytes,
    bytes_by_tier: Mapping[str, int],
    position: int,
    tokens: int,
    now: float,
) -> dict[str, float]:
    """`Explanation.restore_seconds` for a hit that ends at a snapshot, and so can't be split."""
    rest_seconds = costs.prefill_seconds(namespace, position, tokens, now)
    seconds = {
        "recompute": costs.prefill_seconds(namespace, 0, tokens, now),
        "load": rest_seconds + sum(starmap(costs.load_seconds, bytes_by_tier.items())),
    }
    size_bytes = sum(bytes_by_tier.values())
    for tier in placement.tiers if position else ():
        seconds[tier.name] = rest_seconds + costs.load_seconds(tier.name, size_bytes)
    return seconds


def snapshot_reason(position: int, later: Sequence[int], others: int) -> str:
    """Why a session has a snapshot. `later` are its later ones, and `others` hold this one too."""
    if not later:
        return "the next turn starts here"
    if others:
        return (
            f"{others} other {'conversation shares' if others == 1 else 'conversations share'} it"
        )
    if len(later) == 1:
        return "the last reply may be tried again, or come back changed"
    return f"an edit of tokens {position}..{later[0]} starts here"


def _tail(chunks: Sequence[Chunk]) -> Chunk:
    """The last whole chunk, which speaks for the conversation better than a short one."""
    is_short = len(chunks) > 1 and chunks[-1].info.tokens < chunks[-2].info.tokens
    return chunks[-2 if is_short else -1]


def _is_written(placement: PlacementIndex, tail: Chunk, tier_state: TierState, now: float) -> bool:
    if not placement.policy.wants(tail, tier_state, now):
        return False
    if (budget := placement.budgets.get(tier_state)) is None:
        return True
    gain = placement.policy.gain(tail, tier_state, now)
    return budget.would_pass(placement.tenant_of(tail), gain, tail.used_at, now)


def _leaving(
    placement: PlacementIndex, tail: Chunk, tier_state: TierState, now: float, is_scarce: bool
) -> PlannedAction:
    policy = placement.policy
    action = "leave" if tail.tiers >= 2 * tier_state.bit else "drop"
    steps = []
    if is_scarce and (seconds := idle_seconds(policy, tail)) is not None:
        steps.append((tail.used_at + seconds - now, action, "its idle time-out"))
    if (at := expires_at(policy, tail)) is not None:
        steps.append((at - now, "drop", "the threshold rule's time-out"))
    is_full = tier_state.used_bytes > 0.95 * tier_state.capacity_bytes
    if is_full and isinstance(policy, LearnedPolicy) and policy.threshold(tier_state):
        idle = max(now - tail.used_at, 0.0)
        for seconds in (0.0, *(EDGES[idle < EDGES] - idle).tolist()):
            if policy.worths([tail], tier_state, now + seconds)[0] <= policy.threshold(tier_state):
                steps.append((seconds, action, "from then on, once others need its room"))
                break
    if steps:
        seconds, action, reason = min(steps)
        return PlannedAction(tier_state.name, action, max(seconds, 0.0), reason)
    if is_full:
        return PlannedAction(
            tier_state.name, action, None, "the tier is full, and others will need its room"
        )
    return PlannedAction(tier_state.name, "stay", None, "the tier has room")
