"""A sample of requests, and which of their tokens were seen how long before."""

import math
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kvtier.core.errors import InvalidArgument
from kvtier.core.units import format_duration
from kvtier.planning.inputs.trace import TraceRequest
from kvtier.planning.models.architecture import Floats

_POINTS = 2001
"""So that p50, p90 and p99 are each one of them."""
_GAP_SIGMA = 1.0


class ReuseSpans(NamedTuple):
    """Stretches of prompts, each last used `gap_seconds` before its request."""

    request: NDArray[np.intp]
    start: Floats
    end: Floats
    gap_seconds: Floats
    goes_on: NDArray[np.bool_]
    """It ends where the last turn of the request's own session did."""
    has_snapshot: NDArray[np.bool_]
    """An earlier request ended or branched off where it ends, and so left a snapshot there."""


class Turns(NamedTuple):
    """How sessions return, where nothing recorded tells."""

    per_session: float = 4.0
    gap_seconds: float = 60.0
    new_tokens: int = 200


class Prefixes(NamedTuple):
    """A trace that the simulators can replay."""

    requests: list[TraceRequest]
    block_tokens: int
    rate: float


@dataclass(frozen=True)
class Workload:
    source: str
    input_tokens: Floats
    output_tokens: Floats
    reuse: ReuseSpans
    returning_share: float
    """Of requests: those that go on with a session."""
    mean_gap_seconds: float
    """From one turn of a session to its next."""
    session_tokens: Floats
    """What the percentiles are taken from. This one is not cut down to a sample."""
    rate: float | None = None
    """Requests per second at the peak."""
    rate_by_minute: dict[int, float] = field(default_factory=dict)
    prefixes: Prefixes | None = None
    shared_tokens: int = 0
    """Of a system prompt that all requests start with."""
    recorded: tuple[str, ...] = ()
    """Which of output_tokens, turns, gap, new_tokens and system_tokens it has from its records."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def session_at(self, percentile: float) -> int:
        return int(np.percentile(self.session_tokens, percentile, method="nearest"))

    def user_seconds(self, service_seconds: float) -> float:
        """For how long a request stands for a user: until the next turn, or its own end."""
        gap = max(self.mean_gap_seconds, service_seconds)
        return self.returning_share * gap + (1 - self.returning_share) * service_seconds


def from_numbers(
    context: int, context_p99: int | None, output: int | None, turns: Turns, shared: int = 0
) -> Workload:
    """The `shared` tokens are part of every length, and only the rest varies."""
    if context_p99 and context_p99 < context:
        raise InvalidArgument(f"--context-p99 must be at least --context, which is {context:,}")
    if output and output >= context:
        raise InvalidArgument(
            f"--context ({context:,}) counts the reply, so --output-tokens must be less"
        )
    if shared + (output or 0) >= context:
        raise InvalidArgument(
            f"--context ({context:,}) counts the system prompt and the reply, so it must be more "
            "than --system-tokens and --output-tokens together"
        )
    own, own_p99 = context - shared, (context_p99 or context) - shared
    sigma = math.log(own_p99 / own) / NormalDist().inv_cdf(0.99)
    lengths = np.maximum(np.rint(own * np.exp(sigma * _normal(_POINTS))), 1)
    spread = f"are log-normal, with a median of {context:,}" if sigma else f"all have {context:,}"
    inputs, outputs, note = split_output(lengths, output)
    notes = (f"Sessions {spread} tokens at the end of a turn.", note)
    workload = with_turns(
        "the numbers given", inputs + shared, outputs, lengths + shared, turns, notes
    )
    return with_system_prompt(workload, shared)


def with_system_prompt(workload: Workload, tokens: int) -> Workload:
    """Every prompt starts with the same tokens, which are so often used that they never go cold."""
    if not tokens or "system_tokens" in workload.recorded:
        return workload
    inputs, reuse = workload.input_tokens, workload.reuse
    if tokens > (usual := float(np.median(inputs))):
        raise InvalidArgument(
            f"--system-tokens is part of each prompt, and the median one has only {usual:,.0f}"
        )
    zeros = np.zeros_like(inputs)
    shared = ReuseSpans(
        np.arange(len(inputs)), zeros, np.minimum(inputs, tokens), zeros, zeros > 0, zeros == 0
    )
    later = reuse._replace(start=np.maximum(reuse.start, tokens))
    columns = [np.concatenate(pair) for pair in zip(shared, later, strict=True)]
    both = ReuseSpans._make(columns)
    order = np.lexsort((both.start, both.request))
    kept = order[(both.end > both.start)[order]]
    note = f"All prompts start with the same {tokens:,} tokens (--system-tokens)."
    return replace(
        workload,
        reuse=ReuseSpans._make(column[kept] for column in columns),
        shared_tokens=tokens,
        notes=(*workload.notes, note),
    )


def split_output(lengths: Floats, output: int | None) -> tuple[Floats, Floats, str]:
    """Prompts and replies, from the lengths that they add up to."""
    outputs = np.minimum(output or 256, lengths - 1 if output else lengths // 2)
    note = f"Of a session's tokens, {outputs.mean():,.0f} are the reply (--output-tokens)."
    return lengths - outputs, outputs, note


def with_turns(
    source: str,
    inputs: Floats,
    outputs: Floats,
    session_tokens: Floats,
    turns: Turns,
    notes: tuple[str, ...],
    gaps: ArrayLike | None = None,
) -> Workload:
    """`gaps` is a sample of measured ones, to take the place of `turns.gap_seconds`."""
    # A few requests are repeated, so that each length meets each gap.
    copies = -(-_POINTS // len(inputs))
    inputs, outputs = np.tile(inputs, copies), np.tile(outputs, copies)
    share = 1 - 1 / turns.per_session
    # Evenly over the lengths, since a random pick would move the answer with its seed.
    picked = np.diff(np.floor(np.arange(len(inputs) + 1) * share + 0.5)) > 0
    returning = np.argsort(inputs, kind="stable")[picked]
    steps = np.argsort(np.argsort(np.arange(len(returning)) * (math.sqrt(5) - 1) / 2 % 1))
    if gaps is None:
        seconds = turns.gap_seconds * np.exp(_GAP_SIGMA * _normal(len(returning)))
        spread = f"log-normal gaps with a median of {format_duration(turns.gap_seconds)}"
    else:
        seconds = np.quantile(np.asarray(gaps), np.linspace(0, 1, len(returning)))
        spread = f"measured gaps with a median of {format_duration(np.median(np.asarray(gaps)))}"
    ends = np.maximum(inputs[returning] - turns.new_tokens, 0)
    always = np.full(len(ends), True)
    note = (
        f"Reuse is modelled: {turns.per_session:.3g} turns a session (--turns), {spread} (--gap), "
        f"and {turns.new_tokens:,} new tokens in each later prompt (--new-tokens)."
    )
    return Workload(
        source,
        inputs,
        outputs,
        ReuseSpans(returning, np.zeros_like(ends), ends, seconds[steps], always, always),
        share,
        float(seconds.mean()) if len(returning) else 0.0,
        session_tokens,
        notes=(*notes, note),
    )


def _normal(count: int) -> Floats:
    """Evenly spaced quantiles of the standard normal distribution."""
    edge = 0.25 / max(count, 1)
    return np.array(
        [NormalDist().inv_cdf(p) for p in np.linspace(0, 1, count).clip(edge, 1 - edge)]
    )
