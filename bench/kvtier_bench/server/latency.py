"""A small restore beside huge saves and deletes."""

import statistics
import time
from collections.abc import Callable, Iterator

from kvtier.core.spec import block_bytes
from kvtier_bench.report import milliseconds
from kvtier_bench.server import actors
from kvtier_bench.server.rig import Rig
from kvtier_bench.server.sizes import PAGE
from kvtier_bench.server.workers import KEPT_HUGE, HugeSaver
from kvtier_bench.stats import percentile
from kvtier_bench.targets import Row
from kvtier_bench.worker import Context, Worker

# With none, quick restores would crowd the slow ones out of the percentile.
_PAUSE_SECONDS = 0.004


def beside_huge_saves(rig: Rig) -> Iterator[Row]:
    sizes = rig.sizes
    idle: list[float] = []
    busy: list[float] = []
    saves = 0
    with (
        rig.serve((KEPT_HUGE + 1) * sizes.huge_tokens * block_bytes(PAGE)) as (daemon, meter),
        actors.start(HugeSaver, [(daemon.address, sizes.huge_tokens)]) as (saver,),
        daemon.client() as client,
    ):
        worker = Worker(client.cache(sizes.spec), sizes.restored_tokens)
        worker.save(context := worker.fresh())
        worker.restore(context, "host")
        for _ in range(sizes.repeats):
            meter.when_flushed()
            idle += _restores(worker, context, _after(sizes.phase_seconds))
            saver.send("run", 2 * sizes.phase_seconds)
            busy += _restores(worker, context, saver.has_answered)
            saves += saver.receive()
    what = f"p99 of a small restore, while {sizes.huge_tokens:,}-token saves and deletes run / idle"
    note = f"{_describe(busy)}, beside {saves} of each; idle: {_describe(idle)}"
    detail = {"seconds": busy, "baseline_seconds": idle, "saves": saves}
    ratio = percentile(busy, 99) / percentile(idle, 99)
    yield Row(what, ratio, "at most", 4.0, "ratio", note, detail)


def _after(seconds: float) -> Callable[[], bool]:
    until = time.monotonic() + seconds
    return lambda: time.monotonic() >= until


def _restores(worker: Worker, context: Context, is_over: Callable[[], bool]) -> list[float]:
    seconds: list[float] = []
    while not (seconds and is_over()):
        time.sleep(_PAUSE_SECONDS)
        seconds.append(worker.restore(context, "host").seconds)
    return seconds


def _describe(seconds: list[float]) -> str:
    figures = statistics.median(seconds), percentile(seconds, 99), max(seconds)
    return (
        "p50 {}, p99 {} and most {} ms".format(*map(milliseconds, figures)) + f" of {len(seconds)}"
    )
