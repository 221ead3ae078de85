import json
import math
import time

import pytest

import kvtier
from kvtier.server.config.settings import Settings
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, kv_for, poisoned, restore, save, tokens_for

TOKENS = tokens_for(1, 4 * CHUNK)


@pytest.mark.parametrize(
    "hint",
    [
        {"output_tokens": -1},
        {"output_tokens": 2**32},
        {"output_tokens": 1.5},
        {"stop": 7},
        {"expected_return": math.nan},
        {"expected_return": "soon"},
        {"priority": 0},
        {"priority": True},
        {"kv_ttl": 0},
        {"kv_ttl": math.inf},
    ],
    ids=str,
)
def test_a_bad_hint_is_named_and_nothing_is_saved(cache, session, hint):
    for call in (cache.save, cache.submit_save, cache.save_layers):
        with pytest.raises(kvtier.InvalidArgument, match=next(iter(hint))):
            call(session, TOKENS, kv_for(TOKENS, cache.spec), **hint)
    with pytest.raises(kvtier.SessionNotFound):
        cache.history(session)


def test_kv_ttl_needs_a_session_and_a_keyword_must_be_known(cache, session):
    with pytest.raises(kvtier.InvalidArgument, match="kv_ttl needs a session id"):
        cache.save(None, TOKENS, kv_ttl=5)
    with pytest.raises(TypeError, match="priorty"):
        cache.save(session, TOKENS, priorty=5)


def test_priority_keeps_a_session_under_pressure(make_daemon):
    cache = make_daemon(host_memory="2MiB", disk_size=0).start().cache(SPEC)
    save(cache, "dear", TOKENS, priority=1000)
    save(cache, "plain", plain := tokens_for(2, 4 * CHUNK))
    for seed in range(10, 40):
        save(cache, f"other-{seed}", tokens_for(seed, 4 * CHUNK))
    assert restore(cache, "plain", plain).loaded == 0
    assert restore(cache, "dear", TOKENS).loaded == len(TOKENS)


@pytest.mark.parametrize("event", ["bare restore", "another's save", "restart"])
def test_priority_stays_with_the_session(make_daemon, event):
    daemon = make_daemon(host_memory="1MiB", disk_size="4MiB").start()
    cache = daemon.cache(SPEC)
    save(cache, "dear", tokens := tokens_for(1, 4 * CHUNK), priority=1000)
    if event == "restart":
        daemon.restart()
    elif event == "bare restore":
        assert cache.restore(None, poisoned(len(tokens)), tokens).loaded == len(tokens)
    else:
        save(cache, "twin", tokens)
    for seed in range(10, 40):
        save(cache, f"other-{seed}", tokens_for(seed, 4 * CHUNK))
    assert cache.lookup(tokens_for(10, 4 * CHUNK)) == 0
    assert restore(cache, "dear", tokens).loaded == len(tokens)


def test_s3_prices_hold_back_a_write_only_once_a_workers_time_has_a_price():
    assert Settings().policy_settings.dollars_per_hour == math.inf
    assert Settings(worker_dollars_per_hour=2).policy_settings.dollars_per_hour == 2


def test_kv_ttl_drops_kv_and_keeps_the_history_also_across_a_restart(make_daemon):
    daemon = make_daemon().start()
    cache = daemon.cache(SPEC)
    prompts = {name: tokens_for(seed, 600) for seed, name in enumerate(["kept", "brief", "later"])}

    def stored(name):
        return cache.lookup(prompts[name], session_id=name)

    save(cache, "kept", prompts["kept"], kv_ttl=3600)
    assert save(cache, "brief", prompts["brief"], kv_ttl=0.5).stored == 600
    wait_until(lambda: not stored("brief"))

    save(cache, "later", prompts["later"], kv_ttl=2)
    due_at = time.monotonic() + 2
    daemon.flush()
    daemon.restart()
    wait_until(lambda: time.monotonic() > due_at and not stored("later"))
    assert restore(cache, "kept", prompts["kept"]).by_tier == {"disk": 600}
    assert {name: cache.history(name) for name in prompts} == prompts


def test_a_recorded_trace_has_hints_and_no_token_ids_and_can_be_simulated(make_daemon, tmp_path):
    file = tmp_path / "trace.jsonl"
    daemon = make_daemon(trace_file=file).start()
    cache, tokens = daemon.cache(SPEC), [4_000_000_123] * (4 * CHUNK)
    hints = {"output_tokens": 7, "stop": "tool_calls", "expected_return": 2.5, "priority": 3}
    save(cache, "private", tokens[: 2 * CHUNK], **hints)
    cache.submit_save("private", tokens, kv_for(tokens), output_tokens=9).result()
    assert daemon.stop() == 0

    text = file.read_text()
    assert "4000000123" not in text and "private" not in text
    first, second = map(json.loads, text.splitlines())
    said = [first[key] for key in ("output_length", "stop", "expected_return_seconds", "priority")]
    assert said == list(hints.values())
    assert (second["output_length"], second["priority"], len(second["hash_ids"])) == (9, 3, 4)
    hits = daemon.admin_json(
        "simulate", file, "--block-tokens", str(CHUNK), "--capacity-blocks", "8", "--policy", "lru"
    )
    assert (hits["hit_tokens"], hits["input_tokens"]) == (2 * CHUNK, 6 * CHUNK)
