"""Peer restores, and what the directory costs."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtier_bench.errors import require
from kvtier_bench.geometries import find_geometry
from kvtier_bench.options import Folder, Json, Out, Repeats, one_of, parse, parse_list
from kvtier_bench.report import Report, Table
from kvtier_bench.swap import Case

PARTS = ("peer", "local", "load", "growth")

app = typer.Typer()


@app.command("fleet")
def _fleet(
    only: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"Of {', '.join(PARTS)}.")
    ] = None,
    geometry: Annotated[str, typer.Option(metavar="NAME", help="As for swap.")] = "llama-3.1-8b",
    tokens: Annotated[int, typer.Option(min=256, help="The context's length.")] = 4096,
    sessions: Annotated[int, typer.Option(min=1, help="How many the load is averaged over.")] = 20,
    nodes: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A size of fleet for growth; repeat it. Default: 2 and 8."),
    ] = None,
    repeats: Repeats = 9,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """A peer restore against bare TCP, a local hit with a directory, and the load per request.

    The part `growth` shows how a node's calls to S3 change with the size of the fleet. It starts
    valkey-server, and as S3 moto, or for `growth` SeaweedFS, on loopback.
    """
    parts = PARTS if only is None else parse_list("--only", only, one_of(PARTS))
    case = Case(parse("--geometry", geometry, find_geometry), tokens)
    require(
        all(map(find_spec, ("valkey", "moto"))),
        "this needs valkey and moto: `pip install '.[dev]'` in kvtier's checkout",
    )
    from kvtier_bench.fleet import growth, load, speed
    from kvtier_bench.fleet.rig import open_rig

    report = Report("fleet", as_json, out)
    results: dict[str, list[dict[str, Any]]] = {}
    with open_rig(folder, report.progress) as rig:
        if "peer" in parts:
            results["peer"] = speed.peer(rig, case, repeats)
        if "local" in parts:
            results["local"] = speed.local(rig, case, repeats)
        if "load" in parts:
            results["load"] = load.per_request(rig, tokens, sessions)
            results["directory"] = load.of_directory(rig, sessions)
        if "growth" in parts:
            results["growth"] = growth.run(rig, nodes or [2, 8], sessions)
    rows = [
        (part, row["case"], ", ".join(f"{key} {row[key]:.4g}" for key in _figures(row)))
        for part, found in results.items()
        for row in found
    ]
    note = "peer: speed against bare TCP. local: time against a daemon with no S3 and no directory."
    report.finish(results, Table(("part", "case", "figures"), rows, note))


def _figures(row: dict[str, Any]) -> list[str]:
    return [key for key, value in row.items() if isinstance(value, float) and value]
