"""`kvtier-admin plan`: its flags, and how it prints. The arithmetic is in `kvtier.planning`."""

import json
import shutil
import textwrap
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvtier.cli.flags import (
    budget_flag,
    choice_flag,
    count_flag,
    flag,
    given,
    number_flag,
    size_flag,
    time_flag,
)
from kvtier.cli.output import Json, print_table, printable
from kvtier.core.errors import InvalidArgument
from kvtier.core.units import parse_duration

if TYPE_CHECKING:
    from kvtier.planning.models.architecture import Architecture
    from kvtier.planning.models.precision import Serving
    from kvtier.planning.planner.results import CapacityPlan

app = typer.Typer()

_MODEL, _LOAD, _FILE, _GPU, _TIERS = "Model", "Workload", "Reading a trace", "GPUs", "Tiers"
_DEFAULT_CONTEXT = 4096
_MOST_BARE_SECONDS = 5


def _latency(panel: str, text: str) -> Any:
    return flag(panel, text, "TIME", _latency_seconds, 1e-4, 1e8)


def _latency_seconds(text: str) -> float:
    """People give latencies in milliseconds, and `--tpot 50` must not pass for 50 seconds."""
    seconds, number = parse_duration(text), text.strip()
    if seconds > _MOST_BARE_SECONDS and not number[-1].isalpha():
        raise ValueError(f"{number} needs its unit: {number}ms or {number}s")
    return seconds


