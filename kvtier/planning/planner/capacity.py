"""Makes a `CapacityPlan` from `PlanInputs`."""

import math
from dataclasses import replace

from kvtier.core.errors import InvalidArgument
from kvtier.planning.models.architecture import Architecture
from kvtier.planning.planner.catalog import whole
from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.output import caveats
from kvtier.planning.planner.queueing import SteadyState
from kvtier.planning.planner.results import (
    Alternative,
    CapacityPlan,
    Concurrency,
    Fleet,
    LayerSizes,
    LoadCheck,
    Replayed,
    Served,
    SessionSize,
    Stored,
    TierSize,
    WorkerSize,
)
from kvtier.planning.planner.retention import RetentionTimes, retention_by_tier
from kvtier.planning.planner.search import Found, Option, search
from kvtier.planning.planner.sizing import Sizing, Unservable
from kvtier.planning.planner.tiering import TierShare, TierUse
from kvtier.planning.planner.workload import Prefixes
from kvtier.planning.simulator.four_tiers import simulate_four_tiers
from kvtier.planning.simulator.hardware import SHARED_TIERS, Hardware
from kvtier.planning.simulator.one_tier import simulate_one_tier

_PERCENTILES = (50, 90, 99)


def make_plan(inputs: PlanInputs, replay: bool = False) -> tuple[CapacityPlan, Found | None]:
    """If no fleet is found, the plan has only the sizes of KV, and a warning that says why."""
    model, workload = inputs.model, inputs.workload
    if replay and workload.prefixes is None:
        raise InvalidArgument("--replay needs a --trace in JSON lines, which records prefixes")
    try:
        found, problems = search(inputs), []
    except Unservable as problem:
        found, problems = None, [str(problem)]
    sessions = {}
    for percentile in _PERCENTILES:
        tokens = workload.session_at(percentile)
        held = found.best.worker.holds(tokens) if found else None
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
        inputs.fitted is not None,
        warnings=[*model.warnings, *problems, *workload.warnings],
        assumptions=[*model.notes, *workload.notes],
    )
    if found is None:
        return plan, None
    plan, sizing = _with_fleet(plan, found), found.best
    return replace(
        plan,
        replayed=_replayed(sizing) if replay else [],
        warnings=plan.warnings + caveats.warnings(sizing, plan),
        assumptions=plan.assumptions + caveats.assumptions(sizing),
    ), found


def _layers(model: Architecture) -> list[LayerSizes]:
    layers = [
        LayerSizes(count, layer.shape, count * layer.token_bytes.on(1), layer.window)
        for layer, count in model.kinds_of_layer()
    ]
    return layers + [
        LayerSizes(count, state.shape, state_bytes=round(count * state.on(1)))
        for state, count in model.kinds_of_state()
    ]


def _with_fleet(plan: CapacityPlan, found: Found) -> CapacityPlan:
    sizing = found.best
    inputs, worker = sizing.inputs, sizing.worker
    limits = worker.limits(sizing.goals.token_seconds)
    rate, stored = inputs.peak_rate, _stored(sizing)
    gpus = inputs.gpus - inputs.gpus % worker.gpus if inputs.gpus else sizing.gpus_needed
    off = {tier.name for tier in sizing.tiers if not tier.size_bytes}
    retention = retention_by_tier(worker, sizing.tiering, sizing.tiers, off, inputs.prices)
    tiers = {
        tier.name: _tier_size(sizing, tier, gpus, stored, retention[tier.name])
        for tier in sizing.tiers
    }
    return replace(
        plan,
        gpus_needed=sizing.gpus_needed,
        fleet=_fleet(sizing, gpus, tiers["disk"]),
        alternatives=list(map(_alternative, found.options)),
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
        with_tiering=_served(sizing, gpus),
        without_tiering=_served(found.plain, gpus)
        if found.plain
        else Served(0.0, 0.0, sizing.kind.queue(None).most(sizing.goals)[1]),
        stored=stored,
        tiers=tiers,
    )


