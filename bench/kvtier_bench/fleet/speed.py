"""A restore from a peer beside bare TCP, and a local hit beside one on a daemon that is alone."""

import contextlib
from typing import Any

from kvtier_bench.bare import tcp_limit
from kvtier_bench.daemon import launch
from kvtier_bench.errors import require
from kvtier_bench.fleet.rig import Rig
from kvtier_bench.stats import Series, timed
from kvtier_bench.swap import Case
from kvtier_bench.worker import Context, Worker

# A chunk of new tokens could be a turn that was saved elsewhere.
_NEW_TOKENS = (0, 100, 300)
_LOCAL_SAMPLES = 5


def _tiers(case: Case) -> dict[str, object]:
    """No KV is written behind, so that only the restore is timed."""
    return {"host_memory": case.tier_bytes, "disk_size": 0, "write_delay": "1h"}


def peer(rig: Rig, case: Case, repeats: int) -> list[dict[str, Any]]:
    """All of the call: the history from S3, the search, the fetch, and the worker's copy."""
    rig.progress(f"restore from a peer: {repeats} rounds")
    series = Series()
    with (
        tcp_limit(case.size_bytes) as limit,
        rig.nodes(2, **_tiers(case)) as nodes,
        nodes[0].client() as there,
        nodes[1].client() as here,
    ):
        caches = there.cache(case.spec), here.cache(case.spec)
        worker = Worker(caches[0], case.tokens)
        for sample in range(-1, repeats):
            worker.cache = caches[0]
            worker.save(context := worker.fresh())
            worker.cache = caches[1]
            into, limit_seconds = worker.poisoned(context), limit()
            seconds = worker.restore(context, "peer", into).seconds
            if sample >= 0:
                series.add(seconds, limit_seconds)
            worker.cache.delete(context.session_id)
    return [
        {"case": f"{case.spec.name}, {case.tokens} tokens"} | series.throughput(case.size_bytes)
    ]


def local(rig: Rig, case: Case, repeats: int) -> list[dict[str, Any]]:
    """One worker takes turns at the two daemons, so both copy into the same tensors."""
    rows = []
    with contextlib.ExitStack() as cleanup:
        (node,) = cleanup.enter_context(rig.nodes(1, **_tiers(case)))
        alone = cleanup.enter_context(launch(rig.folder, **_tiers(case)))
        caches = [cleanup.enter_context(one.client()).cache(case.spec) for one in (node, alone)]
        worker = Worker(caches[0], case.tokens + max(_NEW_TOKENS))
        saved = worker.fresh(case.tokens)
        for worker.cache in caches:
            worker.save(saved)
        for new_tokens in _NEW_TOKENS:
            rig.progress(
                f"local hit with {new_tokens} new tokens: {_LOCAL_SAMPLES * repeats} rounds"
            )
            series = Series()
            for sample in range(-2, _LOCAL_SAMPLES * repeats):
                prompt = Context(saved.session_id, saved.tokens + worker.fresh_tokens(new_tokens))
                seconds = {}
                for worker.cache in caches[:: -1 if sample % 2 else 1]:
                    seconds[worker.cache] = _hit(worker, prompt, case.tokens)
                if sample >= 0:
                    series.add(*(seconds[cache] for cache in caches))
            name = f"{case.spec.name}, {case.tokens} stored and {new_tokens} new tokens"
            rows.append({"case": name, "ratio": series.time_ratio} | series.latency())
    return rows


def _hit(worker: Worker, prompt: Context, stored: int) -> float:
    into = worker.poisoned(prompt)
    got, span = timed(lambda: worker.cache.restore(prompt.session_id, into, prompt.tokens))
    require(got.by_tier == {"host": stored}, f"a local hit loaded {got.by_tier}")
    worker.check(prompt, got)
    return span.seconds
