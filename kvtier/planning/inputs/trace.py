"""Reads a trace or a log of requests, for the planner, the simulator and the benchmarks."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from kvtier.core.units import format_duration
from kvtier.planning.inputs.blocks import (
    DEFAULT_BLOCK_TOKENS,
    BlockNumbers,
    fitting_block_tokens,
    session_blocks,
)
from kvtier.planning.inputs.cells import Column, read_counts, read_numbers
from kvtier.planning.inputs.columns import find_columns
from kvtier.planning.inputs.containers import Row, open_rows
from kvtier.planning.inputs.text import RowError, TraceError
from kvtier.planning.inputs.times import read_times

_CLOCK = re.compile(r"\d\d?(:\d\d|\.\d\d\.)")
_ZERO = re.compile(r"0([.,]0+)?")
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds"}
# Hardly any engine answers sooner than this.
_TURN_SECONDS, _TOKEN_SECONDS = 0.25, 0.001
_TELLING_RETURNS = 10


class TraceOptions(NamedTuple):
    """What a file may leave open."""

    block_tokens: int | None = None
    time_unit: str | None = None
    date_order: str | None = None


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
    has_reply: bool = False
    """Whether `input_tokens` counts the output too, as in a daemon's recording."""


class Trace(NamedTuple):
    path: Path
    requests: list[TraceRequest]
    """In time order, and ties in the file's."""
    sessions: list[str]
    """Each request's, or "" if it has none."""
    has_blocks: bool
    block_tokens: int
    notes: tuple[str, ...]
    """What was skipped or assumed, which whoever shows a result must say."""

    def with_blocks(self) -> list[TraceRequest]:
        """Where the file has no `hash_ids`, the blocks follow from its sessions."""
        if self.has_blocks:
            return self.requests
        if not any(self.sessions):
            raise TraceError(
                f"{self.path} has neither hash_ids nor session_id, so it does not tell which "
                "prompts share a prefix; `kvtier-admin plan` can do with lengths alone"
            )
        lengths = [request.input_tokens for request in self.requests]
        try:
            blocks = session_blocks(lengths, self.sessions, self.block_tokens)
        except ValueError as error:
            raise TraceError(f"{self.path}: {error}") from None
        return [one._replace(blocks=ids) for one, ids in zip(self.requests, blocks, strict=True)]


def load_trace(path: Path, options: TraceOptions) -> Trace:
    counted = "line"
    try:
        with open_rows(path) as (counted, rows):
            table = _Table(rows, counted)
        return table.trace(path, options)
    except RowError as error:
        raise TraceError(f"{path}, {counted} {error.number}: {error}") from None
    except TraceError:
        raise
    except ValueError as error:
        raise TraceError(f"{path}: {error}") from None


def read_trace(path: Path, block_tokens: int | None = None) -> list[TraceRequest]:
    """The requests of a trace that leaves nothing open, with their blocks."""
    return load_trace(path, TraceOptions(block_tokens)).with_blocks()


def distinct_blocks(requests: list[TraceRequest]) -> int:
    return len({block for request in requests for block in request.blocks})


def _note_unit(name: str, unit: str, requests: list[TraceRequest]) -> str:
    """Raises `ValueError` if the requests speak against their format's usual unit."""
    span = format_duration(requests[-1].at - requests[0].at)
    if unit == "ms":
        are_early = [
            later.at - turn.at < _TURN_SECONDS + _TOKEN_SECONDS * (turn.output_tokens or 0)
            for turn, later in _returns(requests)
        ]
        if len(are_early) >= _TELLING_RETURNS and 2 * sum(are_early) > len(are_early):
            raise ValueError(
                f"{name} could count seconds or milliseconds. As milliseconds, the trace lasts "
                f"{span}, and {sum(are_early):,} of {len(are_early):,} next turns come before an "
                "engine could have replied; pass --time-unit s or ms"
            )
    return (
        f"Read {name} as {_UNIT_NAMES[unit]}, as is usual with these columns, so the trace lasts "
        f"{span}. If that is wrong, pass --time-unit."
    )


