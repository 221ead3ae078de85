"""A worker under random arrivals: how many requests it holds, and how long they take.

Prefill goes first, in the order of arrival (an M/G/1 queue). Decoding has the time that is left.
The batch is a birth-death chain, whose steps slow down as it grows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvtier.planning.models.architecture import Floats
from kvtier.planning.planner.tiering import Prompts, Tiering, TierShare, TierUse
from kvtier.planning.planner.worker import WorkerModel

IDLE_RATE = 1e-6
_LATE_SHARE = 0.1
_ROUNDS = 12


class Goals(NamedTuple):
    first_token_seconds: float = 2.0
    """At p90."""
    token_seconds: float = 0.05
    """The mean from one token of a reply to the next."""


class _Wait(NamedTuple):
    """It happens with this chance, and is then exponential."""

    chance: float
    seconds: float

    def exceeds(self, spare_seconds: Floats) -> Floats:
        return self.chance * np.exp(-np.maximum(spare_seconds, 0) / max(self.seconds, 1e-9))


@dataclass(frozen=True)
class SteadyState:
    """The steady state at one rate."""

    rate: float
    in_flight: float
    token_seconds: float
    prefill_share: float
    uses: dict[str, TierUse]
    own_seconds: Floats
    """To the first token of each request of the sample, if it waits for no other."""
    prefill_wait: _Wait
    slot_wait: _Wait

    @property
    def service_seconds(self) -> float:
        return self.in_flight / self.rate

    @property
    def hit_ratio(self) -> float:
        return sum(use.hit_ratio for use in self.uses.values())

    def late_share(self, seconds: float) -> float:
        spare = seconds - self.own_seconds
        late = np.minimum(self.prefill_wait.exceeds(spare) + self.slot_wait.exceeds(spare), 1)
        return float(np.where(spare < 0, 1.0, late).mean())

    @property
    def first_token_seconds(self) -> float:
        """At p90."""
        low, high = 1e-6, 1e9
        for _ in range(24):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.late_share(middle) > _LATE_SHARE else (low, middle)
        return high


class Queue:
    def __init__(
        self,
        worker: WorkerModel,
        tiering: Tiering,
        tiers: Sequence[TierShare],
        has_prefix_cache: bool,
    ) -> None:
        self.worker = worker
        self._tiering = tiering
        self._tiers = tiers
        fitted = worker.fitted
        self._overhead = fitted.overhead_seconds if fitted else 0.0
        self._wait_scale = fitted.wait_scale if fitted else 1.0
        self._has_prefix_cache = has_prefix_cache
        self._slots = min(worker.memory_limit, worker.max_batch)
        self._sizes = np.arange(1.0, self._slots + 1)
        self._steps = worker.step_seconds(self._sizes)
        # The first token comes out of prefill.
        self._decoded = float(np.maximum(worker.workload.output_tokens - 1, 0).mean())

    def at(self, rate: float) -> SteadyState | str:
        """Or, if the queue would grow without end, what runs out."""
        spare = self.worker.kv_bytes * self._has_prefix_cache
        # Misses make requests stay longer, and those then take memory from the engine's cache.
        for _ in range(_ROUNDS):
            load = self._given(rate, self._tiering.prompts(rate, spare, self._tiers))
            if isinstance(load, str):
                break
            left = max(self.worker.kv_bytes - load.in_flight * self.worker.live_bytes, 0.0)
            if spare - left < 0.005 * self.worker.kv_bytes:
                break
            spare = left
        return load

    def hit_ratio(self, rate: float) -> float:
        """Also of a worker that is overloaded, whose memory is then full of running requests."""
        if isinstance(load := self.at(rate), SteadyState):
            return load.hit_ratio
        uses = self._tiering.prompts(rate, 0, self._tiers).uses
        return sum(use.hit_ratio for use in uses.values())

    def most(self, goals: Goals) -> tuple[SteadyState | None, str]:
        """The highest load that meets the goals, if any does, and what stops a higher one."""
        low, high = IDLE_RATE, 1e6
        best, reason = None, "batch"
        for _ in range(18):
            load = self.at(middle := math.sqrt(low * high))
            if isinstance(load, str):
                high, reason = middle, load
            elif missed := self.missed(load, goals):
                high, reason = middle, missed
            else:
                low, best = middle, load
        return best, reason

    def missed(self, load: SteadyState, goals: Goals) -> str | None:
        """What makes it miss a goal."""
        if load.token_seconds > goals.token_seconds:
            return "prefill" if load.prefill_share > 0.5 else "bandwidth"
        if load.late_share(goals.first_token_seconds) <= _LATE_SHARE:
            return None
        spare = goals.first_token_seconds - load.own_seconds
        for_slot = load.slot_wait.exceeds(spare).mean() > load.prefill_wait.exceeds(spare).mean()
        return self._scarce if for_slot else "prefill"

    @property
    def _scarce(self) -> str:
        return "batch" if self._slots == self.worker.max_batch else "memory"

    def _given(self, rate: float, prompts: Prompts) -> SteadyState | str:
        busy = rate * float(prompts.gpu_seconds.mean())
        if busy >= 1:
            return "prefill"
        waiting = rate * float(np.square(prompts.gpu_seconds).mean()) / (2 * (1 - busy))
        # A prompt takes at least one pass over the weights, which a measured overhead includes.
        own = np.maximum(prompts.ready_seconds + self._overhead, self._steps[0])
        # Prompts that came during a request's own wait and prefill go ahead of its reply.
        stall = busy * (waiting + busy / rate) / max(self._decoded, 1)
        token_seconds = (self._steps + stall) / (1 - busy)
        waiting *= self._wait_scale
        stays = waiting + float(own.mean()) + self._decoded * token_seconds
        growth = rate * stays / self._sizes
        if (full := float(growth[-1])) >= 1:
            return self._scarce
        logs = np.concatenate([[0.0], np.cumsum(np.log(growth))])
        chances = np.exp(logs - logs.max())
        # The last state stands for a full batch with a queue of any length.
        chances[-1] /= 1 - full
        chances /= chances.sum()
        held = chances[1:] * self._sizes
        return SteadyState(
            rate,
            float(held.sum()),
            float(np.average(token_seconds, weights=held / stays)),
            busy,
            prompts.uses,
            own,
            _Wait(busy, waiting / busy if busy else 0.0),
            _Wait(float(chances[-1]), full / (rate * (1 - full))),
        )
