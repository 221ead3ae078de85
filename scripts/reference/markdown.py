"""Docstrings and tables as Markdown."""

import ast
import inspect
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

BAR = "\\|"


def prose(name: str, text: str | None) -> str:
    """A description, with what a renderer would take for HTML left as text."""
    if not text or not text.strip():
        sys.exit(f"{name} has no description; give it a docstring or a help text")
    parts = re.split(r"(`[^`]*`)", inspect.cleandoc(text))
    return "".join(part if part[:1] == "`" else part.replace("<", "&lt;") for part in parts)


def code(text: str | None) -> str:
    return f"`{text}`" if text else ""


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(' '.join(cell.split()).replace('|', BAR) for cell in cells)} |"

    return "\n".join([line(head), "|---" * len(head) + "|", *map(line, rows)])


def attribute_docstrings(path: Path, name: str) -> dict[str, str | None]:
    """Each annotated attribute of a class in this file, with the string that follows it."""
    nodes = ast.parse(path.read_text()).body
    (definition,) = (one for one in nodes if isinstance(one, ast.ClassDef) and one.name == name)
    found: dict[str, str | None] = {}
    for one, after in itertools.pairwise([*definition.body, None]):
        if isinstance(one, ast.AnnAssign) and isinstance(one.target, ast.Name):
            match after:
                case ast.Expr(ast.Constant(str() as text)):
                    found[one.target.id] = text
                case _:
                    found[one.target.id] = None
    return found
