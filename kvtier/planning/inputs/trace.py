"""Reads a trace: JSON lines, one request each."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kvtier.core.text import json_object
from kvtier.planning.inputs.text import TraceError, numbered_lines
from kvtier.planning.inputs.times import UNITS, unix_unit

_MAX_NUMBER = 2**62


class TraceRequest(NamedTuple):
    at: float
    """In seconds."""
    input_tokens: int
    blocks: list[int]
    """An id for each block, which stands for the whole prefix up to it."""
    output_tokens: int | None = None
    stop: str | None = None
    expected_return_seconds: float | None = None
    priority: float = 1.0
    line: int = 0


def read_trace(
    path: Path, block_tokens: int | None = None, time_unit: str | None = None
) -> list[TraceRequest]:
    """The requests in time order, ties in file order, with blocks numbered from 0.

    Given `block_tokens`, each request's number of blocks is checked against its length.
    """
    return parse_trace(path, numbered_lines(path), block_tokens, time_unit)


def parse_trace(
    path: Path, lines: Iterable[tuple[int, str]], block_tokens: int | None, time_unit: str | None
) -> list[TraceRequest]:
    """As `read_trace`, for a file that is open already, since a pipe can be read only once."""
    requests = []
    numbers: dict[int | str, int] = {}
    parents: list[int] = []
    other_sizes: set[int] = set()
    for line, text in lines:
        if not (text := text.strip()):
            continue
        try:
            row = _row(text)
            # Alibaba's Bailian traces count seconds, and nothing else in them says so.
            time_unit = time_unit or ("s" if "parent_chat_id" in row else None)
            recorded = _count(row, "block_tokens")
            if block_tokens is not None and recorded is not None and recorded != block_tokens:
                other_sizes.add(recorded)
                continue
            request = _request(row, _blocks(row, numbers, parents), line)
            if block_tokens is not None:
                _check_length(request, block_tokens)
        except ValueError as error:
            raise TraceError(f"{path}, line {line}: {error}") from None
        requests.append(request)
    if other_sizes and not requests:
        sizes = " or ".join(map(str, sorted(other_sizes)))
        raise TraceError(f"{path} was recorded with other blocks; pass --block-tokens {sizes}")
    if not requests:
        raise TraceError(f"{path} has no requests; a trace has one JSON object on each line")
    per_second = 1 / UNITS[time_unit or _time_unit(path, requests)]
    timed = (request._replace(at=request.at / per_second) for request in requests)
    return sorted(timed, key=lambda request: request.at)


def _time_unit(path: Path, requests: list[TraceRequest]) -> str:
    """Of timestamps that are still as the file has them."""
    if unit := unix_unit([request.at for request in requests]):
        return unit
    if odd := next((request for request in requests if request.at % 1), None):
        raise TraceError(
            f"{path}, line {odd.line}: timestamp is {odd.at}, which could be seconds or "
            "milliseconds; pass --time-unit s or ms"
        )
    return "ms"


def distinct_blocks(requests: list[TraceRequest]) -> int:
    return len({block for request in requests for block in request.blocks})


def _row(text: str) -> dict[str, Any]:
    row = json_object(
        text, "a trace has one JSON object on each line, with timestamp, input_length and hash_ids"
    )
    for name in ("timestamp", "input_length", "hash_ids"):
        if row.get(name) is None:
            raise ValueError(f"{name} is missing")
    if (version := _number(row, "version") or 1) > 1:
        raise ValueError(f"the trace has version {version:g}; upgrade kvtier to read it")
    return row


def _blocks(row: dict[str, Any], numbers: dict[int | str, int], parents: list[int]) -> list[int]:
    ids = row["hash_ids"]
    if isinstance(ids, list) and float in map(type, ids):
        # A data frame writes 7 as 7.0. From 2**53 on, it may have merged distinct ids.
        ids = [
            int(it) if type(it) is float and abs(it) < 2**53 and not it % 1 else it for it in ids
        ]
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise ValueError("hash_ids must be a list of integers or strings")
    blocks, parent = [], -1
    for name in ids:
        block = numbers.get(name)
        if block is None:
            block = numbers[name] = len(parents)
            parents.append(parent)
        elif parents[block] != parent:
            raise ValueError(
                f"hash_ids has {name!r} after another prefix than before; an id must stand for "
                "the whole prefix up to its block"
            )
        blocks.append(parent := block)
    return blocks


def _request(row: dict[str, Any], blocks: list[int], line: int) -> TraceRequest:
    stop = row.get("stop")
    if stop is not None and not isinstance(stop, str):
        raise ValueError(f"stop must be a string, not {stop!r}")
    priority = _number(row, "priority")
    if priority == 0:
        raise ValueError("priority must be more than 0")
    return TraceRequest(
        _number(row, "timestamp", low=-_MAX_NUMBER) or 0.0,
        _count(row, "input_length") or 0,
        blocks,
        _count(row, "output_length"),
        stop and stop.strip(),
        _number(row, "expected_return_seconds"),
        priority or 1.0,
        line,
    )


def _number(row: dict[str, Any], name: str, low: int = 0) -> float | None:
    value = row.get(name)
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (OverflowError, TypeError, ValueError):
        number = math.nan
    if not low <= number <= _MAX_NUMBER:
        raise ValueError(f"{name} must be a number{'' if low else ', 0 or more'}, not {value!r}")
    return number


def _count(row: dict[str, Any], name: str) -> int | None:
    number = _number(row, name)
    if number is not None and not number.is_integer():
        raise ValueError(f"{name} must be a whole number, not {row[name]!r}")
    return None if number is None else int(number)


def _check_length(request: TraceRequest, block_tokens: int) -> None:
    if (len(request.blocks) - 1) * block_tokens > request.input_tokens:
        raise ValueError(
            f"{len(request.blocks)} blocks of {block_tokens} tokens are more than input_length "
            f"({request.input_tokens}) can fill; check --block-tokens"
        )
