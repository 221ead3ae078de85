"""What a plan takes for granted, and what its reader should be warned of."""

from kvtier.core.units import format_duration, format_size
from kvtier.planning.planner.catalog import GPUS, MONTH_HOURS
from kvtier.planning.planner.results import CapacityPlan
from kvtier.planning.planner.sizing import Sizing
from kvtier.planning.planner.worker import (
    BANDWIDTH_SHARE,
    LOSSY_DOUBLING,
    SHARD_BYTES,
    USABLE_SHARE,
    WorkerModel,
)

_MUCH_MORE = 1.5
_YEAR_DAYS, _RATED_YEARS = 365, 5
_MORE_WRITES = " For more or sturdier drives, raise --disk-size or --drive-writes."


def assumptions(sizing: Sizing) -> list[str]:
    inputs, worker, tiers = sizing.inputs, sizing.worker, sizing.tiers
    gpu, prefill, prices, server = GPUS[worker.gpu], worker.prefill, inputs.prices, inputs.server
    memory = (
        f"Weights and KV share {USABLE_SHARE:.0%} of each GPU's {gpu.memory_bytes / 1e9:g} GB"
        if inputs.kv_memory_bytes is None
        else f"Each GPU has {format_size(inputs.kv_memory_bytes)} for KV"
    )
    engine = (
        "With or without tiers, the engine keeps idle prefixes in its spare KV memory, and a "
        "session returns to the same worker (--no-prefix-cache)."
        if inputs.has_prefix_cache
        else "The engine keeps no KV between turns."
    )
    speeds = ", ".join(f"{tier.name} {tier.link.bytes_per_second / 1e9:,.3g}" for tier in tiers[1:])
    hourly = ", ".join(f"{name} ${prices.gpu(name):g}" for name in inputs.gpu_kinds)
    slow = (
        "a slow tier shares a restore with prefill"
        if sizing.tiering.can_split
        else "takes the whole hit or none of it"
    )
    notes = [
        *_of_state(sizing),
        f"{memory} (--kv-memory). A request holds room for its whole reply.",
        f"Prefill of k thousand tokens takes {prefill.a * 1e6:.3g}k + {prefill.b * 1e9:.3g}k² ms, "
        f"{prefill.source} (--prefill).",
        _of_decoding(worker),
        "Requests arrive at random and are spread evenly over the workers.",
        engine,
        f"A worker reads its tiers at these GB/s: {speeds} (--disk-speed, --s3-speed). A load "
        f"holds no GPU, and {slow}.",
        "Tiers evict the least recently used, and each holds a copy of what faster ones have. "
        "Their figures are for the most load that meets the goals.",
        f"A server has {server.gpus} GPUs, at most {format_size(server.memory_bytes)} for the host "
        f"tier, and at most {server.drives} drives of {server.drive_bytes / 1e12:g} TB that are "
        f"rated for {server.drive_writes_per_day:g} writes a day (--server-gpus, --server-memory, "
        "--server-drives, --drive-size, --drive-writes). Where they can't take all KV, the plan "
        "picks at random, and a daemon by worth.",
        f"An hour of a GPU costs: {hourly} (--gpu-price). A GB for a month costs ${prices.host:g} "
        f"in host memory, ${prices.disk:g} on a drive and ${prices.s3:g} in S3, plus its requests "
        "(--host-price, --disk-price, --s3-price). Give 0 for what comes with the GPUs. A month is "
        f"{MONTH_HOURS} hours at the peak.",
        "A user is a session between its first turn and the end of its last, and sends a request "
        f"every {format_duration(inputs.user_seconds)}.",
    ]
    if worker.gpus > 1:
        size, tokens = inputs.model.session_bytes, max(inputs.workload.session_at(50), 1)
        copies = float(size(tokens, worker.gpus) / size(tokens))
        held = f" They hold a session {copies:.3g} times, as heads are not split." * (copies > 1.01)
        scaling = (
            f"A worker's {worker.gpus} GPUs work at {worker.efficiency:.0%} of their speed: they "
            f"scale perfectly within a server while each has {SHARD_BYTES / 1e9:g} GB of weights, "
            f"and beyond that twice as many are {LOSSY_DOUBLING:g} times as fast "
            "(--gpus-per-worker)."
        )
        if text := (scaling * (worker.fitted is None) + held).strip():
            notes.insert(0, text)
    return notes


def _of_decoding(worker: WorkerModel) -> str:
    if fitted := worker.fitted:
        one, two = worker.step_seconds([1, 2]).tolist()
        return (
            f"As calibrated, a step of decoding takes {format_duration(one)} for one request and "
            f"{format_duration(two - one)} for each further one, and a first token has "
            f"{format_duration(fitted.overhead_seconds)} of overhead. Waits are "
            f"{fitted.wait_scale:.2f} times those of random arrivals that are served in turn, and "
            f"a tier hits as often as an LRU cache of {fitted.capacity_scale:.2f} times its size."
        )
    return (
        f"A step of decoding reads the weights and the batch's KV at {BANDWIDTH_SHARE:.0%} of "
        f"{GPUS[worker.gpu].bytes_per_second / 1e12:g} TB/s a GPU, with no speculation. Prefill "
        "goes first."
    )


