"""The sizing command."""

from pathlib import Path
from typing import Annotated

import typer

from kvtier.core.units import parse_duration
from kvtier_bench.options import Folder, Json, Out, parse
from kvtier_bench.report import Report

app = typer.Typer()

_LEAST_SECONDS = 30


@app.command("sizing")
def _sizing(
    vllm: Annotated[
        Path, typer.Option(metavar="DIR", help="The environment of scripts/install-vllm.sh.")
    ] = Path("build/vllm"),
    duration: Annotated[
        str, typer.Option(metavar="TIME", help="Of each load. The first takes half as long again.")
    ] = "120s",
    seed: Annotated[int, typer.Option(min=0, help="Another gives other conversations.")] = 0,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Calibrate the planner on a real service at one load, and check its predictions at three."""
    from kvtier_bench.sizing import figures
    from kvtier_bench.sizing.run import run

    if (seconds := parse("--duration", duration, parse_duration)) < _LEAST_SECONDS:
        raise typer.BadParameter(f"it must be at least {_LEAST_SECONDS}s", param_hint="--duration")
    report = Report("sizing", as_json, out)
    calibration, goal_seconds, limit, rows = run(vllm, seconds, seed, folder, out, report.progress)
    targets = figures.targets(rows, goal_seconds, limit)
    loads = [row._asdict() | {"measured": row.measured._asdict()} for row in rows]
    results = {"targets": targets, "loads": loads, "calibration": calibration}
    report.finish(results, figures.table(rows, targets))
