"""Recurrent and hybrid models. Each pass of the engine checks the state that it starts from."""

import contextlib
import random

import pytest

import kvtier
from tests.engines.vllm.configs import drafts, full, recurrent, sliding
from tests.engines.vllm.stubs import package
from tests.support.kv import tokens_for

# So a chunk has 192 tokens, and 256 where there is no attention.
WIDE = 96
HYBRID = [full(block_size=WIDE), recurrent(), recurrent()]
LAYOUTS = {
    "hybrid": HYBRID,
    "aligned": [recurrent(WIDE), full(block_size=WIDE)],
    "windowed": [recurrent(WIDE), full(block_size=WIDE), sliding(200, block_size=WIDE)],
    "pure": [recurrent()],
}
PROMPT = tokens_for(1, 600)
MORE = tokens_for(2, 30)
BEFORE_PROMPT_END = 600 - 16


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_turn_goes_on_from_the_end_of_the_last(start, session, histories, layout, runs_ahead):
    options = {"specs": LAYOUTS[layout], "tensor": 2, "stages": 2, "runs_ahead": runs_ahead}
    first = start(**options).run(PROMPT, 20, session)
    assert histories.history(session) == first.all_token_ids
    second = start(**options).run(first.all_token_ids + MORE, 2, session)
    # A step that was scheduled ahead has taken in the last token too.
    assert second.promised == 619 + runs_ahead
    assert second.computed == 651 - second.promised


@pytest.mark.parametrize("end", [5 * WIDE - 1, 5 * WIDE, 5 * WIDE + 1, 6 * WIDE, 50])
def test_a_turn_may_end_anywhere_in_a_block(start, session, end):
    engine = start(specs=LAYOUTS["aligned"])
    first = engine.run(PROMPT[: end - 2], 3, session)
    assert engine.run(first.all_token_ids + MORE, 2, session).promised == end


def test_a_changed_reply_or_an_edit_falls_back_to_the_snapshot_before_it(start, session):
    engine = start(specs=HYBRID, budget=100)
    first = engine.run(PROMPT, 20, session)
    retold = engine.run(first.all_token_ids[:595] + tokens_for(3, 200), 20, session)
    assert retold.promised == BEFORE_PROMPT_END
    edited = engine.run(retold.all_token_ids[:700] + MORE, 3, session)
    # That is where the second turn left the first.
    assert edited.promised == 595
    assert engine.run(PROMPT[:100] + MORE, 3, session).promised == 0


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("layout", ["hybrid", "aligned", "pure"])
def test_without_a_session_a_reply_is_kept_to_its_end(start, layout, runs_ahead):
    engine = start(specs=LAYOUTS[layout], runs_ahead=runs_ahead)
    prompt = PROMPT + tokens_for(3, 160)
    first = engine.run(prompt, 12)
    assert engine.run(first.all_token_ids + MORE, 2).promised == 771 + runs_ahead
    assert engine.run(prompt + MORE, 2).promised == 760 - 16


def test_the_place_where_prompts_branch_gets_a_snapshot(start):
    engine = start(specs=HYBRID)
    system = tokens_for(4, 5 * 192 + 20)
    hits = [engine.run(system + tokens_for(seed, 3000), 1).promised for seed in (5, 6, 7)]
    assert hits[1] < hits[2] == 5 * 192


def test_an_abort_in_the_prefill_keeps_what_was_computed(start, session):
    engine = start(specs=HYBRID, budget=50)
    request = engine.add(PROMPT, 5, session)
    engine.step_until(lambda: request.computed > 300)
    engine.finish(request, "abort")
    engine.drain()
    assert engine.run(PROMPT, 1, session).promised == request.computed


def test_a_preempted_request_goes_on_from_a_snapshot_of_its_reply(start, monkeypatch):
    monkeypatch.setattr(package.scheduler.snapshots, "_RESCUE_TOKENS", 20)
    # With so few blocks, no snapshot is held back for the turn's end.
    engine = start(specs=LAYOUTS["aligned"], blocks=10)
    request = engine.add(PROMPT[:570], 20)
    engine.step_until(lambda: request.num_tokens == 580)
    engine.await_saves()
    engine.preempt(request)
    engine.drain()
    assert request.promised == 576


