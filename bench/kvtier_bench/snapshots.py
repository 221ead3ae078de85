"""A turn of a hybrid model: its attention KV and a snapshot, each way, beside the path's limit."""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from kvtier import ModelSpec
from kvtier.core.spec import block_bytes, state_bytes
from kvtier.memory.views.tensors import unsigned_dtype_for
from kvtier_bench import files
from kvtier_bench.daemon import launch
from kvtier_bench.errors import require
from kvtier_bench.limits import DIRECT_READ, MEMCPY, DiskLimits, Limit
from kvtier_bench.stats import Series, timed
from kvtier_bench.swap import RESTORE_DISK, RESTORE_HOST, SAVE
from kvtier_bench.worker import Worker

_MIN_TIER_BYTES = 8 * 2**20


def turn_bytes(spec: ModelSpec, tokens: int) -> int:
    return tokens * block_bytes(spec) + state_bytes(spec)


def measure(
    spec: ModelSpec, tokens: int, repeats: int, folder: Path, memcpy: Limit, disk: DiskLimits
) -> dict[tuple[str, str], Series]:
    """By path and limit. The first rounds fill the tiers, and are not timed."""
    size_bytes, rng = turn_bytes(spec, tokens), np.random.default_rng()
    state = [
        rng.integers(0, 256, one.size_bytes, np.uint8)
        .view(unsigned_dtype_for(one.dtype) or one.dtype)
        .reshape(one.shape)
        for one in spec.state
    ]
    loaded = [tensor.copy() for tensor in state]
    series: defaultdict[tuple[str, str], Series] = defaultdict(Series)
    tier_bytes = max(3 * size_bytes, _MIN_TIER_BYTES)
    settings = {"host_memory": tier_bytes, "disk_size": tier_bytes, "write_delay": "30d"}
    with launch(folder, **settings) as daemon, daemon.client() as client:
        worker = Worker(cache := client.cache(spec), tokens)
        for number in range(-4, repeats):
            session_id, ids = context = worker.fresh()
            state[0].flat[0] = number % 100  # Another turn's snapshot must not pass the check.
            save = partial(cache.save, session_id, ids, worker.kv(context))
            saved, span = timed(partial(save, snapshots={tokens: state}))
            require(saved.stored == tokens, f"a save stored {saved.stored} of {tokens} tokens")
            seconds = {(SAVE, MEMCPY): span.seconds}
            for path, tier, limit in (
                (RESTORE_HOST, "host", MEMCPY),
                (RESTORE_DISK, "disk", DIRECT_READ),
            ):
                if tier == "disk":
                    daemon.move(session_id, tier)
                    files.make_cold(daemon.disk_dir, size_bytes // 100 + 2**18)
                into = worker.poisoned(context)
                for tensor in loaded:
                    tensor.fill(0)
                got, span = timed(partial(cache.restore, session_id, into, ids, state=loaded))
                require(got.by_tier == {tier: tokens}, f"a restore loaded {got.by_tier}")
                worker.check(context, got)
                is_exact = all(
                    a.tobytes() == b.tobytes() for a, b in zip(state, loaded, strict=True)
                )
                require(is_exact, f"a snapshot from {tier} has wrong bytes")
                seconds[path, limit] = span.seconds
            if number >= 0:
                per_byte = memcpy() | disk.read()
                for key, taken in seconds.items():
                    series[key].add(taken, per_byte[key[1]] * size_bytes)
    return series
