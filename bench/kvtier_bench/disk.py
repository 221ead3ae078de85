"""The disk tier beyond one steady swap: a new tier, several drives, small chunks, and `verify`.

Before each timed read the tier's files leave the page cache, and the kernel must count at least 99%
of the bytes as read from a drive.

- new-tier: each sample starts a daemon on an empty folder, and times its first flush.
- drives: simulated. They are folders on one real drive, each held to 250 MB/s. It shows whether all
  are kept busy, and not whether the processor keeps up with four real ones.
- small-chunks: chunks of 16 and 64 KiB are restored as one session, or 128 to a call as SGLang asks
  for them. A restarted daemon reads each into free host pages, and then into a full host tier.
"""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from kvtier import Client, ModelSpec
from kvtier.client.connectors.pages import PageClient, PageKeys, Spans
from kvtier.core.spec import LayerGroup
from kvtier.memory.pages import whole_pages
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier_bench import files
from kvtier_bench.daemon import TIMEOUT_SECONDS, Daemon, launch, private_folder
from kvtier_bench.errors import require
from kvtier_bench.limits import DIRECT_READ, DiskLimits
from kvtier_bench.rigged import launch_rigged
from kvtier_bench.stats import Series, Span, timed
from kvtier_bench.swap import RESTORE_DISK, WRITE_BEHIND, Case
from kvtier_bench.worker import Worker

AS_PAGES, AS_SESSION = "as SGLang's pages", "as one session"
HOST_FREE, HOST_FULL = "free host tier", "full host tier"

_SGLANG_CALL_PAGES = 128
_SMALL_CHUNK_TOKENS = 16
# A tier's own records and rounding.
_ROOM, _SPARE_BYTES = 1.5, 8 * 2**20
_COLD_SHARE = 0.99


def _tier_bytes(size_bytes: int) -> int:
    return math.ceil(size_bytes * _ROOM) + _SPARE_BYTES


def _timed_flush(daemon: Daemon, size_bytes: int) -> Span:
    before = daemon.counters()["written_bytes.disk"]
    _, span = timed(daemon.flush)
    written_bytes = daemon.counters()["written_bytes.disk"] - before
    require(written_bytes == size_bytes, f"a flush wrote {written_bytes} of {size_bytes} bytes")
    return span


@contextlib.contextmanager
def cold(daemon: Daemon, size_bytes: int, *folders: Path) -> Iterator[None]:
    """Within this, so many bytes must come from the drive, by the kernel's own count."""
    for folder in folders or [daemon.disk_dir]:
        files.drop_cached(folder)
    before = daemon.drive_read_bytes()
    yield
    read_bytes = daemon.drive_read_bytes() - before
    require(
        read_bytes >= _COLD_SHARE * size_bytes,
        f"only {read_bytes} of {size_bytes} bytes came from a drive, so the read was not cold; "
        "if that file system is in memory, choose a folder on a disk with --folder",
    )


def new_tier(case: Case, repeats: int, folder: Path, limits: DiskLimits) -> dict[str, Series]:
    """The first flush of a new daemon on an empty folder, beside each limit for writes."""
    series = defaultdict[str, Series](Series)
    tier_bytes = _tier_bytes(case.size_bytes)
    for _ in range(repeats):
        with (
            launch(folder, host_memory=tier_bytes, disk_size=tier_bytes, write_delay="30d") as one,
            one.client() as client,
        ):
            worker = Worker(client.cache(case.spec), case.tokens)
            worker.save(context := worker.fresh())
            found = limits.write() | limits.write_new_file()
            span = _timed_flush(one, case.size_bytes)
            for name, seconds_per_byte in found.items():
                series[name].add(span.seconds, seconds_per_byte * case.size_bytes)
            one.move(context.session_id, "disk")
            worker.restore(context, "disk")
    return series