@app.command()
def plan(
    invocation: typer.Context,
    model: Annotated[
        str | None,
        flag(_MODEL, "A Hugging Face name, a config.json, or a profile like llama-3.1-8b.", "NAME"),
    ] = None,
    layers: Annotated[int | None, count_flag(_MODEL, "In place of --model.", 4096)] = None,
    kv_heads: Annotated[int | None, count_flag(_MODEL, "With --layers.", 2**16)] = None,
    head_dim: Annotated[int | None, count_flag(_MODEL, "With --layers.", 2**16)] = None,
    dtype: Annotated[
        str | None, flag(_MODEL, "Of the KV. Default: the config's, or bf16.", "NAME")
    ] = None,
    state_dtype: Annotated[
        str | None, flag(_MODEL, "Of the recurrent state. Default: as in vLLM.", "NAME")
    ] = None,
    mtp_tokens: Annotated[
        int, count_flag(_MODEL, "Tokens that the model's MTP layers draft.", 64, low=0)
    ] = 0,
    weights: Annotated[int | None, size_flag(_MODEL, "Default: estimated.", 1)] = None,
    context: Annotated[
        int | None, count_flag(_LOAD, f"Tokens in the median session. Default: {_DEFAULT_CONTEXT}.")
    ] = None,
    context_p99: Annotated[int | None, count_flag(_LOAD, "Default: as --context.")] = None,
    trace: Annotated[Path | None, flag(_LOAD, "Requests as CSV, JSON or Parquet.", "FILE")] = None,
    live: Annotated[
        bool, typer.Option("--live", help="From the daemon's sessions.", rich_help_panel=_LOAD)
    ] = False,
    served_name: Annotated[
        str | None, flag(_LOAD, "With --live: which of the daemon's models.", "NAME")
    ] = None,
    rate: Annotated[float | None, number_flag(_LOAD, "Requests a second at the peak.")] = None,
    users: Annotated[float | None, number_flag(_LOAD, "In conversation at the peak.")] = None,
    output_tokens: Annotated[
        int | None, count_flag(_LOAD, "Tokens in a reply. Default: 256.")
    ] = None,
    turns: Annotated[float | None, number_flag(_LOAD, "In a session. Default: 4.", 1)] = None,
    gap: Annotated[float | None, time_flag(_LOAD, "Median, between turns. Default: 60s.")] = None,
    new_tokens: Annotated[
        int | None, count_flag(_LOAD, "That a later prompt adds. Default: 200.", low=0)
    ] = None,
    block_tokens: Annotated[
        int | None, count_flag(_FILE, "In a block of hash_ids. Default: what fits them, or 512.")
    ] = None,
    time_unit: Annotated[
        str | None, choice_flag(_FILE, "Of numeric times", "s", "ms", "us", "ns", "d")
    ] = None,
    date_order: Annotated[
        str | None, choice_flag(_FILE, "Of dates like 01/02/2024", "dmy", "mdy", "ymd")
    ] = None,
    replay: Annotated[
        bool,
        typer.Option("--replay", help="Also simulate the hit ratios.", rich_help_panel=_FILE),
    ] = False,
    gpu: Annotated[str, flag(_GPU, "a100, l40s, h100, h200, b200 or mi300x.", "NAME")] = "h100",
    ttft: Annotated[float | None, _latency(_GPU, "Goal: first token, at p90. Default: 2s.")] = None,
    tpot: Annotated[float | None, _latency(_GPU, "Goal: each later token. Default: 50ms.")] = None,
    redundancy: Annotated[float, number_flag(_GPU, "GPUs to have, for each in use.", 1)] = 1.25,
    gpus: Annotated[int | None, count_flag(_GPU, "Check a fleet of this size.")] = None,
    gpus_per_worker: Annotated[
        int | None, count_flag(_GPU, "Tensor-parallel size. Default: the least that suits.", 1024)
    ] = None,
    max_batch: Annotated[int, count_flag(_GPU, "Requests at once in a worker.", 2**16)] = 256,
    kv_memory: Annotated[int | None, size_flag(_GPU, "On each GPU, as the engine says.", 1)] = None,
    prefill: Annotated[
        str | None, flag(_GPU, "A timing of one worker, like 8192=350ms.", "TOKENS=TIME")
    ] = None,
    prefix_cache: Annotated[bool, flag(_GPU, "The engine keeps idle KV on its GPUs.")] = True,
    gpu_price: Annotated[float | None, number_flag(_GPU, "Dollars an hour. Default: 3.")] = None,
    gpu_memory: Annotated[int | None, size_flag(_TIERS, "On each GPU. Default: 0.")] = None,
    host_memory: Annotated[int | None, size_flag(_TIERS, "Per worker. Default: what pays.")] = None,
    disk_size: Annotated[int | None, size_flag(_TIERS, "Per worker. Default: what pays.")] = None,
    s3_size: Annotated[int | None, size_flag(_TIERS, "Per worker. Default: what pays.")] = None,
    disk_speed: Annotated[
        int | None, size_flag(_TIERS, "A second, per worker. Default: 6GB.", 1)
    ] = None,
    s3_speed: Annotated[
        int | None, size_flag(_TIERS, "A second, per worker. Default: 1GB.", 1)
    ] = None,
    disk_writes_per_day: Annotated[
        float | None, budget_flag(_TIERS, "Per worker, or unlimited. Default: 3 times the drive.")
    ] = None,
    host_price: Annotated[
        float | None, number_flag(_TIERS, "Dollars a GB-month. Default: 3.24.")
    ] = None,
    disk_price: Annotated[
        float | None, number_flag(_TIERS, "Dollars a GB-month. Default: 0.08.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report.")] = None,
    as_json: Json = False,
) -> None:
    """Work out KV sizes, concurrency, GPUs and tiers for a model and a workload."""
    from kvtier.cli.planning.live import measure
    from kvtier.planning.inputs.trace import TraceOptions
    from kvtier.planning.models.precision import Serving
    from kvtier.planning.planner.capacity import make_plan
    from kvtier.planning.planner.inputs import PlanInputs
    from kvtier.planning.planner.queueing import Goals
    from kvtier.planning.planner.recorded import from_trace
    from kvtier.planning.planner.report import check_report, write_report
    from kvtier.planning.planner.retention import Prices
    from kvtier.planning.planner.workload import Turns, from_numbers

    _at_most_one({"--context": context or context_p99, "--trace": trace, "--live": live})
    _at_most_one({"--rate": rate, "--users": users})
    if served_name is not None and not live:
        raise InvalidArgument("--served-name is for --live")
    if (kv_memory or prefill) and not gpus_per_worker:
        raise InvalidArgument("--kv-memory and --prefill depend on --gpus-per-worker; give it too")
    if html:
        check_report(html)
    serving = Serving.from_flags(dtype, state_dtype, mtp_tokens)
    architecture = _model(model, (layers, kv_heads, head_dim), serving, weights)
    returns = Turns(**given(per_session=turns, gap_seconds=gap, new_tokens=new_tokens))
    timing = _timing(prefill) if prefill is not None else None
    if live:
        found = measure(invocation, served_name, architecture, output_tokens, returns.new_tokens)
        workload = found.workload
        if found.prefill and not timing and gpus_per_worker in (None, found.ranks):
            timing, gpus_per_worker = found.prefill, found.ranks
    elif trace:
        workload = from_trace(
            trace, TraceOptions(block_tokens, time_unit, date_order), output_tokens, returns
        )
    else:
        workload = from_numbers(context or _DEFAULT_CONTEXT, context_p99, output_tokens, returns)
    inputs = PlanInputs(
        architecture,
        workload,
        gpu.lower(),
        Goals(**given(first_token_seconds=ttft, token_seconds=tpot)),
        rate=rate,
        users=users,
        redundancy=redundancy,
        gpus=gpus,
        gpus_per_worker=gpus_per_worker,
        max_batch=max_batch,
        kv_memory_bytes=kv_memory,
        measured_prefill=timing,
        has_prefix_cache=prefix_cache,
        sizes=given(gpu=gpu_memory, host=host_memory, disk=disk_size, s3=s3_size),
        speeds=given(disk=disk_speed, s3=s3_speed),
        prices=Prices(**given(gpu=gpu_price, host=host_price, disk=disk_price)),
        disk_write_bytes_per_day=disk_writes_per_day,
    )
    answer, sizing = make_plan(inputs, replay)
    modelled = given(output_tokens=output_tokens, turns=turns, gap=gap, new_tokens=new_tokens)
    answer.warnings.extend(
        f"--{name.replace('_', '-')} is not used, as {workload.source} records that."
        for name in modelled
        if name in workload.recorded
    )
    if html:
        write_report(html, inputs, answer, sizing)
    if as_json or invocation.obj.as_json:
        print(json.dumps(asdict(answer), indent=2, allow_nan=False))
    else:
        _show(answer)


