"""Makes a `CapacityPlan` from `PlanInputs`."""

import math
from dataclasses import replace

from kvtier.core.errors import InvalidArgument
from kvtier.planning.models.architecture import Architecture
from kvtier.planning.planner import caveats
from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.queueing import SteadyState
from kvtier.planning.planner.results import (
    CapacityPlan,
    Concurrency,
    LayerSizes,
    LoadCheck,
    Replayed,
    Served,
    SessionSize,
    Stored,
    TierSize,
    WorkerSize,
)
from kvtier.planning.planner.sizing import Sizing, Unservable, best_sizing
from kvtier.planning.planner.tiering import TierShare, TierUse
from kvtier.planning.planner.workload import Prefixes
from kvtier.planning.simulator.four_tiers import simulate_four_tiers
from kvtier.planning.simulator.hardware import SHARED_TIERS, Hardware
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
        model.dtype,
        workload.source,
        math.ceil(model.session_bytes(1)) - model.state_bytes(),
        sessions["p50"].kv_bytes,
        model.state_bytes(),
        _layers(model),
        sessions,
        inputs.redundancy,
        warnings=[*model.warnings, *problems, *workload.warnings],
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


def _layers(model: Architecture) -> list[LayerSizes]:
    layers = [
        LayerSizes(count, layer.shape, count * layer.token_bytes.on(1), layer.window)
        for layer, count in model.kinds_of_layer()
    ]
    return layers + [
        LayerSizes(count, state.shape, state_bytes=round(count * state.on(1)))
        for state, count in model.kinds_of_state()
    ]


def _with_sizing(plan: CapacityPlan, sizing: Sizing) -> CapacityPlan:
    inputs, worker = sizing.inputs, sizing.worker
    limits = worker.limits(sizing.goals.token_seconds)
    rate, stored = sizing.rate, _stored(sizing)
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
            worker.gpu,
            worker.gpus,
            worker.weight_bytes,
            int(worker.kv_bytes),
            int(worker.live_bytes),
            *sizing.goals,
        ),
        concurrency=Concurrency(
            min(limits) / worker.gpus, min(limits), limits.bound_by, limits._asdict()
        ),
        check=_check(sizing, rate, gpus, min(limits)) if rate and gpus else None,
        with_tiering=_served(sizing, sizing.most, sizing.limited_by, gpus),
        without_tiering=_served(sizing, sizing.plain_most, sizing.plain_limited_by, gpus),
        stored=stored,
        tiers={tier.name: _tier_size(sizing, tier, gpus, stored) for tier in sizing.tiers},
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


def _stored(sizing: Sizing) -> Stored:
    worker, tiering, snapshots = sizing.worker, sizing.tiering, sizing.tiering.snapshots
    tokens = worker.workload.session_at(50)
    return Stored(
        tiering.token_bytes,
        snapshots.size_bytes,
        tiering.new_tokens,
        snapshots.per_turn,
        int(tiering.written_bytes),
        int(tiering.written_bytes * sizing.most.rate * 86400),
        float(snapshots.kept(tokens)),
        int(tiering.stored_bytes(tokens)),
        int(worker.model.kv_bytes(tokens, worker.gpus)) + snapshots.size_bytes,
        float(worker.prefill_seconds(0, tokens)),
        snapshots.payback_tokens,
    )


def _tier_size(sizing: Sizing, tier: TierShare, gpus: int | None, stored: Stored) -> TierSize:
    use = sizing.most.uses.get(tier.name, TierUse(0.0, 0.0, 0.0))
    written = sizing.most.rate * sizing.tiering.written_bytes * use.stored_share * 86400
    return TierSize(
        int(tier.size_bytes),
        int(tier.size_bytes) * (gpus // sizing.worker.gpus) if gpus else None,
        tier.name in sizing.inputs.sizes,
        use.hit_ratio,
        use.horizon_seconds,
        *sizing.retention[tier.name],
        int(written) if tier.name in SHARED_TIERS else 0,
        tier.link.latency_seconds + stored.load_bytes_per_session / tier.link.bytes_per_second,
    )


def _replayed(sizing: Sizing) -> list[Replayed]:
    """The daemon's own policies on the whole trace, at each tier's bytes per request a second."""
    prefixes = sizing.inputs.workload.prefixes
    assert prefixes is not None
    rows, rate = [], prefixes.rate
    for tier in sizing.tiers:
        if size_bytes := tier.size_bytes * rate / sizing.most.rate:
            ratios = (_simulated(sizing, prefixes, name, size_bytes) for name in ("lru", "learned"))
            estimate = sizing.tiering.found_ratio(size_bytes, rate)
            rows.append(Replayed(tier.name, estimate, *ratios))
    return rows


def _simulated(sizing: Sizing, prefixes: Prefixes, policy: str, size_bytes: float) -> float:
    requests, block_tokens, _ = prefixes
    worker = sizing.worker
    if not sizing.tiering.snapshots.size_bytes:
        blocks = int(size_bytes // (block_tokens * sizing.tiering.token_bytes))
        return simulate_one_tier(requests, policy, block_tokens, blocks).hit_ratio
    # Only this simulator knows snapshots. With a worker for each request, none waits.
    tiers = {"host": max(int(size_bytes), 1)}
    hardware = Hardware(worker.model, worker.gpu, len(requests), worker.gpus, tiers)
    return simulate_four_tiers(requests, policy, block_tokens, hardware).hit_ratio
