"""A column of times, as seconds. Only the differences matter, so no zone or epoch is needed.

A time is a date with a time of day, a Unix time in any unit, or a number whose unit is given.
"""

import re
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from dateutil import parser  # type: ignore[import-untyped, unused-ignore]

from kvtier.planning.inputs.cells import Column, is_number, read_numbers

UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "d": 86400.0}
DATE_ORDERS = ("dmy", "mdy", "ymd")

_UNIX_SECONDS = (9e8, 4e9)
"""From 1998 to 2096."""
_COMPACT = re.compile(r"(19|20)\d{12}")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?")
_DATE = re.compile(r"\d{1,2}[./-] ?\d{1,2}[./-] ?(\d{4}|\d{2})(?![\d:])")
_CLOCK = re.compile(r"\d{1,2}:\d\d:\d\d([.,]\d+)?( ?[ap]m)?", re.IGNORECASE)
_COMMON_LOG = re.compile(r"^(\d\d?/[A-Za-z]{3}/\d{4}):")
"""As Apache, nginx and HAProxy write it: 10/Oct/2026:13:55:36 +0000."""
_MINUTES_ONLY = re.compile(r"\d{1,2}:\d\d([.,]\d+)?")
_ZONES = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONES |= {"BST": 1, "CET": 1, "CEST": 2}
# dateutil would take minutes over a cell of megabytes.
_MAX_CHARACTERS = 200
_NOT_A_TIME = "which is not a time; write it like 2024-01-31 18:15:46, or remove the row"


class Times(NamedTuple):
    seconds: list[float]
    assumed_unit: str | None = None
    """Where only the habit of the file's format tells it."""


def read_times(
    column: Column, unit: str | None, date_order: str | None, usual_unit: str | None = None
) -> Times:
    """`usual_unit` is what the file's format means by numbers that are no Unix times."""
    if is_number(column.cells[0]) and not _COMPACT.fullmatch(str(column.cells[0])):
        numbers = read_numbers(column)
        known = unit or _unix_unit(numbers)
        unit = known or _usual_unit(column, numbers, usual_unit)
        per_second = 1 / UNITS[unit]
        return Times([number / per_second for number in numbers], None if known else unit)
    column = column._replace(cells=[str(cell).strip("[]") for cell in column.cells])
    cells = list(dict.fromkeys(column.cells))
    order = _date_order(column, cells, date_order)
    seconds = {cell: _seconds(column, cell, order) for cell in cells}
    if all(map(_CLOCK.fullmatch, cells)):
        if max(seconds.values()) - min(seconds.values()) > 12 * 3600:
            raise column.error(cells[0], "and the times may cross midnight; add their dates")
    elif bare := next(filter(_CLOCK.fullmatch, cells), None):
        raise column.error(bare, "with no date, though other rows have one")
    return Times([seconds[cell] for cell in column.cells])


def _unix_unit(numbers: list[float]) -> str | None:
    low, high = min(numbers), max(numbers)
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_SECONDS[0] < low * UNITS[unit] <= high * UNITS[unit] < _UNIX_SECONDS[1]:
            return unit
    return None


def _usual_unit(column: Column, numbers: list[float], usual_unit: str | None) -> str:
    fractions = [cell for cell, number in zip(column.cells, numbers, strict=True) if number % 1]
    # Milliseconds with fractions are most likely seconds, from another format with `hash_ids`.
    if usual_unit and not (fractions and usual_unit == "ms"):
        return usual_unit
    raise column.error(
        (fractions or column.cells[-1:])[0],
        "which is no Unix time, and its name gives no unit; "
        "pass --time-unit s, ms, us or ns, or d for a spreadsheet's days",
    )


def _date_order(column: Column, cells: list[str], given: str | None) -> str:
    """Of dates such as 01/02/2024. Orders that only shift every row alike give the same plan."""
    found = {cell: match[0] for cell in cells if (match := _DATE.match(cell))}
    dates = {date: cell for cell, date in reversed(found.items())}
    readings = {
        order: [_day(date, order) for date in dates]
        for order in ([given] if given else DATE_ORDERS)
    }
    spans = {
        order: [day - (min(days) if len(found) == len(cells) else 0) for day in days]
        for order, days in readings.items()
        if all(days)
    }
    if not spans:
        closest = min(readings.values(), key=lambda days: days.count(0))
        how = f"as {given}" if given else "in the order of the other rows"
        raise column.error(list(dates.values())[closest.index(0)], f"which is no date {how}")
    if len(set(map(tuple, spans.values()))) > 1:
        raise column.error(
            next(iter(found)),
            "which could have its day or its month first; pass --date-order dmy, mdy or ymd",
        )
    return next(iter(spans))


def _day(date: str, order: str) -> int:
    """Or 0 if it is no date in that order. dateutil would then take another without a word."""
    try:
        day = _parse(date, order)
    except ValueError:
        return 0
    written = dict(zip(order, map(int, re.findall(r"\d+", date)), strict=True))
    return day.toordinal() if (written["d"], written["m"]) == (day.day, day.month) else 0


def _seconds(column: Column, cell: str, order: str) -> float:
    if len(cell) > _MAX_CHARACTERS:
        raise column.error(cell, _NOT_A_TIME)
    if _MINUTES_ONLY.fullmatch(cell):
        raise column.error(
            cell,
            "which could be hours and minutes, or minutes and seconds; a spreadsheet does that "
            "unless the column's format is yyyy-mm-dd hh:mm:ss.000",
        )
    # dateutil takes 18.15.46 for a date, and GMT+1 for an hour west, as POSIX does.
    text = re.sub(r"(?<=[T ])(\d\d?)\.(\d\d)\.(\d\d)\b", r"\1:\2:\3", _COMMON_LOG.sub(r"\1 ", cell))
    text = re.sub(r"(GMT|UTC)(?=[+-]\d)| \(.*\)$|(?<=[+-]\d{4}) [A-Z]+$", "", text)
    if not re.search(r"\d:\d|\dT\d{4}|^\d{14}$", text):
        raise column.error(cell, "and needs a date and a time of day, like 2024-01-31 18:15:46")
    try:
        if _ISO.fullmatch(text):  # Most logs have these, and dateutil takes 100 times as long.
            moment = datetime.fromisoformat(text)
        else:
            moment = _parse(text, order if _DATE.match(text) else "mdy")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ArithmeticError, ValueError):
        raise column.error(cell, _NOT_A_TIME) from None


def _parse(text: str, order: str) -> datetime:
    read = partial(parser.parse, default=datetime(2000, 1, 1), tzinfos=_offset_seconds)
    moment: datetime = read(text, dayfirst=order == "dmy", yearfirst=order == "ymd")
    return moment


def _offset_seconds(zone: str | None, offset: int | None) -> int:
    """A zone that is unknown shifts every row alike."""
    return _ZONES.get(zone or "", 0) * 3600 if offset is None else offset
