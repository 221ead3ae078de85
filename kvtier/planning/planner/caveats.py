"""What a plan takes for granted, and what its reader should be warned of."""

import math

from kvtier.core.units import format_duration, format_size
from kvtier.planning.planner.inputs import NODE_GPUS
from kvtier.planning.planner.results import CapacityPlan
from kvtier.planning.planner.sizing import Sizing
from kvtier.planning.planner.worker import BANDWIDTH_SHARE, MEMORIES, USABLE_SHARE
from kvtier.planning.simulator.hardware import DRIVE_BYTES, default_write_budget
from kvtier.policy.budget import DRIVE_WRITES_PER_DAY

_MUCH_MORE = 1.5
_MORE_WRITES = " For more or sturdier drives, raise --disk-writes-per-day."


def assumptions(sizing: Sizing) -> list[str]:
    inputs, worker, tiers = sizing.inputs, sizing.worker, sizing.tiers
    gpu, prefill, prices = MEMORIES[worker.gpu], worker.prefill, inputs.prices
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
        f"A step of decoding reads the weights and the batch's KV at {BANDWIDTH_SHARE:.0%} of "
        f"{gpu.bytes_per_second / 1e12:g} TB/s a GPU, with no speculation. Prefill goes first.",
        "Requests arrive at random and are spread evenly over the workers.",
        engine,
        f"A worker reads its tiers at these GB/s: {speeds} (--disk-speed, --s3-speed). A load "
        f"holds no GPU, and {slow}.",
        "Tiers evict the least recently used, and each holds a copy of what faster ones have. "
        "Their figures are for the most load that meets the goals.",
        "A tier of no given size gets what pays, and the host tier at least the worker's KV "
        "memory. For memory that you have anyway, give --host-memory.",
        f"A GPU costs ${prices.gpu:g} an hour, and a GB for a month ${prices.host:g} in host "
        f"memory, ${prices.disk:g} on disk and ${prices.s3:g} in S3, plus its requests "
        "(--gpu-price, --host-price, --disk-price). SSD wear is not priced.",
        "A user is a session between its first turn and the end of its last.",
    ]
    if inputs.disk_write_bytes_per_day is None:
        notes.append(
            f"A worker has a drive of {DRIVE_BYTES / 1e12:g} TB, or of --disk-size if that is "
            f"more, and writes it at most {DRIVE_WRITES_PER_DAY} times a day, as a daemon does "
            "(--disk-writes-per-day). The plan picks them at random, and a daemon by worth."
        )
    if worker.gpus > 1:
        size, tokens = inputs.model.session_bytes, max(inputs.workload.session_at(50), 1)
        copies = float(size(tokens, worker.gpus) / size(tokens))
        held = f" They hold a session {copies:.3g} times, as heads are not split." * (copies > 1.01)
        notes.insert(0, f"A worker's {worker.gpus} GPUs scale perfectly (--gpus-per-worker).{held}")
    return notes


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
    if (load := sizing.tiered.most(laxer)[0]) and load.rate > _MUCH_MORE * most.rate:
        found.append(
            f"Long prompts leave little of the first-token goal for waiting. With --ttft "
            f"{laxer.first_token_seconds:.3g}s a GPU serves {load.rate / most.rate:.1f}x as much."
        )
    longest, limit = plan.sessions["p99"].tokens, inputs.model.max_tokens
    if limit and longest > limit:
        found.append(f"Sessions reach {longest:,} tokens, but the model's config says {limit:,}.")
    if worker.gpus > NODE_GPUS:
        found.append(f"A worker of {worker.gpus} GPUs spans nodes, so it will be slower than this.")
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
        + (_MORE_WRITES if name == "disk" and _is_held_back(sizing, plan) else "")
        for name, use in most.uses.items()
        if use.stored_share < 0.99
    ]
    if disk.size_bytes and disk.write_bytes_per_day > 1.01 * default_write_budget(disk.size_bytes):
        found.append(
            f"At full load all day, a worker writes {format_size(disk.write_bytes_per_day)} to "
            "disk. Check that against the drive's endurance. With no disk tier, "
            f"a GPU serves {sizing.rate_without('disk') / most.rate:.0%} as much."
        )
    return found


def _is_held_back(sizing: Sizing, plan: CapacityPlan) -> bool:
    (disk,) = (tier for tier in sizing.tiers if tier.name == "disk")
    budget = disk.write_bytes_per_second * 86400
    return math.isclose(plan.tiers["disk"].write_bytes_per_day, budget, rel_tol=0.01)


def _impossible(sizing: Sizing) -> list[str]:
    """What the flags say of a worker, and no engine could run."""
    worker, model, found = sizing.worker, sizing.inputs.model, []
    left_bytes = MEMORIES[worker.gpu].memory_bytes - worker.weight_bytes / worker.gpus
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
