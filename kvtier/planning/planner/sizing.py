"""Finds the worker that suits the inputs, sizes its tiers, and loads it up to the goals."""

import math
from dataclasses import replace

from kvtier.core.units import format_duration, format_size
from kvtier.planning.planner.inputs import NODE_GPUS, PlanInputs
from kvtier.planning.planner.queueing import IDLE_RATE, Goals, Queue, SteadyState
from kvtier.planning.planner.retention import retention_by_tier
from kvtier.planning.planner.tiering import Tiering, TierShare
from kvtier.planning.planner.worker import WorkerModel

_GIB = 2**30
_WORTH_DOUBLING = 1.5
"""GPUs are taken to scale perfectly, which flatters a larger worker. It must win by this much."""


class Unservable(Exception):
    """No number of such workers serves the workload. The message says why."""


class Sizing:
    """The worker and its tiers at the highest load that meets the goals, and the same without."""

    def __init__(self, inputs: PlanInputs, worker: WorkerModel) -> None:
        self.inputs = inputs
        self.worker = worker
        longest = inputs.workload.session_at(99)
        if not (worker.memory_limit and worker.holds(longest)):
            raise Unservable(
                f"{worker.gpus} x {worker.gpu} leave {format_size(max(worker.kv_bytes, 0))} for "
                f"KV beside {format_size(worker.weight_bytes)} of weights, which is too "
                f"little for sessions of {longest:,} tokens. Try more --gpus-per-worker, a "
                "larger --gpu, a smaller --gpu-memory or --dtype fp8."
            )
        tiers = inputs.tiers(worker)
        self.tiering = Tiering(worker, next(tier.link for tier in tiers if tier.name == "disk"))
        off = {name for name, size_bytes in inputs.sizes.items() if not size_bytes}
        self.retention = retention_by_tier(worker, self.tiering, tiers, off, inputs.prices)
        tiers = [self._open_ended(tier) for tier in tiers]
        self.goals = self._reachable(self._queue(worker, tiers))
        load, _ = self._most(self._queue(worker, tiers))
        self.tiers = [self._sized(tier, load) for tier in tiers]
        self.tiered = self._queue(worker, self.tiers)
        self.most, self.limited_by = self._most(self.tiered)
        self.plain = self._queue(replace(worker, gpu_tier_bytes=0), [])
        self.plain_most, self.plain_limited_by = self.plain.most(self.goals)

    @property
    def user_seconds(self) -> float:
        """The same with and without tiers, or a slower service would seem to have more users."""
        return self.inputs.workload.user_seconds(self.most.service_seconds)

    @property
    def rate(self) -> float | None:
        """Requests a second, to all workers."""
        if self.inputs.users:
            return self.inputs.users / self.user_seconds
        return self.inputs.rate or self.inputs.workload.rate

    def gpus_needed(self, most: SteadyState) -> int | None:
        if self.rate is None:
            return None
        return math.ceil(self.rate * self.inputs.redundancy / most.rate) * self.worker.gpus

    def rate_without(self, name: str) -> float:
        """The most that a worker serves with only the other tiers."""
        others = [tier for tier in self.tiers if tier.name != name]
        load, _ = self._queue(self.worker, others).most(self.goals)
        return load.rate if load else 0.0

    def _queue(self, worker: WorkerModel, tiers: list[TierShare]) -> Queue:
        return Queue(worker, self.tiering, tiers, self.inputs.has_prefix_cache)

    def _most(self, queue: Queue) -> tuple[SteadyState, str]:
        load, reason = queue.most(self.goals)
        if load is None:
            raise Unservable(f"No load meets the goals: {reason} limits even an idle worker.")
        return load, reason

    def _open_ended(self, tier: TierShare) -> TierShare:
        """A tier of no given size keeps KV for as long as that pays."""
        if tier.name in self.inputs.sizes or tier.name == "gpu":
            return tier
        # Every move passes through host memory, so it must take what the GPUs hold.
        least = self.worker.kv_bytes if tier.name == "host" else 0
        return tier._replace(size_bytes=least, keep_seconds=self.retention[tier.name].keep_seconds)

    def _sized(self, tier: TierShare, load: SteadyState) -> TierShare:
        if tier.name in self.inputs.sizes:
            return tier
        # A faster tier of a given size may leave this one nothing to serve.
        is_used = tier.name in load.uses and load.uses[tier.name].hit_ratio > 0
        rate = self.tiering.written_rate(tier, load.rate)
        held = rate * float(self.tiering.held_bytes(tier.keep_seconds * is_used))
        size_bytes = max(held, tier.size_bytes)
        return tier._replace(size_bytes=math.ceil(size_bytes / _GIB) * _GIB, keep_seconds=0.0)

    def _reachable(self, queue: Queue) -> Goals:
        """A goal that an idle worker misses gives way to twice what that worker takes."""
        idle = queue.at(IDLE_RATE)
        if isinstance(idle, str):
            raise Unservable(f"A request takes more than {format_duration(1 / IDLE_RATE)}.")
        best = idle.first_token_seconds, idle.token_seconds
        pairs = zip(self.inputs.goals, best, strict=True)
        return Goals(*(goal if goal > 1.001 * least else 2 * least for goal, least in pairs))


def best_sizing(inputs: PlanInputs) -> Sizing:
    """Of the smallest worker that meets the goals, unless a larger one needs far fewer GPUs."""
    best, problem = None, None
    for worker in inputs.workers():
        if best and worker.gpus > min(NODE_GPUS, inputs.gpus or NODE_GPUS):
            break
        try:
            sizing = Sizing(inputs, worker)
        except Unservable as error:
            problem = error
            continue
        if best and best.goals == inputs.goals and _cost(best) < _WORTH_DOUBLING * _cost(sizing):
            break
        best = sizing
    if best is None:
        raise Unservable(str(problem))
    return best


def _cost(sizing: Sizing) -> float:
    return sizing.gpus_needed(sizing.most) or sizing.worker.gpus / sizing.most.rate
