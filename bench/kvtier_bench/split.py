"""The split restore against a throttled disk tier, and how well restore times are predicted.

The simulated prefill copies the right bytes and sleeps out the H100 curve, scaled. Each split is
paired with the better of a load and a recompute. A prediction is `cache.plan` before a restore from
host memory or a cold disk, after three rounds of warm-up.
"""

import statistics
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kvtier import Cache, Restored
from kvtier.core.spec import block_bytes
from kvtier.policy.costs.profiles import PUBLISHED
from kvtier_bench.daemon import Daemon, launch
from kvtier_bench.errors import require
from kvtier_bench.files import make_cold
from kvtier_bench.geometries import GEOMETRIES, find_geometry
from kvtier_bench.report import Progress, Table, milliseconds
from kvtier_bench.rigged import Dials, launch_rigged
from kvtier_bench.stats import Series, timed
from kvtier_bench.worker import Worker

PARTS = ("simulated", "real", "prediction")
RATIOS = (1 / 20, 1 / 4, 1.0, 4.0, 20.0)
"""The time to load over the time to recompute."""

_SPEC = find_geometry("4x4x64")
_TOKENS = 16384
_FASTER_SECONDS = 0.3
_CALL_SECONDS = 0.002
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Few tokens, since a CPU is slow, in chunks that leave the two sides many places to meet.
_MODEL_TOKENS, _MODEL_CHUNK_TOKENS = 768, 32
_LENGTHS = (256, 1024, 4096, 8192)
_WARM_UP_ROUNDS = 3
# Longer than the reads that a split leaves behind take, beside one chunk for each reader.
_DRAIN_SECONDS = 0.15
_SIZES = {"host_memory": "512MiB", "disk_size": "1GiB", "disk_compression": "off"}

Row = dict[str, Any]


class _Engine(NamedTuple):
    cache: Cache
    session_id: str
    tokens: int
    restore: Callable[[bool], tuple[Restored, float]]
    """A checked restore, with `prefill` or without, and its seconds."""
    recompute: Callable[[], float]


def run(parts: Sequence[str], repeats: int, folder: Path, progress: Progress) -> dict[str, Any]:
    results: dict[str, Any] = {"splits": []}
    for ratio in RATIOS if "simulated" in parts else ():
        progress(f"a stand-in for prefill, where loading takes {ratio:g} times as long")
        results["splits"].append(simulated(ratio, repeats, folder))
    if "real" in parts:
        progress(f"{_MODEL}, where loading takes as long")
        results["splits"].append(_real(repeats, folder))
    if "prediction" in parts:
        progress("predicted restore times")
        results["prediction"] = prediction(repeats, folder)
    return results


def simulated(ratio: float, repeats: int, folder: Path) -> Row:
    """The stand-in copies the right bytes, and sleeps out the published curve, scaled."""
    scale = _FASTER_SECONDS * max(1, 1 / ratio) / PUBLISHED.seconds(0, _TOKENS)
    with launch_rigged(folder, **_SIZES) as (daemon, dials), daemon.client() as client:
        worker = Worker(client.cache(_SPEC, timeout=60), _TOKENS)
        context = worker.fresh()
        worker.save(context)
        kv, into = worker.kv(context), worker.poisoned(context)

        def prefill(start: int, end: int) -> None:
            done_at = time.monotonic() + _CALL_SECONDS + scale * PUBLISHED.seconds(start, end)
            for ours, theirs in zip(into, kv, strict=True):
                for target, source in zip(ours, theirs, strict=True):
                    target[:, start:end] = source[:, start:end]
            time.sleep(max(0.0, done_at - time.monotonic()))

        def restore(can_prefill: bool) -> tuple[Restored, float]:
            worker.poisoned(context)
            given = prefill if can_prefill else None
            got, span = timed(lambda: worker.cache.restore(context.session_id, into, prefill=given))
            worker.check(context, got)
            return got, span.seconds

        def recompute() -> float:
            return timed(lambda: prefill(0, _TOKENS))[1].seconds

        engine = _Engine(worker.cache, context.session_id, _TOKENS, restore, recompute)
        return {"prefill": "simulated"} | _measure(daemon, dials, engine, ratio, repeats)


def _real(repeats: int, folder: Path) -> Row:
    import torch
    from transformers import AutoModelForCausalLM

    from kvtier.engines.transformers.identity import Identity
    from kvtier.engines.transformers.inputs.feed import TextFeed
    from kvtier.engines.transformers.turn_cache import TurnCache

    # With more, torch's threads spin while the loader or the daemon has a core.
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    spec, geometry, _ = Identity(model, "benchmark", "", "").current(must_read=True)
    ids = torch.randint(model.config.vocab_size, (1, _MODEL_TOKENS))
    whole, room = (TurnCache(geometry, TextFeed(model, ids), _MODEL_TOKENS, None) for _ in range(2))
    whole.recompute(_MODEL_TOKENS)
    room.recompute(0)
    kv, into = (turn.live.destinations(_MODEL_TOKENS, is_long=False) for turn in (whole, room))
    session_id = uuid.uuid4().hex
    with launch_rigged(folder, **_SIZES) as (daemon, dials), daemon.client() as client:
        cache = client.cache(replace(spec, chunk_tokens=_MODEL_CHUNK_TOKENS), timeout=60)
        cache.save(session_id, ids[0], kv)

        def restore(can_prefill: bool) -> tuple[Restored, float]:
            for pair in into:
                for tensor in pair:
                    tensor.fill_(torch.nan)
            prefill = room.prefill_part if can_prefill else None
            got, span = timed(lambda: cache.restore(session_id, into, prefill=prefill))
            # Prefill in steps rounds differently.
            torch.testing.assert_close(into, kv, atol=1e-2, rtol=1e-2)
            return got, span.seconds

        def recompute() -> float:
            return timed(lambda: room.prefill_part(0, _MODEL_TOKENS))[1].seconds

        engine = _Engine(cache, session_id, _MODEL_TOKENS, restore, recompute)
        return {"prefill": _MODEL} | _measure(daemon, dials, engine, 1.0, repeats)


