"""A prefiller and a decoder. The decoder checks every byte that it attends to."""

import functools
import threading

import pytest

import kvtier
from tests.engines.vllm.configs import full, recurrent, sliding
from tests.engines.vllm.linked import Linked, prefill
from tests.engines.vllm.stubs import package
from tests.support.kv import tokens_for

PROMPT, MORE = tokens_for(1, 700), tokens_for(2, 30)
PATIENT, HASTY = {"handoff_timeout": 60}, {"handoff_timeout": 0.05}
MODELS = {
    "full": [full()],
    "windowed": [full(), sliding(100)],
    "hybrid": [full(block_size=192), recurrent()],
}


def hold_saves(engine):
    """Its workers' saves begin only once the event is set."""
    may_save = threading.Event()
    for rank in engine.ranks:
        transfers = rank.connector._worker._transfers
        transfers.save = lambda *job, save=transfers.save: may_save.wait(60) and save(*job)
    return may_save


def decode(engine, prompt, parameters, outputs=1, **fields):
    return engine.run(prompt, outputs, kv_transfer_params=parameters, **fields)


@pytest.mark.parametrize("named", [False, True], ids=["bare", "session"])
@pytest.mark.parametrize("specs", MODELS.values(), ids=MODELS)
def test_a_decoder_waits_for_what_its_prefiller_is_saving(start, session, histories, specs, named):
    prefiller, decoder = (start(PATIENT, specs=specs, tensor=2) for _ in "pd")
    may_save = hold_saves(prefiller)
    parameters = prefill(prefiller, PROMPT, session if named else None)
    first = decoder.add(PROMPT, 20, kv_transfer_params=parameters)
    other = decoder.add(MORE, 30)
    decoder.step_until(lambda: other.stop)
    assert not first.computed
    may_save.set()
    prefiller.drain()
    decoder.drain()
    assert first.promised >= 684 and first.computed == 719 - first.promised

    # The next turn's prefiller goes on from the decoder's reply.
    prompt = first.all_token_ids + MORE
    parameters = {"do_remote_decode": True, "session_id": session if named else None}
    turn = prefiller.run(prompt, 1, kv_transfer_params=parameters)
    second = decode(decoder, prompt, turn.answer, 5)
    assert turn.promised >= 704 and second.promised >= len(prompt) - 16
    assert decoder.failed_requests == decoder.failed_blocks == 0
    if named:
        assert histories.history(session) == second.all_token_ids


def test_a_prefiller_that_dies_is_a_shorter_hit(start):
    prefiller, decoder = start(), start(HASTY)
    prefiller.run(PROMPT[:300], 1)
    for rank in prefiller.ranks:
        rank.connector._worker._is_writer = False
    request = decode(decoder, PROMPT, prefill(prefiller, PROMPT))
    assert (request.promised, request.computed) == (288, 700 - 288)


def test_nothing_is_awaited_that_will_not_be_saved(start):
    only_loads = {"kv_transfer_config.is_kv_producer": False}
    parameters = prefill(start(changes=only_loads), PROMPT)
    decoder = start({"handoff_timeout": 600})
    assert decode(decoder, PROMPT, parameters).promised == 0
    wrong = [{"tokens": -1}, {"age_milliseconds": 10**400}]
    for fields in ("700", {"tokens": "700"}, *(parameters["kvtier_handoff"] | it for it in wrong)):
        assert decode(decoder, MORE, {"kvtier_handoff": fields}).stop == "length"


def test_a_proxy_may_ask_both_at_once(start):
    prefiller, decoder = start(), start(PATIENT)
    request = decoder.add(PROMPT, 1, kv_transfer_params={"do_remote_prefill": True})
    decoder.step()
    prefill(prefiller, PROMPT)
    decoder.drain()
    assert request.promised == 688


@pytest.mark.parametrize("last_turn", ["ended", "running", "aborted"])
@pytest.mark.parametrize("model", ["full", "hybrid"])
def test_a_proxy_may_name_the_session_to_the_decoder_alone(
    start, daemon, session, histories, model, last_turn
):
    prefiller, decoder = (start(PATIENT, specs=MODELS[model]) for _ in "pd")
    prompt = PROMPT[:600]

    def begin_turn():
        parameters = prefill(prefiller, prompt) | {"session_id": session}
        prefiller.drain()
        return decoder.add(prompt, 5, kv_transfer_params=parameters)

    for _ in "12":
        request = begin_turn()
        decoder.drain()
        assert request.promised >= len(prompt) - 16
        prompt = request.all_token_ids + MORE
    assert histories.history(session) == request.all_token_ids
    if last_turn == "running":
        begin_turn().arrival_time -= 600
    elif last_turn == "aborted":
        decoder.finish(begin_turn(), "abort")
        decoder.drain()
    assert histories.delete(session)
    decoder.drain()
    assert daemon.invalidate(histories.spec.name)["chunks"] == 0


def test_a_decoder_takes_a_hit_that_is_slower_than_prefill(start, daemon):
    prefiller, decoder = start(), start(PATIENT)
    parameters = prefill(prefiller, PROMPT)
    prefiller.drain()
    scheduler = decoder.connector._scheduler
    (cache,) = scheduler._lookups._caches.of(scheduler.origins.current(None, 0).weights, "")
    cache.report(prefills=[(0, end, 1e-8) for end in range(1000, 2024)], busy=0)
    assert decode(decoder, PROMPT, parameters).promised == 688
    assert decoder.run(PROMPT, 1).promised == 0


