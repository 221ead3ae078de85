"""The sglang command."""

import json
import os
import statistics
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtier_bench.daemon import private_folder
from kvtier_bench.errors import require
from kvtier_bench.geometries import find_geometry
from kvtier_bench.options import Folder, Json, Out, one_of, parse_list
from kvtier_bench.peers.ratios import compare
from kvtier_bench.report import Report, Table, milliseconds
from kvtier_bench.sglang import returning
from kvtier_bench.sglang.backends import KVTIER, PAGE_TOKENS

PAGES, RETURNING = PARTS = "pages", "returning"

app = typer.Typer()


@app.command("sglang")
def _sglang(
    only: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"Of {', '.join(PARTS)}.")
    ] = None,
    geometries: Annotated[
        str, typer.Option(metavar="LIST", help="Of pages; as for swap.")
    ] = "llama-3.1-8b",
    pages: Annotated[int, typer.Option(min=1, help=f"In a context, of {PAGE_TOKENS} tokens.")] = 32,
    repeats: Annotated[int, typer.Option(min=1, help="Rounds that count.")] = 9,
    environment: Annotated[
        Path, typer.Option(metavar="DIR", help="What scripts/install-sglang.sh has built.")
    ] = Path("build/sglang"),
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """kvtier beside SGLang's file backends: under its host pool, and in its server on the CPU."""
    parts = PARTS if only is None else parse_list("--only", only, one_of(PARTS))
    specs = parse_list("--geometries", geometries, find_geometry)
    environment, folder = environment.absolute(), folder.absolute()
    python = environment / "bin/python"
    require(
        python.exists(),
        f"{environment} has no Python; run scripts/install-sglang.sh in kvtier's source tree, or "
        "name its folder with --environment",
    )
    report, env, rows = (
        Report("sglang", as_json, out),
        _variables(environment),
        list[dict[str, Any]](),
    )
    for spec in specs if PAGES in parts else ():
        report.progress(f"{PAGES}: {spec.name}")
        found = _time_pools(python, env, folder, spec.name, pages * PAGE_TOKENS, repeats)
        for path, seconds in found["seconds"].items():
            rows += _rows(f"{spec.name}: {path}", seconds, found["size_bytes"])
    if RETURNING in parts:
        seconds = returning.measure(python, env, repeats, folder, report.progress)
        rows += _rows(f"first token after {returning.STORED_TOKENS} stored ones", seconds)
    report.finish({"rows": rows}, _table(rows))


def _variables(environment: Path) -> dict[str, str]:
    return {
        # Left alone, SGLang and gloo look for an address beyond loopback.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TRITON_INTERPRET": "1",
        # It would take the place of the file backends' own folders, which are emptied.
        "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": "",
        # SGLang builds its page hash with the environment's ninja.
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
        "TORCH_EXTENSIONS_DIR": str(environment / "extensions"),
        "SGLANG_CACHE_DIR": str(environment / "cache"),
    }


def _time_pools(
    python: Path, env: Mapping[str, str], parent: Path, *work: object
) -> dict[str, Any]:
    with private_folder(parent) as folder:
        answer = folder / "answer.json"
        command = [python, "-m", "kvtier_bench.sglang.pools", *work, folder, answer]
        inherited = {key: text for key, text in os.environ.items() if not key.startswith("KVTIER_")}
        done = subprocess.run(
            list(map(str, command)), env=inherited | dict(env), capture_output=True, text=True
        )
        require(not done.returncode, f"in SGLang's environment:\n{done.stderr[-3000:]}")
        found: dict[str, Any] = json.loads(answer.read_text())
    return found


def _rows(
    what: str, seconds: Mapping[str, Sequence[float]], size_bytes: int = 0
) -> Iterator[dict[str, Any]]:
    """A ratio is how many times faster kvtier is."""
    for name in sorted(seconds, key=lambda name: (name != KVTIER, name)):
        median = statistics.median(seconds[name])
        row = {"what": what, "backend": name, "p50_seconds": median, "seconds": seconds[name]}
        row |= {"gb_per_second": size_bytes / 1e9 / median} if size_bytes else {}
        yield row | ({} if name == KVTIER else compare(seconds[name], seconds[KVTIER]))


def _table(rows: Sequence[Mapping[str, Any]]) -> Table:
    def ratio(row: Mapping[str, Any]) -> str:
        interval = " ({:.2f} to {:.2f})".format(*row["interval"]) if row.get("interval") else ""
        return f"{row['ratio']:.2f}x{interval}" if "ratio" in row else ""

    cells = [
        (
            row["what"],
            row["backend"],
            milliseconds(row["p50_seconds"]),
            f"{row['gb_per_second']:.2f}" if "gb_per_second" in row else "",
            ratio(row),
        )
        for row in rows
    ]
    return Table(("what", "backend", "p50 ms", "GB/s", "kvtier's lead"), cells)