def _returns(requests: list[TraceRequest]) -> Iterator[tuple[TraceRequest, TraceRequest]]:
    """Each turn, with the first later one that holds all of it and has room for its reply."""
    seen, ends = set[int](), dict[int, TraceRequest]()
    for request in requests:
        new = list(takewhile(lambda block: block not in seen, reversed(request.blocks)))
        if len(new) < len(request.blocks) and (turn := ends.pop(request.blocks[~len(new)], None)):
            has_room = request.input_tokens > turn.input_tokens + (turn.output_tokens or 0)
            if has_room and request.at > turn.at:
                yield turn, request
        seen.update(new)
        ends.update(dict.fromkeys(new[:2], request))  # The last block may be a partial one.


class _Table:
    """The cells of each role, without the gaps. A column is read whole, since one cell may tell
    how to read the others."""

    def __init__(self, rows: Iterable[Row], counted: str) -> None:
        self._counted = counted
        self._names: dict[str, str] = {}
        self._cells: defaultdict[str, dict[int, Any]] = defaultdict(dict)
        """By the index of the request."""
        self._numbers: list[int] = []
        self._failed: list[int] = []
        self._by_length: set[int] = set()
        """The requests whose input is not named as tokens."""
        self._time_unit: str | None = None
        self._usual_units: set[str | None] = set()
        self._blocks = BlockNumbers()
        for row in rows:
            try:
                self._add(row)
            except ValueError as error:
                raise RowError(row.number, str(error)) from None

    def _add(self, row: Row) -> None:
        places, date, unit, usual_unit, is_length = find_columns(row.names)
        cells = {role: row.cells[at] for role, at in places.items() if row.cells[at] is not None}
        # Some logs give a request that failed a prompt of 0 tokens.
        counts = (str(cells.get(role, 0)) for role in ("input", "cache_read", "cache_write"))
        if "input" not in cells or (all(map(_ZERO.fullmatch, counts)) and "blocks" not in cells):
            self._failed.append(row.number)
            return
        if "time" not in cells:
            raise ValueError("timestamp is missing")
        if self._numbers and unit != self._time_unit:
            raise ValueError("its time's name gives another unit than that of the rows before it")
        if date is not None and _CLOCK.match(str(cells["time"])):
            cells["time"] = f"{row.cells[date]} {cells['time']}"
        if "blocks" in cells:
            cells["blocks"] = self._blocks.of(cells["blocks"])
        if not isinstance(cells.get("stop", ""), str):
            raise ValueError(f"stop must be a string, not {cells['stop']!r:.80}")
        for role, cell in cells.items():
            self._names.setdefault(role, row.names[places[role]])
            self._cells[role][len(self._numbers)] = cell
        if is_length:
            self._by_length.add(len(self._numbers))
        self._numbers.append(row.number)
        self._usual_units.add(usual_unit)
        self._time_unit = unit

    def trace(self, path: Path, options: TraceOptions) -> Trace:
        if not self._numbers:
            raise ValueError(
                "it has no requests; each needs a timestamp and a number of tokens, such as "
                "input_tokens or usage.prompt_tokens"
            )
        requests, assumed_unit = self._requests(options)
        sessions, notes = self._sessions(requests), []
        # In a log that counts tokens, a row with only a `context_length`, say, has lost its usage.
        lost = self._by_length if len(self._by_length) < len(requests) else set()
        if failed := self._failed + [self._numbers[at] for at in lost]:
            notes.append(
                f"Skipped {len(failed):,} of the rows for having no input tokens, like a "
                f"request that failed. The first is {self._counted} {min(failed)}."
            )
        size, kept = self._block_tokens(requests, options.block_tokens)
        if others := len(requests) - len(kept):
            notes.append(f"Skipped {others:,} of the rows for having blocks of another size.")
        kept = sorted((at for at in kept if at not in lost), key=lambda at: requests[at].at)
        in_order = [requests[at] for at in kept]
        # A daemon's recording states its version, and so its unit.
        if assumed_unit and in_order and not self._cells["version"]:
            notes.append(_note_unit(self._names["time"], assumed_unit, in_order))
        return Trace(
            path,
            in_order,
            [sessions[at] for at in kept],
            bool(self._cells["blocks"]),
            size,
            tuple(notes),
        )

    def _requests(self, options: TraceOptions) -> tuple[list[TraceRequest], str | None]:
        """And the unit of their times, if it had to be assumed."""
        for at, version in self._amounts("version").items():
            if version > 1:
                problem = f"the trace has version {version:g}; upgrade kvtier to read it"
                raise RowError(self._numbers[at], problem)
        blocks, stops = self._cells["blocks"], self._cells["stop"]
        if blocks and len(blocks) < len(self._numbers):
            lacking = (number for at, number in enumerate(self._numbers) if at not in blocks)
            raise RowError(next(lacking), "hash_ids is missing, though other rows have it")
        unit = options.time_unit or self._time_unit
        usual_unit = next((one for one in ("s", "ms") if one in self._usual_units), None)
        times, assumed = read_times(self._column("time"), unit, options.date_order, usual_unit)
        inputs = Counter(self._counts("input"))
        inputs.update(self._counts("cache_read"))
        inputs.update(self._counts("cache_write"))
        outputs, returns = self._counts("output"), self._amounts("expected_return_seconds")
        priorities = self._amounts("priority")
        for at, priority in priorities.items():
            if not priority:
                raise RowError(self._numbers[at], "priority must be more than 0")
        return [
            TraceRequest(
                times[at],
                inputs[at],
                blocks.get(at, []),
                outputs.get(at),
                stops.get(at),
                returns.get(at),
                priorities.get(at, 1.0),
                number,
                at in self._cells["version"],
            )
            for at, number in enumerate(self._numbers)
        ], assumed

    def _sessions(self, requests: list[TraceRequest]) -> list[str]:
        """In Bailian's traces each turn has an id of its own, and names the turn before it."""
        sessions, roots = [""] * len(requests), dict[str, str]()
        parents, tenants = self._cells["parent"], self._cells["tenant"]
        for at in sorted(self._cells["session"], key=lambda at: requests[at].at):
            name = str(self._cells["session"][at])
            # A data frame writes 7 as 7.0, in a column that has gaps.
            parent = str(parents[at]).removesuffix(".0") if at in parents else ""
            root = roots[name.removesuffix(".0")] = roots.get(parent, name)
            sessions[at] = repr((tenants[at], root)) if at in tenants else root
        return sessions

    def _block_tokens(
        self, requests: list[TraceRequest], size: int | None
    ) -> tuple[int, list[int]]:
        """And the requests that have such blocks: a daemon records all models in one file."""
        recorded = self._counts("block_tokens")
        sizes = sorted(set(recorded.values()) - {0})
        if size is None and sizes:
            size = sizes[0] if len(sizes) == 1 else DEFAULT_BLOCK_TOKENS
        elif size is None and self._cells["blocks"]:
            lengths = [request.input_tokens for request in requests]
            size = fitting_block_tokens(lengths, [request.blocks for request in requests])
        size = size or DEFAULT_BLOCK_TOKENS
        kept = [at for at in range(len(requests)) if recorded.get(at, size) == size]
        if not kept:
            choices = " or ".join(map(str, sizes))
            raise ValueError(f"it was recorded with other blocks; pass --block-tokens {choices}")
        for request in (requests[at] for at in kept):
            if (len(request.blocks) - 1) * size > request.input_tokens:
                raise RowError(
                    request.line,
                    f"{len(request.blocks)} blocks of {size} tokens are more than its "
                    f"{request.input_tokens} input tokens can fill; check --block-tokens",
                )
        return size, kept

    def _column(self, role: str) -> Column:
        cells = self._cells[role]
        numbers = [self._numbers[at] for at in cells]
        return Column(self._names.get(role, role), list(cells.values()), numbers)

    def _counts(self, role: str) -> dict[int, int]:
        return dict(zip(self._cells[role], read_counts(self._column(role)), strict=True))

    def _amounts(self, role: str) -> dict[int, float]:
        amounts = read_numbers(column := self._column(role))
        if (lowest := min(amounts, default=0)) < 0:
            raise column.error(column.cells[amounts.index(lowest)], "and must be 0 or more")
        return dict(zip(self._cells[role], amounts, strict=True))
