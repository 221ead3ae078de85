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
    from kvtier.planning.calibration.file import Calibration
    from kvtier.planning.models.architecture import Architecture
    from kvtier.planning.models.precision import Serving
    from kvtier.planning.planner.results import CapacityPlan

app = typer.Typer()

_MODEL, _LOAD, _FILE, _GPU, _TIERS = "Model", "Workload", "Reading a trace", "GPUs", "Tiers"
_SERVER, _PRICES = "A server", "Prices"
_DEFAULT_CONTEXT = 4096
_ANY_GPU = ""
_MOST_BARE_SECONDS = 5


def _latency(panel: str, text: str) -> Any:
    return flag(panel, text, "TIME", _latency_seconds, 1e-4, 1e8)


def _latency_seconds(text: str) -> float:
    """People give latencies in milliseconds, and `--tpot 50` must not pass for 50 seconds."""
    seconds, number = parse_duration(text), text.strip()
    if seconds > _MOST_BARE_SECONDS and not number[-1].isalpha():
        raise ValueError(f"{number} needs its unit: {number}ms or {number}s")
    return seconds


def _gpu_prices(text: str) -> dict[str, float]:
    prices = {}
    for part in text.split(","):
        name, _, price = part.rpartition("=")
        try:
            prices[name.strip().lower()] = dollars = float(price)
        except ValueError:
            dollars = 0
        if not 1e-6 <= dollars <= 1e9:
            raise ValueError(f"{part!r} is not a price above 0, like 2.5 or h200=3.5")
    return prices


