"""The parts in which many conversations take turns at once."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from kvtier.core.spec import block_bytes
from kvtier.core.units import format_size
from kvtier_bench.daemon import Daemon
from kvtier_bench.errors import require
from kvtier_bench.report import milliseconds
from kvtier_bench.server import actors
from kvtier_bench.server.actors import Actor, call_all
from kvtier_bench.server.meter import Meter
from kvtier_bench.server.rig import Rig
from kvtier_bench.server.sizes import TURN_TOKENS, Sizes
from kvtier_bench.server.vllm.engine import Engine
from kvtier_bench.server.vllm.rank import Rank
from kvtier_bench.stats import percentile, timed
from kvtier_bench.targets import Row
from kvtier_bench.worker import Worker


def through_api(rig: Rig) -> Iterator[Row]:
    sizes = rig.sizes
    with rig.serve(_stored_bytes(sizes)) as (daemon, meter), rig.engines(daemon) as engines:
        figures = _measure(sizes, sizes.repeats, daemon, meter, engines)
    what = f"daemon CPU per turn, {sizes.conversations} conversations in {len(engines)} engines"
    seconds = figures["cpu"]["seconds"]
    yield Row(what, seconds, "at most", 1.5e-3, "seconds", _describe(figures), figures)


def into_a_full_tier(rig: Rig) -> Iterator[Row]:
    """As a server that has run for a while: each saved chunk evicts another."""
    rig = replace(rig, sizes=(sizes := replace(rig.sizes, restored_from=None)))
    with rig.serve(_stored_bytes(sizes)) as (daemon, meter), rig.engines(daemon) as engines:
        with daemon.client() as client:
            worker = Worker(client.cache(sizes.spec), sizes.last_tokens)
            for _ in range(daemon.status().tiers["host"].capacity_bytes // worker.size_bytes + 1):
                worker.save(worker.fresh())
        figures = _measure(sizes, sizes.repeats, daemon, meter, engines)
    require(figures["evicted_chunks"] > 0, "the turns evicted nothing from the full tier")
    what = "daemon CPU per turn, with the host tier full"
    note = f"{_describe(figures)}, {figures['disk_share']:.0%} restored from it"
    yield Row(what, figures["cpu"]["seconds"], "at most", 1.5e-3, "seconds", note, figures)


def through_vllm(rig: Rig) -> Iterator[Row]:
    require(
        find_spec("torch") is not None,
        "the part 'ranks' needs torch; install it, or leave the part out with --only",
    )
    sizes, found = rig.sizes, {}
    for count in (1, sizes.ranks):
        with (
            rig.serve(_stored_bytes(sizes)) as (daemon, meter),
            actors.start(
                Rank, [(daemon.address, sizes, at, count) for at in range(count)]
            ) as ranks,
            actors.start(Engine, [(daemon.address, sizes, ranks)]) as engines,
        ):
            # These turns take longer, so fewer fill the time.
            found[count] = _measure(sizes, -(-sizes.repeats // 3), daemon, meter, engines)
            steps = engines[0].call("count_steps")
            found[count]["turns_per_step"] = found[count]["turns"] / steps
    one, many = found[1], found[sizes.ranks]
    ratio = many["cpu"]["seconds"] / one["cpu"]["seconds"]
    what = f"daemon CPU per turn through vLLM's connector, {sizes.ranks} ranks / 1 rank"
    note = "; ".join(
        f"at {count}: {_describe(figures)}, {figures['turns_per_step']:.1f} turns a step"
        for count, figures in found.items()
    )
    yield Row(what, ratio, "at most", 2.0, "ratio", note, {"one": one, "many": many})


def _stored_bytes(sizes: Sizes) -> int:
    return sizes.repeats * sizes.conversations * sizes.last_tokens * block_bytes(sizes.spec)


def _measure(
    sizes: Sizes, repeats: int, daemon: Daemon, meter: Meter, engines: Sequence[Actor]
) -> dict[str, Any]:
    call_all(engines, "open", repeats)
    daemon.flush()
    before, began = daemon.status(), meter.when_idle()
    answers, span = timed(lambda: call_all(engines, "converse"))
    used, after = meter.when_drained().since(began), daemon.status()
    call_all(engines, "check")
    seconds = [turn for answer in answers for turn in answer]
    turns, token_bytes = len(seconds), block_bytes(sizes.spec)
    counted = Counter(dict(after.counters)) - Counter(dict(before.counters))
    saved_bytes = counted["saved_bytes"]
    due_bytes = turns * TURN_TOKENS * token_bytes
    require(saved_bytes == due_bytes, f"the turns saved {saved_bytes} bytes, not {due_bytes}")
    return {
        "turns": turns,
        "turns_per_second": turns / span.seconds,
        "p50_seconds": statistics.median(seconds),
        "p99_seconds": percentile(seconds, 99),
        "cpu": used.per(turns)._asdict(),
        "restored_bytes_per_turn": sizes.restored_tokens * token_bytes,
        "saved_bytes_per_turn": saved_bytes // turns,
        "written_share": counted["written_bytes.disk"] / saved_bytes,
        "disk_share": counted["hit_tokens.disk"] / counted["requested_tokens"],
        "evicted_chunks": counted["evicted_chunks.host"],
    }


def _describe(figures: dict[str, Any]) -> str:
    total, loop, children = map(milliseconds, figures["cpu"].values())
    return (
        f"{total} ms, of which loop {loop} and index {children}; "
        f"{figures['turns_per_second']:.0f} turns/s, p50 {milliseconds(figures['p50_seconds'])} "
        f"and p99 {milliseconds(figures['p99_seconds'])} ms of {figures['turns']:,}; "
        f"{format_size(figures['restored_bytes_per_turn'])} restored and "
        f"{format_size(figures['saved_bytes_per_turn'])} saved, "
        f"{figures['written_share']:.0%} written to disk"
    )