def test_a_late_prefiller_cuts_no_reply_off_and_an_edit_replaces_it(start, session, histories):
    prefiller, decoder = start(), start(HASTY)
    may_save = hold_saves(prefiller)
    reply = decode(decoder, PROMPT, prefill(prefiller, PROMPT, session), 20)
    may_save.set()
    prefiller.drain()
    assert histories.history(session) == reply.all_token_ids
    prefill(prefiller, edited := PROMPT[:400] + MORE, session)
    prefiller.drain()
    assert histories.history(session) == edited


def test_a_delete_during_the_prefill_outlasts_the_decoder(start, session, histories):
    prefiller, decoder = start(), start(HASTY)
    prefiller.run(MORE, 1, kv_transfer_params={"session_id": session})
    prefiller.drain()
    parameters = {"do_remote_decode": True, "session_id": session}
    turn = prefiller.add(MORE + PROMPT, 1, kv_transfer_params=parameters)
    turn.arrival_time -= 600  # Far longer than its answer takes to reach the decoder.
    histories.delete(session)
    prefiller.drain()
    decode(decoder, MORE + PROMPT, turn.answer, 5)
    decoder.drain()
    with pytest.raises(kvtier.SessionNotFound):
        histories.history(session)


def linked(start, is_first=True, **options):
    return start(PATIENT, beside=functools.partial(Linked, is_first=is_first), **options)


@pytest.mark.parametrize("is_first", [True, False], ids=["link-first", "kvtier-first"])
def test_beside_a_link_the_link_brings_the_prompt_and_kvtier_the_reply(start, session, is_first):
    prefiller, decoder, prompt = linked(start, is_first), linked(start, is_first), PROMPT
    for hit in (0, 736):
        parameters = {"do_remote_decode": True, "session_id": session}
        turn = prefiller.run(prompt, 1, kv_transfer_params=parameters)
        reply = decode(decoder, prompt, turn.answer, 50)
        assert (turn.promised, reply.promised) == (hit, len(prompt) - 1)
        prompt = reply.all_token_ids + MORE


def test_kvtier_stands_in_for_a_link_that_fails(start):
    prefiller, decoder = linked(start), linked(start)
    parameters = prefill(prefiller, PROMPT) | {"kv": None}
    prefiller.drain()
    request = decode(decoder, PROMPT, parameters)
    assert (decoder.failed_requests, request.computed) == (1, 700 - 688)


@pytest.mark.parametrize("fault", ["weights", "prompt", "salt", "no kvtier"])
def test_linked_kv_that_nobody_vouches_for_is_never_stored(start, session, histories, fault):
    prefiller = linked(start, weights="other" if fault == "weights" else "first")
    decoder = linked(start, caching=True, blocks=60)
    # Its blocks then bear the marks of its own weights.
    decoder.run(tokens_for(3, 900), 1)
    asked = tokens_for(4, 700) if fault == "prompt" else PROMPT
    prefiller.connector._scheduler._saves_kv = False
    parameters = prefill(prefiller, asked, cache_salt="a" if fault == "salt" else None)
    if fault == "no kvtier":
        del parameters["kvtier_handoff"]
    reply = decode(decoder, PROMPT, parameters | {"session_id": session}, 20, may_mix=True)
    assert decoder.connector.linked_tokens == 699
    assert histories.history(session) == reply.all_token_ids
    # This one starts from the same blocks, in vLLM's own cache.
    decoder.run(PROMPT + MORE, 1, may_mix=True)
    assert start().run(PROMPT, 1).promised == 0


def test_a_link_may_cut_the_prompt_after_the_lookup_has_begun(start):
    specs = MODELS["hybrid"]
    start(specs=specs).run(PROMPT[:699], 1)
    engine = start(specs=specs, beside=functools.partial(Linked, is_first=False, cuts_prompts=True))
    request = engine.run(PROMPT, 1, kv_transfer_params={"do_remote_decode": True})
    assert 0 < request.promised < 699


def test_the_plugin_finds_its_settings_within_a_multi_connector():
    ours = {"kv_connector": "KvtierConnector", "kv_connector_extra_config": {"address": "here"}}
    theirs = {"kv_connector": "NixlConnector"}

    def multi(*connectors):
        extra = {"connectors": connectors}
        return {"kv_connector": "MultiConnector", "kv_connector_extra_config": extra}

    found = map(package.settings.extra_config_in, [ours, multi(theirs, multi(ours)), multi(theirs)])
    assert list(found) == [{"address": "here"}, {"address": "here"}, None]


def test_many_waits_hold_up_no_other_lookup_and_each_ends_with_its_save(start):
    prefiller, decoder = start(), start(PATIENT)
    decoder.run(PROMPT, 1)
    may_save, prompts = hold_saves(prefiller), [tokens_for(seed, 40) for seed in range(10, 20)]
    waiting = [decoder.add(it, 1, kv_transfer_params=prefill(prefiller, it)) for it in prompts]
    hit = decoder.add(PROMPT, 1)
    decoder.step_until(lambda: hit.stop)
    assert hit.promised == 688 and not any(request.computed for request in waiting)
    may_save.set()
    prefiller.drain()
    decoder.drain()
    assert {request.promised for request in waiting} == {32}