def _price(text: str) -> Any:
    return number_flag(_PRICES, f"Dollars for a GB-month {text}.", 0)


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
    system_tokens: Annotated[
        int | None, count_flag(_LOAD, "Of a system prompt that all prompts start with.", low=0)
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
    gpu: Annotated[
        str | None,
        flag(
            _GPU,
            "a100, l40s, h100, h200, b200 or mi300x, or several with commas. Default: the cheapest "
            "of the first five; h100 if another flag describes one kind of GPU.",
            "NAME",
        ),
    ] = None,
    ttft: Annotated[float | None, _latency(_GPU, "Goal: first token, at p90. Default: 2s.")] = None,
    tpot: Annotated[float | None, _latency(_GPU, "Goal: each later token. Default: 50ms.")] = None,
    redundancy: Annotated[float, number_flag(_GPU, "GPUs to have, for each in use.", 1)] = 1.25,
    gpus: Annotated[int | None, count_flag(_GPU, "Check a fleet of this size.")] = None,
    gpus_per_worker: Annotated[
        int | None, count_flag(_GPU, "Tensor-parallel size. Default: the cheapest.", 1024)
    ] = None,
    max_batch: Annotated[
        int | None, count_flag(_GPU, "Requests at once in a worker. Default: 256.", 2**16)
    ] = None,
    calibration: Annotated[
        Path | None,
        flag(
            _GPU,
            "From `calibrate`: a measured worker, and its workload unless you give another.",
            "FILE",
        ),
    ] = None,
    kv_memory: Annotated[int | None, size_flag(_GPU, "On each GPU, as the engine says.", 1)] = None,
    prefill: Annotated[
        str | None, flag(_GPU, "A timing of one worker, like 8192=350ms.", "TOKENS=TIME")
    ] = None,
    prefix_cache: Annotated[bool, flag(_GPU, "The engine keeps idle KV on its GPUs.")] = True,
    gpu_memory: Annotated[int | None, size_flag(_TIERS, "On each GPU. Default: 0.")] = None,
    host_memory: Annotated[
        int | None, size_flag(_TIERS, "Per worker. Default: the cheapest.")
    ] = None,
    disk_size: Annotated[
        int | None, size_flag(_TIERS, "Per worker. Default: the cheapest.")
    ] = None,
    s3_size: Annotated[int | None, size_flag(_TIERS, "Per worker. Default: the cheapest.")] = None,
    disk_speed: Annotated[
        int | None, size_flag(_TIERS, "A second, per worker. Default: 6GB for each drive.", 1)
    ] = None,
    s3_speed: Annotated[
        int | None, size_flag(_TIERS, "A second, per worker. Default: 1GB.", 1)
    ] = None,
    disk_writes_per_day: Annotated[
        float | None, budget_flag(_TIERS, "Per worker, or unlimited. Default: the drives' rating.")
    ] = None,
    server_gpus: Annotated[int | None, count_flag(_SERVER, "Its GPUs. Default: 8.", 1024)] = None,
    server_memory: Annotated[
        int | None, size_flag(_SERVER, "The most for its host tier. Default: 1.5TiB.")
    ] = None,
    server_drives: Annotated[
        int | None, count_flag(_SERVER, "The most drives that it takes. Default: 8.", 64, low=0)
    ] = None,
    drive_size: Annotated[
        int | None, size_flag(_SERVER, "Of a drive. Default: 3.84TB.", 10**6)
    ] = None,
    drive_writes: Annotated[
        float | None, number_flag(_SERVER, "A drive's rating, in drive writes a day. Default: 3.")
    ] = None,
    gpu_price: Annotated[
        dict[str, float] | None,
        flag(
            _PRICES,
            "Dollars an hour, like 2.5 or h100=2.5,h200=3.2. Default: a100 1.3, l40s 1.1, h100 3, "
            "h200 4, b200 6.5, mi300x 3.",
            "PRICES",
            _gpu_prices,
        ),
    ] = None,
    host_price: Annotated[float | None, _price("of host memory. Default: 3.24")] = None,
    disk_price: Annotated[float | None, _price("of a drive. Default: 0.08")] = None,
    s3_price: Annotated[float | None, _price("in S3. Default: 0.023")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report.")] = None,
    as_json: Json = False,
) -> None:
    """Find the cheapest GPUs and tiers that serve a workload, and what they cost a month.

    A worker is one copy of the model on its GPUs. A user is a session between its first turn and
    the end of its last. A goal that even an idle worker misses is replaced by twice what that
    worker takes, with a warning.

    The profiles are llama-3.1-8b, llama-3.1-70b, llama-3.1-405b, qwen2.5-7b, qwen2.5-14b,
    qwen2.5-32b and qwen2.5-72b. For a Hugging Face name only the config is downloaded, and HF_TOKEN
    and HF_HUB_OFFLINE apply. A dtype is fp32, fp16, bf16, fp8 or int8.

    In `--json`, `fleet` is what to buy, `alternatives` the next best, `check` the state at the
    peak, and `with_tiering` and `without_tiering` the most load within the goals. Each of `tiers`
    also has `keep_seconds`, the idle time that pays best and so a guide to `kv_ttl`, and
    `break_even_seconds`, at which rent equals recomputing a session that is sure to return. The
    sizes are in `kv_bytes_per_token`, `kv_bytes_per_session`, `state_bytes_per_session`,
    `sessions`, `layers` and `stored`, and the GPUs in `gpus_needed`, `worker` and `concurrency`.
    `warnings` and `assumptions` are sentences for people.
    """
    from kvtier.cli.planning.live import measure
    from kvtier.planning.calibration.file import read_calibration
    from kvtier.planning.inputs.trace import TraceOptions
    from kvtier.planning.models.precision import Serving
    from kvtier.planning.planner.capacity import make_plan
    from kvtier.planning.planner.catalog import SEARCHED_GPUS, Prices, Server
    from kvtier.planning.planner.inputs import PlanInputs
    from kvtier.planning.planner.output.report import check_report, write_report
    from kvtier.planning.planner.queueing import Goals
    from kvtier.planning.planner.recorded import from_trace
    from kvtier.planning.planner.workload import Turns, from_numbers, with_system_prompt

    _at_most_one({"--context": context or context_p99, "--trace": trace, "--live": live})
    _at_most_one({"--rate": rate, "--users": users})
    if served_name is not None and not live:
        raise InvalidArgument("--served-name is for --live")
    _at_most_one({"--prefill": prefill, "--calibration": calibration})
    if (kv_memory or prefill) and not calibration and not gpus_per_worker:
        raise InvalidArgument("--kv-memory and --prefill depend on --gpus-per-worker; give it too")
    if html:
        check_report(html)
    serving = Serving.from_flags(dtype, state_dtype, mtp_tokens)
    architecture = _model(model, (layers, kv_heads, head_dim), serving, weights)
    returns = Turns(**given(per_session=turns, gap_seconds=gap, new_tokens=new_tokens))
    timing = _timing(prefill) if prefill is not None else None
    if measured := read_calibration(calibration) if calibration else None:
        _check_calibrated(measured, architecture, gpu, gpus_per_worker)
        gpu, gpus_per_worker = measured.gpu, measured.gpus_per_worker
        kv_memory, max_batch = (
            kv_memory or measured.kv_memory_bytes,
            max_batch or measured.max_batch,
        )
    if live:
        found = measure(invocation, served_name, architecture, output_tokens, returns.new_tokens)
        workload = with_system_prompt(found.workload, system_tokens or 0)
        if found.prefill and not timing and gpus_per_worker in (None, found.ranks):
            timing, gpus_per_worker = found.prefill, found.ranks
    elif trace:
        options = TraceOptions(block_tokens, time_unit, date_order)
        workload = from_trace(trace, options, output_tokens, returns)
        workload = with_system_prompt(workload, system_tokens or 0)
    elif measured and not (context or context_p99):
        workload = measured.workload(f"the service of {calibration}")
    else:
        lengths = context or _DEFAULT_CONTEXT, context_p99
        workload = from_numbers(*lengths, output_tokens, returns, system_tokens or 0)
    prices = dict(gpu_price or {})
    # A timing, a size of memory or a fleet is that of one kind of GPU.
    kinds = _gpu_kinds(gpu, bool(timing or kv_memory or gpus), _ANY_GPU in prices) or SEARCHED_GPUS
    if (price := prices.pop(_ANY_GPU, None)) is not None:
        prices = dict.fromkeys(kinds, price) | prices
    server = given(
        gpus=server_gpus,
        memory_bytes=server_memory,
        drives=server_drives,
        drive_bytes=drive_size,
        drive_writes_per_day=drive_writes,
    )
    inputs = PlanInputs(
        architecture,
        workload,
        kinds,
        Goals(**given(first_token_seconds=ttft, token_seconds=tpot)),
        rate=rate,
        users=users,
        redundancy=redundancy,
        gpus=gpus,
        gpus_per_worker=gpus_per_worker,
        max_batch=max_batch or PlanInputs.max_batch,
        kv_memory_bytes=kv_memory,
        measured_prefill=timing,
        fitted=measured.fitted if measured else None,
        has_prefix_cache=prefix_cache,
        sizes=given(gpu=gpu_memory, host=host_memory, disk=disk_size, s3=s3_size),
        speeds=given(disk=disk_speed, s3=s3_speed),
        prices=Prices(prices, **given(host=host_price, disk=disk_price, s3=s3_price)),
        server=Server(**server),
        disk_write_bytes_per_day=disk_writes_per_day,
    )
    answer, fleets = make_plan(inputs, replay)
    modelled = given(
        output_tokens=output_tokens,
        turns=turns,
        gap=gap,
        new_tokens=new_tokens,
        system_tokens=system_tokens,
    )
    answer.warnings.extend(
        f"--{name.replace('_', '-')} is not used, as {workload.source} records that."
        for name in modelled
        if name in workload.recorded
    )
    answer.warnings.extend(
        f"In the calibration: {it}" for it in (measured.warnings if measured else ())
    )
    if html:
        write_report(html, inputs, answer, fleets)
    if as_json or invocation.obj.as_json:
        print(json.dumps(asdict(answer), indent=2, allow_nan=False))
    else:
        _show(answer)


def _at_most_one(flags: dict[str, object]) -> None:
    if len(names := [name for name, value in flags.items() if value]) > 1:
        raise InvalidArgument(f"give only one of {' and '.join(names)}")


def _check_calibrated(
    measured: "Calibration", model: "Architecture", gpu: str | None, gpus: int | None
) -> None:
    if (gpu or measured.gpu).lower() != measured.gpu or gpus not in (
        None,
        measured.gpus_per_worker,
    ):
        raise InvalidArgument(
            f"the calibration holds only for workers of {measured.gpus_per_worker} x "
            f"{measured.gpu}; leave out --gpu and --gpus-per-worker, or calibrate those"
        )
    if (token_bytes := model.token_bytes(measured.gpus_per_worker)) != measured.bytes_per_token:
        raise InvalidArgument(
            f"the calibration is of {measured.model}, with {measured.bytes_per_token:,} bytes a "
            f"token, and this model has {token_bytes:,}; check --model and --dtype"
        )


def _gpu_kinds(text: str | None, is_of_one: bool, has_price: bool) -> tuple[str, ...]:
    """Empty if the plan is free to choose."""
    if text is None:
        return ("h100",) * (is_of_one or has_price)
    kinds = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if is_of_one and len(kinds) > 1:
        raise InvalidArgument("--gpus, --kv-memory and a timing describe one kind of --gpu")
    return kinds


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
    from kvtier.planning.planner.output.summary import basis, headline, sections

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
    for note in [basis(answer), *answer.assumptions]:
        say(note, "- ")
