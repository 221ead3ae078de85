"""Who gets a slot, and in which order."""

import random

import pytest

import kvtier
from kvtier.policy.admission.capacity import WorkerCapacity
from kvtier.policy.admission.claim import ClaimState
from kvtier.policy.admission.scheduler import AGED_TURN
from tests.server.admission.rig import MODEL, Rig, held


@pytest.mark.parametrize(("slots", "tokens", "expected"), [(2, 1000, 2), (9, 350, 3)])
def test_the_lesser_of_slots_and_memory_binds(slots, tokens, expected):
    rig = Rig(slots, tokens)
    assert sum(held(*(rig.ask(60, 40) for _ in range(8)))) == expected
    assert rig.model.held_bytes == expected * 100 * 100


def test_workers_add_up_and_one_that_leaves_takes_its_share_along():
    rig = Rig(1, 100)
    rig.offer(1, 100, worker=1)
    first, second, third = (rig.ask(100) for _ in range(3))
    assert held(first, second, third) == [True, True, False]
    with pytest.raises(kvtier.InvalidArgument, match="largest worker has KV memory for 100"):
        rig.ask(101)
    rig.admission.offer(MODEL, 1, None, rig.now)
    rig.release(first)
    assert held(third) == [False]
    rig.release(second)
    assert held(third) == [True]


def test_a_model_without_reports_is_not_limited_but_one_whose_workers_left_is():
    rig = Rig(1)
    assert all(held(*(rig.ask(10**6, model="other") for _ in range(50))))
    rig.admission.offer(MODEL, 0, None, rig.now)
    with pytest.raises(kvtier.Overloaded, match="no worker reports"):
        rig.ask(wait=0)


def test_order_is_by_class_then_conversations_then_short_work():
    rig = Rig(1)
    rig.ask()
    expected = [
        {"rank": "premium", "output": 900},
        {"rank": "paid", "old": True, "output": 900},
        {"rank": "paid", "output": 10},
        {"rank": "paid", "output": 10, "tokens": 9000},
        {"rank": "paid", "output": 900},
        {"rank": "free", "old": True, "output": 10},
    ]
    claims = [rig.ask(**request) for request in reversed(expected)][::-1]
    rig.sleep(0.6)
    assert [claim.place for claim in claims] == [1, 2, 3, 4, 5, 6]
    assert rig.drain() == claims


def test_long_work_is_passed_only_for_the_ageing_time():
    rig = Rig(1, queue_ageing=5, ladder={"close_gate": False})
    rig.ask()
    long = rig.ask(output=100_000)
    rig.sleep(5)
    short = rig.ask(output=1)
    assert rig.drain() == [long, short]


def test_an_aged_low_class_gets_its_turns_and_no_more():
    rig = Rig(1, queue_ageing=5, yield_after="never", ladder={"close_gate": False})
    rig.ask()
    free = [rig.ask(rank="free") for _ in range(10)]
    rig.sleep(5.1)
    for _ in range(3 * AGED_TURN):
        rig.ask(rank="paid")
    order = rig.drain()
    assert [order.index(claim) for claim in free[:3]] == [6, 14, 22]


def test_small_requests_do_not_starve_a_large_one_whose_turn_it_is():
    rig = Rig(tokens=100)
    holder = rig.ask(60)
    large = rig.ask(90, old=True)
    assert held(rig.ask(5)) == [False]
    rig.release(holder)
    assert held(large) == [True]


def test_long_contexts_keep_to_their_lane_while_short_ones_are_about():
    rig = Rig(tokens=1000, long_context_tokens=200, ladder_window=5, ladder={"close_gate": False})
    rig.ask(10)
    longs = [rig.ask(240, rank="premium") for _ in range(3)]
    assert held(*longs, rig.ask(100, rank="free")) == [True, True, False, True]
    assert longs[2].place == 1
    assert longs[2].wait_seconds > 0
    rig.sleep(5.1)
    assert held(*longs) == [True, True, True]


def test_a_context_larger_than_the_lane_runs_alone():
    rig = Rig(tokens=1000, long_context_tokens=200)
    rig.ask(10)
    assert held(rig.ask(700), rig.ask(200)) == [True, False]


def test_a_full_queue_refuses_the_last_in_line():
    rig = Rig(1, queue_length=2)
    rig.ask()
    first, second = rig.ask(rank="free"), rig.ask(rank="free")
    with pytest.raises(kvtier.Overloaded, match="queue is full") as refusal:
        rig.ask(rank="free")
    assert refusal.value.retry_after > 0
    paid = rig.ask()
    assert second.refusal.reason == "queue_full"
    assert rig.drain() == [paid, first]
    assert rig.admission.refused["queue_full"] == 2


def test_growth_goes_before_waiters_and_never_past_capacity():
    rig = Rig(tokens=100)
    grower, other = rig.ask(40), rig.ask(40)
    rig.admission.grow(grower, 50, rig.now)
    assert grower.tokens == 50
    rig.admission.grow(grower, 95, rig.now)
    small = rig.ask(10)
    assert (grower.tokens, held(small)) == (50, [False])
    rig.release(other)
    assert (grower.tokens, held(small)) == (95, [False])


def test_holders_that_all_wait_to_grow_are_not_left_stuck():
    rig = Rig(tokens=100)
    paid, free = rig.ask(50), rig.ask(50, rank="free")
    rig.admission.grow(free, 60, rig.now)
    rig.admission.grow(paid, 60, rig.now)
    assert "give way" in free.refusal.message
    rig.sleep(0.1)
    assert free.asked_at is not None
    rig.admission.give_way(free, rig.now)
    assert (paid.tokens, free.state) == (60, ClaimState.WAITING)


def asked(rig):
    return [claim for claim in rig.scheduler.holders if claim.asked_at is not None]


