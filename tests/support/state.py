"""A stand-in model with recurrent state, which is a pure function of the tokens so far."""

import dataclasses

from kvtier_bench import pure_kv

from tests.support.kv import SPEC, assert_exact, kv_for, poisoned

STATE = [((24, 3), "float16"), ((4, 64, 64), "float32")]
HYBRID = dataclasses.replace(SPEC, name="test/hybrid", state=STATE)
RECURRENT = dataclasses.replace(HYBRID, name="test/recurrent", layers=0, kv_heads=0, head_dim=0)


def state_for(tokens, spec=HYBRID):
    return pure_kv.state_for(tokens, spec)


def poisoned_state(spec=HYBRID):
    return pure_kv.poisoned_state(spec)


def assert_state(state, tokens, spec=HYBRID):
    is_same = [a.tobytes() for a in state] == [b.tobytes() for b in state_for(tokens, spec)]
    assert is_same, f"not the state after {len(tokens)} tokens"


def save(cache, session, tokens, positions=None, **options):
    """With a snapshot at the end, unless `positions` are given."""
    spec = cache.spec
    positions = [len(tokens)] if positions is None else positions
    snapshots = {at: state_for(tokens[:at], spec) for at in positions}
    kv = kv_for(tokens, spec) if spec.layers else None
    return cache.save(session, tokens, kv, snapshots=snapshots, **options)


def restore(cache, session, expected_tokens, **options):
    """Restore into poison, and check every byte that the result calls ready."""
    spec = cache.spec
    into = poisoned(len(expected_tokens), spec) if spec.layers else None
    state = poisoned_state(spec)
    got = cache.restore(session, into, state=state, **options)
    if got.loaded:
        assert_state(state, expected_tokens[: got.ready], spec)
    if spec.layers:
        assert_exact(into, kv_for(expected_tokens, spec), options.get("start", 0), got.ready)
    return got
