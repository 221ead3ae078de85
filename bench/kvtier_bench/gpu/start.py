"""A new worker on a large host tier: its first request, and what pinning costs its model."""

import time
from collections.abc import Callable
from statistics import mean

import torch

from kvtier.core.units import format_size
from kvtier.memory.gpu.pinning import pinnings
from kvtier_bench.daemon import Daemon, launch
from kvtier_bench.gpu.engine import Engine
from kvtier_bench.gpu.parts import (
    POOL_CONTEXTS,
    Fact,
    Findings,
    Setup,
    is_pinned,
    require_fast_paths,
    speed,
    wait_for_pinning,
    wait_for_unpinning,
)
from kvtier_bench.report import milliseconds
from kvtier_bench.stats import timed
from kvtier_bench.targets import Row

_BACKLOG_CONTEXTS = 8
_LAUNCHES_PER_STEP = 20
_MAX_WATCH_SECONDS = 5.0


def _first_request(engine: Engine, daemon: Daemon) -> float:
    """Seconds for a new client, which has pinned nothing, to connect, save and restore."""
    began = time.perf_counter()
    with daemon.client() as client:
        cache = client.cache(engine.spec)
        engine.save(cache)
        seconds = time.perf_counter() - began + engine.restore(cache, "host")
    wait_for_unpinning()
    return seconds


def _steps(device: str, is_over: Callable[[int], bool]) -> list[float]:
    """Seconds of each step of a model whose kernels are so short that any stall shows."""
    counter, steps = torch.zeros(1, device=device), list[float]()
    end = time.monotonic() + _MAX_WATCH_SECONDS
    while not (steps and (is_over(len(steps)) or time.monotonic() > end)):
        began = time.perf_counter()
        for _ in range(_LAUNCHES_PER_STEP):
            counter += 1
        counter.item()
        steps.append(time.perf_counter() - began)
    return steps


def _pinning(setup: Setup, engine: Engine, daemon: Daemon) -> Findings:
    size_bytes = _BACKLOG_CONTEXTS * engine.size_bytes
    _steps(setup.device, lambda _: True)  # A kernel's first launch loads it.
    with daemon.client() as client:
        _, filling = timed(lambda: engine.fill(client.cache(engine.spec), _BACKLOG_CONTEXTS))
    wait_for_unpinning()
    with daemon.client() as client:
        engine.save(client.cache(engine.spec))
        # As copies of that much would, but all at once, so that the steps meet all of the pinning.
        list(pinnings()[0].cut(0, size_bytes))
        during = _steps(setup.device, lambda _: is_pinned())
        wait_for_pinning()
        after = _steps(setup.device, lambda count: count >= len(during))
        closed_at = time.perf_counter()
    wait_for_unpinning()
    unpinning_seconds = time.perf_counter() - closed_at
    detail = {"steps": len(during), "seconds": sum(during), "longest_after_seconds": max(after)}
    note = f"{len(during)} steps in {sum(during):.2f} s"
    ratio = mean(during) / mean(after)
    yield Row("short steps during pinning / after", ratio, "at most", 1.15, "ratio", note, detail)
    note = f"{milliseconds(max(after))} ms after it"
    yield Row("the longest step during pinning", max(during), "at most", 0.025, "seconds", note, {})
    yield Fact("saves to pages that are not pinned yet", speed(size_bytes, filling.seconds))
    yield Fact(f"unpinning {format_size(size_bytes)}", f"{milliseconds(unpinning_seconds)} ms")


def run(setup: Setup) -> Findings:
    engine = Engine(setup, setup.sizes.first_tokens)
    small_bytes, large_bytes = POOL_CONTEXTS * engine.size_bytes, setup.sizes.large_arena_bytes
    large_size = format_size(large_bytes)
    with launch(setup.folder, host_memory=small_bytes, disk_size=0) as small:
        seconds = _first_request(engine, small)
        yield Fact("a process's first request, which compiles the kernel", f"{seconds:.2f} s")
        began = time.perf_counter()
        with launch(setup.folder, host_memory=large_bytes, disk_size=0) as large:
            yield Fact(
                f"a daemon's start with {large_size}", f"{time.perf_counter() - began:.1f} s"
            )
            series = setup.pairs(
                lambda: _first_request(engine, large), lambda: _first_request(engine, small)
            )
            figures = series.latency()
            what = f"a first request with {large_size} / with {format_size(small_bytes)}"
            note = f"{milliseconds(figures['p50_seconds'])} ms"
            yield Row(what, series.time_ratio, "at most", 1.5, "ratio", note, figures)
            yield from _pinning(setup, engine, large)
            require_fast_paths(large)
