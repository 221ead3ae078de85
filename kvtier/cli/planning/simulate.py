"""`kvtier-admin simulate`: replays a trace through the policy code. It needs no daemon."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvtier.cli.flags import budget_flag, choice_flag, count_flag, flag, given, size_flag, time_flag
from kvtier.cli.output import Json, printable
from kvtier.core.errors import InvalidArgument
from kvtier.core.units import format_duration, format_size

if TYPE_CHECKING:
    from kvtier.planning.inputs.trace import TraceOptions, TraceRequest
    from kvtier.planning.simulator.hardware import Hardware

_Row = dict[str, Any]
_ONE_TIER = ("learned", "lru", "belady")
_HOST_MULTIPLES = (0.25, 0.5, 1, 2)
_HARDWARE = "All tiers (with --model)"


def simulate(
    context: typer.Context,
    trace: Annotated[Path, typer.Argument(help="Requests as CSV, JSON or Parquet.")],
    block_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Tokens in a block. Default: what fits the hash_ids, or 512."),
    ] = None,
    time_unit: Annotated[
        str | None, choice_flag("Options", "Of the timestamps", "s", "ms", "us", "ns", "d")
    ] = None,
    date_order: Annotated[
        str | None, choice_flag("Options", "Of dates like 01/02/2024", "dmy", "mdy", "ymd")
    ] = None,
    capacity_blocks: Annotated[
        list[int] | None, typer.Option(min=0, help="Simulate one tier of this size. May repeat.")
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="learned or lru; on one tier also belady; on all tiers also lru-split, threshold "
            "or recompute. May repeat. The default is learned, or in a comparison all of them."
        ),
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Try four sizes of the one tier, or of host memory.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the results to this file.")] = None,
    as_json: Json = False,
    model: Annotated[
        str | None,
        flag(
            _HARDWARE, "A Hugging Face name, a config.json, or a profile like llama-3.1-8b.", "NAME"
        ),
    ] = None,
    dtype: Annotated[
        str | None, flag(_HARDWARE, "Of the KV. Default: the config's, or bf16.", "NAME")
    ] = None,
    state_dtype: Annotated[
        str | None, flag(_HARDWARE, "Of the recurrent state. Default: as in vLLM.", "NAME")
    ] = None,
    gpu: Annotated[str | None, flag(_HARDWARE, "A GPU's profile. Default: h100.", "NAME")] = None,
    workers: Annotated[
        int | None, count_flag(_HARDWARE, "How many prompts are prefilled at once. Default: 8.")
    ] = None,
    gpus_per_worker: Annotated[
        int | None, count_flag(_HARDWARE, "The tensor-parallel size. Default: 1.")
    ] = None,
    gpu_memory: Annotated[int | None, size_flag(_HARDWARE, "The gpu tier. Default: 40GiB.")] = None,
    host_memory: Annotated[int | None, size_flag(_HARDWARE, "Default: 512GiB.")] = None,
    disk_size: Annotated[int | None, size_flag(_HARDWARE, "Default: 4TiB.")] = None,
    disk_speed: Annotated[int | None, size_flag(_HARDWARE, "A second. Default: 6GB.", 1)] = None,
    disk_writes_per_day: Annotated[
        float | None, budget_flag(_HARDWARE, "Or unlimited. Default: 3 times the drive.")
    ] = None,
    first_come: Annotated[
        bool,
        typer.Option(
            "--first-come",
            help="Spend the write budget in the order of arrival, for comparison.",
            rich_help_panel=_HARDWARE,
        ),
    ] = False,
    s3_size: Annotated[int | None, size_flag(_HARDWARE, "Default: 1PiB.")] = None,
    s3_speed: Annotated[int | None, size_flag(_HARDWARE, "A second. Default: 1GB.", 1)] = None,
    s3_latency: Annotated[
        float | None, time_flag(_HARDWARE, "To the first byte. Default: 50ms.")
    ] = None,
) -> None:
    """Replay a trace through the daemon's policy code, on one tier or on all four."""
    from kvtier.planning.inputs.trace import TraceOptions, distinct_blocks
    from kvtier.planning.models.find import find_model
    from kvtier.planning.models.precision import Serving
    from kvtier.planning.simulator import sweep as sweeps
    from kvtier.planning.simulator.hardware import Hardware
    from kvtier.policy.costs.profiles import LINKS, Link

    if plot:
        sweeps.check_plot(plot)
    options = TraceOptions(block_tokens, time_unit, date_order)
    if model is None:
        if bool(capacity_blocks) == sweep:
            raise InvalidArgument(
                "give either --capacity-blocks or --sweep for one tier, or --model for all"
            )
        _refuse_hardware(context)
        names = _names(policy or (_ONE_TIER if sweep else _ONE_TIER[:1]), _ONE_TIER)
        requests, block_tokens = _read(trace, options)
        sizes = capacity_blocks or sweeps.capacities(distinct_blocks(requests))
        rows = _one_tier(requests, names, block_tokens, sorted(set(sizes)))
    else:
        if capacity_blocks:
            raise InvalidArgument("--capacity-blocks is for one tier; use --host-memory")
        architecture = find_model(model, Serving.from_flags(dtype, state_dtype, 0))
        for warning in architecture.warnings:
            print(f"Warning: {printable(warning)}", file=sys.stderr)
        disk, s3 = LINKS["disk"], LINKS["s3"]
        links = LINKS | {
            "disk": Link(disk.latency_seconds, disk_speed or disk.bytes_per_second),
            "s3": Link(s3_latency or s3.latency_seconds, s3_speed or s3.bytes_per_second),
        }
        tiers = given(gpu=gpu_memory, host=host_memory, disk=disk_size, s3=s3_size)
        hardware = Hardware(
            architecture,
            **given(gpu=gpu and gpu.lower(), workers=workers, gpus_per_worker=gpus_per_worker),
            capacity_bytes=Hardware().capacity_bytes | tiers,
            links=links,
            disk_write_bytes_per_day=disk_writes_per_day,
            is_first_come=first_come,
        )
        requests, block_tokens = _read(trace, options)
        rows = _all_tiers(requests, policy, block_tokens, hardware, sweep)
    if as_json or context.obj.as_json:
        alone = rows[0] if len(rows) == 1 else {}
        summary = {"simulated": True, "requests": len(requests), **alone, "results": rows}
        print(json.dumps(summary, indent=2))
    else:
        name = printable(trace.name)
        print(f"Simulated, from a cold start: {len(requests):,} requests of {name}")
        print(_table(rows))
    if plot:
        _plot(plot, trace.name, rows)


