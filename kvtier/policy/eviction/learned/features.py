"""What is known of a request when it ends, as one byte for each thing.

First comes the kind, then a value for each of `NAMES`, and then the traits. Values are coarse, and
each is counted on its own. Traits are fine logarithms, and carry a conversation's running means
from turn to turn. In both, 0 stands for unknown.
"""

import math
import zlib
from bisect import bisect_right
from functools import partial
from typing import NamedTuple

from kvtier.policy.eviction.ages import OCTAVES, octave_of
from kvtier.policy.eviction.base import Use

OWN, SHARED, PASSED = range(KINDS := 3)
"""A conversation's own chunks, chunks that many share, and the rest of a cohort that a later
request has branched off from. Nothing learned crosses between them."""
SCALES = ("forks", "turn", "new", "length", "gap", "output", "added", "rhythm")
"""The features whose neighbouring values are alike."""
NAMES = (*SCALES, "stop", "family", "expected")
VALUES = 32
"""A feature's values lie below this."""
EXPECTED = NAMES.index("expected")
FIRST_TRAIT = 1 + len(NAMES)
STEPS_PER_UNIT = 24
"""A trait that grows by this much has grown e**2 times, or has turned from false to true."""

assert OCTAVES + 2 <= VALUES


class _Traits(NamedTuple):
    turn: int
    forks: int
    length: int
    own: int
    new: int
    output: int
    mean_output: int = 0
    last_output: int = 0
    added: int = 0
    mean_added: int = 0
    was_cut: int = 0
    passed: int = 0
    often_passes: int = 0
    gap: int = 0
    recent_gap: int = 0
    usual_gap: int = 0
    longest_gap: int = 0
    gap_spread: int = 0
    gap_after_stop: int = 0
    gap_after_other_stop: int = 0
    """An agent comes back at one pace from a tool call, and at another from an answer."""


_LOG_EDGES = [-math.inf, *(math.expm1((2 * step + 1) / STEPS_PER_UNIT) for step in range(254))]
_log = partial(bisect_right, _LOG_EDGES)
"""An amount as a trait."""
_STOP = 1 + NAMES.index("stop")
_BITS = [bytes(1 + STEPS_PER_UNIT * (it >> bit & 1) for bit in range(5)) for it in range(VALUES)]
_LAST_NUMBER = FIRST_TRAIT + len(_Traits._fields)
TRAITS = len(_Traits._fields) + 3 * len(_BITS[0])
"""After the numbers come the bits of the stop, of the stop before it, and of the family."""
LENGTH_TRAITS = [FIRST_TRAIT + _Traits._fields.index(name) for name in ("length", "output")]
UNKNOWN = bytes(FIRST_TRAIT + TRAITS)

# APIs have their own words for one reason, and "tool_calls" would share a bucket with "stop".
_SYNONYMS = {
    **dict.fromkeys(("tool_calls", "tool_use", "function_call"), "tool_call"),
    **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
    "max_tokens": "length",
}


class Return(NamedTuple):
    """How a request follows on from its conversation's last one."""

    features: bytes
    """Those of the last one."""
    gap_seconds: float
    gap_stats: complex
    added_tokens: int | None
    """Beyond the last prompt and its reply. Fewer than none if the context was cut."""


def describe_shared(forks: int, turn: int, came: Return | None) -> bytes:
    values = SHARED, _doublings(forks), _doublings(turn), 0, 0, _gap(came)
    return bytes(values).ljust(len(UNKNOWN), b"\0")


def describe_passed(features: bytes, kept_share: float) -> bytes:
    """A next turn keeps most of what it edits, and another conversation only the start."""
    return bytes((PASSED, 1 + int(8 * kept_share))) + features[2:]


def describe(
    use: Use,
    came: Return | None,
    *,
    forks: int,
    turn: int,
    own_tokens: int,
    new_tokens: int,
    passed_tokens: int,
    family: bytes,
) -> bytes:
    """For a conversation's own chunks.

    `own_tokens` are the cohort's, `new_tokens` were in no known chunk, and `passed_tokens` are
    those that the request has left behind where it branched off.
    """
    added = 0
    if came and (tokens := came.added_tokens) is not None:
        added = 1 if tokens < -64 else 2 + _doublings(max(tokens, 0) // 32)
    expected = use.expected_return_seconds
    stop = _SYNONYMS.get(use.stop, use.stop) if use.stop else ""
    stop_value, family_value = _bucket(stop.encode(errors="replace")), _bucket(family)
    # New tokens say one thing of a first turn, and another of a later one.
    later = VALUES // 2 * (turn > 1)
    values = (
        OWN,
        1 + forks,
        turn if turn < 4 else 1 + _doublings(turn - 1),
        later + _doublings(new_tokens // 256),
        _doublings(use.tokens // 256),
        _gap(came),
        0 if use.output_tokens is None else _half_doublings(max(use.output_tokens, 0)),
        added,
        1 + octave_of(math.exp(came.gap_stats.real)) if came else 0,
        stop_value,
        family_value,
        0 if expected is None else 1 + octave_of(expected),
    )
    output = 0 if use.output_tokens is None else _log(use.output_tokens)
    numbers = *map(_log, (turn, forks, use.tokens, own_tokens, new_tokens)), output
    last_stop = 0
    if came:
        last_stop = came.features[_STOP]
        traits = _follow(numbers, came, turn, passed_tokens, is_same_stop=stop_value == last_stop)
    else:
        traits = _Traits(*numbers)._replace(mean_output=output, passed=_log(passed_tokens))
    return bytes(values + traits) + _BITS[stop_value] + _BITS[last_stop] + _BITS[family_value]


def _follow(
    numbers: tuple[int, ...], came: Return, turn: int, passed_tokens: int, *, is_same_stop: bool
) -> _Traits:
    last = _Traits._make(came.features[FIRST_TRAIT:_LAST_NUMBER])
    gap, tokens = _log(came.gap_seconds), came.added_tokens
    added = 0 if tokens is None else _log(abs(tokens))
    recent = min(turn, 4)
    by_stop = _mean(last.gap_after_stop, gap, recent), last.gap_after_other_stop
    return _Traits._make(
        (
            *numbers,
            _mean(last.mean_output, numbers[-1], recent),
            last.output,
            added,
            _mean(last.mean_added, added, recent),
            0 if tokens is None else 1 + STEPS_PER_UNIT * (tokens < 0),
            _log(passed_tokens),
            _mean(last.often_passes, 1 + STEPS_PER_UNIT * (passed_tokens > 0), recent),
            gap,
            _mean(last.recent_gap, gap, 4),
            _mean(last.usual_gap, gap, min(turn - 1, 8)),
            max(last.longest_gap, gap),
            min(1 + round(STEPS_PER_UNIT * came.gap_stats.imag), 255),
            *(by_stop if is_same_stop else by_stop[::-1]),
        )
    )


def _mean(before: int, trait: int, turns: int) -> int:
    """A running mean over about so many turns."""
    return round(before + (trait - before) / turns) if before and trait else before or trait


def _gap(came: Return | None) -> int:
    return 1 + octave_of(came.gap_seconds) if came else VALUES - 1


def _doublings(count: int) -> int:
    return min(1 + count.bit_length(), VALUES // 2 - 1)


def _half_doublings(count: int) -> int:
    return min(((count + 1) ** 2).bit_length(), VALUES - 1)


def _bucket(name: bytes) -> int:
    return 1 + zlib.crc32(name) % (VALUES - 1) if name else 0
