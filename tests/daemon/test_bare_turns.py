"""A delete takes the turns of its conversation that were saved without the session's id."""

import dataclasses
import time

import pytest

import kvtier
from tests.support import state
from tests.support.kv import SPEC, restore, save, tokens_for

SYSTEM = tokens_for(1, 304)
OURS, THEIRS = SYSTEM + tokens_for(2, 900), SYSTEM + tokens_for(3, 900)
TURN = {"stop": "stop"}


def chunks_left(daemon, spec):
    return daemon.invalidate(spec.name)["chunks"]


@pytest.mark.parametrize("length", [40, 256, 261, 700, 1100, len(OURS)])
@pytest.mark.parametrize("order", [1, -1], ids=["earlier", "later"])
def test_a_bare_turn_goes_with_its_session(daemon, cache, session, length, order):
    for name, tokens in [(None, OURS[:length]), (session, OURS)][::order]:
        save(cache, name, tokens, **TURN)
    assert cache.delete(session)
    assert chunks_left(daemon, cache.spec) == 0


@pytest.mark.parametrize("other", ["session", "turn", "prefix"])
def test_a_system_prompt_that_others_use_stays(cache, session, other):
    kept = SYSTEM if other == "prefix" else THEIRS[:400]
    name = session + "other" if other == "session" else None
    save(cache, name, kept, **(TURN if other == "turn" else {}))
    save(cache, None, OURS[:500], **TURN)
    save(cache, session, OURS)
    cache.delete(session)
    assert restore(cache, name, kept, tokens=kept).ready == len(kept)
    assert 256 <= cache.lookup(OURS) <= len(SYSTEM)


def test_an_edit_takes_the_turns_that_it_cuts_off(daemon, cache, session):
    other = daemon.cache(dataclasses.replace(cache.spec, ranks=2))
    for tokens in (OURS, THEIRS):
        for prefiller in (cache, other):
            save(prefiller, None, tokens[:700], **TURN)
        save(cache, session, tokens, replace=True)
    for prefiller in (cache, other):
        assert (prefiller.lookup(OURS), prefiller.lookup(THEIRS[:700])) == (304, 700)
    cache.delete(session)
    assert chunks_left(daemon, cache.spec) == 0


def test_a_turn_that_a_delete_interrupts_leaves_nothing(daemon, cache, session):
    save(cache, session, OURS[:400])
    began_at = time.time() - 600
    save(cache, None, OURS[:700], **TURN)
    cache.delete(session)
    with pytest.raises(kvtier.SessionNotFound):
        save(cache, session, OURS, began_at=began_at)
    assert chunks_left(daemon, cache.spec) == 0


@pytest.mark.parametrize("model", [state.HYBRID, state.RECURRENT], ids=["hybrid", "recurrent"])
def test_snapshots_go_too(daemon, spec, session, model):
    cache = daemon.cache(dataclasses.replace(model, name=spec.name))

    def hit(tokens):
        return state.restore(cache, None, tokens, tokens=tokens).ready

    def converse():
        state.save(cache, None, OURS[:700], [256, 512, 600, 700], **TURN)
        state.save(cache, session, OURS)
        assert hit(OURS[:800]) == 700
        cache.delete(session)

    converse()
    assert hit(OURS) == 0
    state.save(cache, None, THEIRS[:1200], [256, 1200], **TURN)
    converse()
    assert (hit(OURS), hit(THEIRS)) == (256, 1200)
    state.save(cache, None, SYSTEM)
    converse()
    assert hit(OURS) == len(SYSTEM)


def test_they_leave_the_disk_after_a_restart_even_if_the_session_has_no_kv(make_daemon):
    daemon = make_daemon().start()
    cache, hybrid = daemon.cache(SPEC), daemon.cache(state.HYBRID)
    for length in (1100, 700, 261):
        save(cache, None, OURS[:length], **TURN)
    state.save(hybrid, None, OURS[:700], [512, 700], **TURN)
    cache.save("chat", OURS)
    daemon.restart()
    assert restore(cache, None, OURS, tokens=OURS).by_tier == {"disk": 1100}
    assert cache.delete("chat")
    daemon.kill()
    assert daemon.start().status()["chunks"] == 0
    daemon.assert_sound()
