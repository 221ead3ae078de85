"""docs/images/speed.svg, from the tables of docs/benchmarks.md that have a column "Speed"."""

import io
import re

import matplotlib
from matplotlib.figure import Figure

GOOD, BAD = "#2563a8", "#c2570c"
Row = tuple[str, float, bool]
"""A case, its ratio, and whether the page has that in bold."""


def speeds(page: str) -> dict[str, list[Row]]:
    tables = {}
    for title, body in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.MULTILINE):
        if table := re.search(r"^\| Case \| Speed \|.*\n.*\n((?:\|.*\n)+)", body, re.MULTILINE):
            cells = (line.strip("| ").split(" | ") for line in table[1].splitlines())
            tables[title] = [
                (case.replace("`", ""), float(speed.strip("*x")), speed.startswith("*"))
                for case, speed, *_ in cells
            ]
    return tables


def svg(page: str) -> str:
    """The same page always gives the same text, so that a stale picture can be told."""
    tables = speeds(page)
    counts = [len(rows) for rows in tables.values()]
    figure = Figure(figsize=(9, 1.3 + 0.28 * sum(counts)))
    figure.subplots_adjust(left=0.43, right=0.98, top=0.94, bottom=0.09, hspace=0.16)
    panels = figure.subplots(len(tables), sharex=True, height_ratios=counts, squeeze=False)
    for (axes,), (title, rows) in zip(panels, tables.items(), strict=True):
        cases, ratios, losses = zip(*rows, strict=True)
        colours = [BAD if is_loss else GOOD for is_loss in losses]
        bars = axes.barh(range(len(rows)), [it - 1 for it in ratios], 0.6, 1, color=colours)
        axes.bar_label(bars, [f"{it:.2f}x" for it in ratios], padding=3)
        axes.set_yticks(range(len(rows)), cases)
        axes.set_xscale("log")
        axes.set_xticks([0.1, 0.2, 0.5, 1, 2, 5], ["0.1x", "0.2x", "0.5x", "1x", "2x", "5x"])
        axes.set(xlim=(0.08, 8), ylim=(len(rows) - 0.5, -0.5))
        axes.minorticks_off()
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, loc="left", fontweight="bold")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    axes.set_xlabel("kvtier's speed on 2 CPU cores; orange is a loss or a missed target")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvtier"}):
        figure.savefig(
            text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None}
        )
    return text.getvalue()
