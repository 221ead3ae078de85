"""Finds the cheapest fleet that meets the goals, by branch and bound.

What is on offer depends on neither the goals nor the load, and all of it is searched. So a looser
goal, a lower load or a better GPU at the same price never costs more.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kvtier.core.errors import InvalidArgument
from kvtier.core.units import format_duration
from kvtier.planning.planner.catalog import MONTH_HOURS
from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.queueing import IDLE_RATE, Goals, SteadyState
from kvtier.planning.planner.sizing import Choice, Sizing, Unservable, WorkerKind

_WORTH_A_CHANGE = 0.005
"""Without a peak, no rounding to whole workers ends the search for ever smaller savings."""


class Option(NamedTuple):
    """The cheapest fleet of one kind of GPU, or of one size of worker if the GPU is given."""

    tiered: Sizing
    plain: Sizing | None
    """Without kvtier, if any load then meets the goals."""


class Found(NamedTuple):
    best: Sizing
    plain: Sizing | None
    """The cheapest of the same GPUs without kvtier, whose workers may have another size."""
    options: list[Option]
    """The cheapest first."""


def search(inputs: PlanInputs) -> Found:
    kinds = _kinds(inputs)
    goals = _reachable(kinds, inputs.goals)
    if len(inputs.gpu_kinds) > 1:
        groups = [[kind for kind in kinds if kind.worker.gpu == gpu] for gpu in inputs.gpu_kinds]
    else:
        groups = [[kind] for kind in kinds]
    options = [
        Option(tiered, _least(kind.sized(None, goals) for kind in group))
        for group in groups
        if (tiered := _cheapest(group, goals))
    ]
    if not options:
        raise Unservable("No load meets the goals, even on an idle worker.")
    options.sort(key=lambda option: option.tiered.dollars)
    best = options[0].tiered
    if inputs.gpus and (best.gpus_needed or 0) > inputs.gpus:
        # Dearer tiers may make do with the GPUs that are there.
        best = _cheapest(kinds, goals, inputs.gpus) or best
    plain = _least(it.plain for it in options if it.tiered.worker.gpu == best.worker.gpu)
    return Found(best, plain, options)


def _kinds(inputs: PlanInputs) -> list[WorkerKind]:
    kinds, problem = [], None
    for gpu in inputs.gpu_kinds:
        for worker in inputs.workers(gpu):
            try:
                kinds.append(WorkerKind(inputs, worker))
            except Unservable as error:
                problem = error
    if not kinds:
        raise Unservable(str(problem))
    least = min(kind.worker.gpus for kind in kinds)
    if inputs.gpus and inputs.gpus < least:
        raise InvalidArgument(
            f"--gpus {inputs.gpus} is less than the {least} of one worker; "
            "raise it, or set --gpus-per-worker"
        )
    return [kind for kind in kinds if kind.worker.gpus <= (inputs.gpus or math.inf)]


def _reachable(kinds: Sequence[WorkerKind], goals: Goals) -> Goals:
    """A goal that every idle worker misses gives way to twice what the nearest one takes."""
    loads = (kind.queue(kind.storage(kind.largest)).at(IDLE_RATE) for kind in kinds)
    idle = [
        (load.first_token_seconds, load.token_seconds)
        for load in loads
        if isinstance(load, SteadyState)
    ]
    if not idle:
        raise Unservable(f"A request takes more than {format_duration(1 / IDLE_RATE)}.")
    nearest = min(idle, key=lambda times: max(times[0] / goals[0], times[1] / goals[1]))
    pairs = zip(goals, nearest, strict=True)
    return Goals(*(goal if goal > 1.001 * least else 2 * least for goal, least in pairs))


def _least(sizings: Iterable[Sizing | None]) -> Sizing | None:
    """Of equals, the first: the smaller worker."""
    return min(filter(None, sizings), key=lambda sizing: sizing.dollars, default=None)


def _cheapest(kinds: Sequence[WorkerKind], goals: Goals, gpus: float = math.inf) -> Sizing | None:
    """Of the fleets with at most so many GPUs."""
    largest = (kind.sized(kind.storage(kind.largest), goals) for kind in kinds)
    start = _least(it for it in largest if it and it.workers * it.worker.gpus <= gpus)
    if start is None:
        return None
    # Just above it, so that smaller tiers win where they cost the same.
    best, bound = start, start.dollars * (1 + 1e-9)
    for kind in kinds:
        boxes = [((0,) * len(kind.largest), kind.largest)]
        while boxes:
            low, high = boxes.pop()
            if not _could_win(kind, low, high, goals, bound, gpus):
                continue
            if low != high:
                boxes += _halves(low, high)
            elif (
                (sizing := kind.sized(kind.storage(low), goals))
                and sizing.dollars < bound
                and sizing.workers * kind.worker.gpus <= gpus
            ):
                best = sizing
                bound = sizing.dollars * (1 - _WORTH_A_CHANGE * (not kind.inputs.peak_rate))
    return best


def _could_win(
    kind: WorkerKind, low: Choice, high: Choice, goals: Goals, bound: float, gpus: float
) -> bool:
    """Whether the largest of these tiers would beat the bound, at the price of the smallest."""
    inputs, worker, cheap = kind.inputs, kind.worker, kind.storage(low)
    affordable = min(bound / (inputs.prices.gpu(worker.gpu) * MONTH_HOURS), gpus) // worker.gpus
    workers = bisect_left(
        range(1, int(min(affordable, 2**62)) + 1),
        bound,
        key=lambda count: sum(kind.bill(cheap, count, kind.rate)),
    )
    if not workers:
        return False
    queue = kind.queue(kind.storage(high))
    load = queue.at(kind.rate * inputs.redundancy / workers)
    return isinstance(load, SteadyState) and not queue.missed(load, goals)


def _halves(low: Choice, high: Choice) -> list[tuple[Choice, Choice]]:
    """Along the widest side. The smaller tiers are last, and so are tried first."""
    side = max(range(len(low)), key=lambda at: high[at] - low[at])
    middle = (low[side] + high[side]) // 2
    return [
        ((*low[:side], middle + 1, *low[side + 1 :]), high),
        (low, (*high[:side], middle, *high[side + 1 :])),
    ]
