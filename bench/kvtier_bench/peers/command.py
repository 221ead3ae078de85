"""The peers command."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from kvtier import ModelSpec
from kvtier.core.units import format_size, parse_size
from kvtier_bench.geometries import find_geometry
from kvtier_bench.options import Folder, Json, Out, one_of, parse_list, token_count
from kvtier_bench.peers import engines, reach, serving, small, stores, transfers
from kvtier_bench.peers.drivers.pool import CHUNK_TOKENS, FUSED, SPLIT, WHOLE, Work
from kvtier_bench.peers.environments import Environments
from kvtier_bench.peers.isolation import isolate
from kvtier_bench.peers.reach import (
    NEVER_HITS,
    OVERHEAD,
    PAGED,
    PARTS,
    REMOTE,
    RETURNING,
    SMALL,
    Row,
    judge,
)
from kvtier_bench.report import Progress, Report

_PACKAGES = {
    PAGED: ("lmcache", "torch"),
    **dict.fromkeys((REMOTE, SMALL), ("mooncake-transfer-engine-non-cuda",)),
    **dict.fromkeys((RETURNING, NEVER_HITS, OVERHEAD), ("lmcache", "torch", "vllm")),
}
# First the layout that suits the peer best. Over TCP, Mooncake fails a batch of 8,192 blocks.
_TRANSFERS = {PAGED: (stores.LOCAL, (SPLIT, FUSED)), REMOTE: (stores.REMOTE, (WHOLE,))}
_SERVING = {
    RETURNING: serving.returning,
    NEVER_HITS: serving.never_hits,
    OVERHEAD: serving.overhead,
}

app = typer.Typer()


@app.command("peers")
def _peers(
    only: Annotated[
        str | None, typer.Option(metavar="LIST", help=f"Of {', '.join(PARTS)}.")
    ] = None,
    geometries: Annotated[
        str, typer.Option(metavar="LIST", help="Of paged and remote; as for swap.")
    ] = "llama-3.1-8b",
    tokens: Annotated[
        str, typer.Option(metavar="LIST", help="Their context lengths, in multiples of 256.")
    ] = "4096",
    object_sizes: Annotated[
        str, typer.Option(metavar="LIST", help="Of small, in multiples of 4KiB.")
    ] = "64KiB,1MiB",
    batches: Annotated[str, typer.Option(metavar="LIST", help="Of small.")] = ",".join(
        small.BATCHES
    ),
    repeats: Annotated[int, typer.Option(min=1, help="Rounds that count.")] = 12,
    environments: Annotated[
        Path, typer.Option(metavar="DIR", help="What scripts/install-peers.sh has built.")
    ] = Path("build/peers"),
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """kvtier beside LMCache, Mooncake Store and torch.save, and in vLLM. A miss is no error.

    First run scripts/install-peers.sh, and again after a change to kvtier. Mooncake needs
    libibverbs. The defaults need about 16 GiB of memory, and 4 GiB in /dev/shm. Mooncake listens on
    every interface, so the command moves into a network namespace that has only loopback. Where
    that is not allowed, it runs only if there is no network anyway.
    """
    parts = PARTS if only is None else parse_list("--only", only, one_of(PARTS))
    specs = parse_list("--geometries", geometries, find_geometry)
    cases = list(product(specs, parse_list("--tokens", tokens, _whole_chunks)))
    small_cases = product(
        parse_list("--object-sizes", object_sizes, _object_size),
        parse_list("--batches", batches, one_of(small.BATCHES)),
    )
    installed = Environments(environments)
    versions = {name: installed.version(name) for part in parts for name in _PACKAGES[part]}
    isolate()
    report = Report("peers", as_json, out)
    rows: list[Row] = []
    is_complete = False
    try:
        if SMALL in parts:
            rows.extend(_measure_small(small_cases, repeats, installed, folder, report.progress))
        rows.extend(_measure(parts, cases, repeats, installed, folder, report.progress))
        is_complete = True
    finally:
        # A failure or Ctrl-C in one part does not cost the minutes of those before it.
        if rows:
            results = {"versions": versions, "complete": is_complete, "rows": rows}
            report.finish(results, reach.table(rows, versions))


def _whole_chunks(text: str) -> int:
    if (count := token_count(text)) % CHUNK_TOKENS:
        raise ValueError(f"the stores keep whole chunks, so give a multiple of {CHUNK_TOKENS}")
    return count


def _object_size(text: str) -> int:
    if (size_bytes := parse_size(text)) % small.OBJECT_STEP_BYTES or not size_bytes:
        raise ValueError(f"give a multiple of {format_size(small.OBJECT_STEP_BYTES)}, not {text}")
    return size_bytes


def _measure_small(
    cases: Iterable[tuple[int, str]],
    repeats: int,
    environments: Environments,
    folder: Path,
    progress: Progress,
) -> Iterator[Row]:
    for object_bytes, batch in cases:
        progress(f"{SMALL}: starting the stores for {small.describe(batch, object_bytes)}")
        setup = stores.Setup(small.work(batch, object_bytes), environments, folder)
        for row in transfers.measure(setup, stores.REMOTE, repeats, progress):
            yield judge(SMALL, {"object_bytes": object_bytes, "batch": batch, **row})


def _measure(
    parts: Sequence[str],
    cases: Sequence[tuple[ModelSpec, int]],
    repeats: int,
    environments: Environments,
    folder: Path,
    progress: Progress,
) -> Iterator[Row]:
    for part in filter(_TRANSFERS.__contains__, parts):
        openers, layouts = _TRANSFERS[part]
        for (spec, tokens), layout in product(cases, layouts):
            progress(f"{part}: starting the stores for {spec.name}, {tokens} tokens, {layout}")
            work = Work(layout, spec.layers, spec.kv_heads, spec.head_dim, tokens)
            setup = stores.Setup(work, environments, folder)
            for row in transfers.measure(setup, openers, repeats, progress):
                yield judge(
                    part, {"geometry": spec.name, "tokens": tokens, "layout": layout, **row}
                )
    if in_vllm := [part for part in parts if part in _SERVING]:
        progress("starting the vLLM servers")
        with engines.arms(environments, folder, control=in_vllm != [RETURNING]) as arms:
            for part in in_vllm:
                yield from (judge(part, row) for row in _SERVING[part](arms, repeats, progress))
