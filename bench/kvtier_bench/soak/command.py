"""The soak command."""

import secrets
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtier.core.units import parse_duration
from kvtier_bench.errors import require
from kvtier_bench.options import Json, Out, one_of, parse, parse_list
from kvtier_bench.report import Report, Table, figures_table

app = typer.Typer()

Faults = Annotated[str | None, typer.Option(metavar="LIST", help="Faults to deal. Default: all.")]
Evidence = Annotated[
    Path, typer.Option(metavar="DIR", exists=True, file_okay=False, help="Where evidence is kept.")
]


@app.command("soak")
def _soak(
    duration: Annotated[str, typer.Option(metavar="TIME", help="At least this long.")] = "20m",
    kills: Annotated[int, typer.Option(min=0, help="At least this many, of workers.")] = 200,
    workers: Annotated[int, typer.Option(min=2, max=16, help="Worker processes.")] = 6,
    seed: Annotated[int | None, typer.Option(help="Default: a random one.")] = None,
    only: Faults = None,
    disk: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="An empty file system of 256MiB to 2GiB, to be filled. Default: a private tmpfs.",
        ),
    ] = None,
    folder: Evidence = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Workers and a daemon under kills, stops, full disks, flipped bytes and S3 faults.

    It starts moto as S3, on loopback. It exits with 1 at the first broken promise.

    The faults are kill-worker, stop-worker, kill-daemon, terminate-daemon, stop-daemon, s3-503,
    s3-403, s3-short-body, s3-hang, s3-lost-answer, s3-key-errors, flip-disk-chunk, flip-s3-chunk,
    flip-s3-head, flip-history, flip-disk-file, kill-index, unplug-drive, full-disk-kv,
    full-disk-history, lose-disk. A run goes on until its kills are made and each fault has bitten.
    The default disk needs unprivileged user namespaces.
    """
    require(find_spec("moto") is not None, "this needs moto[server]")
    from kvtier_bench.soak.faults import FAULTS
    from kvtier_bench.soak.run import Plan, run

    faults = list(FAULTS) if only is None else parse_list("--only", only, one_of(FAULTS))
    seconds = parse("--duration", duration, parse_duration)
    seed = secrets.randbits(32) if seed is None else seed
    report = Report("soak", as_json, out)
    report.progress(f"seed {seed}")
    results = run(Plan(seconds, kills, workers, seed, faults, disk), folder, report.progress)
    report.finish(results, _table(results))
    exit_on_violation(results)


def exit_on_violation(results: dict[str, Any]) -> None:
    if results["violations"]:
        first = results["violations"][0]
        sys.exit(
            f"kvtier-bench: {first['kind']}: {first['message']}\n"
            f"The evidence is in {results['evidence']}"
        )


def _table(results: dict[str, Any]) -> Table:
    hidden = ("daemon_counters", "violations", "evidence")
    figures = {key: value for key, value in results.items() if key not in hidden}
    figures["faults"] = {
        name: f"{counts['bit']} of {counts['dealt']} bit"
        for name, counts in results["faults"].items()
    }
    figures["use"] = {name: _describe(use) for name, use in results["use"].items()}
    return figures_table(figures)._replace(note="" if results["violations"] else "No violation.")


def _describe(use: dict[str, Any]) -> str:
    if not use["judged"]:
        return "too short a run to judge"
    _, early, _, late = use["quarters"]
    units = {"memory_bytes": ("MiB", 2**20), "descriptors": ("files", 1), "threads": ("threads", 1)}
    return ", ".join(
        f"{early[key] / size:.4g} to {late[key] / size:.4g} {unit}"
        for key, (unit, size) in units.items()
    )
