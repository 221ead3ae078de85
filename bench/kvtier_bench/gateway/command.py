"""The command `gateway`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from kvtier_bench.options import Folder, Json, Out
from kvtier_bench.report import Report, figures_table

app = typer.Typer()


@app.command("gateway")
def _gateway(
    processes: Annotated[int, typer.Option(min=1, max=64, help="As the gateway's setting.")] = 2,
    callers: Annotated[int, typer.Option(min=1, max=256, help="Conversations at once.")] = 32,
    turns: Annotated[int, typer.Option(min=1, help="Each one's, of 100 more words.")] = 20,
    chunks: Annotated[int, typer.Option(min=2, help="Those of each one's long reply.")] = 1000,
    large: Annotated[
        bool, typer.Option(help="Also see how long the costliest bodies hold a stream up.")
    ] = True,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """The gateway's requests and stream chunks per second of processor time, on a mock engine."""
    # It needs aiohttp, which the other commands do not.
    from kvtier_bench.gateway import run

    report = Report("gateway", as_json, out)
    load = run.Load(callers, turns, chunks, large)
    figures = asyncio.run(run.measure(load, processes, folder, report.progress))
    report.finish(figures, figures_table(figures))