def _of_state(sizing: Sizing) -> list[str]:
    model, gpus, snapshots = sizing.inputs.model, sizing.worker.gpus, sizing.tiering.snapshots
    if not snapshots.size_bytes:
        return []
    notes = [
        "As a daemon does, a turn stores a snapshot at its end, and older ones are thinned out. A "
        f"prompt with {snapshots.payback_tokens:,} new tokens or more, which pay for a snapshot's "
        "way to disk and back, gets one near its own end too, and a long one some along the way."
    ]
    if (block := model.block_tokens(gpus)) > 1:
        notes.append(
            f"vLLM's blocks for this model have about {block:,} tokens. A request takes whole "
            "ones, the engine's own cache hits only whole ones, and a snapshot carries the last."
        )
    return notes


def warnings(sizing: Sizing, plan: CapacityPlan) -> list[str]:
    inputs, worker, goals, most = sizing.inputs, sizing.worker, sizing.goals, sizing.most
    found = [
        f"Even an idle worker misses {flag} {format_duration(asked)}: it takes "
        f"{format_duration(used / 2)}. The plan is for {format_duration(used)} instead."
        for flag, asked, used in zip(("--ttft", "--tpot"), inputs.goals, goals, strict=True)
        if used != asked
    ]
    laxer = goals._replace(first_token_seconds=2 * goals.first_token_seconds)
    if (load := sizing.queue.most(laxer)[0]) and load.rate > _MUCH_MORE * most.rate:
        found.append(
            f"Long prompts leave little of the first-token goal for waiting. With --ttft "
            f"{laxer.first_token_seconds:.3g}s a GPU serves {load.rate / most.rate:.1f}x as much."
        )
    longest, limit = plan.sessions["p99"].tokens, inputs.model.max_tokens
    if limit and longest > limit:
        found.append(f"Sessions reach {longest:,} tokens, but the model's config says {limit:,}.")
    if worker.gpus > inputs.server.gpus and not worker.fitted:
        found.append(
            f"A worker of {worker.gpus} GPUs spans servers, so measure one before you buy."
        )
    elif worker.gpus > 1 and not GPUS[worker.gpu].has_fabric and not worker.fitted:
        found.append(
            f"The {worker.gpu} has no NVLink, so {worker.gpus} in a worker will be slower."
        )
    found += _beyond_a_server(sizing, plan)
    found += _impossible(sizing)
    payback, disk = sizing.tiering.snapshots.payback_tokens, plan.tiers["disk"]
    if disk.size_bytes and payback > plan.sessions["p50"].tokens:
        found.append(
            f"A snapshot takes as long to go to disk and back as {payback:,} tokens "
            "take to compute, so a disk tier gains little for sessions shorter than that."
        )
    if plan.check and not plan.check.fits:
        fleet = "1 GPU misses" if plan.check.gpus == 1 else f"{plan.check.gpus:,} GPUs miss"
        found.append(f"{fleet} the goals; {plan.gpus_needed:,} are needed.")
    snapshots = sizing.tiering.snapshots
    share = snapshots.per_turn * snapshots.size_bytes / sizing.tiering.written_bytes
    found += [
        f"The {name} tier can write only {use.stored_share:.0%} of what is saved"
        + (f", of which {share:.0%} is snapshots." if share else ".")
        + _MORE_WRITES * (name == "disk")
        for name, use in most.uses.items()
        if use.stored_share < 0.99 and name in inputs.sizes
    ]
    rating = inputs.server.drive_writes_per_day
    if plan.fleet and (writes := plan.fleet.drive_writes_per_day) > 1.01 * rating:
        found.append(
            f"--disk-writes-per-day has each drive written {writes:,.1f} times a day, and it is "
            f"rated for {rating:g} (--drive-writes). That uses up {_RATED_YEARS} years of its "
            f"endurance in {_RATED_YEARS * _YEAR_DAYS * rating / writes:,.0f} days. With no disk "
            f"tier, a GPU serves {sizing.rate_without('disk') / most.rate:.0%} as much."
        )
    return found


def _beyond_a_server(sizing: Sizing, plan: CapacityPlan) -> list[str]:
    """The search keeps within a server, but a size that is given may not."""
    fleet, server, found = plan.fleet, sizing.inputs.server, []
    if fleet and fleet.host_bytes_per_server > server.memory_bytes * 1.001:
        found.append(
            f"--host-memory is for each worker, and comes to "
            f"{format_size(fleet.host_bytes_per_server)} in a server that holds "
            f"{format_size(server.memory_bytes)} (--server-memory)."
        )
    if fleet and fleet.drives_per_server > server.drives:
        found.append(
            f"--disk-size is for each worker, and comes to {fleet.drives_per_server:,} drives in a "
            f"server that holds {server.drives} (--server-drives)."
        )
    return found


def _impossible(sizing: Sizing) -> list[str]:
    """What the flags say of a worker, and no engine could run."""
    worker, model, found = sizing.worker, sizing.inputs.model, []
    left_bytes = GPUS[worker.gpu].memory_bytes - worker.weight_bytes / worker.gpus
    if worker.kv_memory_bytes and worker.kv_memory_bytes > left_bytes:
        found.append(
            f"--kv-memory is for each GPU, and the weights leave only "
            f"{format_size(max(left_bytes, 0))} of one {worker.gpu}. Check it, --gpu and --weights."
        )
    for heads in sorted({layer.token_bytes.number for layer in model.layers}):
        if heads % worker.gpus and worker.gpus % heads:
            found.append(
                f"{heads} KV heads can't be split evenly over {worker.gpus} GPUs, so an engine "
                "may refuse to start. Change --gpus-per-worker."
            )
    if not model.can_split_state(worker.gpus):
        found.append(
            f"The recurrent layers' heads or groups can't be split evenly over {worker.gpus} GPUs, "
            "so vLLM refuses to start. Change --gpus-per-worker."
        )
    return found
