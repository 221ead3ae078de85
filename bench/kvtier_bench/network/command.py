"""The fleet-soak command."""

import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvtier.core.units import parse_duration
from kvtier_bench.options import Json, Out, one_of, parse, parse_list
from kvtier_bench.report import Report, figures_table
from kvtier_bench.soak.command import Evidence, Faults, exit_on_violation

app = typer.Typer()


@app.command("fleet-soak")
def _fleet_soak(
    duration: Annotated[
        str, typer.Option(metavar="TIME", help="At least this long, and until each fault is dealt.")
    ] = "10m",
    nodes: Annotated[int, typer.Option(min=2, max=32, help="How many daemons.")] = 3,
    seed: Annotated[int | None, typer.Option(help="Fixes the draws. Default: at random.")] = None,
    only: Faults = None,
    folder: Evidence = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """A fleet across network namespaces, under delay, loss, partitions and wrong clocks.

    Each node, SeaweedFS and Valkey get a namespace with no route out. It checks every restored
    byte, every history that is read and every call's deadline, and exits with 1 at the first broken
    promise. It needs user namespaces, /dev/net/tun and iproute2.
    """
    from kvtier_bench.network.faults import FAULTS
    from kvtier_bench.network.run import Plan, run
    from kvtier_bench.network.switch import is_isolated, isolate

    faults = list(FAULTS) if only is None else parse_list("--only", only, one_of(FAULTS))
    seconds = parse("--duration", duration, parse_duration)
    if not is_isolated():
        isolate(sys.orig_argv)
    seed = secrets.randbits(32) if seed is None else seed
    report = Report("fleet-soak", as_json, out)
    report.progress(f"seed {seed}")
    results = run(Plan(seconds, nodes, seed, faults), folder, report.progress)
    shown = {key: value for key, value in results.items() if key not in ("violations", "evidence")}
    note = "" if results["violations"] else "No violation."
    report.finish(results, figures_table(shown)._replace(note=note))
    exit_on_violation(results)
