"""The kvtier-bench command."""

import signal
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import kvtier
from kvtier.core.units import parse_size
from kvtier.memory.gpu.devices import device_uuids
from kvtier_bench import (
    chat,
    fleet,
    overload,
    peers,
    plots,
    policy,
    remote,
    replay,
    scale,
    server,
    split,
    swap,
    targets,
)
from kvtier_bench.errors import BenchError, require
from kvtier_bench.gateway import command as gateway
from kvtier_bench.geometries import GEOMETRIES, find_geometry
from kvtier_bench.limits import CALL_BYTES
from kvtier_bench.network import command as network
from kvtier_bench.options import Folder, Json, Out, Repeats, one_of, parse, parse_list, token_count
from kvtier_bench.report import Report, figures_table
from kvtier_bench.service import command as service
from kvtier_bench.sglang import command as sglang
from kvtier_bench.sizing import command as sizing
from kvtier_bench.soak import command as soak

Geometry = Annotated[str, typer.Option(metavar="NAME", help="As for swap.")]
Tokens = Annotated[int, typer.Option(min=256, help="The context's length.")]

app = typer.Typer(
    help="Measure kvtier on this machine. No command touches a daemon that is already running.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command("swap")
def _swap(
    geometries: Annotated[
        str,
        typer.Option(
            metavar="LIST", help=f"Of {', '.join(GEOMETRIES)}, or LAYERSxKV_HEADSxHEAD_DIM."
        ),
    ] = "llama-3.1-8b,smollm2-135m",
    tokens: Annotated[str, typer.Option(metavar="LIST", help="Context lengths.")] = "256,1024,4096",
    disk: Annotated[bool, typer.Option(help="Measure the disk tier too.")] = True,
    limit_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The bytes that each measurement of a limit moves.")
    ] = "512MiB",
    repeats: Repeats = 5,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Save and restore per tier, as a ratio to each path's limit. A LIST is comma-separated."""
    cases = [
        swap.Case(spec, count)
        for spec in parse_list("--geometries", geometries, find_geometry)
        for count in parse_list("--tokens", tokens, token_count)
    ]
    limit_bytes = parse("--limit-size", limit_size, parse_size)
    if limit_bytes < CALL_BYTES:
        raise typer.BadParameter("it must be at least 4MiB", param_hint="--limit-size")
    report = Report("swap", as_json, out)
    rows = swap.run(cases, repeats, folder, limit_bytes, report.progress, disk=disk)
    results = {"limit_bytes": limit_bytes, "rows": rows}
    report.finish(results, swap.table(rows), partial(plots.throughput, rows))


@app.command("targets")
def _targets(
    only: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"Of {', '.join(targets.TARGETS)}.")
    ] = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Use tiny sizes, only to see that it runs.")
    ] = False,
    repeats: Repeats = 5,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Each target for speed and footprint, beside the measured figure. A miss is no error."""
    names = list(targets.TARGETS)
    if only is not None:
        names = parse_list("--only", only, one_of(names))
    report = Report("targets", as_json, out)
    sizes = targets.SMOKE if smoke else targets.Sizes()
    rows = targets.measure(targets.Run(names, sizes, repeats, folder, report.progress))
    note = "A smoke run: the targets are not set for these sizes." if smoke else ""
    report.finish({"smoke": smoke, "rows": rows}, targets.table(rows, note))


def _case(geometry: str, tokens: int) -> swap.Case:
    return swap.Case(parse("--geometry", geometry, find_geometry), tokens)


@app.command("remote")
def _remote(
    geometry: Geometry = "llama-3.1-8b",
    tokens: Tokens = 4096,
    tls: Annotated[bool, typer.Option(help="Measure with TLS too.")] = True,
    repeats: Repeats = 5,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Save and restore over loopback, on each remote transport, as a ratio to a bare one."""
    case, report = _case(geometry, tokens), Report("remote", as_json, out)
    transports = remote.TRANSPORTS if tls else remote.WITHOUT_TLS
    rows = remote.run(case, repeats, folder, report.progress, transports)
    report.finish({"rows": rows}, remote.table(rows))


