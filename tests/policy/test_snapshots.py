import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier import ModelSpec
from kvtier.core.snapshots import split_spec
from kvtier.policy.costs.model import Costs
from kvtier.policy.snapshots import interval_tokens, payback_tokens, thin, wanted_positions


@settings(deadline=None, database=None, derandomize=True, max_examples=100)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=150), st.integers(1, 4000))
def test_an_edit_costs_at_most_twice_what_it_must_and_few_are_kept(turns, payback):
    kept, every = [], []
    for tokens in turns:
        every.append((every[-1] if every else 0) + tokens)
        kept = thin([*kept, every[-1]], payback)
    end = every[-1]
    assert kept[-2:] == every[-2:] and len(kept) <= 4 + 2 * max(math.log2(end / payback), 0)
    for edit_at in every:
        hit = max((at for at in kept if at <= edit_at), default=0)
        assert edit_at - hit <= max(end - edit_at, payback)


def test_a_shared_snapshot_is_not_thinned_out():
    assert thin([100, 200, 9000, 9100], 500) == [200, 9000, 9100]
    assert thin([100, 200, 9000, 9100], 500, {100}) == [100, 200, 9000, 9100]


def test_the_dearer_a_snapshot_is_the_fewer_are_taken():
    assert [interval_tokens(payback, 256) for payback in (1, 300, 1200)] == [2048, 4096, 16384]
    assert wanted_positions(0, 0, 10_000, 1, 256) == [4096, 6144, 8192, 10_000]
    assert wanted_positions(0, 1024, 10_000, 1200, 256) == [10_000]
    assert wanted_positions(0, 1280, 10_000, 1200, 256) == [1280, 10_000]
    assert wanted_positions(10_000, 0, 10_000, 1, 256) == []


def test_a_hybrids_prefill_timings_price_its_snapshots():
    state = [((36, 32, 128, 128), "float32")]
    attention, recurrent = split_spec(ModelSpec("org/hybrid", 12, 2, 256, "bfloat16", state=state))
    costs = Costs()
    costs.bind(b"kv", attention)
    costs.bind(b"state", recurrent)
    guessed = payback_tokens(costs, b"state", 75 * 10**6)
    for _ in range(8):
        costs.observe_prefill(b"kv", 0, 1000, 1.0)
    assert payback_tokens(costs, b"state", 75 * 10**6) < guessed / 20
    early, late = (costs.recompute_seconds_per_byte(b"state", end, 0) for end in (100, 10_000))
    assert late > 20 * early
    assert costs.recompute_seconds_per_byte(b"kv", 100, 0) == pytest.approx(early, rel=0.05)
