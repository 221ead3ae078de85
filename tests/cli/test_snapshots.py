"""What an operator sees of recurrent state."""

import dataclasses
from collections import Counter

import pytest

from kvtier.core.spec import state_bytes
from tests.support.admin import Admin
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, kv_for, tokens_for
from tests.support.state import HYBRID, RECURRENT, restore, save, state_for

TOKENS = tokens_for(1, 1000)
SIZE_BYTES = state_bytes(HYBRID)


@pytest.fixture
def spec(request):
    return dataclasses.replace(HYBRID, name=request.node.name)


@pytest.fixture
def admin(daemon, monkeypatch, capsys):
    return Admin(daemon.address, monkeypatch, capsys)


def test_show_tells_how_far_attention_and_state_reach_together(admin, daemon, cache, session):
    before = daemon.counter("no_snapshot_tokens")
    snapshots = {at: state_for(TOKENS[:at], cache.spec) for at in (600, 900)}
    cache.save(session, TOKENS, kv_for(TOKENS[: 3 * CHUNK], cache.spec), snapshots=snapshots)
    state, attention = admin.json("show", session)["kv"]
    assert state["tokens"] == attention["tokens"] == cache.lookup(TOKENS, session_id=session) == 600
    assert daemon.counter("no_snapshot_tokens") - before == 3 * CHUNK - 600
    assert (state["size_bytes"], state["tiers"]["host"]) == (2 * SIZE_BYTES, 900)
    assert (attention["tiers"]["host"], attention["snapshots"]) == (3 * CHUNK, [])
    text = admin.text("show", session)
    assert "a restore loads to the snapshot at 600, and computes 400 tokens" in text
    (row,) = (line for line in text.splitlines() if "attention KV ends before it" in line)
    assert row.split()[0] == "900"
    assert admin.json("sessions", "--prefix", session)["sessions"][0]["snapshots"] == 2
    assert "snapshots" in admin.text("sessions", "--prefix", session).splitlines()[0]


def test_tokens_between_a_snapshot_and_an_edit_do_not_count_as_evicted(daemon, cache, session):
    save(cache, session, TOKENS, [600, 1000])
    before = Counter(daemon.status()["counters"])
    assert cache.lookup([*TOKENS[:700], 1], session_id=session) == 600
    counted = Counter(daemon.status()["counters"]) - before
    assert (counted["lookup_tokens.unsaved"], counted["lookup_tokens.evicted"]) == (100, 0)


def test_explain_says_why_each_snapshot_is_kept(admin, cache, session):
    save(cache, None, TOKENS[:CHUNK])
    save(cache, session, TOKENS, [984, 1000])
    state, attention = admin.json("explain", session)["kv"]
    assert [(one["position"], one["reason"]) for one in state["snapshots"]] == [
        (CHUNK, "1 other conversation shares it"),
        (984, "the last reply may be tried again, or come back changed"),
        (1000, "the next turn starts here"),
    ]
    seconds = state["restore_seconds"]
    spared = [one["spared_seconds"] for one in state["snapshots"]]
    assert sum(spared) == pytest.approx(seconds["recompute"]) and max(spared) == spared[1]
    assert seconds.keys() == {"recompute", "load", "host", "disk"}
    assert not attention["restore_seconds"]
    assert state["steps"] and state["returns"]
    assert "the next turn starts here" in admin.text("explain", session)


def test_snapshots_are_moved_counted_verified_and_expired(make_daemon, monkeypatch, capsys):
    daemon = make_daemon().start()
    admin = Admin(daemon.address, monkeypatch, capsys)
    for spec in (HYBRID, RECURRENT):
        save(daemon.cache(spec), spec.name, TOKENS, [600, 1000])
        for tier in ("disk", "host", "disk"):
            moved = admin.json("move", spec.name, tier)["kv"][0]["snapshots"]
            assert [one["tiers"][0] for one in moved] == [tier, tier]
        assert restore(daemon.cache(spec), spec.name, TOKENS).by_tier == {"disk": 1000}
    tiers = daemon.status()["tiers"]
    assert 2 * SIZE_BYTES <= tiers["host"]["snapshot_bytes"] < 3 * SIZE_BYTES
    assert 4 * SIZE_BYTES <= tiers["disk"]["snapshot_bytes"] < tiers["disk"]["used_bytes"]
    assert "of snapshots" in admin.text("status")
    assert "disk state" in admin.text("top", "--once")
    daemon.restart()
    assert "no problems" in admin.text("verify")
    assert "the next turn starts here" in admin.text("explain", HYBRID.name)
    daemon.cache(HYBRID).save(HYBRID.name, TOKENS, kv_ttl=0.01)
    wait_until(lambda: not daemon.show(HYBRID.name)["kv"])
    daemon.restart(kv_ttl="50ms")
    wait_until(lambda: not daemon.status()["chunks"])
    daemon.assert_sound()
