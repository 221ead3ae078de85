"""The demonstration's table and plot."""

from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from kvtier_bench.report import Table, milliseconds
from kvtier_bench.service import surge
from kvtier_bench.service.demo import Demo

CAVEAT = "These engines ran on CPUs. A GPU prefills far faster, so it gains less from a hit."
_SOURCES = {"host": "C0", "disk": "C9", "peer": "C2", "s3": "C1"}
_GREY = "0.72"


def table(demo: Demo) -> Table:
    rows = [(text, found, "ok" if holds else "FAILED") for text, found, holds in demo.claims]
    return Table(("claim", "found", ""), rows, CAVEAT)


def results(demo: Demo) -> dict[str, Any]:
    return {
        "model": demo.service.model,
        "claims": [claim._asdict() for claim in demo.claims],
        "turns": [
            {"is_new": is_new, "with_kvtier": asdict(served), "without": asdict(alone)}
            for is_new, served, alone in demo.pairs
        ],
        "returns": [one._asdict() | {"answer": asdict(one.answer)} for one in demo.returns],
        "overload": asdict(demo.overload),
    }


def plot(demo: Demo, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11.5, 7.4), layout="constrained")
    figure.suptitle(
        f"{demo.service.model} in two vLLM engines behind kvtier gateway\n{CAVEAT}", fontsize=10
    )
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[3, 3.6])[:, 0]
    panels = top.subplot_mosaic("AB", width_ratios=[1, 2])
    panels |= bottom.subplot_mosaic("C;D", height_ratios=[3, 2], sharex=True)
    _first_tokens(panels["A"], demo)
    _returns(panels["B"], demo)
    _load(panels["C"], demo.overload)
    _steps(panels["D"], demo.overload)
    for axes in panels.values():
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=90, bbox_inches="tight")


def _first_tokens(axes: Any, demo: Demo) -> None:
    for at, is_new in enumerate((True, False)):
        served, alone = demo.first_token_seconds(is_new=is_new)
        for x, seconds, color, label in (
            (at - 0.2, alone, _GREY, "without"),
            (at + 0.2, served, "C0", "with kvtier"),
        ):
            axes.bar(x, median(seconds), 0.38, color=color, label=None if at else label)
            axes.plot([x] * len(seconds), seconds, ".", color="black", markersize=3)
            axes.annotate(
                f"{milliseconds(median(seconds))} ms",
                (x, max(seconds)),
                (0, 4),
                textcoords="offset points",
                ha="center",
                fontsize=8,
            )
    axes.set_xticks([0, 1], ["new turn", "returning, after vLLM\nhas evicted it"])
    axes.set(title="Time to first token", ylabel="seconds", ymargin=0.3)
    axes.legend(ncols=2, frameon=False, loc="upper center", fontsize=8)


def _returns(axes: Any, demo: Demo) -> None:
    returns = demo.returns
    places = [at + (one.after == "daemon") for at, one in enumerate(returns)]
    below = [0] * len(returns)
    for tier, color in _SOURCES.items():
        if any(tokens := [one.loaded[tier] for one in returns]):
            axes.bar(places, tokens, bottom=below, color=color, label=f"from {tier}")
            below = [sum(pair) for pair in zip(below, tokens, strict=True)]
    rest = [
        max(one.answer.prompt_tokens - loaded, 0)
        for one, loaded in zip(returns, below, strict=True)
    ]
    bars = axes.bar(places, rest, bottom=below, color=_GREY, label="computed")
    times = [f"{milliseconds(one.answer.first_token_seconds)} ms" for one in returns]
    axes.bar_label(bars, ["cut off,\nresumed", *times[1:]], fontsize=8)
    axes.set_xticks(places, [one.chat + "\nmoved" * one.was_there for one in returns], fontsize=8)
    for after, text in (
        ("engine", "an engine is killed"),
        ("daemon", "then its daemon, disk and all"),
    ):
        x = min(at for at, one in zip(places, returns, strict=True) if one.after == after) - 0.55
        axes.axvline(x, color="C3", linestyle="--", linewidth=1)
        axes.text(x + 0.1, 0.93, text, color="C3", fontsize=9, transform=axes.get_xaxis_transform())
    axes.set_ylim(0, 1.35 * max(one.answer.prompt_tokens for one in returns))
    axes.set(title="Each conversation's next turn after a failure", ylabel="prompt tokens")
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)


def _load(axes: Any, overload: surge.Surge) -> None:
    times = [sample.at_seconds for sample in overload.samples]
    axes.plot(
        times,
        [it.offered for it in overload.samples],
        ":",
        color="black",
        label="newcomers offered",
    )
    axes.plot(times, [it.load for it in overload.samples], label="load that the daemon sees")
    axes.axhline(1, color=_GREY, linewidth=1, zorder=0)
    for turns, y, style, label in (
        (surge.TURNS, -0.25, "C2|", "began, and finished"),
        (0, -0.65, "C3|", "held at the gate"),
    ):
        at = [visit.at_seconds for visit in overload.visits if len(visit.output_tokens) == turns]
        axes.plot(at, [y] * len(at), style, label=f"{len(at)} {label}")
    axes.set_yticks([tick for tick in axes.get_yticks() if tick >= 0])
    axes.set(title="Overload of the node that is left", ylabel="times its capacity")
    axes.legend(frameon=False, fontsize=8, loc="upper left")


def _steps(axes: Any, overload: surge.Surge) -> None:
    times = [sample.at_seconds for sample in overload.samples]
    for at, step in enumerate(surge.LADDER):
        is_on = [step in sample.steps for sample in overload.samples]
        color = "C3" if step == "close_gate" else "C1"
        axes.fill_between(times, at - 0.4, at + 0.4, where=is_on, color=color, linewidth=0)
    axes.set_yticks(range(len(surge.LADDER)), surge.LADDER, fontsize=8)
    axes.set_xlabel("seconds")
