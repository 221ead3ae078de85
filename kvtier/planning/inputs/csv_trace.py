"""Reads a table of requests: times, lengths and perhaps sessions, as people save it."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from kvtier.planning.inputs.cells import CellError, Column, read_counts
from kvtier.planning.inputs.text import MAX_LINE_CHARACTERS, TraceError
from kvtier.planning.inputs.times import read_times

_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
_TOKENS = "(tokens?|length|len|tokencount)"
_HEADERS = {
    "time": "(request|arrival|start|created)?(timestamp|datetime|time|date)|ts|(creat|arriv)edat",
    "input": f"(num)?(context|input|prompt|request|prefill){_TOKENS}|input",
    "output": f"(num)?(generated|output|completion|response|decode){_TOKENS}|output",
    "session": "(session|conversation|chat|thread)(id)?",
}
_UNITS = {"s": "s|secs?|seconds", "ms": "ms|millis|milliseconds", "us": "us|μs", "ns": "ns"}
_UNKNOWN = {"-", "\\n", "#n/a", "n/a", "na", "nan", "nil", "none", "null", "undefined"}
_NAMED = {"time": "timestamp", "input": "input_tokens", "output": "output_tokens"}


class RequestTable(NamedTuple):
    """In the file's order."""

    seconds: list[float]
    input_tokens: list[int]
    output_tokens: list[int | None] | None
    sessions: list[str] | None


def parse_csv(
    path: Path,
    lines: Iterable[tuple[int, str]],
    time_unit: str | None = None,
    date_order: str | None = None,
) -> RequestTable:
    try:
        columns, unit = _columns(iter(lines))
        if not columns["time"].cells:
            raise ValueError("it has a header, but no requests")
        return RequestTable(
            read_times(columns["time"], time_unit or unit, date_order),
            read_counts(columns["input"]),
            _outputs(columns["output"]) if "output" in columns else None,
            _known(columns["session"].cells) if "session" in columns else None,
        )
    except CellError as error:
        raise TraceError(f"{path}, line {error.line}: {error}") from None
    except TraceError:
        raise
    except ValueError as error:
        raise TraceError(f"{path}: {error}") from None


def _known(cells: list[str]) -> list[str]:
    """Or all requests with no session would be one long conversation."""
    return ["" if cell.lower() in _UNKNOWN else cell for cell in cells]


def _outputs(column: Column) -> list[int | None]:
    """A request that failed, or was streamed, often has none."""
    cells = _known(column.cells)
    lines = [line for line, cell in zip(column.lines, cells, strict=True) if cell]
    counts = iter(read_counts(Column(column.name, list(filter(None, cells)), lines)))
    return [next(counts) if cell else None for cell in cells]


def _columns(lines: Iterator[tuple[int, str]]) -> tuple[dict[str, Column], str | None]:
    """And the unit of numeric times, if the header tells it."""
    first, delimiter, header = _header(lines)
    places = _places(header)
    for role, found in places.items():
        if len(found) > 1 and not _is_date_and_time([header[at] for at in found]):
            names = " and ".join(repr(header[at]) for at in found)
            raise CellError(first, f"{names} could each be the {role}; rename all but one")
    numbers: list[int] = []
    columns = {role: Column(header[found[0]], [], numbers) for role, found in places.items()}
    places["time"].sort(key=lambda at: _key(header[at]))
    needed = max(at for role, found in places.items() for at in found if role != "session") + 1
    for line, row in _rows(lines, first, delimiter):
        is_remark = len(row) < needed and "".join(row).startswith(("#", "```"))
        if not any(row) or is_remark or row == header:
            continue
        if len(row) < needed or any(row[len(header) :]):
            raise CellError(
                line,
                f"it has {len(row)} cells, and the header {len(header)}; remove what is not a "
                f"request, and quote any cell with {delimiter!r} in it",
            )
        row += [""] * (len(header) - len(row))
        numbers.append(line)
        for role, found in places.items():
            columns[role].cells.append(" ".join(row[at] for at in found))
    # BurstGPT's traces count seconds, and their header does not say so.
    is_burstgpt = {"requesttokens", "logtype"} <= set(map(_key, header))
    return columns, "s" if is_burstgpt else _split_unit(columns["time"].name)[1]


def _rows(
    lines: Iterator[tuple[int, str]], before: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    # A column of prompts may be far longer than the default limit.
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    # The last line shows whether a quote is left open, which would swallow every row after it.
    texts = chain((text for _, text in lines), ["\n", "\x1a"])
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    line = before + 1
    try:
        for row in reader:
            if row and row[-1].endswith("\n\x1a"):
                raise CellError(line, "a quote is opened and never closed")
            if row != ["\x1a"]:
                yield line, [_clean(cell) for cell in row]
            line = before + reader.line_num + 1
    except csv.Error:
        raise CellError(
            line, f"a quote is not closed within {MAX_LINE_CHARACTERS} characters"
        ) from None


def _header(lines: Iterator[tuple[int, str]]) -> tuple[int, str, list[str]]:
    """The first line that names a time and an input length. What is above it is a title."""
    closest: tuple[int, list[str]] = 0, []
    for line, text in lines:
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True))
            header = [_clean(cell) for cell in cells]
            roles = _places(header)
            if "time" in roles and "input" in roles:
                return line, delimiter, header
            if (len(roles), len(header)) > (closest[0], len(closest[1])):
                closest = len(roles), header
        if line > _TITLE_LINES:
            break
    if not any(closest[1]):
        raise ValueError("it is empty")
    missing = [name for role, name in _NAMED.items() if role not in _places(closest[1])]
    raise ValueError(
        f"no header names {' or '.join(missing[:2])}; the closest is "
        f"{', '.join(closest[1])!r:.200}. Name the columns {', '.join(_NAMED.values())} and, "
        "if there is one, session_id"
    )


def _places(header: list[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for at, name in enumerate(header):
        for role, pattern in _HEADERS.items():
            if re.fullmatch(pattern, _split_unit(name)[0] if role == "time" else _key(name)):
                places.setdefault(role, []).append(at)
    for role, found in places.items():
        # Next to `input_tokens`, a column `input` is the text.
        places[role] = [at for at in found if _key(header[at]) not in ("input", "output")] or found
    return places


def _split_unit(name: str) -> tuple[str, str | None]:
    key = _key(name).removesuffix("utc")
    for unit, pattern in _UNITS.items():
        if match := re.fullmatch(f"({_HEADERS['time']})(in)?({pattern})", key):
            return match[1], unit
    return key, None


def _is_date_and_time(names: list[str]) -> bool:
    return sorted(_split_unit(name)[0] for name in names) == ["date", "time"]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _clean(cell: str) -> str:
    """Without the marks by which a spreadsheet keeps a cell as text."""
    cell = (cell if cell.isascii() else unicodedata.normalize("NFKC", cell)).strip().strip("\u200b")
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell.strip("'")