def _read(path: Path, options: "TraceOptions") -> "tuple[list[TraceRequest], int]":
    from kvtier.planning.inputs.trace import load_trace

    trace = load_trace(path, options)
    for note in trace.notes:
        print(note, file=sys.stderr)
    return trace.with_blocks(), trace.block_tokens


def _refuse_hardware(context: typer.Context) -> None:
    for option in context.command.params:
        is_hardware = getattr(option, "rich_help_panel", None) == _HARDWARE
        if is_hardware and context.params[option.name or ""] != option.default:
            raise InvalidArgument(f"{option.opts[0]} has no effect without --model")


def _names(names: Sequence[str], known: Sequence[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise InvalidArgument(f"--policy {name!r} is not one of {', '.join(known)}")
    return list(dict.fromkeys(names))


def _one_tier(
    requests: "list[TraceRequest]", names: list[str], block_tokens: int, sizes: list[int]
) -> list[_Row]:
    from kvtier.planning.simulator.one_tier import simulate_one_tier

    runs = (simulate_one_tier(requests, name, block_tokens, n) for n in sizes for name in names)
    fields = ("policy", "capacity_blocks", "hit_tokens", "input_tokens", "hit_ratio")
    return [{field: getattr(hits, field) for field in fields} for hits in runs]


def _all_tiers(
    requests: "list[TraceRequest]",
    policies: list[str] | None,
    block_tokens: int,
    hardware: "Hardware",
    sweep: bool,
) -> list[_Row]:
    from kvtier.planning.simulator.four_tiers import STRATEGIES, simulate_four_tiers

    names = _names(policies or list(STRATEGIES), list(STRATEGIES))
    rows = []
    for multiple in _HOST_MULTIPLES if sweep else (1,):
        host_bytes = int(hardware.capacity_bytes["host"] * multiple)
        sized = replace(hardware, capacity_bytes=hardware.capacity_bytes | {"host": host_bytes})
        for name in names:
            outcome = simulate_four_tiers(requests, name, block_tokens, sized)
            rows.append(asdict(outcome) | {"host_bytes": host_bytes})
    return rows


def _table(rows: list[_Row]) -> str:
    cells = [_cells(row) for row in rows]
    lines = [list(cells[0]), *(list(row.values()) for row in cells)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    )


def _cells(row: _Row) -> dict[str, str]:
    if "capacity_blocks" in row:
        return {
            "policy": row["policy"],
            "blocks": f"{row['capacity_blocks']:,}",
            "hit ratio": f"{row['hit_ratio']:.4f}",
            "hit tokens": f"{row['hit_tokens']:,}",
            "input tokens": f"{row['input_tokens']:,}",
        }
    return {
        "policy": row["policy"],
        "host": format_size(row["host_bytes"]),
        "hit ratio": f"{row['hit_ratio']:.4f}",
        "TTFT mean": format_duration(row["ttft_mean_seconds"]),
        "p50": format_duration(row["ttft_p50_seconds"]),
        "p99": format_duration(row["ttft_p99_seconds"]),
        "prefill": f"{row['prefill_seconds']:,.0f} s",
        "to disk": format_size(row["written_bytes"].get("disk", 0)),
        "to s3": format_size(row["written_bytes"].get("s3", 0)),
    }


def _plot(path: Path, name: str, rows: list[_Row]) -> None:
    from kvtier.planning.simulator.sweep import plot

    is_one_tier = "capacity_blocks" in rows[0]
    measures = {"hit ratio": "hit_ratio"}
    if not is_one_tier:
        measures["mean time to first token (s)"] = "ttft_mean_seconds"
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {label: {} for label in measures}
    for row in rows:
        x = row["capacity_blocks"] if is_one_tier else row["host_bytes"] / 2**30
        for label, field in measures.items():
            panels[label].setdefault(row["policy"], []).append((x, row[field]))
    x_label = "capacity (blocks)" if is_one_tier else "host memory (GiB)"
    plot(path, f"{name}, simulated", x_label, panels)
