"""The command `kvtier-bench server`."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from kvtier_bench import targets
from kvtier_bench.geometries import find_geometry
from kvtier_bench.options import Folder, Json, Out, one_of, parse, parse_list
from kvtier_bench.report import Report
from kvtier_bench.server import actors, bare, growth, latency, turns
from kvtier_bench.server.rig import Rig
from kvtier_bench.server.sizes import SMOKE, Sizes

_PARTS: dict[str, Callable[[Rig], Iterator[targets.Row]]] = {
    "turn": turns.through_api,
    "full": turns.into_a_full_tier,
    "ranks": turns.through_vllm,
    "bare": bare.turns,
    "chunks": growth.chunks,
    "media": growth.media,
    "latency": latency.beside_huge_saves,
    "memory": growth.memory,
}
_NOTE = (
    "Daemon CPU is that of all its threads and child processes. 'loop' is the event loop's part, "
    "which bounds the turns a second, and 'index' that of the drives' index processes."
)

app = typer.Typer()


def _count(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(min=1, max=1024, help=text)
    return option


@app.command("server")
def _server(
    only: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"Of {', '.join(_PARTS)}.")
    ] = None,
    geometry: Annotated[str, typer.Option(metavar="NAME", help="Of a turn; as for swap.")] = "tiny",
    engines: Annotated[int, _count("Processes that share the conversations.")] = Sizes.engines,
    ranks: Annotated[int, _count("Tensor ranks, to compare with one.")] = Sizes.ranks,
    conversations: Annotated[int, _count("How many run at once.")] = Sizes.conversations,
    repeats: Annotated[int, _count("Each part runs in proportion to it.")] = Sizes.repeats,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Use tiny sizes, only to see that it runs.")
    ] = False,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Each target for a daemon that serves many engines and ranks. A miss is no error."""
    names = list(_PARTS) if only is None else parse_list("--only", only, one_of(_PARTS))
    given = Sizes(engines=engines, ranks=ranks, conversations=conversations, repeats=repeats)
    sizes = replace(SMOKE if smoke else given, spec=parse("--geometry", geometry, find_geometry))
    report = Report("server", as_json, out)
    actors.preload([__name__, *(["torch"] if "ranks" in names else [])])
    rig, rows = Rig(sizes, folder), []
    for name in filter(names.__contains__, _PARTS):
        report.progress(f"part: {name}")
        rows += [{"name": name, "met": row.is_met} | asdict(row) for row in _PARTS[name](rig)]
    note = "A smoke run: the targets are not set for these sizes." if smoke else _NOTE
    report.finish({"smoke": smoke, "sizes": asdict(sizes), "rows": rows}, targets.table(rows, note))
