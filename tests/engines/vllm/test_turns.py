"""Hits. The engine checks every byte of them."""

import pytest

import kvtier
from tests.engines.vllm.configs import BLOCK, drafts, full, local, sliding
from tests.engines.vllm.engine import TOKEN_SECONDS
from tests.engines.vllm.stubs import package
from tests.support.daemon import wait_until
from tests.support.kv import tokens_for

PROMPT = tokens_for(1, 600)
MORE = tokens_for(2, 30)


def caches_of(engine, daemon):
    scheduler = engine.connector._scheduler
    weights = scheduler.origins.current(None, 0).weights
    return [daemon.cache(cache.spec) for cache in scheduler._lookups._caches.of(weights)]


def test_the_second_turn_loads_the_prompt_and_the_reply(start, session, histories):
    first = start().run(PROMPT, 50, session)
    assert (first.promised, first.answer) == (0, None)
    assert histories.history(session) == first.all_token_ids
    second = start().run(first.all_token_ids + MORE, 5, session)
    assert (second.promised, second.computed) == (640, 650 + 30 + 4 - 640)
    assert histories.history(session) == second.all_token_ids


@pytest.mark.parametrize(
    ("length", "hit"), [(1, 0), (16, 0), (17, 16), (255, 240), (256, 240), (257, 256)]
)
def test_a_repeated_prompt_leaves_a_token_to_compute(start, session, length, hit):
    engine = start()
    for prompt, name in ((PROMPT, None), (tokens_for(3, 300), session)):
        engine.run(prompt[:length], 1, name)
        again = engine.run(prompt[:length], 1, name)
        assert (again.promised, again.computed) == (hit, length - hit)


def test_an_edited_conversation_replaces_the_history(start, session, histories):
    engine = start()
    engine.run(PROMPT, 20, session)
    edited = engine.run(PROMPT[:300] + MORE, 3, session)
    assert edited.promised == 288
    assert histories.history(session) == edited.all_token_ids


def test_a_deleted_session_leaves_no_kv(start, session, histories):
    engine = start(specs=[full(), sliding(100)])
    engine.run(PROMPT, 20, session)
    assert histories.delete(session)
    assert engine.run(PROMPT, 1).promised == 0


def test_a_turn_that_follows_at_once_waits_for_the_last_one_s_save(start, session):
    engine = start()
    first = engine.add(PROMPT, 50, session)
    engine.step_until(lambda: first.stop)
    assert engine.connector.has_pending_push_work()
    assert engine.run(first.all_token_ids + MORE, 1, session).promised == 640


def test_a_load_begins_where_the_engine_s_own_hit_ends(start):
    start().run(PROMPT, 1)
    engine = start(caching=True)
    engine.run(PROMPT[:100], 1)
    request = engine.run(PROMPT, 1)
    assert (request.promised, request.computed) == (592 - 96, 600 - 592)


def test_no_lookup_is_awaited_that_could_not_lengthen_the_hit(start, session):
    engine = start(caching=True)
    first = engine.add(PROMPT, 50, session)
    engine.step_until(lambda: first.stop)
    requests = [engine.add(first.all_token_ids + MORE, 2, session), engine.add(PROMPT, 2)]
    engine.step()
    assert engine.running == requests


def test_a_sure_miss_runs_at_once_even_if_the_daemon_hangs(start, frail, session):
    engine = start(tensor=2)
    engine.run(PROMPT, 1)
    frail.pause()
    misses = [engine.add(tokens_for(7, 600), 2, name) for name in (None, session)]
    hit = engine.add(PROMPT, 2)
    engine.step()
    assert engine.running == misses
    frail.resume()
    engine.drain()
    assert hit.promised == 592


def test_a_lookup_that_answers_soon_costs_no_step(start, monkeypatch):
    monkeypatch.setattr(package.scheduler.scheduler, "_ANSWER_SECONDS", 30)
    engine = start()
    engine.run(PROMPT, 1)
    request = engine.add(PROMPT, 1)
    engine.step()
    assert request.promised == 592


def test_an_idle_engine_waits_for_its_saves_within_a_step(start, session, monkeypatch):
    monkeypatch.setattr(package.worker.worker, "_IDLE_STEP_SECONDS", 30)
    engine = start()
    request = engine.add(PROMPT, 1, session)
    engine.step_until(lambda: request.stop)
    engine.step()
    assert not engine.connector.has_pending_push_work()


def test_a_hit_that_has_to_queue_comes_up_from_disk(start, session, daemon):
    start().run(PROMPT, 1, session)
    daemon.move(session, "disk")
    engine = start(budget=100, blocks=50)
    long = engine.add(tokens_for(3, 200), 500)
    engine.step_until(lambda: long.num_output_tokens)
    queued = engine.add(PROMPT, 1, session)
    engine.await_lookups()
    engine.step()
    wait_until(lambda: daemon.show(session)["kv"][0]["tiers"].get("host"))
    assert not queued.promised
    engine.finish(long, "abort")
    engine.drain()
    assert queued.promised == 592


