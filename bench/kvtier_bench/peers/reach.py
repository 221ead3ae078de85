"""The targets against other stores, and the table of all that was measured."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kvtier_bench.peers import engines
from kvtier_bench.peers.drivers.rounds import RESTORE, SAVE
from kvtier_bench.peers.small import describe
from kvtier_bench.report import Table, milliseconds

PARTS = "paged", "remote", "small", "returning", "never-hits", "overhead"
PAGED, REMOTE, SMALL, RETURNING, NEVER_HITS, OVERHEAD = PARTS

Row = dict[str, Any]

# How many times faster kvtier is meant to be, by the start of the peer's name.
_SPEED_UPS = {
    (PAGED, RESTORE): ("LMCache", 2.0),
    (PAGED, SAVE): ("LMCache", 3.0),
    (REMOTE, RESTORE): ("Mooncake", 1.3),
    (SMALL, RESTORE): ("Mooncake", 1.0),
    (SMALL, SAVE): ("Mooncake", 1.0),
}
_IN_VLLM = {
    RETURNING: ("at most", 1.0),
    NEVER_HITS: ("at least", 0.99),
    OVERHEAD: ("at least", 0.99),
}
_NOTE = """\
These are CPU and TCP paths. A ratio is the median of the rounds' own, with its 95% interval.
paged, remote, small: how many times faster kvtier is.
returning: time to first token, over LMCache's.
never-hits: throughput, over that of vLLM alone. overhead: the same, per second of processor time.
"unclear" means that the target lies within the interval."""


def judge(part: str, row: Row) -> Row:
    """The row, with its target and result if it has one."""
    row = {"part": part, **row}
    peer, least = _SPEED_UPS.get((part, row.get("path", "")), ("", 0.0))
    if peer and row["store"].startswith(peer):
        bound, target = "at least", least
    elif part in _IN_VLLM and row["arm"] in (engines.KVTIER, engines.SESSIONS):
        bound, target = _IN_VLLM[part]
    else:
        return row
    ends = row["interval"] or [row["ratio"]]
    met = {end >= target if bound == "at least" else end <= target for end in ends}
    result = "unclear" if len(met) > 1 else "pass" if True in met else "miss"
    return row | {"bound": bound, "target": target, "result": result}


def table(rows: Sequence[Row], versions: Mapping[str, str]) -> Table:
    header = "part", "work", "store", "figure", "ratio", "interval", "target", "result"
    against = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Table(header, [list(_cells(row)) for row in rows], f"{_NOTE}\nWith {against}.")


def _cells(row: Row) -> Iterator[str]:
    yield row["part"]
    if row["part"] == SMALL:
        yield f"{row['path']}, {describe(row['batch'], row['object_bytes'])}"
        yield row["store"]
        yield f"{milliseconds(row['p50_seconds'])} ms, {row['gb_per_second']:.2f} GB/s"
    elif "path" in row:
        yield f"{row['path']}, {row['geometry']}, {row['tokens']} tokens, {row['layout']}"
        yield row["store"]
        yield f"{row['gb_per_second']:.2f} GB/s"
    elif row["part"] == RETURNING:
        yield f"{row['prompt_tokens'][0]} to {max(row['prompt_tokens'])} tokens"
        yield row["arm"]
        yield f"p50 {milliseconds(row['p50_seconds'])} ms"
    else:
        yield f"{len(row['seconds'])} batches"
        yield row["arm"]
        yield f"{row['tokens_per_second']:.0f} tokens/s"
    digits = 3 if row["part"] in (NEVER_HITS, OVERHEAD) else 2
    yield f"{row['ratio']:.{digits}f}x" if "ratio" in row else ""
    yield " to ".join(f"{end:.{digits}f}" for end in row.get("interval") or ())
    yield f"{row['bound']} {row['target']:g}x" if "target" in row else ""
    yield row.get("result", "")
