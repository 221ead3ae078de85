"""What tiers hold and save under a steady load, in closed form.

An LRU tier keeps what was used within some horizon. By Little's law, the horizon follows from
its size and the rate. Each tier keeps a copy of what the faster ones have, as the daemon's do.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kvtier.planning.models.architecture import Floats
from kvtier.planning.planner.worker import WorkerModel
from kvtier.planning.simulator.hardware import SHARED_TIERS
from kvtier.policy.costs.profiles import Link
from kvtier.policy.costs.restore import FAST

ENGINE = "engine"
"""The engine's own prefix cache, in the KV memory that no live request uses."""


class TierShare(NamedTuple):
    """A worker's share of it."""

    name: str
    link: Link
    size_bytes: float
    keep_seconds: float = 0.0
    """It is taken to be large enough for this horizon too."""
    write_bytes_per_second: float = math.inf


class TierUse(NamedTuple):
    hit_ratio: float
    horizon_seconds: float
    stored_share: float = 1.0
    """Of new KV. The rest finds no bandwidth or write budget."""


class Prompts(NamedTuple):
    """For each request of the sample."""

    gpu_seconds: Floats
    ready_seconds: Floats
    """Until its prompt is loaded and computed, if it waits for no other."""
    uses: dict[str, TierUse]


class Tiering:
    """Stretches of reuse are in the order of their gaps, so each tier serves a slice of them."""

    def __init__(self, worker: WorkerModel) -> None:
        workload = worker.workload
        order = np.argsort(workload.reuse.gap_seconds, kind="stable")
        order = order[(workload.reuse.end > workload.reuse.start)[order]]
        start, end = workload.reuse.start[order], workload.reuse.end[order]
        self.count = len(workload.input_tokens)
        self.gaps = workload.reuse.gap_seconds[order]
        self.token_bytes = worker.model.token_bytes(worker.gpus)
        self.bytes = (end - start) * self.token_bytes
        self.compute_seconds = worker.prefill_seconds(start, end)
        self._owners = workload.reuse.request[order]
        self._cold_seconds = worker.prefill_seconds(0, workload.input_tokens)
        self._input_bytes = float(workload.input_tokens.sum()) * self.token_bytes
        lengths = workload.input_tokens + workload.output_tokens
        all_bytes = float(lengths.sum()) * self.token_bytes
        # The engine keeps only a window of some layers, so its memory goes further.
        self._engine_scale = all_bytes / worker.model.session_bytes(lengths, worker.gpus).sum()
        self.new_bytes = max(all_bytes - float(self.bytes.sum()), self.token_bytes) / self.count
        """What a request adds, on average."""
        self._reused = np.concatenate([[0.0], np.cumsum(self.bytes)])
        self._waited = np.concatenate([[0.0], np.cumsum(self.bytes * self.gaps)])
        self._edges = np.concatenate([[0.0], self.gaps])
        self._held = self.held_bytes(self._edges)

    def held_bytes(self, horizon_seconds: ArrayLike) -> Floats:
        """At one request a second. KV is held until its next use, or until the horizon."""
        seconds = np.asarray(horizon_seconds, np.float64)
        back = np.searchsorted(self.gaps, seconds, side="right")
        waiting = self._reused[-1] - self._reused[back] + self.new_bytes * self.count
        return np.asarray((self._waited[back] + seconds * waiting) / self.count)

    def horizon_seconds(self, size_bytes: float, rate: float) -> float:
        beyond = max(size_bytes / rate - float(self._held[-1]), 0.0) / self.new_bytes
        return float(np.interp(size_bytes / rate, self._held, self._edges)) + beyond

    def written_rate(self, tier: TierShare, rate: float) -> float:
        """The requests a second whose KV the tier's write budget lets in."""
        return min(rate, tier.write_bytes_per_second / self.new_bytes) or rate

    def found_ratio(self, size_bytes: float, rate: float) -> float:
        """The share of input tokens that one tier of this size has, however slow it is."""
        back = np.searchsorted(self.gaps, self.horizon_seconds(size_bytes, rate), side="right")
        return float(self._reused[back]) / self._input_bytes

    def prompts(self, rate: float, engine_bytes: float, tiers: Sequence[TierShare]) -> Prompts:
        saved, loading = np.zeros_like(self.gaps), np.zeros_like(self.gaps)
        engine = TierShare(ENGINE, Link(0.0, math.inf), engine_bytes * self._engine_scale)
        uses, first = {}, 0
        for tier in (engine, *tiers):
            if not (tier.size_bytes > 0 or tier.keep_seconds):
                continue
            filling = self.written_rate(tier, rate)
            horizon = max(self.horizon_seconds(tier.size_bytes, filling), tier.keep_seconds)
            last = max(int(np.searchsorted(self.gaps, horizon, side="right")), first)
            part, first = slice(first, last), last
            link, stored = self._contended(tier, part, rate)
            compute = self.compute_seconds[part]
            loaded, seconds = restore(compute, self.bytes[part], link, stored)
            saved[part] = loaded * compute
            loading[part] = seconds - (1 - loaded) * compute
            hit_ratio = float((loaded * self.bytes[part]).sum()) / self._input_bytes
            uses[tier.name] = TierUse(hit_ratio, horizon, stored)
        gpu_seconds = self._cold_seconds - np.bincount(self._owners, saved, self.count)
        gpu_seconds = np.maximum(gpu_seconds, 0)
        ready_seconds = gpu_seconds + np.bincount(self._owners, loading, self.count)
        return Prompts(gpu_seconds, ready_seconds, uses)

    def _contended(self, tier: TierShare, part: slice, rate: float) -> tuple[Link, float]:
        """The link as a read finds it, and the share of the writes that fit between reads."""
        if tier.name not in SHARED_TIERS:
            return tier.link, 1.0
        speed, sizes = tier.link.bytes_per_second, self.bytes[part]

        def given(reads: float) -> tuple[Link, float]:
            writes = min(speed - reads, tier.write_bytes_per_second)
            link = Link(tier.link.latency_seconds, speed - reads)
            return link, min(writes / (rate * self.new_bytes), 1.0)

        # More reads slow each one, which moves work to the GPU, which makes for fewer reads.
        low, high = 0.0, min(speed, rate * float(sizes.sum()) / self.count)
        for _ in range(10 if len(sizes) else 0):
            middle = (low + high) / 2
            loaded, _ = restore(self.compute_seconds[part], sizes, *given(middle))
            reads = rate * float((loaded * sizes).sum()) / self.count
            low, high = (middle, high) if reads > middle else (low, middle)
        return given((low + high) / 2)


def restore(
    compute_seconds: Floats, size_bytes: Floats, link: Link, stored_share: float = 1.0
) -> tuple[Floats, Floats]:
    """The share that is loaded, and the seconds for the whole, as a restore's plan has them."""
    load_seconds = size_bytes / link.bytes_per_second
    is_fast = load_seconds * FAST <= compute_seconds
    meeting = compute_seconds / (compute_seconds + load_seconds)
    loaded = np.minimum(np.where(is_fast, 1.0, meeting), stored_share)
    seconds = (
        link.latency_seconds + (1 - loaded) * compute_seconds + is_fast * loaded * load_seconds
    )
    pays = seconds < compute_seconds
    return loaded * pays, np.where(pays, seconds, compute_seconds)
