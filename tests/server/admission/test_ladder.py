"""Plans, the ladder's steps and the gate."""

import contextlib

import pytest

import kvtier
from kvtier.policy.admission.claim import Advice
from kvtier.policy.admission.ladder import Ladder
from kvtier.policy.admission.rules import Rank, StepKind, StepRule
from tests.server.admission.rig import MODEL, Rig, held

PLANS = {
    "plans": {
        "free": {"class": "free", "rate": "60/min", "burst": 4},
        "pro-old": {"concurrency": 2},
        "unlimited": {},
        "pro": {"concurrency": 3, "class": "premium", "gate_exempt": True},
    },
    "default_plan": "free",
    "tenants": {
        "early": {"plan": "pro-old"},
        "late": {"plan": "pro", "expires": "2030-03-17T18:46:50+01:00"},
        "crowd": {"plan": "unlimited"},
    },
}


def admitted(rig, tries, **request):
    claims = []
    for _ in range(tries):
        with contextlib.suppress(kvtier.Overloaded):
            claims.append(rig.ask(**request))
    return claims


def test_a_rate_limit_allows_a_burst_and_says_when_to_return():
    rig = Rig(**PLANS)
    assert len(admitted(rig, 9)) == 4
    assert len(admitted(rig, 9, tenant="another")) == 4
    rig.sleep(0.3)
    with pytest.raises(kvtier.Overloaded, match="60 requests a minute") as refusal:
        rig.ask()
    assert refusal.value.retry_after == pytest.approx(0.7)
    rig.sleep(0.7)
    assert len(admitted(rig, 9)) == 1


def test_old_and_new_plans_live_side_by_side_until_one_expires():
    rig = Rig(**PLANS)
    early, late = admitted(rig, 9, tenant="early"), admitted(rig, 9, tenant="late")
    assert [claim.rank for claim in early + late] == [Rank.PAID] * 2 + [Rank.PREMIUM] * 3
    rig.release(early[0])
    assert len(admitted(rig, 9, tenant="early")) == 1
    rig.sleep(10.1)
    assert rig.ask(tenant="late").rank is Rank.FREE
    assert all(held(*late))
    rig.reload(**PLANS | {"default_plan": None})
    with pytest.raises(kvtier.PermissionDenied, match="expired"):
        rig.ask(tenant="late")


def test_a_request_can_lower_its_class_but_not_raise_it():
    rig = Rig(**PLANS)
    assert rig.ask(rank="premium").rank is Rank.FREE
    assert rig.ask(rank="free", tenant="late").rank is Rank.FREE


def test_a_flood_beyond_a_tenants_limits_does_not_move_the_ladder():
    rig = Rig(4, **PLANS)
    for _ in range(60):
        claims = admitted(rig, 30)
        rig.sleep(1)
        for claim in claims:
            rig.release(claim)
    assert rig.steps == []
    assert rig.admission.refused["rate"] > 1500


def test_a_step_does_not_flap_around_its_trigger():
    ladder, steps, seen = Ladder(), {StepKind.CAP_OUTPUT: StepRule(1.5, 1.0)}, []
    for now, load in enumerate([1.4, 1.5, 1.2, 1.6, 0.9, 1.1, 0.9, 0.9, 0.9, 1.4, 1.1]):
        ladder.update(steps, load, now, recovery_seconds=3)
        seen.append(ladder.step)
    assert seen == [0, 4, 4, 4, 4, 4, 4, 4, 0, 0, 0]


EVERY_STEP = {
    "cut_free": True,
    "shorten_retention": True,
    "preempt_sooner": {"after": 0.2},
    "cap_output": {"tokens": 50},
    "cap_context": {"tokens": 700, "classes": ["free"]},
    "features_off": {"features": ["tools", "search"]},
    "fallback": {"models": [{"name": "small"}]},
}


def test_the_steps_come_on_in_order_and_go_off_in_reverse():
    rig = Rig(10, ladder=EVERY_STEP, ladder_window=3, queue_length=0)
    for per_second in [6] * 9 + [30] * 15 + [6] * 20:
        claims = admitted(rig, per_second, old=True)
        rig.sleep(1)
        for claim in claims:
            rig.release(claim)
    names = [kind.label for kind in StepKind]
    ups, downs = rig.steps[:8], rig.steps[8:]
    assert ups == [(name, True) for name in names]
    assert sorted(downs) == sorted((name, False) for name in names)
    assert downs.index(("close_gate", False)) < downs.index(("cut_free", False))
    assert rig.model.workers_needed == 1