def test_a_higher_class_asks_as_few_as_it_needs_to_yield():
    rig = Rig(3, yield_after=1)
    _, brief, lengthy = rig.ask(), rig.ask(output=10, rank="free"), rig.ask(output=900, rank="free")
    rig.sleep(0.1)
    later = rig.ask(output=900, rank="free", old=True)
    paid = rig.ask()
    rig.sleep(0.8)
    assert asked(rig) == []
    rig.sleep(0.4)
    assert asked(rig) == [lengthy]
    rig.admission.give_way(lengthy, rig.now)
    assert held(paid, lengthy) == [True, False]
    rig.release(brief)
    assert held(lengthy, later) == [True, False]
    rig.sleep(2)
    assert asked(rig) == []


def test_a_holder_that_ignores_the_request_is_not_counted_on_and_a_needless_one_is_withdrawn():
    rig = Rig(2, yield_after=1)
    rig.ask(rank="free"), rig.ask(rank="free")
    paid = rig.ask()
    rig.sleep(2)
    assert len(asked(rig)) == 1
    rig.sleep(5)
    assert len(asked(rig)) == 2
    rig.admission.stop_waiting(paid, rig.now)
    rig.sleep(0.1)
    assert asked(rig) == []


def test_nobody_is_asked_to_yield_in_vain():
    rig = Rig(tokens=100, yield_after=1)
    rig.ask(70), rig.ask(30, rank="free"), rig.ask(50)
    rig.sleep(2)
    assert asked(rig) == []


def test_a_request_that_needs_room_for_its_state_waits_and_has_others_yield():
    rig = Rig(yield_after=1)
    rig.admission.offer(MODEL, 0, WorkerCapacity(tokens=100, token_bytes=10, state_bytes=300), 0)
    holders = [rig.ask(10, rank="free") for _ in range(2)]
    paid = rig.ask(35)
    assert held(paid) == [False] and paid.wait_seconds > 0
    rig.sleep(2)
    assert asked(rig) == holders


def test_estimates_follow_the_learned_service_time():
    rig = Rig(2, ladder={"close_gate": False})
    for output in (10, 20, 30, 40) * 8:
        claim = rig.ask(output=output)
        rig.now += output / 10
        rig.release(claim)
    rig.sleep(20)
    rig.ask(output=20), rig.ask(output=50)
    rig.sleep(1)
    waiters = [rig.ask(output=30) for _ in range(4)]
    assert [claim.wait_seconds for claim in waiters] == pytest.approx([1, 4, 4, 7], rel=0.01)
    with pytest.raises(kvtier.Overloaded) as refusal:
        rig.ask(output=30, wait=0)
    assert refusal.value.retry_after == pytest.approx(7, rel=0.01)


def test_in_a_line_that_is_about_to_start_short_work_passes_nobody():
    rig = Rig(8)
    holders = [rig.ask() for _ in range(8)]
    long, short = rig.ask(output=900), rig.ask(output=10)
    assert list(rig.scheduler.queue) == [long, short]
    later_long, later_short = rig.ask(output=900), rig.ask(output=10)
    premium = rig.ask(rank="premium", output=900)
    assert list(rig.scheduler.queue) == [premium, long, short, later_short, later_long]
    assert all(held(*holders))


def test_a_holder_that_has_grown_is_expected_to_use_what_it_grew_by():
    rig = Rig(1, ladder={"close_gate": False})
    for more in (10, 20, 40, 80) * 8:
        claim = rig.ask(output=10)
        rig.admission.grow(claim, claim.tokens + more, rig.now)
        rig.now += (10 + more) / 10
        rig.release(claim)
    rig.sleep(30)
    for more in (10, 80):
        holder = rig.ask(output=10)
        rig.sleep(1)
        rig.admission.grow(holder, holder.tokens + more, rig.now)
        with pytest.raises(kvtier.Overloaded) as refusal:
            rig.ask(wait=0)
        assert refusal.value.retry_after == pytest.approx(more / 10, rel=0.02)
        rig.admission.release(holder, rig.now, is_done=False)


@pytest.mark.parametrize("seed", range(3))
def test_the_books_balance_whatever_happens(seed):
    dice = random.Random(seed)
    rig = Rig(6, 1000, long_context_tokens=250, queue_length=12, queue_ageing=2, yield_after=0.3)
    admission, scheduler, claims = rig.admission, rig.scheduler, []
    for _ in range(1500):
        claims = [claim for claim in claims if claim.state is not ClaimState.OVER]
        claim, action = claims and dice.choice(claims), dice.randrange(9) if claims else 0
        try:
            if action < 3:
                rank, old = dice.choice(["premium", "paid", "free"]), dice.random() < 0.7
                size = dice.randrange(400), dice.randrange(3) * 20
                claims.append(rig.ask(*size, rank=rank, old=old, wait=dice.randrange(9)))
            elif action < 5:
                rig.release(claim)
            elif action == 5:
                admission.grow(claim, claim.tokens + dice.randrange(200), rig.now)
            elif action == 6:
                admission.give_way(claim, rig.now)
            elif action == 7:
                admission.stop_waiting(claim, rig.now)
            else:
                rig.sleep(0.3)
        except (kvtier.Overloaded, kvtier.InvalidArgument):
            pass
        holders = [claim for claim in claims if claim.state is ClaimState.HELD]
        assert len(holders) == len(scheduler.holders) <= 6
        assert sum(claim.tokens for claim in holders) == scheduler.held_tokens <= 1000
        assert len(scheduler.queue) <= 12
        assert holders or not scheduler.queue
    for claim in claims:
        rig.release(claim)
    assert (scheduler.held_tokens, scheduler.long_tokens, admission.limits.tickets) == (0, 0, {})
    assert len(rig.granted) > 100
