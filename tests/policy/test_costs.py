import json
import random

import pytest

from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec
from kvtier.policy.costs.model import Costs
from kvtier.policy.costs.profiles import Link, Prefill, prior
from kvtier.policy.costs.restore import plan_restore
from kvtier.policy.state import DamagedState, NewerState

LLAMA = ModelSpec("meta-llama/Meta-Llama-3.1-8B-Instruct", 32, 8, 128, "bfloat16")
TINY = ModelSpec("org/tiny", 2, 2, 16, "float32")
MB = 10**6


def bound(spec=LLAMA):
    costs = Costs()
    costs.bind(b"ns", spec)
    return costs


def noisy(rng, seconds):
    """Off by a tenth or so, and one time in ten by a stall."""
    return seconds * rng.lognormvariate(0, 0.1) * (30 if rng.random() < 0.1 else 1)


def test_priors_come_from_a_profile_or_from_the_geometry():
    assert bound().prefill(b"ns").seconds(0, 10_000) == pytest.approx(0.213 + 0.047)
    large = prior(ModelSpec("Llama-3.1-70B", 80, 2, 128, "bfloat16", ranks=4), "a100")
    assert large.a == pytest.approx(21.3e-6 * 9.8 / 4 * 989 / 312, rel=0.01)
    assert "derived" in large.source and not large.is_guess
    unnamed = prior(ModelSpec("org/other", 32, 8, 128, "bfloat16"))
    assert unnamed.is_guess and unnamed.a == pytest.approx(21.3e-6)
    with pytest.raises(InvalidArgument, match="h100"):
        Costs("voodoo")


@pytest.mark.parametrize(("latency", "speed"), [(0.05, 1e8), (1e-4, 2e9), (0.5, 5e10), (0, 1e6)])
def test_a_tier_is_fitted_through_noise_and_stalls(latency, speed):
    costs, rng = Costs(), random.Random(0)
    for _ in range(60):
        size = int(MB * 1000 ** rng.random())
        costs.observe_read("disk", size, noisy(rng, latency + size / speed))
    for size in (2 * MB, 50 * MB, 800 * MB):
        assert costs.load_seconds("disk", size) == pytest.approx(latency + size / speed, rel=0.15)


@pytest.mark.parametrize("seconds", [[5.0], [5.0, 0.002], [0.002, 5.0], [5.0, 0.002, 0.002]])
def test_a_stall_among_the_first_reads_from_memory_is_not_taken_for_its_speed(seconds):
    costs = Costs()
    for one in seconds:
        costs.observe_read("host", MB, one)
    assert costs.load_seconds("host", MB) < 0.003


def test_a_tier_that_slows_down_is_followed_and_its_queue_counts():
    costs = Costs()
    for seconds in [0.1] * 100 + [1.0] * 50:
        costs.observe_read("disk", 100 * MB, seconds)
    alone = costs.load_seconds("disk", 100 * MB)
    assert alone == pytest.approx(1.0, rel=0.05)
    costs.observe_queue("disk", 100 * MB)
    assert costs.load_seconds("disk", 100 * MB) == pytest.approx(2 * alone, rel=0.1)


@pytest.mark.parametrize("spec", [LLAMA, TINY])
def test_prefill_is_fitted_however_wrong_the_prior(spec):
    costs, rng, true = bound(spec), random.Random(1), Prefill(2e-3, 1e-7, "")
    for _ in range(60):
        start = rng.randrange(20_000)
        end = start + rng.randrange(256, 4096)
        costs.observe_prefill(b"ns", start, end, noisy(rng, true.seconds(start, end)))
    for span in ((0, 2000), (15_000, 20_000)):
        assert costs.prefill(b"ns").seconds(*span) == pytest.approx(true.seconds(*span), rel=0.15)


@pytest.mark.parametrize("short_ones", [1, 14, 500])
def test_the_overhead_of_short_prefills_does_not_pass_for_a_slow_model(short_ones):
    costs, rng, true = bound(), random.Random(1), Prefill(21e-6, 0.47e-9, "")
    costs.observe_prefill(b"ns", 0, 8192, 0.02 + true.seconds(0, 8192))
    for _ in range(short_ones):
        start = rng.randrange(8192)
        end = start + rng.randrange(10, 40)
        costs.observe_prefill(
            b"ns", start, end, 0.02 * rng.uniform(0.9, 1.1) + true.seconds(start, end)
        )
    assert costs.prefill(b"ns").seconds(0, 8192) == pytest.approx(true.seconds(0, 8192), rel=0.15)


def test_impossible_timings_change_nothing():
    costs = bound()
    for seconds in (0, -1, float("nan"), float("inf")):
        costs.observe_read("disk", MB, seconds)
        costs.observe_prefill(b"ns", 0, 100, seconds)
    costs.observe_prefill(b"ns", 100, 100, 1.0)
    costs.observe_load(b"ns", "worker", float("nan"), 0)
    assert costs.dump()["transfers"] == {"read disk": []}
    assert costs.prefill_seconds(b"ns", 0, 10_000, 0) == pytest.approx(0.26)


