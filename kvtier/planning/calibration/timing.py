"""A worker's speeds, from when each request's first and last tokens came.

Prefill is fitted to the requests that met no other prefill on their engine. What the others took
beyond that is their wait. Decoding is fitted to each reply's time, less the prefills that it met.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.core.errors import InvalidArgument
from kvtier.planning.calibration.log import RequestLog
from kvtier.planning.models.architecture import Architecture, Floats
from kvtier.planning.planner.worker import Fitted
from kvtier.policy.admission.service import non_negative_fit

_LEAST_ALONE = 30
_LEAST_BUSY = 0.1
"""Below this share of the time in prefill, waits are too rare to be measured."""
_WAIT_SCALES = 0.5, 4.0
_OUTLIER = 3.0


class Timing(NamedTuple):
    fitted: Fitted
    prefill_share: float
    warnings: list[str]


def fit_timing(
    log: RequestLog, is_used: NDArray[np.bool_], rate: float, model: Architecture, gpus: int
) -> Timing:
    """`rate` is that of one worker."""
    is_timed = is_used & ~np.isnan(log.first_token_seconds)
    # A reply that was not streamed still holds up the others.
    usual = np.minimum(np.median(log.first_token_seconds[is_timed]), log.seconds)
    first_seconds = np.where(np.isnan(log.first_token_seconds), usual, log.first_token_seconds)
    first_at = log.at + first_seconds
    computed = log.prompt_tokens - log.cached_tokens
    pairs = computed * (log.prompt_tokens + log.cached_tokens)
    terms = np.column_stack([np.ones_like(computed), computed, pairs, log.cached_tokens])
    is_alone = is_timed & _is_alone(log, first_at)
    if is_alone.sum() < _LEAST_ALONE:
        raise InvalidArgument(
            f"only {is_alone.sum()} requests had an engine's prefill to themselves, and it takes "
            f"{_LEAST_ALONE}; calibrate on a longer log, or at a lower load"
        )
    fixed, a, b, loading = weights = _fit(terms[is_alone], first_seconds[is_alone])
    if not (a or b):
        raise InvalidArgument(
            "first tokens come no later after longer prompts, so the log tells no speed of "
            "prefill; it needs prompts of several lengths, or both hits and misses"
        )
    prefills = a * computed + b * pairs
    busy = rate * float(prefills[is_used].mean())
    waited = float((first_seconds - terms @ weights)[is_timed].mean())
    wait_scale, warnings = 1.0, []
    if busy >= 1:
        raise InvalidArgument("the engines were overloaded; calibrate at a lower load")
    if busy < _LEAST_BUSY:
        warnings.append(
            f"The engines spent only {busy:.0%} of their time in prefill, which is too little to "
            "measure how requests wait. Calibrate at a higher load for a surer limit."
        )
    else:
        at_random = rate * float(np.square(prefills[is_used]).mean()) / (2 * (1 - busy))
        as_they_came = float(_waits_in_turn(log, prefills)[is_timed].mean())
        # Bursts count against a plan. A stretch that happened to be calm does not count for it.
        found = waited / max(min(at_random, as_they_came), at_random / _WAIT_SCALES[1])
        wait_scale = float(np.clip(found, *_WAIT_SCALES))
        if found > wait_scale:
            warnings.append(
                f"Requests waited {found:.1f} times as long as prefill explains. The load may not "
                "have been steady, or something else held them up, so the plan may be optimistic."
            )
    read_bytes = model.step_bytes(log.prompt_tokens + log.output_tokens / 2, gpus)
    step, per_byte = _decoding(log, first_at, is_timed, prefills, read_bytes)
    overhead = fixed + loading * log.cached_tokens[is_used].mean()
    # The planner divides by the time of a token.
    speeds = map(float, (max(a, 1e-12), b, step, per_byte, overhead))
    return Timing(Fitted(*speeds)._replace(wait_scale=wait_scale), busy, warnings)


def _engines(log: RequestLog) -> list[NDArray[np.intp]]:
    """The places of each one's requests."""
    order = np.argsort(log.engine, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(log.engine[order])) + 1)


def _waits_in_turn(log: RequestLog, prefills: Floats) -> Floats:
    """If each engine had taken the prompts one by one, as they came."""
    waits = np.zeros_like(prefills)
    for own in _engines(log):
        ahead = np.cumsum(prefills[own]) - prefills[own] - log.at[own]
        waits[own] = ahead - np.minimum.accumulate(ahead)
    return waits


def _is_alone(log: RequestLog, first_at: Floats) -> NDArray[np.bool_]:
    is_alone = np.zeros(len(log.at), np.bool_)
    for own in _engines(log):
        earlier = np.concatenate([[-np.inf], np.maximum.accumulate(first_at[own])[:-1]])
        later = np.concatenate([log.at[own][1:], [np.inf]])
        is_alone[own] = (earlier <= log.at[own]) & (later >= first_at[own])
    return is_alone


def _decoding(
    log: RequestLog,
    first_at: Floats,
    is_timed: NDArray[np.bool_],
    prefills: Floats,
    read_bytes: Floats,
) -> tuple[float, float]:
    """The seconds of a step, and of each byte of KV that it reads."""
    ends, steps = log.at + log.seconds, log.output_tokens - 1
    seconds = ends - first_at
    is_kept = is_timed & (steps > 0) & (seconds > 0)
    if not is_kept.any():
        return 0.0, 0.0
    # First tokens of one step reach the gateway at slightly different times.
    slack = float(np.percentile((seconds / np.maximum(steps, 1))[is_kept], 10)) / 2
    stalls, byte_seconds = np.zeros_like(ends), np.zeros_like(ends)
    for own in _engines(log):
        order = own[np.argsort(first_at[own])]
        total = np.concatenate([[0.0], np.cumsum(prefills[order])])
        since, until = np.searchsorted(first_at[order], [first_at[own] + slack, ends[own] + slack])
        stalls[own] = total[until] - total[since]
        times = np.concatenate([first_at[own], ends[own]])
        changes = np.concatenate([read_bytes[own], -read_bytes[own]])[np.argsort(times)]
        times.sort()
        area = np.concatenate([[0.0], np.cumsum(np.cumsum(changes)[:-1] * np.diff(times))])
        byte_seconds[own] = np.interp(ends[own], times, area) - np.interp(
            first_at[own], times, area
        )
    steps, seconds, batch_bytes = steps[is_kept], seconds[is_kept], byte_seconds[is_kept]
    terms = np.column_stack([steps, steps * batch_bytes / seconds])
    step, per_byte = _fit(terms, seconds, stalls[is_kept])
    return float(step), float(per_byte)


def _fit(terms: Floats, seconds: Floats, known: Floats | float = 0.0) -> Floats:
    """Weights by which `terms` and the `known` part make up the seconds, with a relative error."""
    expected = np.maximum(seconds, 1e-6)
    weights = np.zeros(terms.shape[1])
    for _ in range(4):
        rest = np.minimum(seconds, _OUTLIER * expected) - known
        weights = non_negative_fit(terms / expected[:, None], rest / expected)
        expected = np.maximum(terms @ weights + known, 1e-6)
    return weights
