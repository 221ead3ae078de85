"""Flags that take a number, a size or a time. A malformed value is a usage error."""

import math
from collections.abc import Callable
from typing import Any

import typer

from kvtier.core.units import parse_budget, parse_duration, parse_size


def flag(
    panel: str | None,
    text: str,
    metavar: str | None = None,
    parse: Callable[[str], Any] | None = None,
    low: float = 0,
    high: float = math.inf,
) -> Any:
    """`panel` is the part of --help that lists it."""

    def parser(value: Any) -> Any:
        try:
            parsed = parse(value) if parse and isinstance(value, str) else value
        except ValueError as error:
            is_plain = parse in (int, float)
            kind = "a whole number" if parse is int else "a number"
            raise typer.BadParameter(
                f"{value!r} is not {kind}" if is_plain else str(error)
            ) from None
        if isinstance(parsed, int | float) and not low <= parsed <= high:
            raise typer.BadParameter(f"{value} is not from {low:,.10g} to {high:,.10g}")
        return parsed

    return typer.Option(
        help=text, metavar=metavar, parser=parser if parse else None, rich_help_panel=panel
    )


def count_flag(panel: str | None, text: str, high: int = 10**9, low: int = 1) -> Any:
    return flag(panel, text, "N", int, low, high)


def number_flag(panel: str | None, text: str, low: float = 1e-6) -> Any:
    return flag(panel, text, "X", float, low, 1e9)


def size_flag(panel: str | None, text: str, low: int = 0) -> Any:
    return flag(panel, text, "SIZE", parse_size, low, 1e18)


def budget_flag(panel: str | None, text: str) -> Any:
    return flag(panel, text, "SIZE", parse_budget)


def time_flag(panel: str | None, text: str, low: float = 1e-4, high: float = 1e8) -> Any:
    return flag(panel, text, "TIME", parse_duration, low, high)


def given(**values: Any) -> dict[str, Any]:
    """Without the flags that were left out."""
    return {name: value for name, value in values.items() if value is not None}


def choice_flag(panel: str, text: str, *choices: str) -> Any:
    def parse(value: str) -> str:
        if value.lower() not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
        return value.lower()

    return flag(panel, f"{text}: {', '.join(choices)}.", "NAME", parse)
