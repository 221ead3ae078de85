"""The choice of steps, played out on a made-up clock."""

import dataclasses

import pytest

from kvtier.client.transfer.pacer import SplitPacer
from kvtier.wire.v1 import cache_pb2 as pb
from tests.support.kv import CHUNK, SPEC

TOKENS = 64 * CHUNK


def play(load_seconds, compute_seconds, load_error=1.0, call_seconds=0.0):
    """The seconds that a split takes, and its steps. The prediction is off by `load_error`."""
    span = pb.Span(first=0, end=TOKENS, is_slow=True, seconds=load_seconds * load_error)
    pace = SplitPacer(
        pb.Split(spans=[span], patience_seconds=0.5, a=compute_seconds / TOKENS), SPEC, 0
    )
    chunk_seconds = load_seconds * CHUNK / TOKENS
    now, next_at, head, tail, steps = 0.0, chunk_seconds, 0, TOKENS, []
    while head < tail:
        end = pace.step(head, tail, now)
        if end == head:
            now = next_at
        else:
            seconds = call_seconds + compute_seconds * (end - head) / TOKENS
            pace.computed(head, end, seconds)
            steps.append((head, end))
            now, head = now + seconds, end
        while next_at <= now and head < tail:
            pace.loaded(tail - CHUNK, tail, next_at)
            tail, next_at = tail - CHUNK, next_at + chunk_seconds
    return now, steps


@pytest.mark.parametrize("load_error", [1 / 100, 1 / 3, 1, 3])
@pytest.mark.parametrize("ratio", [1 / 20, 1 / 4, 1, 4, 20])
def test_the_sides_meet_where_the_speeds_put_them_in_few_steps(ratio, load_error):
    seconds, steps = play(ratio, 1.0, load_error, call_seconds=0.002)
    assert seconds <= 1.1 * ratio / (1 + ratio)
    assert len(steps) <= 10
    assert all(end % CHUNK == 0 for _, end in steps)


def test_the_measuring_step_is_whole_blocks():
    spec = dataclasses.replace(SPEC, block_tokens=48, chunk_tokens=240, layout="blocks")
    split = pb.Split(spans=[pb.Span(first=0, end=2400, seconds=0.1)], patience_seconds=0.5)
    pace = SplitPacer(split, spec, 0)
    assert pace.step(48, 2400, 0.4) == 48
    assert pace.step(48, 2400, 0.6) == 48 + 96