def drives(
    case: Case, count: int, bytes_per_second: float, repeats: int, folder: Path
) -> dict[str, Series]:
    """Each path with `count` throttled drives, beside the same with one. A drive is a folder."""
    tier_bytes = _tier_bytes(case.size_bytes)

    @contextlib.contextmanager
    def side(count: int) -> Iterator[Callable[[], dict[str, float]]]:
        with contextlib.ExitStack() as cleanup:
            folders = [cleanup.enter_context(private_folder(folder)) for _ in range(count)]
            daemon, dials = cleanup.enter_context(
                launch_rigged(
                    folder,
                    disk_dirs=",".join(map(str, folders)),
                    host_memory=tier_bytes,
                    disk_size=tier_bytes,
                    disk_compression="off",
                    write_delay="30d",
                )
            )
            dials["read_bytes_per_second"] = dials["write_bytes_per_second"] = bytes_per_second
            worker = Worker(cleanup.enter_context(daemon.client()).cache(case.spec), case.tokens)

            def write_and_restore() -> dict[str, float]:
                worker.save(context := worker.fresh())
                seconds = {WRITE_BEHIND: _timed_flush(daemon, case.size_bytes).seconds}
                daemon.move(context.session_id, "disk")
                with cold(daemon, case.size_bytes, *folders):
                    seconds[RESTORE_DISK] = worker.restore(context, "disk").seconds
                least_seconds = case.size_bytes / (count * bytes_per_second)
                require(min(seconds.values()) >= least_seconds, "the drives were not throttled")
                worker.cache.delete(context.session_id)
                return seconds

            yield write_and_restore

    series = {RESTORE_DISK: Series(), WRITE_BEHIND: Series()}
    with side(count) as several, side(1) as one:
        for _ in range(repeats):
            ours, theirs = several(), one()
            for path, pairs in series.items():
                pairs.add(ours[path], theirs[path])
    return series


class _PagedEngine:
    """Keys its own pages, and moves them through the calls that kvtier's SGLang backend makes."""

    def __init__(self, pages: int, page_bytes: int) -> None:
        group = LayerGroup(1, 1, 128, block_bytes=page_bytes)
        self._spec = ModelSpec(
            "pages",
            1,
            1,
            128,
            "uint8",
            groups=[group],
            layout="flat",
            block_tokens=1,
            chunk_tokens=1,
        )
        self._source = np.frombuffer(bytearray(os.urandom(pages * page_bytes)), np.uint8)
        self._source = self._source.reshape(pages, page_bytes)
        self._into = self._source.copy()

    def connect(self, client: Client) -> PageClient:
        pages = PageClient(client, self._spec)
        pages.bind(TIMEOUT_SECONDS)
        return pages

    def fresh(self) -> list[bytes]:
        return [os.urandom(32) for _ in self._source]

    def save(self, pages: PageClient, keys: list[bytes]) -> None:
        self._stamp(keys)
        self._move(pages.save, keys, self._source)

    def restore(self, pages: PageClient, keys: list[bytes]) -> Span:
        self._into[:] = 0
        span = self._move(pages.restore, keys, self._into)
        self._stamp(keys)
        require(np.array_equal(self._into, self._source), "a restore of pages gave wrong bytes")
        return span

    def _stamp(self, keys: list[bytes]) -> None:
        """Each page carries its key, so that no other page can pass the check."""
        self._source[:, :32] = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, 32)

    def _move(
        self,
        move: Callable[[ModelSpec, PageKeys, Spans, float], int],
        keys: list[bytes],
        pool: np.ndarray[tuple[int, ...], np.dtype[np.uint8]],
    ) -> Span:
        addresses, calls = [[page.ctypes.data] for page in pool], []
        for at in range(0, len(keys), _SGLANG_CALL_PAGES):
            part = slice(at, at + _SGLANG_CALL_PAGES)
            named = PageKeys(keys[part], keys[at - 1] if at else b"")
            calls.append((named, Spans(addresses[part], [pool.shape[1]], pool)))
        moved, span = timed(lambda: sum(move(self._spec, *it, TIMEOUT_SECONDS) for it in calls))
        require(moved == len(keys), f"{moved} of {len(keys)} pages were moved")
        return span