def _measure(daemon: Daemon, dials: Dials, engine: _Engine, ratio: float, repeats: int) -> Row:
    """The daemon first sees one recompute and one load. Each split is paired with the better."""
    spec, tokens = engine.cache.spec, engine.tokens
    recomputes = [engine.recompute()]
    engine.cache.report(prefills=[(0, tokens, recomputes[0])])
    dials["read_bytes_per_second"] = tokens * block_bytes(spec) / (ratio * recomputes[0])
    chunk_seconds = ratio * recomputes[0] * spec.chunk_tokens / tokens

    def from_disk(can_prefill: bool) -> tuple[Restored, float]:
        daemon.move(engine.session_id, "disk")
        got, seconds = engine.restore(can_prefill)
        is_from_disk = got.ready == tokens and set(got.by_tier) <= {"disk"}
        require(is_from_disk, f"a restore got {got.ready} tokens, and loaded {got.by_tier}")
        if got.recomputed:
            time.sleep(_DRAIN_SECONDS + 4 * chunk_seconds)
        return got, seconds

    loads, series, shares = [from_disk(False)[1]], Series(), []
    for turn in range(repeats):
        if turn and ratio <= 1:
            loads.append(from_disk(False)[1])
        if turn and ratio >= 1:
            recomputes.append(engine.recompute())
        got, seconds = from_disk(True)
        series.add(seconds, min(loads[-1], recomputes[-1]))
        shares.append(got.recomputed / tokens)
    return {
        "load_to_recompute": ratio,
        "tokens": tokens,
        "load_seconds": statistics.median(loads),
        "recompute_seconds": statistics.median(recomputes),
        "recomputed_share": statistics.median(shares),
        "ratio": series.time_ratio,
        "target": 0.65 if ratio == 1 else 1.1,
    } | series.latency()


def prediction(repeats: int, folder: Path, lengths: Sequence[int] = _LENGTHS) -> dict[str, Any]:
    """Of restores from host memory and from a cold disk, neither of them throttled."""
    samples: dict[tuple[str, int], list[tuple[float, float]]] = {}
    with launch(folder, **_SIZES) as daemon, daemon.client() as client:
        worker = Worker(client.cache(GEOMETRIES["smollm2-135m"], timeout=60), max(lengths))
        contexts = [worker.fresh(tokens) for tokens in lengths]
        for context in contexts:
            worker.save(context)
        daemon.flush()
        for turn in range(_WARM_UP_ROUNDS + repeats):
            for context in contexts:
                daemon.move(context.session_id, "disk")
                make_cold(daemon.disk_dir, worker.size_bytes // 8)
                for tier in ("disk", "host"):
                    predicted = worker.cache.plan(context.session_id).load_seconds
                    seconds = worker.restore(context, tier).seconds
                    if turn >= _WARM_UP_ROUNDS:
                        pairs = samples.setdefault((tier, len(context.tokens)), [])
                        pairs.append((predicted, seconds))

    def error(pairs: Sequence[tuple[float, float]]) -> float:
        return statistics.median(abs(predicted / seconds - 1) for predicted, seconds in pairs)

    rows = [
        {
            "tier": tier,
            "tokens": tokens,
            "predicted_seconds": statistics.median(pair[0] for pair in pairs),
            "seconds": statistics.median(pair[1] for pair in pairs),
            "median_error": error(pairs),
        }
        for (tier, tokens), pairs in sorted(samples.items())
    ]
    return {"median_error": error([one for some in samples.values() for one in some]), "rows": rows}


def table(results: dict[str, Any]) -> Table:
    rows = [
        (
            f"split, {row['prefill']} prefill",
            f"load {milliseconds(row['load_seconds'])}, "
            f"recompute {milliseconds(row['recompute_seconds'])}, "
            f"split {milliseconds(row['p50_seconds'])}",
            f"{row['ratio']:.2f}x the better",
            f"{row['target']}x",
        )
        for row in results["splits"]
    ]
    if found := results.get("prediction"):
        rows += [
            (
                f"prediction, {row['tokens']} tokens from {row['tier']}",
                f"predicted {milliseconds(row['predicted_seconds'])}, "
                f"took {milliseconds(row['seconds'])}",
                f"{row['median_error']:.0%} off",
                "",
            )
            for row in found["rows"]
        ]
        rows.append(("prediction, all", "", f"{found['median_error']:.0%} off", "20%"))
    return Table(("case", "milliseconds", "median", "at most"), rows)
