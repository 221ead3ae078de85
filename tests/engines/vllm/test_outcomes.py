"""Each request is reported once, with the very tokens that the engine's passes did not compute."""

import zlib
from types import SimpleNamespace

import pytest

from kvtier.server.monitoring.panels import board
from kvtier.wire.v1.watch_pb2 import Overview
from tests.engines.vllm import stubs
from tests.engines.vllm.configs import full, recurrent, sliding
from tests.support.kv import tokens_for
from tests.support.requests import accounts, causes, differing, main_cause, requests_of, split_after

PROMPT = tokens_for(1, 600)
LAYOUTS = {
    "full": [full()],
    "windowed": [full(), sliding(300)],
    "hybrid": [full(block_size=96), recurrent()],
    "pure": [recurrent()],
}


@pytest.fixture
def model(request):
    return request.node.nodeid


def figures(daemon, requests):
    """As `top` and the page show them, for all that this daemon has counted."""
    split_after(daemon, requests)
    shown = board(Overview(rates=daemon.status()["counters"])).figures
    return [shown[name] for name in ("engine's own hits", "kvtier's hits", "computed")]


@pytest.fixture
def fresh(frail):
    """The daemon of `start`, with no counts."""
    frail.kill()
    return frail.start()


def test_the_engines_own_hits_are_not_kvtiers(start, frail, fresh):
    engine = start(caching=True)
    for _ in range(2):
        assert engine.run(PROMPT, 1).promised == 0
    assert figures(fresh, 2) == ["49%", "0%", "51%"]
    assert split_after(fresh, 2).saved_seconds == 0


def test_three_misses_of_five_are_no_full_hit(start, frail, fresh):
    engine = start()
    for seed in (1, 2, 3, 1, 2):
        engine.run(tokens_for(seed, 600), 1)
    assert figures(fresh, 5) == ["0%", "39%", "61%"]
    # A pass of the scripted engine takes 2 ms a token.
    split = split_after(fresh, 5)
    assert (split.saved_seconds, split.is_guessed) == (pytest.approx(2 * 592 * 0.002, 0.1), False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_groups_and_preemptions_count_once(start, daemon, session, model, layout):
    engine = start(specs=LAYOUTS[layout], tensor=2, stages=2)
    first = engine.run(tokens_for(zlib.crc32(model.encode()), 600), 20, session)
    daemon.move(session, "disk")
    prompt = [*first.all_token_ids, *range(30)]
    second = engine.add(prompt, 5, session)
    engine.step_until(lambda: second.num_output_tokens == 2)
    hit = len(prompt) + 1 - second.computed
    engine.preempt(second)
    engine.drain()
    found = requests_of(daemon, model, 2)
    assert [one["id"] for one in found] == [first.request_id, second.request_id]
    assert found[0]["reasons"] == {"new": 600}
    sources, reasons = found[1]["sources"], found[1]["reasons"]
    assert sources.get("disk", 0) + sources.get("host", 0) == hit > 600
    assert reasons == {"partial": 620 - hit, "new": 30}
    assert [one["reason"] for one in causes(daemon, found[1])] == ["partial", "new"]


@pytest.mark.parametrize("layout", ["full", "windowed"])
def test_a_load_that_fails_is_no_hit(start, daemon, session, histories, model, layout):
    engine = start(specs=LAYOUTS[layout], tensor=2)
    engine.run(PROMPT[:512], 1, session + " too")
    engine.run(PROMPT, 1, session)
    request = engine.add(PROMPT, 1, session)
    engine.await_lookups()
    histories.drop(session)
    engine.drain()
    account = accounts(daemon, model, 3)[-1]
    assert account.get("host", 0) == 600 - request.computed < request.promised
    assert account["failed"] == request.promised - account.get("host", 0)


def test_a_declined_hit_is_computed_and_says_so(start, daemon, session, model):
    engine = start()
    engine.run(PROMPT, 1, session)
    engine.await_saves()
    # Now prefill is known to take next to no time.
    for cache in engine.ranks[0].connector._worker._transfers.caches._caches.values():
        cache[0].report(prefills=[(0, end, end * 1e-9) for end in (100, 600, 4000) * 100])
    assert engine.run(PROMPT, 1, session).promised == 0
    assert accounts(daemon, model, 2)[-1]["declined"] >= 592
    assert "was declined" in main_cause(daemon, model, 2)["text"]


def test_requests_during_an_outage_count_when_it_ends(start, frail, fresh):
    engine = start()
    fresh.kill()
    for seed in range(3):
        engine.run(tokens_for(seed, 600), 1)
    assert split_after(fresh.start(), 3).reasons == {"outage": 1800}


def test_what_is_not_looked_up_and_what_another_connector_brings(start, daemon, model):
    engine = start()
    engine.run(PROMPT, 1, skip_reading_prefix_cache=True)
    request = engine.add(tokens_for(2, 600), 1, may_mix=True)
    engine.await_lookups()
    # As MultiConnector does, once its other connector has been chosen.
    engine.manager.allocate(request.request_id, 0, 592, [])
    engine.connector.update_state_after_alloc(request, None, 0)
    request.num_computed_tokens = 592
    request.prefill_stats = SimpleNamespace(num_external_cached_tokens=592)
    engine.drain()
    assert accounts(daemon, model, 2) == [{"uncached": 600}, {"connector": 592, "new": 8}]


def test_explain_names_what_differs_in_the_engines_own_words(start, daemon, model, monkeypatch):
    prompt = tokens_for(77, 600)
    engine = start()
    engine.run(prompt, 1, images=[(100, 50, "cat")])
    expected = []

    def run(name, engine, images=((100, 50, "cat"),), **fields):
        assert engine.run(prompt, 1, images=images, **fields).promised < 100
        expected.append([name])
        requests_of(daemon, model, len(expected) + 1)

    run("salt", engine, cache_salt="acme")
    run("image or other media at token 100", engine, [(100, 50, "dog")])
    run("weights", start(weights="second"))
    run("KV cache dtype", start(changes={"cache_config.cache_dtype": "fp8"}))
    run("ranks", start(tensor=2))
    run("attention backend or hardware", start(changes={"backend": "FLASHINFER"}))
    monkeypatch.setattr(stubs.package.outcomes.vllm, "__version__", "0.99.0")
    run("engine version", start())
    found = [causes(daemon, one) for one in requests_of(daemon, model, len(expected) + 1)[1:]]
    main = [max(one, key=lambda cause: cause["end"] - cause["start"]) for one in found]
    assert list(map(differing, main)) == expected
