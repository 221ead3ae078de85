"""The project's targets for speed and footprint, each beside what is measured here."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from kvtier import ModelSpec
from kvtier.core.units import format_size
from kvtier_bench import calls, disk, footprint, snapshots, swap
from kvtier_bench.geometries import LLAMA_8B, QWEN3_NEXT, TINY, TINY_HYBRID
from kvtier_bench.limits import DIRECT_READ, DiskLimits, disk_limits, memcpy_limit
from kvtier_bench.report import Progress, Table, milliseconds
from kvtier_bench.stats import Series

_KIB, _MIB = 2**10, 2**20
_TURNOVERS = 20
_SHORT_TOKENS = 1000
_DRIVES = 4
# Each with its path, and the least ratio to that path's limit.
_SWAPS = {
    "restore-host": (swap.RESTORE_HOST, 0.9),
    "save-host": (swap.SAVE, 0.6),
    "restore-disk": (swap.RESTORE_DISK, 0.9),
    "write-behind": (swap.WRITE_BEHIND, 0.85),
}


@dataclass(frozen=True)
class Sizes:
    """The defaults are the sizes for which the targets are set."""

    spec: ModelSpec = LLAMA_8B
    hybrid_spec: ModelSpec = QWEN3_NEXT
    tokens: int = 4096
    limit_bytes: int = 512 * _MIB
    lookup_tokens: int = 8192
    lookups: int = 1000
    long_tokens: int = 100_000
    appends: int = 100
    chunks: int = 100_000
    disk_bytes: int = 256 * _MIB
    drive_bytes_per_second: float = 250e6
    small_chunks: int = 2048
    small_chunk_bytes: tuple[int, ...] = (16 * _KIB, 64 * _KIB)
    verified_contexts: int = 4

    @property
    def case(self) -> swap.Case:
        return swap.Case(self.spec, self.tokens)


SMOKE = Sizes(
    spec=TINY,
    hybrid_spec=TINY_HYBRID,
    tokens=4096,
    limit_bytes=4 * _MIB,
    lookup_tokens=512,
    lookups=10,
    long_tokens=3000,
    appends=7,
    chunks=500,
    disk_bytes=4 * _MIB,
    drive_bytes_per_second=10e6,
    small_chunks=150,
    small_chunk_bytes=(4 * _KIB,),
    verified_contexts=2,
)


@dataclass(frozen=True)
class Row:
    what: str
    measured: float
    bound: Literal["at least", "at most"]
    target: float
    unit: Literal["ratio", "bytes", "seconds"]
    note: str
    """The figures behind `measured`, for people."""
    detail: dict[str, Any]
    """The same for scripts."""

    @property
    def is_met(self) -> bool:
        if self.bound == "at least":
            return self.measured >= self.target
        return self.measured <= self.target


@dataclass
class Run:
    names: Collection[str]
    sizes: Sizes
    repeats: int
    folder: Path
    progress: Progress

    def disk_limits(self) -> AbstractContextManager[DiskLimits]:
        return disk_limits(self.folder, self.sizes.limit_bytes, self.progress)

    @cached_property
    def swaps(self) -> list[dict[str, Any]]:
        """Measured once, for all the targets that need them."""
        cases = [self.sizes.case]
        paths = [path for name, (path, _) in _SWAPS.items() if name in self.names]
        return swap.run(
            cases, self.repeats, self.folder, self.sizes.limit_bytes, self.progress, paths=paths
        )


def _swap(path: str, target: float, run: Run) -> Iterator[Row]:
    for row in run.swaps:
        if row["path"] == path:
            yield speed_row(f"{path}, {swap.describe_state(row)} / {row['limit']}", row, target)


def speed_row(what: str, figures: dict[str, Any], target: float) -> Row:
    """For what `Series.throughput` gives."""
    note = f"{_speeds(figures)}; {_spread(figures)}"
    return Row(what, figures["ratio"], "at least", target, "ratio", note, figures)


def _speeds(figures: dict[str, Any]) -> str:
    return f"{figures['gb_per_second']:.2f} of {figures['limit_gb_per_second']:.2f} GB/s"


def _spread(figures: dict[str, Any]) -> str:
    p50, p99 = milliseconds(figures["p50_seconds"]), milliseconds(figures["p99_seconds"])
    return f"p50 {p50} ms, p99 {p99} ms of {figures['samples']}"


def time_row(what: str, baseline: str, series: Series, target: float) -> Row:
    figures = series.latency()
    note = f"{_spread(figures)}; {baseline} {milliseconds(figures['baseline_p50_seconds'])} ms"
    return Row(what, series.time_ratio, "at most", target, "ratio", note, figures)


def _hybrid(run: Run) -> Iterator[Row]:
    spec, tokens, memcpy = (
        run.sizes.hybrid_spec,
        run.sizes.tokens,
        memcpy_limit(run.sizes.limit_bytes),
    )
    with run.disk_limits() as limits:
        by_path = snapshots.measure(spec, tokens, run.repeats, run.folder, memcpy, limits)
    for (path, limit), series in by_path.items():
        figures = series.throughput(snapshots.turn_bytes(spec, tokens))
        yield speed_row(f"a hybrid's {path} / {limit}", figures, dict(_SWAPS.values())[path])


def _new_tier(run: Run) -> Iterator[Row]:
    case = run.sizes.case
    with run.disk_limits() as limits:
        by_limit = disk.new_tier(case, run.repeats, run.folder, limits)
    for limit, series in by_limit.items():
        what = f"write-behind to a new tier / {limit}"
        yield speed_row(what, series.throughput(case.size_bytes), 0.85)


def _drives(run: Run) -> Iterator[Row]:
    case, rate = run.sizes.case, run.sizes.drive_bytes_per_second
    for path, series in disk.drives(case, _DRIVES, rate, run.repeats, run.folder).items():
        what = f"{path}, {_DRIVES} simulated drives of {rate / 1e6:.0f} MB/s / one"
        yield speed_row(what, series.throughput(case.size_bytes), 3.5)


def _small_chunks(run: Run) -> Iterator[Row]:
    chunks = run.sizes.small_chunks
    with run.disk_limits() as limits:
        for chunk_bytes in run.sizes.small_chunk_bytes:
            by_way = disk.small_chunks(chunks, chunk_bytes, run.repeats, run.folder, limits)
            for (way, state), series in by_way.items():
                figures = series.throughput(chunks * chunk_bytes)
                what = f"restore from disk, per chunk of {format_size(chunk_bytes)}, {way}, {state}"
                note = f"{chunks:,} chunks; {_speeds(figures)}; {_spread(figures)}"
                seconds = figures["p50_seconds"] / chunks
                yield Row(what, seconds, "at most", 40e-6, "seconds", note, figures)


def _verify(run: Run) -> Iterator[Row]:
    case, contexts = run.sizes.case, run.sizes.verified_contexts
    with run.disk_limits() as limits:
        series = disk.verify(case, contexts, run.repeats, run.folder, limits)
    size_bytes = contexts * case.size_bytes
    what = f"verify of {format_size(size_bytes)} / {DIRECT_READ}"
    yield speed_row(what, series.throughput(size_bytes), 0.7)


def _lookup(run: Run) -> Iterator[Row]:
    tokens = run.sizes.lookup_tokens
    series = calls.lookup(run.folder, tokens, run.sizes.lookups)
    yield time_row(f"lookup of {tokens:,} tokens", "empty gRPC call", series, 3.0)


def _append(run: Run) -> Iterator[Row]:
    tokens = run.sizes.long_tokens
    series = calls.append(run.folder, tokens, _SHORT_TOKENS, run.sizes.appends)
    what = f"appending {calls.TURN_TOKENS} tokens to {tokens:,}"
    yield time_row(what, f"to {_SHORT_TOKENS:,}", series, 3.0)


def _memory_row(what: str, memory: footprint.Memory, note: str) -> Row:
    target = 200 * _MIB + memory.chunks * _KIB
    return Row(what, memory.anonymous_bytes, "at most", target, "bytes", note, memory._asdict())


def _memory(run: Run) -> Iterator[Row]:
    peak, moved_bytes = footprint.heavy_traffic(run.folder, run.sizes.spec, run.sizes.tokens // 4)
    note = f"{format_size(moved_bytes)} saved and restored; {peak.chunks:,} chunks"
    yield _memory_row("RssAnon, peak in heavy traffic", peak, note)
    few, many = footprint.many_chunks(run.folder, run.sizes.chunks)
    yield _memory_row(f"RssAnon with {many.chunks:,} chunks", many, "each in host and on disk")
    slope = (many.anonymous_bytes - few.anonymous_bytes) / (many.chunks - few.chunks)
    note = f"growth from {format_size(few.anonymous_bytes)} with {few.chunks:,} chunks"
    detail = {"few": few._asdict(), "many": many._asdict()}
    yield Row("RssAnon per chunk", slope, "at most", _KIB, "bytes", note, detail)


def _disk_files(run: Run) -> Iterator[Row]:
    disk_bytes = run.sizes.disk_bytes
    peak, turnovers, readings = footprint.churn(run.folder, disk_bytes, _TURNOVERS)
    for kind, size_bytes in zip(("apparent", "allocated"), peak, strict=True):
        note = f"peak of {readings:,} readings in {turnovers:.1f} turnovers"
        detail = {"turnovers": turnovers, "readings": readings}
        yield Row(f"disk files, {kind}", size_bytes, "at most", disk_bytes, "bytes", note, detail)


TARGETS: dict[str, Callable[[Run], Iterator[Row]]] = {
    **{name: partial(_swap, path, target) for name, (path, target) in _SWAPS.items()},
    "hybrid": _hybrid,
    "new-tier": _new_tier,
    "drives": _drives,
    "small-chunks": _small_chunks,
    "verify": _verify,
    "lookup": _lookup,
    "append": _append,
    "memory": _memory,
    "disk-files": _disk_files,
}


def measure(run: Run) -> list[dict[str, Any]]:
    rows = []
    for name, target in TARGETS.items():
        if name in run.names:
            run.progress(f"target: {name}")
            rows += [{"name": name, "met": row.is_met} | asdict(row) for row in target(run)]
    return rows


def _duration(seconds: float) -> str:
    if seconds >= 0.01:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.001 else f"{seconds * 1e6:.3g} µs"


def table(rows: Sequence[dict[str, Any]], note: str) -> Table:
    def show(row: dict[str, Any], key: str) -> str:
        if row["unit"] == "seconds":
            return _duration(row[key])
        return f"{row[key]:.2f}x" if row["unit"] == "ratio" else format_size(row[key])

    return Table(
        ("what", "target", "measured", "result", "figures"),
        [
            (
                row["what"],
                f"{row['bound']} {show(row, 'target')}",
                show(row, "measured"),
                "pass" if row["met"] else "miss",
                row["note"],
            )
            for row in rows
        ],
        note,
    )
