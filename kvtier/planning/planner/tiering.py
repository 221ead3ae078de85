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
from kvtier.planning.planner.snapshots import CHUNK_TOKENS, SnapshotCounts
from kvtier.planning.planner.worker import WorkerModel
from kvtier.planning.simulator.hardware import SHARED_TIERS
from kvtier.policy.costs.profiles import LINKS, Link
from kvtier.policy.costs.restore import FAST

ENGINE = "engine"
"""The engine's own prefix cache, in the KV memory that no live request uses."""


class TierShare(NamedTuple):
    """A worker's share of it."""

    name: str
    link: Link
    size_bytes: float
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

    def __init__(self, worker: WorkerModel, disk: Link = LINKS["disk"]) -> None:
        workload, model, gpus = worker.workload, worker.model, worker.gpus
        self.snapshots = SnapshotCounts(worker, disk)
        snapshot_bytes = self.snapshots.size_bytes
        self.can_split = not snapshot_bytes
        """A hit that needs a snapshot is loaded whole, or not at all."""
        reuse = self.snapshots.reuse
        order = np.argsort(reuse.gap_seconds, kind="stable")
        order = order[(reuse.end > reuse.start)[order]]
        start, end = reuse.start[order], reuse.end[order]
        self.count = len(workload.input_tokens)
        self.gaps = reuse.gap_seconds[order]
        self.token_bytes = model.token_bytes(gpus)
        self.compute_seconds = worker.prefill_seconds(start, end)
        self._tokens = end - start
        self._owners = reuse.request[order]
        self._cold_seconds = worker.prefill_seconds(0, workload.input_tokens)
        self._input_tokens = float(workload.input_tokens.sum())
        hits = np.zeros(self.count)
        np.maximum.at(hits, self._owners, end)
        hit = hits[self._owners]
        self.load_bytes = model.kv_bytes(hit - start, gpus) - model.kv_bytes(hit - end, gpus)
        """Of the layers with a window, only the end of a hit is read."""
        self.load_bytes += (end == hit) * snapshot_bytes
        block = model.block_tokens(gpus)
        self._whole_blocks = (end // block - start // block) * block / self._tokens
        """The share of each stretch that vLLM's own cache can hit."""

        lengths = workload.input_tokens + workload.output_tokens
        self.new_tokens = max(float(lengths.sum() - self._tokens.sum()), 1) / self.count
        self.written_bytes = self.new_tokens * self.token_bytes
        """By a request, on average."""
        self.written_bytes += self.snapshots.per_turn * snapshot_bytes
        chunks = self.new_tokens / CHUNK_TOKENS * bool(self.token_bytes)
        self.objects_per_byte = (chunks + self.snapshots.per_turn) / self.written_bytes
        self.capacity_scale = worker.fitted.capacity_scale if worker.fitted else 1.0
        stored = self._tokens * self.token_bytes
        stored += reuse.goes_on[order] * self.snapshots.kept(end) * snapshot_bytes
        all_bytes = float(self.stored_bytes(lengths).sum())
        # The engine keeps only a window of some layers, and one state, so its memory goes further.
        self._engine_scale = all_bytes / model.session_bytes(lengths, gpus).sum()
        least = self.token_bytes + snapshot_bytes
        self.new_bytes = max(all_bytes - float(stored.sum()), least) / self.count
        """What a request adds, on average, once older snapshots are thinned out."""
        self._found = np.concatenate([[0.0], np.cumsum(self._tokens)])
        self._reused = np.concatenate([[0.0], np.cumsum(stored)])
        self._waited = np.concatenate([[0.0], np.cumsum(stored * self.gaps)])
        self._edges = np.concatenate([[0.0], self.gaps])
        self._held = self.held_bytes(self._edges)

    def stored_bytes(self, tokens: ArrayLike) -> Floats:
        """What a conversation of this length has in a tier."""
        snapshots = self.snapshots.kept(tokens) * self.snapshots.size_bytes
        return np.asarray(tokens, np.float64) * self.token_bytes + snapshots

    def held_bytes(self, horizon_seconds: ArrayLike) -> Floats:
        """At one request a second. KV is held until its next use, or until the horizon."""
        seconds = np.asarray(horizon_seconds, np.float64)
        back = np.searchsorted(self.gaps, seconds, side="right")
        waiting = self._reused[-1] - self._reused[back] + self.new_bytes * self.count
        return np.asarray((self._waited[back] + seconds * waiting) / self.count)

    def horizon_seconds(self, size_bytes: float, rate: float) -> float:
        held = size_bytes * self.capacity_scale / rate
        beyond = max(held - float(self._held[-1]), 0.0) / self.new_bytes
        return float(np.interp(held, self._held, self._edges)) + beyond

    def written_rate(self, tier: TierShare, rate: float) -> float:
        """The requests a second whose KV the tier's write budget lets in."""
        return min(rate, tier.write_bytes_per_second / self.written_bytes) or rate

    def found_ratio(self, size_bytes: float, rate: float) -> float:
        """The share of input tokens that one tier of this size has, however slow it is."""
        back = np.searchsorted(self.gaps, self.horizon_seconds(size_bytes, rate), side="right")
        return float(self._found[back]) / self._input_tokens

    def prompts(self, rate: float, engine_bytes: float, tiers: Sequence[TierShare]) -> Prompts:
        saved, loading = np.zeros_like(self.gaps), np.zeros_like(self.gaps)
        engine = TierShare(ENGINE, Link(0.0, math.inf), engine_bytes * self._engine_scale)
        tiers = [tier for tier in tiers if tier.size_bytes]
        # The share of each stretch that no faster tier has. From `first` on, it is above 0.
        uses, first, left = {}, 0, np.ones_like(self.gaps)
        for tier in (engine, *tiers) if engine_bytes > 0 else tiers:
            horizon = self.horizon_seconds(tier.size_bytes, self.written_rate(tier, rate))
            last = max(int(np.searchsorted(self.gaps, horizon, side="right")), first)
            part = slice(first, last)
            compute = self.compute_seconds[part] * left[part]
            sizes = self.load_bytes[part] * left[part]
            link, stored, served = self._contended(tier, compute, sizes, rate)
            loaded, seconds = self.restore(compute, sizes, link, served)
            if not tiers:
                # With tiers, a snapshot takes the hit on from the engine's last block.
                loaded = np.minimum(loaded * self._whole_blocks[part], 1)
                seconds = (1 - loaded) * compute
            saved[part] += loaded * compute
            loading[part] += seconds - (1 - loaded) * compute
            hit_ratio = float((loaded * left[part] * self._tokens[part]).sum()) / self._input_tokens
            uses[tier.name] = TierUse(hit_ratio, horizon, stored)
            if stored < 1:
                left[part] *= 1 - stored
            else:
                first = last
        gpu_seconds = self._cold_seconds - np.bincount(self._owners, saved, self.count)
        gpu_seconds = np.maximum(gpu_seconds, 0)
        ready_seconds = gpu_seconds + np.bincount(self._owners, loading, self.count)
        return Prompts(gpu_seconds, ready_seconds, uses)

    def restore(
        self, compute_seconds: Floats, size_bytes: Floats, link: Link, share: float = 1.0
    ) -> tuple[Floats, Floats]:
        """The share that is loaded, and the seconds for the whole, as a restore's plan has them."""
        load_seconds = size_bytes / link.bytes_per_second
        is_whole = (load_seconds * FAST <= compute_seconds) | (not self.can_split)
        meeting = compute_seconds / (compute_seconds + load_seconds)
        loaded = np.minimum(np.where(is_whole, 1.0, meeting), share)
        seconds = (
            link.latency_seconds + (1 - loaded) * compute_seconds + is_whole * loaded * load_seconds
        )
        pays = seconds < compute_seconds
        return loaded * pays, np.where(pays, seconds, compute_seconds)

    def _contended(
        self, tier: TierShare, compute: Floats, sizes: Floats, rate: float
    ) -> tuple[Link, float, float]:
        """The link as a read finds it, and the shares of the writes and of the reads that fit."""
        if tier.name not in SHARED_TIERS:
            return tier.link, 1.0, 1.0
        speed = tier.link.bytes_per_second

        def given(reads: float) -> tuple[Link, float]:
            writes = min(speed - reads, tier.write_bytes_per_second)
            link = Link(tier.link.latency_seconds, speed - reads)
            return link, min(writes / (rate * self.written_bytes), 1.0)

        def wanted(reads: float) -> float:
            loaded, _ = self.restore(compute, sizes, *given(reads))
            return rate * float((loaded * sizes).sum()) / self.count

        # More reads slow each one, which moves work to the GPU, which makes for fewer reads.
        low, high = 0.0, min(speed, rate * float(sizes.sum()) / self.count)
        for _ in range(10 if len(sizes) else 0):
            middle = (low + high) / 2
            low, high = (middle, high) if wanted(middle) > middle else (low, middle)
        if self.can_split:
            link, stored = given((low + high) / 2)
            return link, stored, stored
        # Whole loads that are alike all stop paying at once, so only some of them take place.
        link, stored = given(low)
        return link, stored, stored * min(high / max(wanted(low), 1.0), 1.0)
