"""Admission and the ladder, at several times capacity."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvtier.core.units import parse_duration
from kvtier_bench.options import Folder, Json, Out, parse
from kvtier_bench.overload import figures, live, show
from kvtier_bench.overload.workload import Workload
from kvtier_bench.report import Report

app = typer.Typer()

_LEAST_SERVICE_SECONDS = 0.1
_LEAST_SERVICES = 15


@app.command("overload")
def _overload(
    load: Annotated[float, typer.Option(min=1, max=20, help="The surge, over capacity.")] = 3.0,
    service: Annotated[
        str, typer.Option(metavar="TIME", help="The mean time that a request holds its slot.")
    ] = "500ms",
    duration: Annotated[str, typer.Option(metavar="TIME", help="Of all three phases.")] = "100s",
    noise: Annotated[
        float, typer.Option(min=0, max=2, help="How far replies stray from the expected length.")
    ] = 0.0,
    seed: Annotated[int, typer.Option(help="Of the random arrivals and lengths.")] = 0,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Conversations at 0.7 times capacity, then a surge, then 0.7 again. A miss is no error."""
    service_seconds = parse("--service", service, parse_duration)
    if service_seconds < _LEAST_SERVICE_SECONDS:
        raise typer.BadParameter("it must be at least 100ms", param_hint="--service")
    services = parse("--duration", duration, parse_duration) / service_seconds
    if round(services) < _LEAST_SERVICES:
        message = f"it must be at least {_LEAST_SERVICES} service times"
        raise typer.BadParameter(message, param_hint="--duration")
    workload = Workload(load, (0.35 * services, 0.4 * services, 0.25 * services), noise, seed)
    report = Report("overload", as_json, out)
    record = live.run(workload, service_seconds, folder, report.progress)
    found = figures.summarize(workload, record)
    results = {"service_seconds": service_seconds, "workload": asdict(workload), **found}
    report.finish(figures.finite(results), show.table(found), partial(show.plot, record))
