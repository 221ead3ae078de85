"""What the daemon measures, and what it then predicts and does."""

import dataclasses
import time

import pytest

import kvtier
from kvtier.client.connection.prefill_reporter import PrefillReporter
from tests.costs.rig import Worker, report_speed
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for

TOKENS = tokens_for(1, 8 * CHUNK)


@pytest.mark.parametrize(
    "options",
    [
        {"busy": 1.5},
        {"busy": "very"},
        {"prefills": 3},
        {"prefills": [(0, 5)]},
        {"prefills": [(5, 5, 1.0)]},
        {"prefills": [(0, 5, -1.0)]},
        {"prefills": [(0, 5, 1.0)] * 1025},
    ],
)
def test_a_bad_report_is_named(cache, options):
    with pytest.raises(kvtier.InvalidArgument, match=next(iter(options))):
        cache.report(**options)


def test_a_plan_counts_what_is_stored_and_moves_nothing(ruled, ruled_cache, session):
    ruled.store(ruled_cache, session, TOKENS[:700])
    plan = ruled_cache.plan(session, TOKENS)
    assert plan.stored == plan.prefix == 700
    assert ruled_cache.plan(None, TOKENS).stored == 2 * CHUNK
    assert ruled_cache.plan(session, TOKENS, start=900).stored == 900
    assert restore(ruled_cache, session, TOKENS).by_tier == {"disk": 700}
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.prefix = 0
    with pytest.raises(kvtier.SessionNotFound):
        ruled_cache.plan("nobody")


def test_a_restore_reports_its_prefills(cache, session, spec):
    def predicted():
        return cache.plan(None, TOKENS).recompute_seconds

    assert predicted() < 0.1
    Worker(TOKENS, spec, lambda *_: time.sleep(0.2)).restore(cache, session, tokens=TOKENS)
    wait_until(lambda: predicted() > 0.19)


def test_a_report_neither_delays_nor_fails_a_restore(cache, session, spec, monkeypatch):
    returned, sent = [], []

    def send(*_):
        sent.append(wait_until(lambda: returned))
        raise kvtier.Unavailable("no daemon")

    monkeypatch.setattr(PrefillReporter, "send", send)
    returned.append(Worker(TOKENS, spec).restore(cache, session, tokens=TOKENS))
    wait_until(lambda: sent)


def test_compute_pressure_leans_to_loading(ruled, ruled_cache, session):
    ruled.store(ruled_cache, session, TOKENS)
    report_speed(ruled_cache, ruled.predicted(session)["load"] / len(TOKENS) / 3)
    idle = ruled_cache.plan(session)
    ruled_cache.report(busy=0.9)
    busy = ruled_cache.plan(session)
    assert busy.recompute_seconds == pytest.approx(10 * idle.recompute_seconds)
    assert idle.prefix < busy.prefix == len(TOKENS)


def test_reports_and_transfers_calibrate_the_costs_for_good(own_ruled):
    cache = own_ruled.start().cache(SPEC)
    own_ruled.store(cache, "chat", TOKENS)
    assert own_ruled.predicted("chat")["load"] < 0.01
    curve = [(0, 512), (512, 1024), (0, 4096), (3000, 8000)]
    cache.report(prefills=[(s, e, 1e-4 * (e - s) + 1e-8 * (e * e - s * s)) for s, e in curve])
    own_ruled.rule(0.1)
    restore(cache, "chat", TOKENS)
    own_ruled.move("chat", "disk")

    plan, before = cache.plan("chat"), own_ruled.predicted("chat")
    assert plan.load_seconds > before["load"] > 0.15
    assert plan.recompute_seconds == pytest.approx(1e-4 * 2048 + 1e-8 * 2048**2, rel=0.02)
    assert before["split"] <= min(before["load"], before["recompute"]) + 1e-12
    own_ruled.restart()
    assert own_ruled.predicted("chat") == pytest.approx(before)


def test_the_threshold_rule_drops_what_is_large_and_cheap_and_swaps_the_rest(make_daemon):
    settings = {"threshold_keep": "0.5s", "threshold_large_tokens": 2000, "write_delay": "0s"}
    daemon = make_daemon(policy="threshold", **settings).start()
    cache, small = daemon.cache(SPEC), tokens_for(2, 2 * CHUNK)
    save(cache, "small", small)
    save(cache, "large", TOKENS)
    daemon.flush()
    wait_until(lambda: not cache.lookup(TOKENS))
    assert cache.history("large") == TOKENS
    (kv,) = daemon.admin_json("explain", "small")["kv"]
    assert kv["tiers"] == {"host": len(small), "disk": len(small)}
    assert all(step["action"] == "drop" and step["in_seconds"] > 3000 for step in kv["steps"])


def test_explain_says_where_what_it_costs_and_what_comes_next(ruled, ruled_cache, session):
    ruled.store(ruled_cache, session, TOKENS)
    report_speed(ruled_cache, 1e-3)
    found = ruled.admin_json("explain", session)
    (kv,) = found["kv"]
    assert (found["policy"], kv["tiers"]) == ("learned", {"disk": len(TOKENS)})
    chances = [row["chance"] for row in kv["returns"]]
    assert chances == sorted(chances) and 0 < chances[0] <= chances[-1] <= 1
    assert set(kv["restore_seconds"]) == {"recompute", "load", "split", "host", "disk"}
    assert kv["restore_seconds"]["recompute"] == pytest.approx(2.048, rel=0.02)
    assert [(step["tier"], step["action"]) for step in kv["steps"]] == [("disk", "stay")]

    text = ruled.admin("explain", session).stdout
    for words in ("2048 tokens", "Chance of returning", "workers' timings", "the tier has room"):
        assert words in text
    missing = ruled.admin("explain", "nobody")
    assert missing.returncode and "nobody" in missing.stderr
