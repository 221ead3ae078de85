"""Saves, restores and write-behind, each timed beside the limit of its path.

The benchmark is the worker, with NumPy tensors that are already touched, and the daemon is another
process under `lru`. The KV is random, so compression never helps. Both tiers are filled twice over
first, so every save and write has to evict. The limit is measured right before each sample, with
the daemon idle, and a ratio is the median of the samples' own. GB/s is 10**9 bytes over p50. p99
goes by nearest rank, so under 100 samples it is the slowest one.

Outside the timing, each restore's tier and bytes are checked. Before a restore from disk, the
tier's files leave the page cache, and mincore must find at most 1% of the context there. A cache
below this kernel serves the limit and the restore alike. Write-behind is timed through `flush`,
with nothing written before the clock starts. "During write-behind", a flush of other contexts has
landed its first batch.
"""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvtier import ModelSpec
from kvtier.core.spec import block_bytes
from kvtier.core.units import format_size
from kvtier_bench import files
from kvtier_bench.daemon import Daemon, launch
from kvtier_bench.errors import require
from kvtier_bench.limits import DiskLimits, Limit, disk_limits, memcpy_limit
from kvtier_bench.report import Progress, Table, milliseconds
from kvtier_bench.stats import Series, Span, timed
from kvtier_bench.worker import Context, Worker

SAVE, RESTORE_HOST = "save to host", "restore from host"
RESTORE_DISK, WRITE_BEHIND = "restore from disk", "write-behind to disk"
PATHS = (RESTORE_HOST, SAVE, RESTORE_DISK, WRITE_BEHIND)
IDLE, BUSY = "idle", "during write-behind"

# A backlog has to outlast the call that is timed against it, and the writer's first batch.
_BACKLOG_BYTES = 256 * 2**20
_MAX_BACKLOG_CONTEXTS = 4
_MIN_TIER_BYTES = 4 * 2**20
# Once to fill the disk tier, and once to turn it over.
_FILLS = 2
# The daemon keeps the pages of its tree mapped, and the kernel drops no page that is mapped.
_WARM_SHARE, _WARM_BYTES = 0.01, 256 * 2**10


