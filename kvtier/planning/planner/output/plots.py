"""The plots of a plan's report. No text of the user's goes into them."""

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.queueing import SteadyState
from kvtier.planning.planner.results import CapacityPlan
from kvtier.planning.planner.search import Found
from kvtier.planning.planner.sizing import Sizing

_GIB = 2**30
_BLUE, _ORANGE, _GREY = "#1f64b0", "#d9720f", "#6b7280"
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.10g}")


class Plot(NamedTuple):
    caption: str
    svg: bytes


def plots(inputs: PlanInputs, plan: CapacityPlan, found: Found | None) -> Iterator[Plot]:
    if found:
        sizing = found.best
        yield _plot("Time to the first token, by load", lambda axes: _latency(axes, found))
        yield _plot("What limits a worker's requests at once", lambda axes: _limits(axes, plan))
        if len(sizing.tiering.gaps):
            yield _plot("Reusable input, by the size of a tier", lambda axes: _hits(axes, sizing))
    held = "KV and state" if plan.state_bytes_per_session else "KV"
    yield _plot(f"{held} per session", lambda axes: _sessions(axes, inputs, plan))
    if len(inputs.workload.rate_by_minute) > 2:
        yield _plot("Arrivals, by the minute", lambda axes: _arrivals(axes, inputs))


def _plot(caption: str, draw: Callable[[Axes], None]) -> Plot:
    file = io.BytesIO()
    with rc_context({"svg.hashsalt": "kvtier", "text.usetex": False}):
        figure = Figure(figsize=(5.2, 3.4), layout="constrained")
        axes = figure.add_subplot()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        draw(axes)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return Plot(caption, file.getvalue())


def _latency(axes: Axes, found: Found) -> None:
    goal = found.best.goals.first_token_seconds
    for label, sizing, color in (
        ("with tiering", found.best, _BLUE),
        ("without", found.plain, _ORANGE),
    ):
        if sizing is None:
            continue
        queue, most, gpus = sizing.queue, sizing.most, sizing.worker.gpus
        rates = most.rate * np.linspace(0.05, 1.25, 25)
        loads = [load for load in map(queue.at, rates) if isinstance(load, SteadyState)]
        seconds = [load.first_token_seconds for load in loads]
        axes.plot([load.rate / gpus for load in loads], seconds, color=color, label=label)
        axes.plot(most.rate / gpus, most.first_token_seconds, "o", color=color)
    axes.plot([], [], "o", color=_GREY, label="the most within both goals")
    axes.axhline(goal, color=_GREY, linestyle="--", label="goal")
    axes.set(xlabel="requests a second per GPU", ylabel="seconds, at p90", ylim=(0, 1.8 * goal))
    axes.set_xlim(left=0)
    axes.legend(loc="upper left", fontsize="small")


def _limits(axes: Axes, plan: CapacityPlan) -> None:
    assert plan.concurrency is not None
    limits, bound_by = plan.concurrency.limits, plan.concurrency.bound_by
    colors = [_BLUE if name == bound_by else "#b8c0cc" for name in limits]
    bars = axes.barh(list(limits), list(limits.values()), color=colors, height=0.6)
    axes.bar_label(bars, [f"{limit:,}" for limit in limits.values()], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.grid(False, axis="y")
    axes.set(xlabel="requests")


def _hits(axes: Axes, sizing: Sizing) -> None:
    tiering, rate = sizing.tiering, sizing.most.rate
    marks = {tier.name: tier.size_bytes for tier in sizing.tiers if tier.size_bytes}
    whole = rate * float(tiering.held_bytes(tiering.gaps[-1]))
    ends = [sizing.worker.kv_bytes, *marks.values()]
    sizes = np.geomspace(min(ends) / 10, 2 * max(whole, *ends), 200)
    axes.plot(sizes / _GIB, [tiering.found_ratio(size, rate) for size in sizes], color=_BLUE)
    for (name, size_bytes), marker in zip(marks.items(), "os^D", strict=False):
        found = tiering.found_ratio(size_bytes, rate)
        axes.plot(size_bytes / _GIB, found, marker, color=_ORANGE, label=name)
    axes.set(xlabel="GiB per worker, at full load", ylabel="input tokens found", xscale="log")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if marks:
        axes.legend(loc="lower right", fontsize="small")


def _sessions(axes: Axes, inputs: PlanInputs, plan: CapacityPlan) -> None:
    shares = np.linspace(0, 0.999, 334)
    tokens = np.quantile(inputs.workload.session_tokens, shares)
    axes.plot(inputs.model.session_bytes(tokens) / _GIB, shares, color=_BLUE)
    for name, session in plan.sessions.items():
        point = session.kv_bytes / _GIB, int(name[1:]) / 100
        axes.plot(*point, "o", color=_ORANGE)
        axes.annotate(name, point, xytext=(6, -11), textcoords="offset points")
    axes.set(xlabel="GiB", ylabel="sessions up to this size", ylim=(0, 1.04))
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _arrivals(axes: Axes, inputs: PlanInputs) -> None:
    # The last minute is cut short, and a minute with no request is not listed.
    rates = dict(list(inputs.workload.rate_by_minute.items())[:-1])
    last = max(rates)
    minutes = sorted({near for at in rates for near in (at - 1, at, at + 1) if 0 <= near <= last})
    axes.plot(minutes, [rates.get(minute, 0.0) for minute in minutes], color=_BLUE)
    axes.axhline(inputs.workload.rate or 0, color=_GREY, linestyle="--", label="peak")
    axes.set(xlabel="minutes", ylabel="requests a second")
    axes.set_ylim(bottom=0)
    axes.legend(loc="lower right", fontsize="small")
