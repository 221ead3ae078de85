"""What the daemon takes beyond its pools: anonymous memory, and room on disk.

RssAnon is read every 5 ms. It includes each drive's index process, and leaves out the host tier,
which is shared memory. The figure per chunk is the growth from 10,000 chunks to 100,000, each in
both tiers. The disk tier's folder is measured by length and by allocated blocks while contexts in
four geometries turn it over 20 times.
"""

import dataclasses
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kvtier import ModelSpec
from kvtier.core.spec import block_bytes
from kvtier.memory.pages import PAGE_BYTES
from kvtier_bench import files
from kvtier_bench.daemon import launch
from kvtier_bench.errors import require
from kvtier_bench.geometries import GEOMETRIES, LLAMA_8B, TINY
from kvtier_bench.stats import watching
from kvtier_bench.worker import Context, Worker

_WORKERS = 4
_SAVES_PER_WORKER = 10
_SMALL_CHUNKS = dataclasses.replace(TINY, chunk_tokens=16)
_SESSION_CHUNKS = 100
_MIXED = (LLAMA_8B, GEOMETRIES["qwen2.5-7b"], GEOMETRIES["smollm2-135m"], TINY)
_MAX_MIXED_TOKENS = 8192


class Memory(NamedTuple):
    anonymous_bytes: int
    chunks: int


class Traffic(NamedTuple):
    peak: Memory
    moved_bytes: int


class Churn(NamedTuple):
    peak: files.Usage
    turnovers: float
    readings: int


def heavy_traffic(folder: Path, spec: ModelSpec, tokens: int) -> Traffic:
    """Several workers save and restore at once, while both tiers turn over."""
    size_bytes = tokens * block_bytes(spec)
    host_bytes = 2 * _WORKERS * size_bytes
    with launch(folder, host_memory=host_bytes, disk_size=3 * host_bytes) as daemon:

        def work(_: int) -> int:
            with daemon.client() as client:
                worker, moved_bytes = Worker(client.cache(spec), tokens), 0
                contexts: list[Context] = []
                for _ in range(_SAVES_PER_WORKER):
                    contexts.append(worker.fresh())
                    worker.save(contexts[-1])
                    # This one has had time to fall to disk.
                    older = contexts[-4:][0]
                    got = worker.cache.restore(older.session_id, into=worker.poisoned(older))
                    worker.check(older, got)
                    moved_bytes += size_bytes + got.loaded * block_bytes(spec)
                return moved_bytes

        with watching(daemon.anonymous_bytes) as readings, ThreadPoolExecutor(_WORKERS) as pool:
            moved_bytes = sum(pool.map(work, range(_WORKERS)))
            daemon.flush()
        return Traffic(Memory(max(readings), daemon.status().chunks), moved_bytes)


def many_chunks(folder: Path, chunks: int) -> tuple[Memory, Memory]:
    """Memory with a tenth of the chunks, and with all, each of them in both tiers."""
    sessions = max(math.ceil(chunks / _SESSION_CHUNKS), 2)
    # A small chunk takes one page of the host tier, and less than that on disk.
    tier_bytes = sessions * _SESSION_CHUNKS * PAGE_BYTES + 2**22
    readings = []
    with (
        launch(folder, host_memory=tier_bytes, disk_size=tier_bytes) as daemon,
        daemon.client() as client,
    ):
        worker = Worker(client.cache(_SMALL_CHUNKS), _SESSION_CHUNKS * _SMALL_CHUNKS.chunk_tokens)
        for count in range(1, sessions + 1):
            worker.save(worker.fresh())
            if count in (math.ceil(sessions / 10), sessions):
                daemon.flush()
                tiers, saved = daemon.status().tiers, count * _SESSION_CHUNKS
                held = tiers["host"].chunks, tiers["disk"].chunks
                require(held == (saved, saved), f"host and disk hold {held} of {saved} chunks")
                readings.append(Memory(daemon.anonymous_bytes(), saved))
    return readings[0], readings[1]


def churn(folder: Path, disk_bytes: int, turnovers: int) -> Churn:
    """Write `turnovers` times the disk tier's size, in contexts of up to an eighth of it."""
    rng = random.Random(0)
    with (
        launch(folder, host_memory=disk_bytes // 2, disk_size=disk_bytes, write_delay=0) as daemon,
        daemon.client() as client,
    ):
        workers = [
            Worker(client.cache(spec), min(disk_bytes // 8 // block_bytes(spec), _MAX_MIXED_TOKENS))
            for spec in _MIXED
        ]
        written_bytes = 0
        with watching(lambda: files.usage(daemon.disk_dir)) as readings:
            while written_bytes < turnovers * disk_bytes:
                for worker in rng.sample(workers, len(workers)):
                    context = worker.fresh(rng.randint(1, worker.tokens))
                    worker.save(context)
                daemon.flush()
                before, written_bytes = written_bytes, daemon.counters()["written_bytes.disk"]
                require(written_bytes > before, "the disk tier has stopped taking chunks")
        daemon.move(context.session_id, "disk")
        worker.restore(context, "disk")
    peak = files.Usage(*map(max, zip(*readings, strict=True)))
    return Churn(peak, written_bytes / disk_bytes, len(readings))
