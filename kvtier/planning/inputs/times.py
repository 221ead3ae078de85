"""A column of times, as seconds. Only the differences matter, so no zone or epoch is needed."""

import re
import warnings
from datetime import UTC, datetime, timedelta

from dateutil import parser  # type: ignore[import-untyped, unused-ignore]

from kvtier.planning.inputs.cells import Column, is_number, read_numbers

UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "d": 86400.0}
DATE_ORDERS = ("dmy", "mdy", "ymd")

_UNIX_SECONDS = (9e8, 4e9)
"""From 1998 to 2096."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DATE = re.compile(r"(\d{1,2})[./-] ?(\d{1,2})[./-] ?(\d{4}|\d{2})(?![\d:])[.,]?(.*)")
_CLOCK = re.compile(r"\d{1,2}:\d\d:\d\d([.,]\d+)?( ?[ap]m)?", re.IGNORECASE)
_MINUTES_ONLY = re.compile(r"\d{1,2}:\d\d([.,]\d+)?")
_ZONES = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONES |= {"BST": 1, "CET": 1, "CEST": 2}
# dateutil would take minutes over a cell of megabytes.
_MAX_CHARACTERS = 200
_NOT_A_TIME = "which is not a time; write it like 2024-01-31 18:15:46, or remove the row"


def read_times(column: Column, unit: str | None, date_order: str | None) -> list[float]:
    if is_number(column.cells[0]) and not re.fullmatch(r"(19|20)\d{12}", column.cells[0]):
        numbers = read_numbers(column)
        scale = UNITS[unit or _unit(column, numbers)]
        return [number * scale for number in numbers]
    cells = list(dict.fromkeys(column.cells))
    dates = _dates(column, cells, date_order)
    seconds = {cell: _seconds(column, cell, dates.get(cell, cell)) for cell in cells}
    if all(map(_CLOCK.fullmatch, cells)):
        if max(seconds.values()) - min(seconds.values()) > 12 * 3600:
            raise column.error(cells[0], "and the times may cross midnight; add their dates")
    elif bare := next(filter(_CLOCK.fullmatch, cells), None):
        raise column.error(bare, "with no date, though other rows have one")
    return [seconds[cell] for cell in column.cells]


def unix_unit(numbers: list[float]) -> str | None:
    """The unit in which all of them are Unix times, if there is one."""
    low, high = min(numbers), max(numbers)
    for unit in ("s", "ms", "us", "ns"):
        if _UNIX_SECONDS[0] < low * UNITS[unit] <= high * UNITS[unit] < _UNIX_SECONDS[1]:
            return unit
    return None


def _unit(column: Column, numbers: list[float]) -> str:
    if unit := unix_unit(numbers):
        return unit
    raise column.error(
        column.cells[-1],
        "which is no Unix time, and the header names no unit; "
        "pass --time-unit s, ms, us or ns, or d for a spreadsheet's days",
    )


def _dates(column: Column, cells: list[str], order: str | None) -> dict[str, str]:
    """The cells that start with a date such as 01/02/2024, rewritten with the year first."""
    found = {cell: match for cell in cells if (match := _DATE.fullmatch(cell))}
    days = {match.groups()[:3]: cell for cell, match in reversed(found.items())}
    readings: list[dict[tuple[str, ...], datetime]] = []
    unread = ""
    for candidate in [order] if order else DATE_ORDERS:
        reading = {fields: _day(fields, candidate) for fields in days}
        if known := {fields: day for fields, day in reading.items() if day}:
            if len(known) == len(days):
                readings.append(known)
            else:
                unread = next(days[fields] for fields in days if fields not in known)
    if not found:
        return {}
    if not readings:
        how = f"as {order}" if order else "in the order of the other rows"
        raise column.error(unread or next(iter(found)), f"which is no date {how}")
    # Readings that only shift every row alike give the same plan, unless other rows stay put.
    is_mixed = len(found) < len(cells)
    spans = {
        tuple(day if is_mixed else day - min(reading.values()) for day in reading.values())
        for reading in readings
    }
    if len(spans) > 1:
        raise column.error(
            next(iter(found)),
            "which could have its day or its month first; pass --date-order dmy, mdy or ymd",
        )
    return {
        cell: f"{readings[0][match.groups()[:3]]:%Y-%m-%d}{match[4]}"
        for cell, match in found.items()
    }


def _day(fields: tuple[str, ...], order: str) -> datetime | None:
    parts = dict(zip(order, map(int, fields), strict=True))
    try:
        return datetime(parts["y"] + (2000 if parts["y"] < 100 else 0), parts["m"], parts["d"])
    except ValueError:
        return None


def _seconds(column: Column, cell: str, text: str) -> float:
    if len(text) > _MAX_CHARACTERS:
        raise column.error(cell, _NOT_A_TIME)
    if _MINUTES_ONLY.fullmatch(text):
        raise column.error(
            cell,
            "which could be hours and minutes, or minutes and seconds; a spreadsheet does that "
            "unless the column's format is yyyy-mm-dd hh:mm:ss.000",
        )
    text = re.sub(r"(?<=[T ])(\d\d?)\.(\d\d)\.(\d\d)\b", r"\1:\2:\3", text)
    text = re.sub(r"^(\d{8})(\d{6})$", r"\1T\2", text)
    if not re.search(r"\d:\d|\dT\d{4}", text):
        raise column.error(cell, "and needs a date and a time of day, like 2024-01-31 18:15:46")
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _parse(column, cell, text)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) / timedelta(seconds=1)


def _parse(column: Column, cell: str, text: str) -> datetime:
    zones = {name: hours * 3600 for name, hours in _ZONES.items()}
    # dateutil would take GMT+1 for an hour west, as POSIX does. Browsers and people mean east.
    text = re.sub(r"(GMT|UTC)(?=[+-]\d)| \(.*\)$", "", text)
    try:
        with warnings.catch_warnings():
            # A zone that is unknown shifts every row alike.
            warnings.simplefilter("ignore")
            moment: datetime = parser.parse(text, default=datetime(2000, 1, 1), tzinfos=zones)
        moment.utcoffset()
    except (ArithmeticError, ValueError):
        raise column.error(cell, _NOT_A_TIME) from None
    return moment
