"""The rows of a file of requests: CSV, JSON lines, a JSON array or Parquet."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from kvtier.core.text import json_object
from kvtier.planning.inputs.columns import HINTS, role_of
from kvtier.planning.inputs.text import (
    MAX_LINE_CHARACTERS,
    RowError,
    as_text,
    numbered,
    opened,
    without_marks,
)

MAX_DOCUMENT_CHARACTERS = 2**29
_DELIMITERS = "\t;|,"
_TITLE_LINES = 100
_MAX_HEADER_CHARACTERS = 100_000
_MAX_DEPTH = 4
_WRAPPERS = ("data", "requests", "rows", "logs", "items", "results")
_EMPTY = {"", "-", "\\n", "#n/a", "n/a", "na", "nan", "nil", "none", "null", "undefined"}
_REMARK = re.compile(r"\s*(#|//|```|\x1a|$)")
_ADVICE = "a trace has one JSON object on each line, or an array of them"

_Lines = Iterator[tuple[int, str]]


class Row(NamedTuple):
    number: int
    names: tuple[str, ...]
    cells: Sequence[Any]
    """None where one is empty."""


@contextmanager
def open_rows(path: Path) -> Iterator[tuple[str, Iterator[Row]]]:
    """Gives what the rows' numbers count, "line" or "row", and the rows. The contents tell the
    kind of file."""
    with opened(path) as data:
        head = data.peek(4)[:4]
        if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise ValueError("it is a workbook or an archive; export it as CSV")
        if head == b"PAR1":
            yield "row", _parquet(data)
        else:
            with as_text(data) as text:
                yield _text_rows(text)


def _text_rows(text: io.TextIOWrapper) -> tuple[str, Iterator[Row]]:
    first, number = "", 0
    while not first.strip():
        if not (line := text.readline(MAX_LINE_CHARACTERS + 1)):
            raise ValueError("it is empty, so it has no requests")
        first, number = without_marks(line), number + 1
    if re.match(r"\s*(\[\s*(\{|\]|$)|\{(.*\[)?\s*$)", first):
        return "row", _document(first + text.read(MAX_DOCUMENT_CHARACTERS + 1 - len(first)))
    if len(first) > MAX_LINE_CHARACTERS:
        raise RowError(
            number, f"it has more than {MAX_LINE_CHARACTERS} characters, which is the limit"
        )
    lines, ahead = tee(chain([(number, first)], numbered(text, number + 1)))
    start = next((line for _, line in islice(ahead, _TITLE_LINES) if not _REMARK.match(line)), "")
    return "line", _json_lines(lines) if start.lstrip().startswith("{") else _csv(lines)


def _json_lines(lines: _Lines) -> Iterator[Row]:
    for number, line in lines:
        try:
            records = [] if _REMARK.match(line) else _unwrapped(json_object(line, _ADVICE))
        except ValueError as error:
            raise RowError(number, str(error)) from None
        yield from (_record(number, record) for record in records)


def _document(text: str) -> Iterator[Row]:
    """An array, or objects that each take several lines, as jq prints them."""
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise ValueError(
            f"it has more than {MAX_DOCUMENT_CHARACTERS} characters, which is the limit for a "
            "JSON array; write one object on each line"
        )
    records, end, more = [], 0, re.compile(r"\S")
    try:
        while start := more.search(text, end):
            value, end = json.JSONDecoder().raw_decode(text, start.start())
            records += _unwrapped(value)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error}); {_ADVICE}") from None
    return (_record(number, record) for number, record in enumerate(records, start=1))


def _unwrapped(value: Any) -> list[Any]:
    """An API's export has its records under a name such as `data`."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    for name in _WRAPPERS:
        if isinstance(records := value.get(name), list) and (
            "time" not in map(role_of, value)
            or (not _has_input(value) and any(map(_has_input, records)))
        ):
            return records
    return [value]


def _has_input(record: Any) -> bool:
    fields = _fields(record, "", _MAX_DEPTH) if isinstance(record, dict) else ()
    return any(role_of(name) == "input" for name, _ in fields)


def _record(number: int, record: Any) -> Row:
    if not isinstance(record, dict):
        raise RowError(number, f"expected a JSON object, not {record!r:.40}")
    fields = dict(_fields(record, "", _MAX_DEPTH))
    return Row(number, tuple(fields), list(fields.values()))