def _fleet(sizing: Sizing, gpus: int | None, disk: TierSize) -> Fleet:
    inputs, worker, storage = sizing.inputs, sizing.worker, sizing.storage
    server, prices = inputs.server, inputs.prices
    share = server.share_of(worker.gpus)
    workers = gpus // worker.gpus if gpus else whole(1 / share)
    per_server = min(1 / share, workers)
    rate = inputs.peak_rate or workers * sizing.most.rate / inputs.redundancy
    bill = sizing.kind.bill(storage, workers, rate)
    host_bytes, drives = round(storage.host_bytes * per_server), whole(storage.drives * per_server)
    settings = {"host_memory": _setting(host_bytes), "disk_size": "0"}
    if drives:
        settings["disk_size"] = _setting(storage.disk_bytes * per_server / drives)
        budget = inputs.disk_write_bytes_per_day
        settings["disk_writes_per_day"] = _setting(
            server.drive_bytes * server.drive_writes_per_day
            if budget is None
            else budget * per_server / drives
        )
    if storage.s3_bytes:
        settings["s3_size"] = _setting(storage.s3_bytes * workers)
    if worker.gpu_tier_bytes:
        settings["gpu_memory"] = _setting(worker.gpu_tier_bytes)
    return Fleet(
        worker.gpu,
        workers * worker.gpus,
        worker.gpus,
        whole(workers * share),
        storage.host_bytes * workers,
        host_bytes,
        server.drives_in_all(workers, worker.gpus, storage.drives),
        drives,
        server.drive_bytes,
        disk.write_bytes_per_day / (storage.drives * server.drive_bytes) if drives else 0.0,
        storage.s3_bytes * workers,
        sum(bill),
        bill._asdict(),
        {"gpu": prices.gpu(worker.gpu), "host": prices.host, "disk": prices.disk, "s3": prices.s3},
        settings if any(tier.size_bytes for tier in sizing.tiers) else {},
    )


def _setting(size_bytes: float) -> str:
    """As a config file takes it."""
    if size_bytes == math.inf:
        return "unlimited"
    for unit, unit_bytes in (("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20)):
        if size_bytes >= unit_bytes and abs(math.remainder(size_bytes, unit_bytes)) < 1024:
            return f"{round(size_bytes / unit_bytes)}{unit}"
    return str(round(size_bytes))


def _alternative(option: Option) -> Alternative:
    tiered, plain = option
    users = tiered.kind.rate * tiered.inputs.user_seconds
    return Alternative(
        tiered.worker.gpu,
        tiered.worker.gpus,
        tiered.gpus_needed,
        tiered.dollars if tiered.gpus_needed else None,
        tiered.dollars / users,
        plain.dollars / users if plain else None,
    )


def _check(sizing: Sizing, rate: float, gpus: int, concurrency: int) -> LoadCheck:
    workers = gpus // sizing.worker.gpus
    load = sizing.queue.at(rate / workers)
    steady = load if isinstance(load, SteadyState) else None
    # An overloaded worker has no steady state. It is at least as slow as at its most.
    seconds = (steady or sizing.most).service_seconds
    most = workers * sizing.most.rate
    return LoadCheck(
        gpus,
        rate,
        seconds,
        rate * seconds,
        workers * concurrency,
        rate * sizing.inputs.user_seconds,
        rate / most,
        rate <= most,
        most,
        sizing.queue.hit_ratio(rate / workers),
        steady.first_token_seconds if steady else None,
        steady.token_seconds if steady else None,
    )


def _served(sizing: Sizing, gpus: int | None) -> Served:
    most, size = sizing.most, sizing.worker.gpus
    users = most.rate / size * sizing.inputs.user_seconds
    return Served(
        most.rate / size,
        users,
        sizing.limited_by,
        most.hit_ratio,
        most.first_token_seconds,
        most.token_seconds,
        sizing.gpus_needed,
        users * gpus / sizing.inputs.redundancy if gpus else None,
        size,
        sizing.dollars if sizing.gpus_needed else None,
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


def _tier_size(
    sizing: Sizing, tier: TierShare, gpus: int | None, stored: Stored, retention: RetentionTimes
) -> TierSize:
    use = sizing.most.uses.get(tier.name, TierUse(0.0, 0.0, 0.0))
    written = sizing.most.rate * sizing.tiering.written_bytes * use.stored_share * 86400
    return TierSize(
        int(tier.size_bytes),
        int(tier.size_bytes) * (gpus // sizing.worker.gpus) if gpus else None,
        tier.name in sizing.inputs.sizes,
        use.hit_ratio,
        use.horizon_seconds,
        *retention,
        int(written) if tier.name in SHARED_TIERS else 0,
        tier.link.latency_seconds + stored.load_bytes_per_session / tier.link.bytes_per_second,
        use.stored_share,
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
