"""A request reaches no session but its own, and a history's fate costs no KV that it should not."""

import itertools
import subprocess
import sys

import pytest

import kvtier
from kvtier.core.limits import check_name
from kvtier.engines.vllm.sessions import salt_prefix, stored_session_id
from tests.support.kv import tokens_for

PROMPT = tokens_for(1, 600)


def test_no_two_pairs_of_id_and_salt_are_stored_under_one_id():
    salts = [None, "a", "b", "a/b", "\ud800"]
    ids = ["chat", "b/chat", "x" * 1024, "x" * 1023 + "y"]
    for _ in range(2):
        ids += [stored_session_id(*pair) for pair in itertools.product(ids, salts[1:])]
        ids += [salt_prefix("") + "chat"]
    pairs = set(itertools.product(ids, salts))
    stored = {check_name("id", stored_session_id(*pair)): pair for pair in pairs}
    assert len(stored) == len(pairs)
    assert all(name.startswith(salt_prefix(salt)) for name, (_, salt) in stored.items() if salt)
    assert stored_session_id("chat", None) == stored_session_id("chat", "") == "chat"
    # As `printf %s a | sha256sum` begins.
    assert stored_session_id("chat", "a") == "salt-ca978112ca1bbdcafac231b39a23dc4d/chat"


def test_a_gateway_needs_no_engine_to_name_a_session():
    script = (
        "import sys, kvtier.engines.vllm.sessions; assert not {'torch', 'vllm'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_salt_keeps_sessions_apart(start, session, histories):
    engine, salted = start(), stored_session_id(session, "a")
    callers = [(session, "a"), (session, "b"), (session, None), (salted, None), (salted, "b")]
    requests = [
        engine.run(tokens_for(seed, 100), 2, name, cache_salt=salt)
        for seed, (name, salt) in enumerate(callers)
    ]
    for (name, salt), request in zip(callers, requests, strict=True):
        assert histories.history(stored_session_id(name, salt)) == request.all_token_ids
        assert engine.run(request.all_token_ids, 1, name, cache_salt=salt).promised == 96


@pytest.mark.parametrize("added", [300, 2500], ids=["at the end", "also on the way"])
def test_a_delete_during_a_reply_stays(start, session, histories, added):
    engine = start(tensor=2, budget=310)
    first = engine.run(PROMPT, 1, session)
    request = engine.add(first.all_token_ids + tokens_for(2, added), 20, session)
    engine.step_until(lambda: request.computed)
    engine.await_saves()
    assert histories.delete(session)
    engine.drain()
    with pytest.raises(kvtier.SessionNotFound):
        histories.history(session)
    again = engine.run(request.all_token_ids, 1, session)
    assert again.promised == 0
    assert histories.history(session) == again.all_token_ids


def test_kv_is_cached_when_no_history_fits(start, make_daemon, session, caplog):
    daemon = make_daemon(history_size="1MiB", disk_size=0).start()
    filler = daemon.cache(kvtier.ModelSpec("filler", 1, 1, 1, "uint8"))
    numbers = itertools.count()
    for count in (20_000, 2_000, 200):
        with pytest.raises(kvtier.Overloaded):
            while True:
                filler.save(f"filler-{next(numbers)}", tokens_for(next(numbers), count))
    engine = start({"address": daemon.address}, tensor=2)
    assert [engine.run(PROMPT, 20, session).promised for _ in "12"] == [0, 592]
    assert "without its history" in caplog.text