def test_busy_workers_make_prefill_dearer_until_they_fall_silent():
    costs = bound()
    costs.observe_load(b"ns", "a", 1.0, now=100)
    costs.observe_load(b"ns", "b", 0.5, now=100)
    assert costs.prefill_seconds(b"ns", 0, 10_000, now=101) == pytest.approx(4 * 0.26)
    assert costs.prefill_seconds(b"ns", 0, 10_000, now=1000) == pytest.approx(0.26)


def test_costs_survive_a_restart_and_a_new_epoch():
    costs = bound(TINY)
    costs.observe_read("s3", MB, 0.7)
    costs.observe_prefill(b"ns", 0, 1000, 3.0)
    again = Costs()
    again.load(json.loads(json.dumps(costs.dump())))
    again.bind(b"next epoch", TINY)
    assert again.load_seconds("s3", MB) == pytest.approx(0.7)
    assert again.prefill(b"next epoch").seconds(0, 1000) == pytest.approx(3.0)


@pytest.mark.parametrize(
    ("state", "error"),
    [
        ({"version": 2}, NewerState),
        ([], DamagedState),
        ({"version": 1, "transfers": {"read s3": [[1, 1, 9]]}}, DamagedState),
        ({"version": 1, "transfers": {"read s3": [["a", 1, 9]]}, "models": {}}, DamagedState),
    ],
)
def test_unusable_state_is_refused_whole(state, error):
    costs = Costs()
    with pytest.raises(error):
        costs.load(state)
    assert costs.dump() == Costs().dump()


def plan(tiers, load_to_compute=1.0, **options):
    """Computing a chunk of 100 tokens takes 1 s, and loading it from host takes no time."""
    links = {"disk": Link(1e-9, 1 / load_to_compute), "host": Link(1e-9, 1e9)}
    costs = Costs(links=links)
    costs.bind(b"ns", TINY, Prefill(0.01, 1e-18, "test"))
    chunks = [ChunkInfo(b"", b"", b"ns", 100 * at, 100, 1) for at in range(len(tiers))]
    return plan_restore(costs, b"ns", chunks, tiers, 0.0, **options)


@pytest.mark.parametrize("ratio", [0.05, 0.25, 1, 4, 20])
def test_a_split_meets_where_the_speeds_put_it(ratio):
    got = plan(["disk"] * 420, ratio)
    assert (got.recompute_seconds, got.load_seconds) == pytest.approx((420, 420 * ratio))
    assert got.prefix_seconds == pytest.approx(420 * min(ratio, 1))
    share = 0 if ratio < 0.2 else ratio / (1 + ratio)
    assert got.meet == pytest.approx(42_000 * share)
    assert got.split_seconds == pytest.approx(420 * (share or ratio))


def test_a_fast_head_is_loaded_and_a_hole_ends_the_prefix():
    got = plan(["host"] * 4 + ["disk", None] + ["disk"] * 6, 0.9, end=1300)
    assert (got.prefix_end, got.fast_tiers) == (500, {"host"})
    assert got.prefix_seconds == pytest.approx(0.9 + 8)
    assert (got.meet, got.split_seconds) == (800, pytest.approx(4 + 1))


def test_the_best_prefix_stops_before_a_slow_tier():
    assert plan(["host"] * 3 + ["disk"] * 5, 2).prefix_end == 300


def test_a_plan_covers_only_start_to_end():
    got = plan(["disk"] * 10, 0.5, start=250, end=600)
    assert (got.recompute_seconds, got.load_seconds) == pytest.approx((3.5, 2))
    assert plan([], end=300).split_seconds == pytest.approx(3)
    assert plan(["disk"], start=500).split_seconds == 0


def test_a_tier_that_was_timed_as_slow_is_still_tried_now_and_then():
    costs = Costs()
    costs.bind(b"kv", ModelSpec("org/model", 2, 2, 16, "float16"))
    assert not costs.declines_hit(b"kv")
    costs.observe_prefill(b"kv", 0, 1000, 0.001)
    assert [costs.declines_hit(b"kv") for _ in range(64)].count(False) == 2


def test_an_engines_timings_count_for_the_tenants_that_it_serves_and_for_no_others():
    costs, spec = Costs(), ModelSpec("m", 2, 2, 8, "float16")
    for tenant in ("engines", "served", "other"):
        costs.bind(tenant.encode(), spec, tenant=tenant)
    costs.bind(b"served", spec, timed_by="engines")
    costs.bind(b"served", spec, tenant="served")
    costs.observe_prefill(b"engines", 0, 1000, 1.0)
    assert (costs.is_measured(b"served"), costs.is_measured(b"other")) == (True, False)