def test_a_state_that_goes_after_the_lookup_is_never_computed_on(start, session, histories):
    engine = start(specs=HYBRID, tensor=2)
    engine.run(PROMPT, 1, session + " too")
    first = engine.run(PROMPT, 20, session)
    request = engine.add(first.all_token_ids + MORE, 3, session)
    engine.await_lookups()
    # The other session keeps all of attention's whole blocks.
    histories.drop(session)
    engine.drain()
    assert (request.promised, request.computed, engine.failed_requests) == (619, 652, 1)


def test_a_reset_takes_back_the_blocks_that_hold_a_reply_s_snapshot(start):
    engine = start(specs=HYBRID)
    request = engine.add(PROMPT[:570], 20)
    engine.step_until(lambda: request.num_tokens > 580)
    assert engine.reset_prefix_cache(reset_running_requests=True)
    engine.drain()


def test_a_state_of_two_sets_of_weights_is_not_stored(start, session):
    engine = start(specs=[recurrent()])
    request = engine.add(PROMPT, 10, session, may_mix=True)
    engine.step_until(lambda: request.num_output_tokens)
    engine.update("second")
    engine.drain()
    turn = engine.run(request.all_token_ids + MORE, 5, session)
    assert turn.promised == 0
    # A hit in mid-block is no reason to stop storing after an update.
    for _ in range(2):
        before, turn = turn, engine.run(turn.all_token_ids + MORE, 5, session)
        assert turn.promised == before.num_tokens - 1


def test_a_save_that_queued_before_a_failed_pass_stores_no_snapshot(start, session):
    engine = start(specs=HYBRID, budget=100)
    request = engine.add(PROMPT, 1, session)
    engine.step_until(lambda: request.computed + 100 >= BEFORE_PROMPT_END)
    engine.await_saves()
    # Its snapshot's save has to wait for this one.
    other = engine.add(MORE, 1, session)
    other.num_output_tokens = 1
    engine.finish(other, "abort")

    def fail(*_):
        raise MemoryError

    engine.ranks[0].forward = fail
    with pytest.raises(MemoryError):
        engine.drain()
    engine.close()
    assert start(specs=HYBRID).run(PROMPT, 1, session).promised < BEFORE_PROMPT_END


def test_a_prefill_does_not_pause_in_an_image_or_where_it_may_not_be_cut(start, session):
    images = [(560, 35, "a cat")]
    engine = start(specs=HYBRID)
    engine.run(PROMPT, 1, session, images=images)
    assert engine.run(PROMPT[:598] + MORE, 1, session, images=images).promised < 560
    whole = start(specs=HYBRID, changes={"scheduler_config.enable_chunked_prefill": False})
    request = whole.add(tokens_for(3, 600), 1, session)
    whole.step_until(lambda: request.computed)
    assert request.computed == 600


def test_a_draft_model_costs_a_hybrid_s_hit_no_block(start, session):
    engine = start(specs=HYBRID, changes={"speculative_config": drafts("mtp")})
    first = engine.run(PROMPT, 20, session)
    assert engine.run(first.all_token_ids + MORE, 2, session).promised == 619


def test_snapshots_are_shared_with_prefix_caching_on_and_off_but_not_across_shapes(start, session):
    layout = [full(block_size=WIDE), recurrent()]
    start(specs=layout).run(PROMPT, 1, session)
    layout[1] = recurrent(WIDE)
    assert start(specs=layout).run(PROMPT + MORE, 1, session).promised == 600
    layout[1] = recurrent(WIDE, shapes=((8, 3),))
    assert start(specs=layout).run(PROMPT + MORE, 1, session).promised == 0


@pytest.mark.parametrize("layout", ["hybrid", "windowed"])
def test_conversations_in_a_small_pool_among_preemptions(start, session, layout):
    engine, chance = start(specs=LAYOUTS[layout], blocks=30, budget=200), random.Random(layout)
    histories, hits = [PROMPT[:400]] * 6, 0
    for turn in range(2):
        requests = [
            engine.add(
                history + tokens_for(10 * turn + at, chance.randint(1, 90)),
                chance.randint(40, 70),
                f"{session}-{at}" if at % 3 else None,
            )
            for at, history in enumerate(histories)
        ]
        # Whether the pool runs out depends on how soon the saves end.
        engine.step_until(lambda: any(one.num_output_tokens > 9 for one in engine.running))
        engine.preempt(engine.running[0])
        engine.drain()
        histories = [request.all_token_ids for request in requests]
        hits += sum(request.promised > 0 for request in requests)
    assert hits


