"""Saves and restores on an idle GPU, each as a ratio to one large copy."""

import time
from collections.abc import Callable
from statistics import median
from unittest import mock

from kvtier.memory.gpu import pipelines
from kvtier.memory.gpu.devices import device_at
from kvtier_bench.errors import require
from kvtier_bench.gpu.engine import Engine
from kvtier_bench.gpu.parts import Fact, Findings, Profile, Setup, pin_host_tier, speed, wait_for
from kvtier_bench.stats import Series
from kvtier_bench.targets import Row

_TUNING_REPEATS = 3


class Limits:
    """Each gives the seconds that one cudaMemcpyAsync of the whole size takes."""

    def __init__(self, size_bytes: int) -> None:
        device = device_at(0)
        self._size_bytes = size_bytes
        self._stream = device.stream()
        self._host = device.allocate_pinned(size_bytes)
        self._first, self._second = device.allocate(size_bytes), device.allocate(size_bytes)

    def _copy(self, to_address: int, from_address: int) -> float:
        began = time.perf_counter()
        self._stream.copy(to_address, from_address, self._size_bytes)
        self._stream.record().synchronize()
        return time.perf_counter() - began

    def to_device(self) -> float:
        return self._copy(self._first.address, self._host.address)

    def to_host(self) -> float:
        return self._copy(self._host.address, self._first.address)

    def within_device(self) -> float:
        return self._copy(self._second.address, self._first.address)


def _speed_row(what: str, series: Series, size_bytes: int, target: float) -> Row:
    figures = series.throughput(size_bytes)
    note = f"{figures['gb_per_second']:.1f} of {figures['limit_gb_per_second']:.1f} GB/s"
    return Row(what, series.speed_ratio, "at least", target, "ratio", note, figures)


def _tuning(constant: str, size_bytes: int, restore: Callable[[], float]) -> Fact:
    """What other numbers of thread blocks would give."""
    now, speeds = getattr(pipelines, constant), []
    for blocks in (now // 4, now // 2, now, now * 2, now * 4):
        with mock.patch.object(pipelines, constant, blocks):
            seconds = median(restore() for _ in range(_TUNING_REPEATS))
        speeds.append(f"{blocks}: {speed(size_bytes, seconds)}")
    return Fact(f"a restore by {constant}, now {now}", ", ".join(speeds))


def host_tier(setup: Setup) -> Findings:
    engine = Engine(setup, setup.sizes.tokens)
    size_bytes = engine.size_bytes
    limits = Limits(size_bytes)
    with engine.serving() as (_, cache):
        engine.fill(cache)
        pin_host_tier()

        def restore() -> float:
            return engine.restore(cache, "host")

        saves = setup.pairs(lambda: engine.save(cache), limits.to_host)
        restores = setup.pairs(restore, limits.to_device)
        yield _speed_row("host tier to paged GPU memory / pinned copy", restores, size_bytes, 0.85)
        yield _speed_row("paged GPU memory to host tier / pinned copy", saves, size_bytes, 0.85)
        yield _tuning("STAGED_BLOCKS", size_bytes, restore)
        yield Profile("host-tier-restore", lambda: engine.load(cache, "host"))
        yield Profile("host-tier-save", lambda: engine.save(cache))


def gpu_tier(setup: Setup) -> Findings:
    engine = Engine(setup, setup.sizes.tokens)
    size_bytes = engine.size_bytes
    limits = Limits(size_bytes)
    with engine.serving(gpu_memory=2 * size_bytes) as (daemon, cache):
        tier = daemon.status().tiers["gpu"]
        require(tier.capacity_bytes > 0, f"the gpu tier is {tier.note}")
        engine.save(cache)
        # The daemon copies a save to the host tier behind it, on the same GPU.
        wait_for(
            lambda: daemon.status().tiers["host"].used_bytes >= size_bytes,
            "a save did not reach the host tier",
        )

        def restore() -> float:
            return engine.restore(cache, "gpu")

        restores = setup.pairs(restore, limits.within_device)
        yield _speed_row("gpu tier to paged GPU memory / device copy", restores, size_bytes, 0.5)
        yield _tuning("DIRECT_BLOCKS", size_bytes, restore)
        yield Profile("gpu-tier-restore", lambda: engine.load(cache, "gpu"))