def small_chunks(
    chunks: int, chunk_bytes: int, repeats: int, folder: Path, limits: DiskLimits
) -> dict[tuple[str, str], Series]:
    """Cold restores of so many chunks, by the way they are named and the state of the host tier.

    One daemon stores them all. Each later one restores each once, so its host tier has none.
    """
    size_bytes, turns = chunks * chunk_bytes, range(repeats + 1)
    head_dim = chunk_bytes // _SMALL_CHUNK_TOKENS // 8
    spec = ModelSpec("small", 2, 1, head_dim, "float16", chunk_tokens=_SMALL_CHUNK_TOKENS)
    engine, tokens = _PagedEngine(chunks, chunk_bytes), chunks * _SMALL_CHUNK_TOKENS
    # A connection may hold a quarter of the host tier.
    host_contexts = max(4, len(turns))
    series = defaultdict[tuple[str, str], Series](Series)
    with private_folder(folder) as data_dir:

        @contextlib.contextmanager
        def serve() -> Iterator[tuple[Daemon, PageClient, Worker]]:
            sizes = {"host_memory": host_contexts * chunks * whole_pages(chunk_bytes)}
            sizes["disk_size"] = 2 * host_contexts * _tier_bytes(size_bytes)
            with (
                launch(folder, data_dir=data_dir, **sizes) as one,
                one.client() as client,
            ):
                require(not one.status().tiers["host"].chunks, "a new daemon has chunks in memory")
                yield one, engine.connect(client), Worker(client.cache(spec), tokens, seed=0)

        with serve() as (daemon, pages, worker):
            stored = [(engine.fresh(), worker.fresh()) for _ in range(host_contexts)]
            for keys, context in stored:
                engine.save(pages, keys)
                worker.save(context)
                daemon.flush()
        # The first way fills the host tier, and the second has to evict for each chunk.
        for ways in ((AS_PAGES, AS_SESSION), (AS_SESSION, AS_PAGES)):
            with serve() as (daemon, pages, worker):
                for way, state in zip(ways, (HOST_FREE, HOST_FULL), strict=True):
                    for turn, (keys, context) in enumerate(stored):
                        limit_seconds = limits.read()[DIRECT_READ] * size_bytes
                        before = daemon.counters()
                        with cold(daemon, size_bytes):
                            if way == AS_PAGES:
                                span = engine.restore(pages, keys)
                            else:
                                span = worker.restore(context, "disk")
                        done = daemon.counters() - before
                        _require_counts(done, chunks, way, state)
                        # In the first turn the worker connects, and maps the arena.
                        if 0 < turn <= repeats:
                            series[way, state].add(span.seconds, limit_seconds)
    return dict(sorted(series.items()))


def _require_counts(done: Counter[str], chunks: int, way: str, state: str) -> None:
    tokens = chunks * (1 if way == AS_PAGES else _SMALL_CHUNK_TOKENS)
    found = done["hit_tokens.disk"], done["evicted_chunks.host"]
    wanted = tokens, chunks if state == HOST_FULL else 0
    require(found == wanted, f"tokens from disk and evictions were {found}, not {wanted}")


def timed_verify(daemon: Daemon, chunks: int) -> Span:
    """It must read so many chunks, and find nothing wrong."""
    found, span = timed(lambda: daemon.call(pb.VerifyRequest(), pb.VerifyResponse))
    require(not found.problems, f"verify found {found.problems}")
    require(found.chunks == chunks, f"verify read {found.chunks} of {chunks} chunks")
    return span


def verify(case: Case, contexts: int, repeats: int, folder: Path, limits: DiskLimits) -> Series:
    """Of a tier that holds so many contexts."""
    size_bytes, series = contexts * case.size_bytes, Series()
    sizes = {"host_memory": _tier_bytes(case.size_bytes), "disk_size": _tier_bytes(size_bytes)}
    with launch(folder, **sizes) as daemon, daemon.client() as client:
        worker = Worker(client.cache(case.spec), case.tokens)
        for _ in range(contexts):
            worker.save(worker.fresh())
            daemon.flush()
        chunks = contexts * math.ceil(case.tokens / case.spec.chunk_tokens)
        for _ in range(repeats):
            limit_seconds = limits.read()[DIRECT_READ] * size_bytes
            with cold(daemon, size_bytes):
                series.add(timed_verify(daemon, chunks).seconds, limit_seconds)
    return series
