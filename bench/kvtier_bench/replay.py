"""Replays a trace through a live daemon, to see that it hits what the simulator says."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvtier import ModelSpec
from kvtier.memory.pages import PAGE_BYTES, whole_pages
from kvtier.planning.inputs.trace import TraceRequest, distinct_blocks, read_trace
from kvtier.planning.simulator.one_tier import simulate_one_tier
from kvtier_bench.errors import require
from kvtier_bench.report import Progress, Table
from kvtier_bench.rigged import launch_rigged

POLICIES = ("lru", "learned")
TOLERANCE = 0.01
_TOKEN_BYTES = 4
_LEAST_POOL_BYTES = 16 * PAGE_BYTES


def run(
    traces: Sequence[Path],
    count: int,
    block_tokens: int,
    share: float,
    folder: Path,
    progress: Progress,
) -> list[dict[str, Any]]:
    """The first `count` requests of each trace, with room for `share` of their distinct blocks."""
    rows = []
    for path in traces:
        requests = read_trace(path, block_tokens)[:count]
        for policy in POLICIES:
            progress(f"{path.name} under {policy}")
            row = compare(requests, policy, block_tokens, share, folder)
            rows.append({"trace": path.name} | row)
    return rows


def compare(
    requests: Sequence[TraceRequest], policy: str, block_tokens: int, share: float, folder: Path
) -> dict[str, Any]:
    # A bare prefix is stored in whole chunks, so on both sides a short last block is filled up.
    # A daemon takes what is saved to include the reply.
    requests = [
        request._replace(input_tokens=len(request.blocks) * block_tokens, has_reply=True)
        for request in requests
        if request.blocks
    ]
    require(bool(requests), "these requests have no blocks")
    chunk_bytes = whole_pages(block_tokens * _TOKEN_BYTES)
    capacity = max(round(share * distinct_blocks(requests)), -(-_LEAST_POOL_BYTES // chunk_bytes))
    simulated = simulate_one_tier(requests, policy, block_tokens, capacity)
    live = _live_hit_tokens(requests, policy, block_tokens, capacity * chunk_bytes, folder)
    return {
        "policy": policy,
        "requests": len(requests),
        "capacity_blocks": capacity,
        "live": live / simulated.input_tokens,
        "simulated": simulated.hit_ratio,
    }


def _live_hit_tokens(
    requests: Sequence[TraceRequest], policy: str, block_tokens: int, host_bytes: int, folder: Path
) -> int:
    """The daemon's clock is the trace's, so that the policy sees the true idle times."""
    spec = ModelSpec("replay", 1, 1, 1, "float16", chunk_tokens=block_tokens)
    began_at, hit_tokens = time.time() - requests[0].at, 0
    with (
        launch_rigged(folder, policy=policy, host_memory=host_bytes, disk_size=0) as (
            daemon,
            dials,
        ),
        daemon.client() as client,
    ):
        cache = client.cache(spec, timeout=60)
        for request in requests:
            dials["now"] = began_at + request.at
            tokens = np.repeat(np.array(request.blocks, np.uint32), block_tokens)
            # A token's K and V are the two halves of its id.
            halves = tokens.view(np.float16).reshape(1, -1, 2)
            into = np.full_like(halves, np.nan)
            got = cache.restore(None, [(into[..., :1], into[..., 1:])], tokens)
            is_exact = into[:, : got.ready].tobytes() == tokens[: got.ready].tobytes()
            require(is_exact, "a restore gave wrong bytes")
            hit_tokens += got.loaded
            cache.save(
                None,
                tokens,
                [(halves[..., :1], halves[..., 1:])],
                output_tokens=request.output_tokens,
                stop=request.stop,
                expected_return=request.expected_return_seconds,
                priority=request.priority,
            )
    return hit_tokens


def table(rows: Sequence[dict[str, Any]]) -> Table:
    return Table(
        ("trace", "policy", "requests", "capacity", "live", "simulated", f"within {TOLERANCE}"),
        [
            (
                *(row[key] for key in ("trace", "policy", "requests", "capacity_blocks")),
                f"{row['live']:.4f}",
                f"{row['simulated']:.4f}",
                "yes" if abs(row["live"] - row["simulated"]) <= TOLERANCE else "NO",
            )
            for row in rows
        ],
        "Hit ratios, in tokens. Capacity is in blocks.",
    )