def _at_most_one(flags: dict[str, object]) -> None:
    if len(names := [name for name, value in flags.items() if value]) > 1:
        raise InvalidArgument(f"give only one of {' and '.join(names)}")


def _model(
    name: str | None,
    geometry: tuple[int | None, int | None, int | None],
    serving: "Serving",
    weight_bytes: int | None,
) -> "Architecture":
    from kvtier.planning.models.find import find_model, from_geometry

    layers, kv_heads, head_dim = geometry
    if name and not any(geometry):
        model = find_model(name, serving)
    elif layers and kv_heads and head_dim and not name:
        model = from_geometry(layers, kv_heads, head_dim, serving)
    else:
        raise InvalidArgument("give either --model, or all of --layers, --kv-heads and --head-dim")
    if weight_bytes:
        note = "--weights takes the place of their estimated size, but not of their compute."
        model = replace(model, weight_bytes=weight_bytes, notes=(*model.notes, note))
    return model


def _timing(text: str) -> tuple[int, float]:
    tokens, _, time = text.partition("=")
    try:
        if 0 < int(tokens) <= 10**9 and 1e-6 <= (seconds := _latency_seconds(time)) <= 1e6:
            return int(tokens), seconds
    except ValueError:
        pass
    raise InvalidArgument(f"--prefill {text!r} is not tokens and their time, like 8192=350ms")


def _show(answer: "CapacityPlan") -> None:
    from kvtier.planning.planner.summary import BASIS, headline, sections

    def say(text: str, bullet: str = "") -> None:
        width = min(shutil.get_terminal_size((100, 0)).columns, 100)
        indents: dict[str, Any] = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
        print(textwrap.fill(printable(text), max(width, 40), break_on_hyphens=False, **indents))

    say(f"Capacity plan for {answer.model}, from {answer.workload}")
    say(headline(answer))
    for warning in answer.warnings:
        say(warning, "Warning: ")
    for section in sections(answer):
        print(f"\n{section.title}")
        say(section.lead)
        print_table(section.rows[0], section.rows[1:])
    print("\nAssumptions")
    for note in [BASIS, *answer.assumptions]:
        say(note, "- ")
