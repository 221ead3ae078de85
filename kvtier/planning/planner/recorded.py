"""A workload from records: a trace with prefixes, a log of lengths, or a daemon's sessions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.core.units import format_duration
from kvtier.planning.inputs.text import TraceError
from kvtier.planning.inputs.trace import Trace, TraceOptions, TraceRequest, load_trace
from kvtier.planning.models.architecture import Floats
from kvtier.planning.planner.output.summary import number as rounded
from kvtier.planning.planner.workload import (
    Prefixes,
    ReuseSpans,
    Turns,
    Workload,
    split_output,
    with_turns,
)

_SAMPLE = 5000
_MOST_TURNS = 1000
_OUTPUT_TOKENS = 256

_Stretch = tuple[int, int, int, float, bool, bool]
"""A row of `ReuseSpans`."""


class SessionRecord(NamedTuple):
    tokens: int
    turns: int
    first_at: float
    last_at: float


def from_trace(path: Path, options: TraceOptions, output: int | None, turns: Turns) -> Workload:
    """`output` and `turns` stand in for what the trace does not record."""
    trace = load_trace(path, options)
    if trace.has_blocks:
        workload = _from_prefixes(path.name, trace.requests, trace.block_tokens, output)
    else:
        workload = _from_table(path.name, trace, output, turns)
    return replace(workload, notes=(*workload.notes[:1], *trace.notes, *workload.notes[1:]))


def from_sessions(
    source: str, sessions: list[SessionRecord], output: int | None, new_tokens: int
) -> Workload:
    """Each session's turns are spread evenly over its life, and all have its present length."""
    tokens, turns, first_at, last_at = np.array(sessions, dtype=np.float64).T
    counts = turns.clip(1, _MOST_TURNS).astype(np.intp)
    gaps = np.maximum(last_at - first_at, 0) / np.maximum(turns - 1, 1)
    turns_ago = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    seconds = np.repeat(last_at, counts) - turns_ago * np.repeat(gaps, counts)
    lengths = np.repeat(tokens, counts)
    inputs, outputs, note = split_output(lengths[_sample(lengths)], output)
    notes = (
        f"The daemon has {len(sessions):,} recent sessions. Their turns are taken to be evenly "
        "spaced, each at the session's present length.",
        note,
    )
    returns = Turns(float(counts.mean()), new_tokens=new_tokens)
    measured = np.repeat(gaps, counts - 1) if counts.max() > 1 else None
    workload = with_turns(source, inputs, outputs, tokens, returns, notes, measured)
    return _timed(replace(workload, recorded=("turns", "gap")), seconds)


def _from_prefixes(
    name: str, requests: list[TraceRequest], block_tokens: int, output: int | None
) -> Workload:
    last_user: dict[int, int] = {}
    stretches: list[_Stretch] = []
    gaps = []
    snapshots: set[int] = set()
    for number, request in enumerate(requests):
        known = [last_user[block] for block in takewhile(last_user.__contains__, request.blocks)]
        # A next turn has all of the last one but its short block. One block is a system prompt.
        goes_on = bool(known) and len(known) >= max(len(requests[known[-1]].blocks) - 1, 2)
        start = blocks = 0
        for user, run in groupby(known):
            blocks += len(list(run))
            end = min(blocks * block_tokens, request.input_tokens)
            gap, is_turn = request.at - requests[user].at, goes_on and blocks == len(known)
            has_snapshot = is_turn or request.blocks[blocks - 1] in snapshots
            stretches.append((number, start, end, gap, is_turn, has_snapshot))
            start = end
        if goes_on:
            gaps.append(stretches[-1][3])
        snapshots.update(request.blocks[: len(known)][-1:], request.blocks[-2:])
        last_user.update(dict.fromkeys(request.blocks, number))
    seconds = np.array([request.at for request in requests])
    outputs, notes = _outputs([request.output_tokens for request in requests], output)
    inputs = np.array([request.input_tokens for request in requests], dtype=np.float64)
    basis = f"Reuse is that of the trace's prefixes, in blocks of {block_tokens} tokens."
    workload = _timed(_measured(name, inputs, outputs, notes, stretches, gaps, basis), seconds)
    workload = replace(workload, recorded=(*workload.recorded, "system_tokens"))
    if span := float(np.ptp(seconds)):
        return replace(workload, prefixes=Prefixes(requests, block_tokens, len(requests) / span))
    return workload


