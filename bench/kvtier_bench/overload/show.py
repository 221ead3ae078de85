"""The overload benchmark's table and plot."""

import math
from pathlib import Path
from typing import Any

from kvtier_bench.overload.figures import Record
from kvtier_bench.report import Table


def table(found: dict[str, Any]) -> Table:
    targets, phases, estimates = found["targets"], found["phases"], found["estimates"]
    wait, peak, error, ladder = targets.values()
    rows = [
        (
            "p99 wait of existing paid sessions, in service times",
            f"at most {wait['most']:.2f}",
            f"{wait['measured']:.2f} ({phases['before']['existing_paid_p99_wait']:.2f} at 0.7x)",
        ),
        ("peak admitted bytes, of capacity", "at most 100%", f"{peak['measured']:.2%}"),
        (
            "median error of wait estimates",
            f"at most {error['most']:.0%}",
            f"{error['measured']:.0%} of {estimates['count']} waits",
        ),
        (
            "the ladder",
            "up once, down once",
            f"{' '.join(map(str, ladder['steps']))}; {ladder['ups']} on, {ladder['downs']} off",
        ),
    ]
    results = ("pass" if target["met"] else "miss" for target in targets.values())
    note = (
        "In the overload, of {requests} requests: refused {refused_new} newcomers, "
        "{refused_existing_free} existing free and {refused_existing_paid} existing paid; "
        "routed {routed}; {yields} gave way."
    ).format(**phases["overload"])
    if oracle := estimates["oracle"]:
        note += (
            f"\nOf the estimates, {estimates['share_within_target']:.0%} were within the target. "
            "An oracle that knows all but the running replies' lengths gets "
            f"{oracle['share_within_target']:.0%}, with a median error of "
            f"{oracle['median_error']:.0%}."
        )
    return Table(
        ("what", "target", "measured", "result"),
        [(*row, result) for row, result in zip(rows, results, strict=True)],
        note,
    )


def plot(record: Record, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 7), layout="constrained")
    top, middle, bottom = (figure.add_subplot(3, 1, row) for row in (1, 2, 3))
    times, loads, steps, shares, waiting = zip(*record.readings, strict=True)
    top.plot(times, loads, label="load")
    top.plot(times, shares, label="KV held, of capacity", linewidth=0.8)
    top.step(times, steps, label="ladder step", where="post")
    middle.plot(times, waiting, label="waiting")
    for label, is_protected in (("others", False), ("existing paid sessions", True)):
        chosen = [
            it
            for it in record.requests
            if (it.is_paid and it.is_returning) == is_protected and it.wait < math.inf
        ]
        bottom.scatter([it.at for it in chosen], [it.wait for it in chosen], 4, label=label)
    bottom.set(xlabel="time, in service times", ylabel="wait, in service times")
    for axes in (top, middle, bottom):
        axes.set_xlim(0, times[-1])
        axes.grid(alpha=0.3)
        axes.legend(loc="upper right")
    figure.savefig(file, dpi=110)
