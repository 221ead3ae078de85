"""Makes a `CapacityPlan` from `PlanInputs`."""

from dataclasses import replace

from kvtier.core.errors import InvalidArgument
from kvtier.planning.planner import caveats
from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.queueing import SteadyState
from kvtier.planning.planner.results import (
    CapacityPlan,
    Concurrency,
    LoadCheck,
    Replayed,
    Served,
    SessionSize,
    TierSize,
    WorkerSize,
)
from kvtier.planning.planner.sizing import Sizing, Unservable, best_sizing
from kvtier.planning.planner.tiering import TierShare, TierUse
from kvtier.planning.simulator.hardware import SHARED_TIERS
from kvtier.planning.simulator.one_tier import simulate_one_tier

_PERCENTILES = (50, 90, 99)


def make_plan(inputs: PlanInputs, replay: bool = False) -> tuple[CapacityPlan, Sizing | None]:
    """Without a sizing, the plan has only the sizes of KV, and a warning that says why."""
    model, workload = inputs.model, inputs.workload
    if replay and workload.prefixes is None:
        raise InvalidArgument("--replay needs a --trace in JSON lines, which records prefixes")
    try:
        sizing, problems = best_sizing(inputs), []
    except Unservable as problem:
        sizing, problems = None, [str(problem)]
    sessions = {}
    for percentile in _PERCENTILES:
        tokens = workload.session_at(percentile)
        held = sizing.worker.holds(tokens) if sizing else None
        sessions[f"p{percentile}"] = SessionSize(tokens, int(model.session_bytes(tokens)), held)
    plan = CapacityPlan(
        model.name,
        model.describe(),
        workload.source,
        model.token_bytes(),
        sessions["p50"].kv_bytes,
        sessions,
        inputs.redundancy,
        warnings=[*problems, *workload.warnings],
        assumptions=[*model.notes, *workload.notes],
    )
    if sizing is None:
        return plan, None
    plan = _with_sizing(plan, sizing)
    return replace(
        plan,
        replayed=_replayed(sizing) if replay else [],
        warnings=plan.warnings + caveats.warnings(sizing, plan),
        assumptions=plan.assumptions + caveats.assumptions(sizing),
    ), sizing


def _with_sizing(plan: CapacityPlan, sizing: Sizing) -> CapacityPlan:
    inputs, worker = sizing.inputs, sizing.worker
    limits = worker.limits(sizing.goals.token_seconds)
    rate = sizing.rate
    gpus = needed = sizing.gpus_needed(sizing.most)
    if inputs.gpus is not None:
        if inputs.gpus < worker.gpus:
            raise InvalidArgument(
                f"--gpus {inputs.gpus} is less than the {worker.gpus} of one worker; "
                "raise it, or set --gpus-per-worker"
            )
        gpus = inputs.gpus - inputs.gpus % worker.gpus
    return replace(
        plan,
        gpus_needed=needed,
        worker=WorkerSize(
            worker.gpu, worker.gpus, worker.model.weight_bytes, int(worker.kv_bytes), *sizing.goals
        ),
        concurrency=Concurrency(
            min(limits) / worker.gpus, min(limits), limits.bound_by, limits._asdict()
        ),
        check=_check(sizing, rate, gpus, min(limits)) if rate and gpus else None,
        with_tiering=_served(sizing, sizing.most, sizing.limited_by, gpus),
        without_tiering=_served(sizing, sizing.plain_most, sizing.plain_limited_by, gpus),
        tiers={tier.name: _tier_size(sizing, tier, gpus) for tier in sizing.tiers},
    )


def _check(sizing: Sizing, rate: float, gpus: int, concurrency: int) -> LoadCheck:
    workers = gpus // sizing.worker.gpus
    load = sizing.tiered.at(rate / workers)
    # An overloaded worker has no steady state. It is at least as slow as at its most.
    seconds = (sizing.most if isinstance(load, str) else load).service_seconds
    share = rate / workers / sizing.most.rate
    users = rate * sizing.user_seconds
    return LoadCheck(
        gpus, rate, seconds, rate * seconds, workers * concurrency, users, share, share <= 1
    )


def _served(sizing: Sizing, most: SteadyState | None, limited_by: str, gpus: int | None) -> Served:
    if most is None:
        return Served(0.0, 0.0, limited_by)
    per_gpu = most.rate / sizing.worker.gpus
    users = per_gpu * sizing.user_seconds
    return Served(
        per_gpu,
        users,
        limited_by,
        most.hit_ratio,
        most.first_token_seconds,
        most.token_seconds,
        sizing.gpus_needed(most),
        users * gpus / sizing.inputs.redundancy if gpus else None,
    )


def _tier_size(sizing: Sizing, tier: TierShare, gpus: int | None) -> TierSize:
    use = sizing.most.uses.get(tier.name, TierUse(0.0, 0.0, 0.0))
    written = sizing.most.rate * sizing.tiering.new_bytes * use.stored_share * 86400
    return TierSize(
        int(tier.size_bytes),
        int(tier.size_bytes) * (gpus // sizing.worker.gpus) if gpus else None,
        tier.name in sizing.inputs.sizes,
        use.hit_ratio,
        use.horizon_seconds,
        *sizing.retention[tier.name],
        int(written) if tier.name in SHARED_TIERS else 0,
    )


def _replayed(sizing: Sizing) -> list[Replayed]:
    """The daemon's own policies on the whole trace, at each tier's bytes per request a second."""
    assert sizing.inputs.workload.prefixes is not None
    requests, block_tokens, rate = sizing.inputs.workload.prefixes
    rows = []
    for tier in sizing.tiers:
        if size_bytes := tier.size_bytes * rate / sizing.most.rate:
            blocks = int(size_bytes // (block_tokens * sizing.tiering.token_bytes))
            runs = (
                simulate_one_tier(requests, n, block_tokens, blocks) for n in ("lru", "learned")
            )
            estimate = sizing.tiering.found_ratio(size_bytes, rate)
            rows.append(Replayed(tier.name, estimate, *(run.hit_ratio for run in runs)))
    return rows
