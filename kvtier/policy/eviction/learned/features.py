"""What is known of a request when it ends, as one small number per feature."""

import zlib

from kvtier.policy.eviction.ages import OCTAVES, octave_of
from kvtier.policy.eviction.base import Use

SCALES = ("forks", "turn", "new", "length", "gap", "output", "added", "rhythm")
"""The features whose neighbouring values are alike."""
NAMES = (*SCALES, "stop", "family", "expected")
VALUES = 32
"""A feature's values lie below this. 0 stands for unknown, and has no effect."""
EXPECTED = NAMES.index("expected")
KINDS = 2
"""A conversation's own chunks, and chunks that many share. Nothing learned crosses between them."""
UNKNOWN = bytes(1 + len(NAMES))

assert OCTAVES + 2 <= VALUES


def describe(
    use: Use,
    *,
    is_shared: bool,
    forks: int,
    turn: int,
    new_tokens: int,
    end: int,
    gap_seconds: float | None,
    added_tokens: int | None,
    usual_gap_seconds: float | None,
    family: bytes,
) -> bytes:
    """The kind, and then a value for each of `NAMES`.

    `new_tokens` were in no known chunk. `added_tokens` are those beyond the previous turn's prompt
    and output, and fewer than none if the context was cut.
    """
    gap = VALUES - 1 if gap_seconds is None else 1 + octave_of(gap_seconds)
    if is_shared:
        return bytes((1, _doublings(forks), _doublings(turn), 0, 0, gap)).ljust(len(UNKNOWN), b"\0")
    added = 0
    if added_tokens is not None:
        added = 1 if added_tokens < -64 else 2 + _doublings(max(added_tokens, 0) // 32)
    expected = use.expected_return_seconds
    # New tokens say one thing of a first turn, and another of a later one.
    later = VALUES // 2 * (turn > 1)
    return bytes(
        (
            0,
            1 + forks,
            turn if turn < 4 else 1 + _doublings(turn - 1),
            later + _doublings(new_tokens // 256),
            _doublings(end // 256),
            gap,
            0 if use.output_tokens is None else _half_doublings(max(use.output_tokens, 0)),
            added,
            0 if usual_gap_seconds is None else 1 + octave_of(usual_gap_seconds),
            _bucket(use.stop.encode(errors="replace")) if use.stop else 0,
            _bucket(family),
            0 if expected is None else 1 + octave_of(expected),
        )
    )


def _doublings(count: int) -> int:
    return min(1 + count.bit_length(), VALUES // 2 - 1)


def _half_doublings(count: int) -> int:
    return min(((count + 1) ** 2).bit_length(), VALUES - 1)


def _bucket(name: bytes) -> int:
    return 1 + zlib.crc32(name) % (VALUES - 1)
