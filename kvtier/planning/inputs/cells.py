"""Numbers in a column, in any locale. The whole column decides what a mark means."""

import math
import re
from typing import Any, NamedTuple

from babel.numbers import parse_decimal

from kvtier.planning.inputs.text import RowError

_MAX_TOKENS = 10**9
_LOCALES = ("en", "en_IN", "de")
"""Between them they write 100,000.5, 1,00,000.5 and 100.000,5."""
_SPACES = re.compile("(?<=\\d)[ '_\u2019](?=\\d{3}(?!\\d))")
_NUMBER = re.compile(r"[+-]?(\d[\d.,]{0,40}|[.,]\d{1,40})(e[+-]?\d{1,3})?", re.ASCII | re.I)


class Column(NamedTuple):
    name: str
    cells: list[Any]
    """Text, or what a JSON or Parquet file has typed."""
    numbers: list[int]
    """Of the cells' rows."""

    def error(self, cell: Any, problem: str) -> RowError:
        """At the first row that has this cell."""
        number = self.numbers[self.cells.index(cell)]
        return RowError(number, f"{self.name} is {cell!r:.80}, {problem}")


def is_number(cell: Any) -> bool:
    return bool(_NUMBER.fullmatch(_SPACES.sub("", str(cell)))) and str(cell).count(".") != 2


def read_counts(column: Column) -> list[int]:
    numbers = read_numbers(column, are_whole=True)
    for cell, number in zip(column.cells, numbers, strict=True):
        if not (0 <= number <= _MAX_TOKENS and number.is_integer()):
            raise column.error(cell, "which is not a number of tokens")
    return list(map(int, numbers))


def read_numbers(column: Column, are_whole: bool = False) -> list[float]:
    texts = {}
    for cell in column.cells:
        if not _NUMBER.fullmatch(text := _SPACES.sub("", str(cell))):
            raise column.error(cell, "and must be a number; mend or remove the row")
        if isinstance(cell, str):
            texts[cell] = text
    marked = _read_marked(column, texts, are_whole)
    numbers = [
        marked[cell] if cell in marked else float(texts.get(cell, cell)) for cell in column.cells
    ]
    for cell, number in zip(column.cells, numbers, strict=True):
        if not math.isfinite(number):
            raise column.error(cell, "which is not a number that a trace can have")
    return numbers


def _read_marked(column: Column, texts: dict[str, str], are_whole: bool) -> dict[str, float]:
    """The cells with a point or a comma, in the one locale that fits them all."""
    marked = {cell: text for cell, text in texts.items() if "." in text or "," in text}
    readings, furthest = [], dict[str, float]()
    for locale in _LOCALES:
        reading = {}
        try:
            for cell, text in marked.items():
                reading[cell] = float(parse_decimal(text, locale, strict=True))
        except (ArithmeticError, ValueError):
            furthest = max(furthest, reading, key=len)
        else:
            readings += [reading] * (reading not in readings)
    if not readings:
        odd = list(marked)[len(furthest)]
        raise column.error(odd, "which is not a number as the rest of its column writes them")
    if len(readings) == 1:
        return readings[0]
    # Only the likes of 1.234 are left. A count has no fraction, and 1.000 beside 374 is 1000.
    if are_whole and not all(text.endswith("000") for text in texts.values()):
        return max(readings, key=lambda reading: sum(reading.values()))
    if not are_whole and all("." in text for text in texts.values()):
        return readings[0]
    raise column.error(
        next(iter(marked)),
        "where the mark could be a decimal point or separate thousands; "
        "save the column without thousands separators and with fewer or more than 3 decimals",
    )