def _from_table(name: str, trace: Trace, output: int | None, turns: Turns) -> Workload:
    seconds = np.array([request.at for request in trace.requests])
    inputs = np.array([request.input_tokens for request in trace.requests], dtype=np.float64)
    outputs, notes = _outputs([request.output_tokens for request in trace.requests], output)
    if not any(trace.sessions):
        kept = _sample(inputs)
        workload = with_turns(name, inputs[kept], outputs[kept], inputs + outputs, turns, notes)
        return _timed(replace(workload, recorded=("output_tokens",) * (not notes)), seconds)
    last_turn: dict[str, int] = {}
    stretches: list[_Stretch] = []
    gaps = []
    for number, session in enumerate(trace.sessions):
        if (before := last_turn.get(session)) is not None:
            gaps.append(float(seconds[number] - seconds[before]))
            # A prompt that has shrunk was cut or summarised, and so starts anew.
            if inputs[number] >= inputs[before]:
                end = int(min(inputs[before] + outputs[before], inputs[number]))
                stretches.append((number, 0, end, gaps[-1], True, True))
        if session:
            last_turn[session] = number
    basis = "A session's prompt is taken to extend its last turn, unless it is shorter."
    return _timed(_measured(name, inputs, outputs, notes, stretches, gaps, basis), seconds)


def _outputs(recorded: Sequence[int | None], output: int | None) -> tuple[Floats, tuple[str, ...]]:
    default = output or _OUTPUT_TOKENS
    lengths = np.array([default if count is None else count for count in recorded], np.float64)
    missing = recorded.count(None)
    note = (
        f"{missing:,} requests have no output length, and get {default:,} tokens (--output-tokens)."
    )
    return lengths, (note,) * bool(missing)


def _measured(
    name: str,
    inputs: Floats,
    outputs: Floats,
    output_notes: tuple[str, ...],
    stretches: list[_Stretch],
    gaps: list[float],
    basis: str,
) -> Workload:
    rows = np.array(stretches, dtype=np.float64).reshape(-1, 6)
    reused = np.bincount(rows[:, 0].astype(np.intp), rows[:, 2] - rows[:, 1], len(inputs))
    kept = _sample(inputs, np.floor(np.log2(reused + 1)))
    place = np.full(len(inputs), -1)
    place[kept] = np.arange(len(kept))
    owners = place[rows[:, 0].astype(np.intp)]
    _, start, end, gap, goes_on, has_snapshot = rows[owners >= 0].T
    return Workload(
        name,
        inputs[kept],
        outputs[kept],
        ReuseSpans(owners[owners >= 0], start, end, gap, goes_on > 0, has_snapshot > 0),
        len(gaps) / len(inputs),
        float(np.mean(gaps)) if gaps else 0.0,
        inputs + outputs,
        recorded=("turns", "gap", "new_tokens") + ("output_tokens",) * (not output_notes),
        notes=(*output_notes, f"{basis} Returns after its end are not seen."),
    )


def _sample(inputs: Floats, *kinds: Floats) -> NDArray[np.intp]:
    """At most `_SAMPLE` requests, evenly over the lengths of each kind."""
    count = min(len(inputs), _SAMPLE)
    ranks = ((np.arange(count) + 0.5) * len(inputs) / count).astype(np.intp)
    return np.lexsort((inputs, *kinds))[ranks]


def _timed(workload: Workload, seconds: Floats) -> Workload:
    if not workload.input_tokens.any():
        raise TraceError(f"no request of {workload.source} has any input tokens")
    # To the millisecond, so that how the times were written can't move a request over an edge.
    seconds = np.sort(np.rint((seconds - seconds.min()) * 1000)) / 1000
    count, span = len(seconds), float(seconds[-1])
    if not span:
        note = f"All {count:,} requests have the same time, so they tell no rate."
        return replace(workload, notes=(note, *workload.notes))
    # Times that were rounded to the hour must not put its requests into one minute.
    window = max(60.0, float(np.diff(np.unique(seconds)).min()))
    busiest = int((np.searchsorted(seconds, seconds + window) - np.arange(count)).max())
    mean = (count - 1) / span
    rate = busiest / window if span >= 60 else mean
    minutes, arrivals = np.unique(seconds // 60, return_counts=True)
    note = (
        f"There are {count:,} requests in {format_duration(span)}: {rounded(mean)} a "
        f"second, and {rounded(rate)} in the busiest {format_duration(min(window, span))}."
    )
    return replace(
        workload,
        rate=rate,
        rate_by_minute=dict(zip(map(int, minutes), (arrivals / 60).tolist(), strict=True)),
        notes=(note, *workload.notes),
    )