def test_a_burst_beyond_the_queue_of_lookups_still_hits(start, monkeypatch):
    monkeypatch.setattr(package.scheduler.lookups, "MAX_PENDING", 2)
    engine = start()
    engine.run(PROMPT, 1)
    requests = [engine.add(PROMPT, 1) for _ in range(8)]
    engine.drain()
    assert [request.promised for request in requests] == [592] * 8


@pytest.mark.parametrize(("outputs", "blocks", "saves"), [(16, 45, 1), (17, 45, 2), (17, 512, 1)])
def test_only_a_long_reply_in_a_tight_pool_has_its_prompt_saved_first(
    start, session, daemon, outputs, blocks, saves
):
    before = daemon.counter("saves")
    first = start(blocks=blocks).run(PROMPT, outputs, session)
    assert daemon.counter("saves") - before == saves
    assert start().run(first.all_token_ids + MORE, 1, session).promised == 608


def test_a_chunked_prefill_is_saved_as_it_goes(start):
    prompt = tokens_for(4, 2500)
    slow = start(budget=300)
    request = slow.add(prompt, 1)
    slow.step_until(lambda: request.num_computed_tokens == 1500)
    slow.preempt(request)
    slow.drain()
    assert (request.promised, request.computed) == (1024, 1500 + 2500 - 1024)
    assert start(budget=100).run(prompt, 1).promised == 2496


@pytest.mark.parametrize("specs", [[full()], [full(), sliding(100)]], ids=["full", "hybrid"])
def test_eight_conversations_in_a_pool_that_forces_preemption(start, session, daemon, specs):
    engine = start(specs=specs, blocks=70 + 20 * (len(specs) - 1), budget=128)
    chats = {f"{session}-{number}": tokens_for(number, 270) for number in range(8)}
    firsts = {name: engine.add(prompt, 100, name) for name, prompt in chats.items()}
    # The passes take no time, so one request might otherwise end before the next begins.
    while engine.waiting or engine.running:
        engine.await_saves()
        engine.await_lookups()
        engine.step()
    engine.drain()
    assert any(request.num_preemptions and request.promised for request in firsts.values())
    seconds = [engine.add(first.all_token_ids + MORE, 40, name) for name, first in firsts.items()]
    engine.drain()
    assert all(request.promised >= 368 for request in seconds)
    assert engine.failed_blocks == engine.failed_requests == 0
    daemon.assert_sound()


def test_an_abort_keeps_what_was_computed_and_no_more(start, session):
    engine = start(budget=200)
    request = engine.add(PROMPT, 5, session)
    engine.step_until(lambda: request.num_computed_tokens == 400)
    # As under asynchronous scheduling, where a step is counted before it has run.
    request.num_computed_tokens, request.num_in_flight_tokens = 600, 200
    engine.finish(request, "abort")
    assert engine.run(PROMPT, 1, session).promised == 400


def test_an_abort_before_the_first_pass_saves_nothing(start, session, histories):
    engine = start()
    engine.finish(engine.add(PROMPT, 5, session), "abort")
    engine.drain()
    with pytest.raises(kvtier.SessionNotFound):
        histories.history(session)


def test_an_abort_after_a_preemption_saves_the_history_alone(start, session, histories):
    engine = start(blocks=50)
    request = engine.add(PROMPT, 50, session)
    engine.step_until(lambda: request.num_output_tokens == 30)
    engine.preempt(request)
    engine.finish(request, "abort")
    engine.drain()
    assert histories.history(session) == request.all_token_ids
    assert engine.run(request.all_token_ids, 1, session).promised == 512


WINDOWED = {
    "hybrid": [full(), sliding(300), sliding(300)],
    "sliding": [sliding(130)],
    "narrower-than-a-block": [sliding(5), full()],
    "two-windows": [sliding(64), sliding(512)],
    "local": [local(512), full()],
    "two-block-sizes": [full(block_size=2 * BLOCK), sliding(200)],
}


@pytest.mark.parametrize("specs", WINDOWED.values(), ids=WINDOWED)
def test_a_window_hits_at_the_end_and_further_back(start, session, specs):
    first = start(specs=specs, budget=170).run(PROMPT, 300, session)
    engine = start(specs=specs)
    assert 512 <= engine.run(PROMPT[:590] + MORE, 2).promised <= 590
    second = engine.run(first.all_token_ids + MORE, 200, session)
    assert second.promised == 896
    assert engine.run(second.all_token_ids + MORE, 1, session).promised == 1120
    assert engine.failed_requests == 0