class Case(NamedTuple):
    spec: ModelSpec
    tokens: int

    @property
    def size_bytes(self) -> int:
        return self.tokens * block_bytes(self.spec)

    @property
    def backlog_contexts(self) -> int:
        return min(math.ceil(_BACKLOG_BYTES / self.size_bytes), _MAX_BACKLOG_CONTEXTS)

    @property
    def tier_bytes(self) -> int:
        """Holds the backlog and two more contexts, after a tier's overhead."""
        return max((self.backlog_contexts + 2) * self.size_bytes * 5 // 4, _MIN_TIER_BYTES)


def run(
    cases: Sequence[Case],
    repeats: int,
    folder: Path,
    limit_bytes: int,
    progress: Progress,
    *,
    paths: Collection[str] = PATHS,
    disk: bool = True,
) -> list[dict[str, Any]]:
    """A row for each case, path, state and limit. Without `disk`, only the idle host tier."""
    rows = []
    memcpy = memcpy_limit(limit_bytes)
    with disk_limits(folder, limit_bytes, progress) if disk else contextlib.nullcontext() as limits:
        for case in cases:
            title = f"{case.spec.name}, {case.tokens} tokens ({format_size(case.size_bytes)})"
            progress(f"{title}: filling the tiers")
            with _rig(case, folder, memcpy, limits) as rig:
                for repeat in range(repeats):
                    progress(f"{title}: round {repeat + 1} of {repeats}")
                    rig.round(paths)
                rows += [row for row in rig.rows() if row["path"] in paths]
    return rows


def table(rows: Sequence[dict[str, Any]]) -> Table:
    header = "geometry, tokens, size, path, state, samples, p50 ms, p99 ms, GB/s, limit, ratio"
    return Table(
        header.split(", "),
        [
            (
                row["geometry"],
                row["tokens"],
                format_size(row["size_bytes"]),
                row["path"],
                describe_state(row),
                row["samples"],
                milliseconds(row["p50_seconds"]),
                milliseconds(row["p99_seconds"]),
                f"{row['gb_per_second']:.2f}",
                f"{row['limit_gb_per_second']:.2f} {row['limit']}",
                f"{row['ratio']:.2f}",
            )
            for row in rows
        ],
        "Under 100 samples, p99 is the slowest. The ratio is the median of each sample's own.",
    )


def describe_state(row: dict[str, Any]) -> str:
    overlap = row.get("overlap", 1.0)
    return f"{row['state']}" + (f" ({overlap:.0%} of the time)" if overlap < 0.995 else "")


@contextlib.contextmanager
def _rig(case: Case, folder: Path, memcpy: Limit, disk: DiskLimits | None) -> Iterator["_Rig"]:
    # With this delay the daemon writes only once a flush asks it to.
    with (
        launch(
            folder,
            host_memory=case.tier_bytes,
            disk_size=case.tier_bytes if disk else 0,
            write_delay="30d",
        ) as daemon,
        daemon.client() as client,
    ):
        rig = _Rig(case, daemon, Worker(client.cache(case.spec), case.tokens), memcpy, disk)
        rig.fill()
        yield rig


class _Rig:
    """One case's daemon and worker. Between two rounds no write is pending."""

    def __init__(
        self, case: Case, daemon: Daemon, worker: Worker, memcpy: Limit, disk: DiskLimits | None
    ) -> None:
        self._case, self._daemon, self._worker = case, daemon, worker
        self._memcpy, self._disk = memcpy, disk
        self._series: defaultdict[tuple[str, str, str], Series] = defaultdict(Series)
        self._overlaps: defaultdict[str, list[float]] = defaultdict(list)
        self._cached_bytes = 0

    def fill(self) -> None:
        """Afterwards every save evicts, every write does too, and the arena is mapped."""
        case = self._case
        for _ in range(math.ceil(_FILLS * case.tier_bytes / case.size_bytes)):
            context = self._save_untimed()
            if not self._missing_contexts():
                self._flush()
        self._flush()
        self._worker.restore(context, "host")

    def round(self, paths: Collection[str]) -> None:
        before = self._daemon.counters()
        context = self._save(IDLE)
        self._restore(context, "host", self._memcpy, IDLE)
        if self._disk is None:
            return
        self._write_behind(self._disk.write, before)
        if RESTORE_DISK in paths:
            self._restore(context, "disk", self._disk.read, IDLE)
        if SAVE in paths:
            context = self._save(BUSY)
        if RESTORE_HOST in paths:
            self._restore(context, "host", self._memcpy, BUSY)
        if RESTORE_DISK in paths:
            self._flush()
            self._restore(context, "disk", self._disk.read, BUSY)
        self._flush()

    def rows(self) -> Iterator[dict[str, Any]]:
        case = self._case
        for path, state, limit in sorted(self._series, key=lambda key: PATHS.index(key[0])):
            row: dict[str, Any] = {"geometry": case.spec.name, "tokens": case.tokens}
            row |= {"path": path, "state": state, "limit": limit}
            if state == BUSY:
                row["overlap"] = sum(self._overlaps[path]) / len(self._overlaps[path])
            if path == RESTORE_DISK:
                row["page_cache_bytes"] = self._cached_bytes
            yield row | self._series[path, state, limit].throughput(case.size_bytes)

    def _save_untimed(self) -> Context:
        context = self._worker.fresh()
        self._worker.save(context)
        return context

    def _flush(self) -> Span:
        return timed(self._daemon.flush)[1]

    def _missing_contexts(self) -> int:
        """How many the daemon's pending writes lack for a backlog."""
        chunks = math.ceil(self._case.tokens / self._case.spec.chunk_tokens)
        pending = self._daemon.status().tiers["disk"].pending_writes // chunks
        return max(self._case.backlog_contexts - pending, 0)

    def _prepare(self, state: str) -> None:
        for _ in range(self._missing_contexts() if state == BUSY else 0):
            self._save_untimed()

    def _save(self, state: str) -> Context:
        self._prepare(state)
        context, before = self._worker.fresh(), self._daemon.counters()
        save = partial(self._worker.save, context, self._worker.kv(context))
        self._sample(SAVE, state, self._memcpy, save)
        new_bytes = (self._daemon.counters() - before)["saved_bytes"]
        require(new_bytes == self._case.size_bytes, f"only {new_bytes} bytes of a save were new")
        return context

    def _restore(self, context: Context, tier: str, limit: Limit, state: str) -> None:
        if tier == "disk":
            self._daemon.move(context.session_id, tier)
        self._prepare(state)
        if tier == "disk":
            allowed_bytes = max(int(self._case.size_bytes * _WARM_SHARE), _WARM_BYTES)
            left_bytes = files.make_cold(self._daemon.disk_dir, allowed_bytes)
            self._cached_bytes = max(self._cached_bytes, left_bytes)
        restore = partial(self._worker.restore, context, tier, self._worker.poisoned(context))
        self._sample(RESTORE_DISK if tier == "disk" else RESTORE_HOST, state, limit, restore)

    def _write_behind(self, limit: Limit, before_save: Counter[str]) -> None:
        def flush() -> Span:
            # A full tier evicts before it writes, so this also sees a write that is under way.
            early = self._daemon.counters() - before_save
            is_early = early["written_bytes.disk"] or early["evicted_chunks.disk"]
            require(not is_early, "the daemon began to write before the clock started")
            return self._flush()

        self._sample(WRITE_BEHIND, IDLE, limit, flush)
        done, size_bytes = self._daemon.counters() - before_save, self._case.size_bytes
        written_bytes = done["written_bytes.disk"]
        require(written_bytes == size_bytes, f"a flush wrote {written_bytes} of {size_bytes} bytes")
        require(done["evicted_chunks.disk"] > 0, "the disk tier was not full during a flush")

    def _sample(self, path: str, state: str, limit: Limit, call: Callable[[], Span]) -> None:
        """The limit is always that of the idle machine."""
        limits = limit()
        span = call() if state == IDLE else self._during_write_behind(path, call)
        for name, seconds_per_byte in limits.items():
            limit_seconds = seconds_per_byte * self._case.size_bytes
            self._series[path, state, name].add(span.seconds, limit_seconds)

    def _during_write_behind(self, path: str, call: Callable[[], Span]) -> Span:
        written_bytes = self._daemon.counters()["written_bytes.disk"]
        with ThreadPoolExecutor(1) as pool:
            flush = pool.submit(self._flush)
            while self._daemon.counters()["written_bytes.disk"] == written_bytes:
                if flush.done():
                    flush.result()
                    is_written = self._daemon.counters()["written_bytes.disk"] > written_bytes
                    require(is_written, "the daemon wrote none of its backlog")
                time.sleep(0.002)
            span = call()
            self._overlaps[path].append(span.share_within(flush.result()))
        return span