@app.command("s3")
def _s3(
    url: Annotated[
        str | None,
        typer.Option("--s3", metavar="s3://BUCKET/PREFIX", help="Default: moto, on loopback."),
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option("--s3-endpoint", metavar="URL", help="With --s3, for a store other than AWS."),
    ] = None,
    geometry: Geometry = "llama-3.1-8b",
    tokens: Tokens = 4096,
    repeats: Repeats = 5,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Restore from S3, as a ratio to plain boto3, and from host memory while S3 hangs."""
    from kvtier_bench import s3

    require(url is not None or endpoint is None, "--s3-endpoint needs --s3")
    case, report = _case(geometry, tokens), Report("s3", as_json, out)
    rows = s3.run(case, repeats, folder, report.progress, url, endpoint)
    report.finish({"rows": rows}, s3.table(rows))


@app.command("gpu")
def _gpu(
    repeats: Repeats = 9, folder: Folder = Path(), out: Out = None, as_json: Json = False
) -> None:
    """Each target for a GPU, beside the figure measured on the first one. A miss is no error."""
    device_uuids()  # Says why there is none, without the wait for torch.
    require(find_spec("torch") is not None, "this needs torch, built for CUDA")
    from kvtier_bench import gpu

    name = gpu.describe_gpu()
    report = Report("gpu", as_json, out)
    rows = gpu.run(gpu.Sizes(), repeats, folder, report.progress)
    report.finish({"gpu": name, "rows": rows}, targets.table(rows, f"On one {name}."))


@app.command("codec")
def _codec(out: Out = None, as_json: Json = False) -> None:
    """Compression and int8 rounding on a real model's KV. Downloads the model if need be."""
    from kvtier_bench import codec

    require(
        all(map(find_spec, ("torch", "transformers"))),
        "this needs torch and transformers; install kvtier[transformers]",
    )
    report = Report("codec", as_json, out)
    figures = codec.run(report.progress)
    report.finish(figures, figures_table(figures))


@app.command("policy")
def _policy(
    traces: Annotated[
        list[Path] | None, typer.Argument(exists=True, dir_okay=False, help="Request traces.")
    ] = None,
    block_tokens: Annotated[int, typer.Option(min=1, help="Tokens in a trace's block.")] = 512,
    only: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"Of {', '.join(policy.PARTS)}.")
    ] = None,
    hindsight: Annotated[
        bool,
        typer.Option(
            "--hindsight",
            help="On one tier, also rank by a model that was first trained on the whole trace.",
        ),
    ] = False,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """The policies in simulation, on traces and synthetic loads, and the cost of an eviction."""
    parts = policy.PARTS if only is None else parse_list("--only", only, one_of(policy.PARTS))
    require(
        not hindsight or bool(traces and "one_tier" in parts),
        "--hindsight needs a trace, and the part one_tier",
    )
    report = Report("policy", as_json, out)
    figures = policy.run(
        traces or [],
        report.progress,
        block_tokens=block_tokens,
        parts=parts,
        has_hindsight=hindsight,
    )
    note = "Hit ratios and times to first token are simulated."
    report.finish(figures, figures_table(figures)._replace(note=note))


@app.command("split")
def _split(
    only: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"Of {', '.join(split.PARTS)}.")
    ] = None,
    repeats: Repeats = 3,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """The split restore against a throttled disk, and the error of predicted restore times."""
    parts = split.PARTS if only is None else parse_list("--only", only, one_of(split.PARTS))
    require(
        "real" not in parts or all(map(find_spec, ("torch", "transformers"))),
        "the part 'real' needs kvtier[transformers]; install it, or leave it out with --only",
    )
    report = Report("split", as_json, out)
    results = split.run(parts, repeats, folder, report.progress)
    report.finish(results, split.table(results))


@app.command("replay")
def _replay(
    traces: Annotated[
        list[Path], typer.Argument(exists=True, dir_okay=False, help="Request traces.")
    ],
    requests: Annotated[int, typer.Option(min=1, help="How many, from the start.")] = 3000,
    block_tokens: Annotated[int, typer.Option(min=1, help="Tokens in a trace's block.")] = 512,
    percent: Annotated[
        int, typer.Option(min=1, max=100, help="The capacity, of their distinct blocks.")
    ] = 5,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """The hit ratio of a live daemon on a slice of each trace, beside the simulator's."""
    report = Report("replay", as_json, out)
    rows = replay.run(traces, requests, block_tokens, percent / 100, folder, report.progress)
    report.finish({"rows": rows}, replay.table(rows))


for module in (
    *(chat, peers, sglang, overload, fleet, scale, server),
    *(gateway, service, sizing, soak, network),
):
    app.add_typer(module.app)


def main() -> None:
    # As an exception, SIGTERM too ends the daemon and deletes its folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except (BenchError, kvtier.Error, OSError, MemoryError) as error:
        sys.exit(f"kvtier-bench: {error}")
