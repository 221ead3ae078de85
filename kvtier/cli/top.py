"""`kvtier-admin top`: the live view of a daemon."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.columns import Columns
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvtier.cli.calls import QUICK_SECONDS, call, show_as
from kvtier.cli.flags import time_flag
from kvtier.cli.output import Json
from kvtier.core.errors import Overloaded, Unavailable
from kvtier.core.text import printable
from kvtier.server.monitoring.panels import Bar, Panel, board
from kvtier.wire.v1.watch_pb2 import GetOverviewRequest, Overview

app = typer.Typer()

_BAR_CELLS = 10
_NAME_CELLS = (18, 66)
_BETWEEN_COLUMNS = 2
_BETWEEN_PANELS = 4
# Once the view is up, a daemon that hangs must not keep a key waiting for long.
_REFRESH_SECONDS = 2.0


@app.command()
def top(
    context: typer.Context,
    interval: Annotated[float, time_flag(None, "Between refreshes.", 0.1, 3600)] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one view, as into a pipe.")] = False,
    as_json: Json = False,
) -> None:
    """Watch hits, tiers, latency and admission live. Press q to leave."""
    overview = call(context, GetOverviewRequest(), Overview, QUICK_SECONDS)
    console = Console(width=None if sys.stdout.isatty() else 160)
    if once or as_json or context.obj.as_json or not console.is_interactive:
        show_as(context, as_json, overview, lambda _: console.print(_view(console, overview)))
        return
    problem = ""
    with (
        contextlib.suppress(KeyboardInterrupt),
        _unbuffered_keys(),
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        while True:
            live.update(_view(console, overview, problem, "  q quits"), refresh=True)
            if _is_quit_within(interval):
                return
            try:
                overview = call(context, GetOverviewRequest(), Overview, _REFRESH_SECONDS)
                problem = ""
            except (Unavailable, Overloaded) as error:
                problem = (
                    problem
                    or f"No answer since {time.strftime('%X')}: {error}"[: 2 * console.width]
                )


@contextlib.contextmanager
def _unbuffered_keys() -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _is_quit_within(seconds: float) -> bool:
    """Any other key ends the wait too, and so refreshes the view."""
    if not select.select([sys.stdin] if sys.stdin.isatty() else [], [], [], seconds)[0]:
        return False
    keys = os.read(sys.stdin.fileno(), 64)
    return not keys or b"q" in keys.lower()


def _view(console: Console, overview: Overview, problem: str = "", hint: str = "") -> Group:
    shown = board(overview)
    lines: list[RenderableType] = [Text.assemble(("kvtier ", "bold"), shown.summary, (hint, "dim"))]
    problems = [printable(problem)] * bool(problem) + shown.problems
    lines += [_text(console, problem, "bold red") for problem in problems]
    figures = (Text.assemble(f"{name} ", (value, "bold")) for name, value in shown.figures.items())
    lines.append(Columns(figures, padding=(0, 2)))
    # Panels stand side by side as far as they fit.
    rows: list[list[Table]] = []
    free = 0
    for table, width in (_table(console, panel) for panel in shown.panels if panel.rows):
        if width > free:
            rows.append([])
            free = console.width
        rows[-1].append(table)
        free -= width + _BETWEEN_PANELS
    for tables in rows:
        grid = Table.grid(padding=(0, _BETWEEN_PANELS))
        grid.add_row(*tables)
        lines += [Text(), grid]
    return Group(*lines)


def _table(console: Console, panel: Panel) -> tuple[Table, int]:
    """Also gives its width. In a narrow terminal the names are cut, and then the last columns."""
    columns = [
        [_cell(console, value) for value in column] for column in zip(*panel.rows, strict=True)
    ]
    widths = [
        max(len(name), *(cell.cell_len for cell in column)) + _BETWEEN_COLUMNS
        for name, column in zip(panel.columns, columns, strict=True)
    ]
    line_cells = console.width + _BETWEEN_COLUMNS
    widths[0] = min(widths[0], _NAME_CELLS[1], max(_NAME_CELLS[0], line_cells - sum(widths[1:])))
    while len(widths) > 1 and sum(widths) > line_cells:
        widths.pop()
    table = Table(box=None, pad_edge=False, header_style="bold cyan")
    for name, align, width in zip(panel.columns, panel.aligns, widths, strict=False):
        table.add_column(
            name,
            justify="right" if align == ">" else "left",
            width=width - _BETWEEN_COLUMNS,
            no_wrap=True,
            overflow="crop" if console.options.ascii_only else "ellipsis",
        )
    for row in zip(*columns[: len(widths)], strict=True):
        table.add_row(*row)
    return table, sum(widths) - _BETWEEN_COLUMNS


def _cell(console: Console, value: str | Bar) -> Text:
    if isinstance(value, str):
        return _text(console, value)
    full, empty = "#." if console.options.ascii_only else "█░"
    cells = round(value.fill * _BAR_CELLS)
    rest = empty * (_BAR_CELLS - cells)
    return Text.assemble((full * cells, "blue"), (rest, "dim"), value.text.rjust(5))


def _text(console: Console, text: str, style: str = "") -> Text:
    """Never a plain string, in which rich would read markup and emoji codes."""
    return Text(text.encode(console.encoding, "backslashreplace").decode(console.encoding), style)