def _fields(record: dict[str, Any], prefix: str, depth: int) -> Iterable[tuple[str, Any]]:
    """Those that have a meaning. A list of messages or a prompt's text has none."""
    for key, value in record.items():
        name = prefix + key
        if isinstance(value, dict):
            yield from _fields(value, f"{name}.", depth - 1) if depth else ()
            continue
        is_text = isinstance(value, str | list if key in ("input", "output") else list)
        if name in HINTS or role_of(name) == "blocks" or (role_of(name) and not is_text):
            yield name, _clean(value)


def _parquet(data: io.BufferedIOBase) -> Iterator[Row]:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError:
        raise ValueError("a Parquet file needs pyarrow, which the `plan` extra has") from None
    number = 0
    try:
        file = parquet.ParquetFile(data)
        # A column of prompts is most of a log's bytes, and is not read.
        paths = {re.sub(r"\.list\..*", "", column.path) for column in file.schema}
        for batch in file.iter_batches(columns=[p for p in paths if p in HINTS or role_of(p)]):
            table = pa.Table.from_batches([batch])
            for _ in range(_MAX_DEPTH):
                table = table.flatten()
            # Python's times have no nanoseconds.
            columns = [
                it.cast(pa.timestamp("us"), safe=False) if pa.types.is_timestamp(it.type) else it
                for it in table.columns
            ]
            for record in pa.table(columns, names=table.column_names).to_pylist():
                yield _record(number := number + 1, record)
    except pa.ArrowException as error:
        raise ValueError(f"the Parquet file can't be read: {error}") from None


def _csv(lines: _Lines) -> Iterator[Row]:
    before, delimiter, header = _header(lines)
    counts = [at for at, name in enumerate(header) if role_of(name) in ("time", "input", "output")]
    # A column of prompts may be far longer than the default limit.
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    # The last line shows whether a quote is left open, which would swallow every row after it.
    texts = chain((text for _, text in lines), ["\n", "\x1a"])
    reader, number = csv.reader(texts, delimiter=delimiter, skipinitialspace=True), before + 1
    try:
        for row in reader:
            if row and row[-1].endswith("\n\x1a"):
                raise RowError(number, "a quote is opened and never closed")
            cells, is_short = [_clean(cell) for cell in row], len(row) <= counts[-1]
            is_remark = is_short and _REMARK.match("".join(row))
            if any(cells) and not is_remark and tuple(cell or "" for cell in cells) != header:
                if is_short or any(cells[len(header) :]):
                    raise RowError(
                        number,
                        f"it has {len(row)} cells, and the header {len(header)}; remove what is "
                        f"not a request, and quote any cell with {delimiter!r} in it",
                    )
                yield Row(number, header, cells + [None] * (len(header) - len(cells)))
            number = before + reader.line_num + 1
    except csv.Error:
        raise RowError(
            number, f"a quote is not closed within {MAX_LINE_CHARACTERS} characters"
        ) from None


def _header(lines: _Lines) -> tuple[int, str, tuple[str, ...]]:
    """The first line that names a time and an input length. What is above it is a title."""
    seen = [tuple[str, ...]()]
    for number, line in islice(lines, _TITLE_LINES):
        line = line[:_MAX_HEADER_CHARACTERS].rstrip("\n")
        # csv.Sniffer is misled by a name that has another of them in it.
        for delimiter in _DELIMITERS:
            [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            seen.append(tuple(_clean(cell) or "" for cell in cells))
            if {"time", "input"} <= set(map(role_of, seen[-1])):
                return number, delimiter, seen[-1]
    closest = max(seen, key=lambda names: (len(set(map(role_of, names)) - {None}), len(names)))
    needed = {"time": "timestamp", "input": "input_tokens"}
    missing = [name for role, name in needed.items() if role not in map(role_of, closest)]
    raise ValueError(
        f"no header names {' or '.join(missing)}; the closest is {', '.join(closest)!r:.200}. "
        "Name the columns timestamp, input_tokens, output_tokens and, if there is one, session_id"
    )


def _clean(cell: Any) -> Any:
    """Without the marks by which a spreadsheet keeps a cell as text, or says that it is empty."""
    if not isinstance(cell, str):
        return cell if cell == cell else None  # A data frame's gap is NaN.
    cell = unicodedata.normalize("NFKC", cell).strip().strip("\u200b")
    cell = cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell.strip("'")
    return None if cell.lower() in _EMPTY else cell