@pytest.mark.parametrize("layout", ["hybrid", "pure"])
def test_a_turn_s_snapshots_outlast_the_daemon(start, frail, session, layout):
    engine = start(specs=LAYOUTS[layout])
    first = engine.run(PROMPT, 20, session)
    frail.flush()
    frail.kill()
    frail.start()
    engine = start(specs=LAYOUTS[layout])
    assert engine.run(first.all_token_ids + MORE, 2, session).promised == 619
    assert engine.run(PROMPT[:590] + MORE, 2, session).promised == BEFORE_PROMPT_END


def test_a_prefill_from_mid_block_stops_at_that_block_s_end(start, session):
    """vLLM's prefix cache takes a block's state for that at its end."""
    engine = start(specs=LAYOUTS["aligned"])
    first = engine.run(PROMPT[:100], 1, session)
    second = engine.add(first.all_token_ids + PROMPT[:200], 1, session)
    engine.step_until(lambda: second.computed)
    assert (second.promised, second.computed) == (100, 2 * WIDE - 100)


@pytest.mark.parametrize(("layout", "requests"), [("hybrid", 4), ("windowed", 3), ("pure", 16)])
def test_admission_charges_each_request_for_its_state(start, histories, layout, requests):
    """A request of two blocks takes those for each attention group, and one for each other."""
    start(specs=LAYOUTS[layout], blocks=17, tensor=2, changes={"scheduler_config.max_num_seqs": 99})
    with contextlib.ExitStack() as tickets:
        for number in range(requests):
            tickets.enter_context(histories.admit(str(number), tokens=2 * WIDE, timeout=0))
        with pytest.raises(kvtier.Overloaded), histories.admit("more", tokens=2 * WIDE, timeout=0):
            pass


def test_a_kernel_that_commits_accepted_drafts_to_the_state_is_refused(start):
    with pytest.raises(kvtier.InvalidArgument, match="--use-replayssm"):
        start(specs=HYBRID, changes={"cache_config.use_replayssm": True})


@pytest.mark.parametrize("layout", ["hybrid", "pure"])
def test_the_daemon_counts_each_loaded_token_as_a_hit(start, session, daemon, layout):
    def hit_tokens():
        return daemon.counter("hit_tokens.host") + daemon.counter("hit_tokens.disk")

    engine = start(specs=LAYOUTS[layout], tensor=2)
    first, before = engine.run(PROMPT, 20, session), hit_tokens()
    assert engine.run(first.all_token_ids + MORE, 2, session).promised == 619
    assert hit_tokens() - before == 619


@pytest.mark.parametrize(("is_v2", "steps"), [(True, [4, 16]), (False, [3, 1, 16])])
def test_no_prefill_step_looks_like_drafts_to_the_v1_runner(start, session, is_v2, steps):
    specs = [full(block_size=WIDE), recurrent(draft_tokens=3)]
    engine = start(specs=specs, changes={"use_v2_model_runner": is_v2})
    request, lengths = engine.add(PROMPT[:20], 1, session), []
    while request.stop is None:
        computed = request.computed
        engine.step()
        lengths.append(request.computed - computed)
    assert list(filter(None, lengths)) == steps


def test_the_v1_runner_is_refused_where_such_a_step_cannot_be_cut(start):
    specs = [full(block_size=WIDE), recurrent(draft_tokens=3)]
    changes = {"use_v2_model_runner": False, "scheduler_config.enable_chunked_prefill": False}
    with pytest.raises(kvtier.InvalidArgument, match="VLLM_USE_V2_MODEL_RUNNER"):
        start(specs=specs, changes=changes)
    changes["compilation_config.cudagraph_mode.has_full_cudagraphs"] = lambda: False
    assert start(specs=specs, changes=changes).run(PROMPT[:20], 1).stop