@pytest.mark.parametrize("specs", [[full()], *WINDOWED.values()], ids=["full", *WINDOWED])
def test_without_a_session_a_turn_matches_to_the_block(start, specs):
    first = start(specs=specs, tensor=2).run(PROMPT, 101)
    engine, block = start(specs=specs, tensor=2), max(spec.block_size for spec in specs)
    for shared in (680, 700):
        again = engine.run(first.all_token_ids[:shared] + MORE, 1)
        assert again.promised == shared - shared % block
    assert engine.failed_requests == engine.failed_blocks == 0


def test_only_the_window_is_loaded(start, session, daemon):
    engine = start(specs=[sliding(100)])
    engine.run(PROMPT, 1, session)
    before = daemon.counter("requested_tokens")
    assert engine.run(PROMPT, 1, session).promised == 592
    assert daemon.counter("requested_tokens") - before == 592 - 480


def test_blocks_that_left_the_window_are_never_saved(start, session, histories):
    engine = start(specs=[full(), sliding(100)])
    first = engine.run(PROMPT, 1, session)
    second = engine.add(first.all_token_ids, 200, session)
    engine.step_until(lambda: second.num_output_tokens)
    # The daemon now lacks the head, of which the engine has only null blocks.
    histories.drop(session)
    engine.drain()
    assert engine.run(PROMPT[:300], 1).promised == 0
    assert engine.run(second.all_token_ids, 1, session).promised == 800


def test_prefill_timings_reach_the_cost_model(start, daemon):
    engine = start(budget=256, stages=2)
    engine.run(tokens_for(5, 3000), 1)
    for cache in caches_of(engine, daemon):
        # Two stages, at a load that makes them dearer still.
        least = 2 * 1000 * TOKEN_SECONDS
        wait_until(lambda c=cache, s=least: c.plan(None, tokens_for(6, 1000)).recompute_seconds > s)


def test_a_hit_that_is_slower_than_prefill_is_turned_down(start, daemon):
    engine = start()
    engine.run(PROMPT, 1)
    (cache,) = caches_of(engine, daemon)
    cache.report(prefills=[(0, end, 1e-8) for end in range(1000, 2024)], busy=0)
    assert engine.run(PROMPT, 1).promised == 0


def test_the_engine_s_capacity_is_offered_once_for_all_ranks(start, histories):
    start(tensor=2, stages=2, specs=[full(), sliding(100)])
    with histories.admit("a", tokens=8000, timeout=0):
        with pytest.raises(kvtier.Overloaded), histories.admit("b", tokens=200, timeout=0):
            pass
        with (
            histories.admit("b", tokens=10, timeout=0),
            histories.admit("c", tokens=10, timeout=0),
            pytest.raises(kvtier.Overloaded),
            histories.admit("d", tokens=10, timeout=0),
        ):
            pass


@pytest.mark.parametrize(("role", "hits"), [("producer", (0, 592)), ("consumer", (0, 0))])
def test_a_producer_only_saves_and_a_consumer_only_loads(start, role, hits):
    other = "consumer" if role == "producer" else "producer"
    engine = start(changes={f"kv_transfer_config.is_kv_{other}": False})
    engine.run(PROMPT, 1)
    assert (engine.run(PROMPT, 1).promised, start().run(PROMPT, 1).promised) == hits


@pytest.mark.parametrize("specs", [[full()], [full(), sliding(100)]], ids=["full", "hybrid"])
def test_with_an_eagle_draft_the_last_block_of_a_hit_is_computed_again(start, session, specs):
    engine = start(specs=specs, changes={"speculative_config": drafts("eagle")})
    first = engine.run(PROMPT, 50, session)
    assert engine.run(first.all_token_ids + MORE, 1, session).promised == 640 - BLOCK
    # A window of 100 tokens makes chunks of 96.
    assert engine.run(PROMPT[:530] + MORE, 1).promised == (512, 480)[len(specs) - 1] - BLOCK
    assert engine.failed_requests == engine.failed_blocks == 0


def test_draft_kv_that_a_later_pass_rewrites_is_not_saved(start, session):
    changes = {"speculative_config": drafts("mtp"), "num_prefill_lookahead_tokens": 3}
    engine = start(changes=changes)
    engine.run(PROMPT[:513], 1, session)
    assert engine.run(PROMPT, 1, session).promised == 496 - BLOCK


def test_an_engine_that_returns_routed_experts_saves_and_never_loads(start):
    engine = start(changes={"aux_output_config.enabled": True})
    assert [engine.run(PROMPT, 1).promised for _ in "12"] == [0, 0]
    assert start().run(PROMPT, 1).promised == 592