def test_advice_depends_on_the_class_and_sets_what_is_reserved():
    rig = Rig(4, ladder=EVERY_STEP)
    assert rig.ask(1000, 200).advice == Advice()
    rig.climb()
    free, paid, premium = (
        rig.ask(1000, 200, rank=rank, old=True) for rank in ("free", "paid", "premium")
    )
    assert (free.advice, free.tokens) == (Advice(8, 50, 700, ("tools", "search")), 750)
    assert (paid.advice, paid.tokens) == (Advice(8, 50, None, ("tools", "search")), 1050)
    assert (premium.advice, premium.tokens) == (Advice(8), 1200)
    assert rig.model.workers_needed > 4


def test_the_free_class_is_cut_and_asked_to_yield_sooner():
    rig = Rig(2, ladder={"cut_free": True, "preempt_sooner": {"after": 0.2}}, **PLANS)
    rig.climb()
    free = admitted(rig, 9, old=True, tenant="guest")
    assert len(free) == 2
    assert len(admitted(rig, 9, old=True, tenant="early")) == 2
    rig.sleep(0.3)
    assert all(claim.asked_at is not None for claim in free)


def test_the_fallback_is_chosen_by_class_size_and_images():
    models = [
        {"name": "for-another", "replaces": ["other"]},
        {"name": "never-started"},
        {"name": "tiny", "classes": ["free"], "max_context_tokens": 100},
        {"name": "small", "max_context_tokens": 1000},
        {"name": "vision", "images": True, "max_context_tokens": 1000},
    ]
    rig = Rig(1, ladder={"fallback": {"models": models}, "close_gate": False})
    for model, slots in {"for-another": 9, "tiny": 9, "small": 9, "vision": 1}.items():
        rig.offer(slots, model=model)
    rig.climb()
    requests = [
        ({}, MODEL),
        ({"rank": "free", "tokens": 100}, "tiny"),
        ({"rank": "free", "tokens": 90, "output": 11}, "small"),
        ({"rank": "paid"}, "small"),
        ({"has_images": True}, "vision"),
        ({"has_images": True}, MODEL),
        ({"tokens": 1001}, MODEL),
        ({"rank": "premium"}, MODEL),
    ]
    assert [rig.ask(**request).request.model for request, _ in requests] == [
        model for _, model in requests
    ]
    assert rig.admission.routed == {"tiny": 1, "small": 2, "vision": 1}


def test_the_ladders_gate_lets_newcomers_only_into_spare_room():
    rig = Rig(10, **PLANS)
    rig.climb()
    assert rig.admission.is_gate_closed(MODEL)
    assert len(admitted(rig, 20, tenant="crowd")) == 8
    with pytest.raises(kvtier.Overloaded, match="no new sessions"):
        rig.ask(tenant="crowd")
    assert held(rig.ask(tenant="crowd", old=True), rig.ask(tenant="late")) == [True, True]
    assert held(rig.ask(tenant="crowd", model="other")) == [True]
    rig.admission.gate = "open"
    assert rig.ask(tenant="crowd").place == 1


def test_a_gate_closed_by_hand_stops_all_newcomers_but_the_exempt():
    rig = Rig(10, **PLANS)
    rig.admission.gate = "closed"
    assert admitted(rig, 1, tenant="crowd") == []
    assert held(rig.ask(tenant="crowd", old=True), rig.ask(tenant="late")) == [True, True]


@pytest.mark.parametrize("at_once", [1, 5])
def test_slow_first_requests_do_not_make_a_quiet_model_look_overloaded(at_once):
    rig = Rig(4, 10_000, ladder=EVERY_STEP if at_once == 1 else {})
    for seconds in (58, 31):
        claim = rig.ask(100, 16)
        rig.sleep(seconds)
        rig.release(claim)
    for _ in range(3):
        admitted(rig, at_once, tokens=100, output=512)
        rig.sleep(2)
        assert rig.model.load <= 1.5 * at_once / 4
        rig.drain()
    assert rig.steps == []
