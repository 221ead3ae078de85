"""One copy of the model on its GPUs: its memory, and what prefill and decoding take."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kvtier.planning.models.architecture import Architecture, Floats
from kvtier.planning.planner.catalog import GPUS, Server
from kvtier.planning.planner.workload import Workload
from kvtier.policy.costs.profiles import Prefill

USABLE_SHARE = 0.9
"""Of a GPU's memory. The rest is for activations and the runtime."""
BANDWIDTH_SHARE = 0.7
"""Of the peak. The low end of what open-source-ai.tech's glossary gives for vLLM."""
SHARD_BYTES = 16e9
"""GPUs are taken to scale perfectly within a server, while each has this much of the weights."""
LOSSY_DOUBLING = 1.6
"""The speed that twice the GPUs give beyond that, where they wait for each other. An assumption."""
_MOST_REQUESTS = 10**6


class Fitted(NamedTuple):
    """What `calibrate` has measured of a worker, in place of the estimates."""

    prefill_a: float
    prefill_b: float
    """Those of a `Prefill`."""
    step_seconds: float
    step_seconds_per_byte: float
    """A step of decoding takes the first, and the second for each byte of KV that it reads."""
    overhead_seconds: float
    """Of the way to a first token, what holds up no other request."""
    wait_scale: float = 1.0
    """Waits for prefill, over those of an M/G/1 queue. Bursts and batching lengthen them."""
    capacity_scale: float = 1.0
    """The size of an LRU cache that hits as often as a tier, over the tier's own."""


class ConcurrencyLimits(NamedTuple):
    """How many requests a worker holds at once, by each thing that can stop it."""

    memory: int
    batch: int
    bandwidth: int

    @property
    def bound_by(self) -> str:
        return self._fields[self.index(min(self))]


@dataclass(frozen=True)
class WorkerModel:
    model: Architecture
    workload: Workload
    gpu: str
    gpus: int
    max_batch: int
    gpu_tier_bytes: int = 0
    """On each GPU."""
    kv_memory_bytes: int | None = None
    """On each GPU, if known: what the weights leave."""
    measured_prefill: tuple[int, float] | None = None
    """A prompt's tokens, and its seconds."""
    fitted: Fitted | None = None
    server_gpus: int = Server().gpus
    shared_tokens: int = 0
    """Those that running requests hold only one copy of between them."""

    @cached_property
    def efficiency(self) -> float:
        """Its speed, over that of its GPUs if they scaled perfectly."""
        perfect = min(max(self.model.weight_bytes / SHARD_BYTES, 1), self.server_gpus)
        return float((LOSSY_DOUBLING / 2) ** max(math.log2(self.gpus / perfect), 0))

    @cached_property
    def weight_bytes(self) -> int:
        """With the copies of those that ranks can't split."""
        return self.model.weight_bytes_on(self.gpus)

    @property
    def kv_bytes(self) -> float:
        """What live requests may use: the gpu tier comes out of it."""
        if self.kv_memory_bytes is None:
            total = self.usable_bytes - self.weight_bytes
        else:
            total = self.kv_memory_bytes * self.gpus
        return total - self.gpu_tier_bytes * self.gpus

    @property
    def usable_bytes(self) -> float:
        return GPUS[self.gpu].memory_bytes * USABLE_SHARE * self.gpus

    def holds(self, tokens: int) -> int:
        """How many sessions of this length fit."""
        return max(int(self.kv_bytes // self.model.running_bytes(max(tokens, 1), self.gpus)), 0)

    @cached_property
    def prefill(self) -> Prefill:
        if self.fitted:
            return Prefill(self.fitted.prefill_a, self.fitted.prefill_b, "as calibrated")
        terms = self.model.prefill_terms(self.workload.input_tokens, self.gpu, self.gpus)
        a, b = (term / self.efficiency for term in terms)
        source = "derived from Llama-3.1-8B on an H100 in the vLLM blog of 2026-01-08"
        if self.measured_prefill is None:
            return Prefill(a, b, source)
        tokens, seconds = self.measured_prefill
        scale = seconds / Prefill(a, b, source).seconds(0, tokens)
        return Prefill(a * scale, b * scale, f"scaled to {tokens:,} tokens in {seconds:.3g} s")

    def prefill_seconds(self, start: ArrayLike, end: ArrayLike) -> Floats:
        first, last = np.asarray(start, np.float64), np.asarray(end, np.float64)
        return (last - first) * (self.prefill.a + self.prefill.b * (last + first))

    @cached_property
    def live_bytes(self) -> float:
        """The KV and state of a request that is being served, with room for its whole reply."""
        return self._in_a_batch(self.model.running_bytes, 1.0, self.shared_tokens)

    def step_seconds(self, batch: ArrayLike) -> Floats:
        """One token for each request: a pass over the weights and their KV, or else the compute."""
        sizes = np.asarray(batch, np.float64)
        if fitted := self.fitted:
            return fitted.step_seconds + sizes * self._read_bytes * fitted.step_seconds_per_byte
        read = self.weight_bytes * self.model.weights.share_read(sizes)
        speed = GPUS[self.gpu].bytes_per_second * BANDWIDTH_SHARE * self.gpus * self.efficiency
        return np.maximum((read + sizes * self._read_bytes) / speed, sizes * self.prefill.a)

    def limits(self, token_seconds: float) -> ConcurrencyLimits:
        sizes = range(1, _MOST_REQUESTS + 1)
        fast = bisect_right(sizes, token_seconds, key=lambda n: float(self.step_seconds(n)))
        return ConcurrencyLimits(self.memory_limit, self.max_batch, fast)

    @cached_property
    def memory_limit(self) -> int:
        shared_bytes = self.model.session_bytes(self.shared_tokens, self.gpus)
        left_bytes = self.kv_bytes - float(shared_bytes) * bool(self.shared_tokens)
        return max(int(left_bytes // self.live_bytes), 0)

    @cached_property
    def _read_bytes(self) -> float:
        return self._in_a_batch(self.model.step_bytes, 0.5)

    def _in_a_batch(
        self, size: Callable[[Floats, int], Floats], reply_share: float, shared: int = 0
    ) -> float:
        """A batch is mostly requests with long replies, as they stay longer."""
        inputs, outputs = self.workload.input_tokens, self.workload.output_tokens
        sizes = size(
            np.maximum(np.maximum(inputs - shared, 0) + reply_share * outputs, 1), self.gpus
        )
        return float(np.average(sizes, weights=np.maximum(outputs, 1)))
