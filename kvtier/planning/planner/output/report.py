"""A plan as one HTML file, with no script and no outside asset."""

import base64
import html
import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path

from kvtier.core.errors import InvalidArgument
from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.output.summary import Section, basis, headline, sections
from kvtier.planning.planner.results import CapacityPlan
from kvtier.planning.planner.search import Found

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 1040px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 0 }
h2 { font-size: 1.1rem; margin: 1.6rem 0 .2rem }
p { margin: .3rem 0 .6rem }
.headline, .warning { padding: .7rem 1rem; border-left: 4px solid #1f64b0; background: #edf3fb }
.headline { font-size: 1.15rem }
.warning { border-color: #d9720f; background: #fdf3e7 }
.aside, section p { color: #4b5563 }
.grid { display: grid; gap: 0 2.5rem;
        grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)) }
.wide { grid-column: 1 / -1 }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .5rem; text-align: right; border-bottom: 1px solid #dde2e9;
         overflow-wrap: normal }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
figure { margin: 1.6rem 0 0; break-inside: avoid }
figcaption { font-weight: 600 }
code { white-space: nowrap }
img { width: 100% }
"""


def check_report(path: Path) -> None:
    """Fail before the work, and not after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise InvalidArgument("--html needs `pip install '.[plan]'` in kvtier's checkout")
    # A slip such as `--html trace.csv` must not destroy that file.
    if path.suffix.lower() not in (".html", ".htm"):
        raise InvalidArgument(f"can't write the report to {path}: end its name in .html")
    if not path.parent.is_dir():
        raise InvalidArgument(f"can't write the report to {path}: there is no folder {path.parent}")


def write_report(path: Path, inputs: PlanInputs, plan: CapacityPlan, found: Found | None) -> None:
    from kvtier.planning.planner.output.plots import plots

    figures = (
        f"<figure>{_tag('figcaption', plot.caption)}<img alt='{html.escape(plot.caption)}' "
        f"src='data:image/svg+xml;base64,{base64.b64encode(plot.svg).decode()}'></figure>"
        for plot in plots(inputs, plan, found)
    )
    title = f"Capacity plan for {plan.model}"
    parts = [
        "<!doctype html><html lang='en'><head><meta charset='utf-8'>",
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        "<meta name='viewport' content='width=device-width, initial-scale=1'>",
        _tag("title", title),
        f"<link rel='icon' href='data:,'><style>{_STYLE}</style></head><body>",
        _tag("h1", title),
        _tag("p", f"From {plan.workload}. {basis(plan)}", "aside"),
        _tag("p", headline(plan), "headline"),
        *(_tag("p", warning, "warning") for warning in plan.warnings),
        _grid(map(_section, sections(plan))),
        _grid(figures),
        "<h2>Assumptions</h2><ul>",
        *(_tag("li", note) for note in plan.assumptions),
        "</ul></body></html>\n",
    ]
    try:
        path.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InvalidArgument(f"can't write {path}: {error.strerror or error}") from None


def _section(section: Section) -> str:
    rows = "".join(
        f"<tr>{''.join(_tag('td' if at else 'th', cell) for cell in row)}</tr>"
        for at, row in enumerate(section.rows)
    )
    opening = "<section class='wide'>" if len(section.rows[0]) > 4 else "<section>"
    text = _tag("h2", section.title) + _tag("p", section.lead)
    return f"{opening}{text}<table>{rows}</table></section>"


def _grid(parts: Iterable[str]) -> str:
    return f"<div class='grid'>{''.join(parts)}</div>"


def _tag(name: str, text: str, style: str = "") -> str:
    """All text enters the page here."""
    opening = f"{name} class='{style}'" if style else name
    escaped = html.escape(text)
    if name in ("p", "li"):
        escaped = re.sub(r"(?<![\w-])--[a-z][a-z0-9-]*", r"<code>\g<0></code>", escaped)
    return f"<{opening}>{escaped}</{name}>"
