"""Daemons on one bucket lose no history, and bring back nothing that was deleted."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

import kvtier
from kvtier.wire.v1 import admin_pb2 as pb
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, restore, save, tokens_for


def exported(daemon, tmp_path):
    assert daemon.admin("export", tmp_path / "backup").returncode == 0
    rows = map(json.loads, (tmp_path / "backup").read_text().splitlines()[1:-1])
    return sorted((row["id"], row["branch"], row["tokens"]) for row in rows)


def test_an_export_that_an_upload_overtakes_has_no_outdated_history(node, proxy, monkeypatch):
    daemon = node(s3_endpoint=proxy.endpoint)
    cache, written = daemon.cache(SPEC), {}
    for name in ("slow", "chat"):
        daemon.flush()
        proxy.requests.clear()
        cache.save(name, [1], wait_for_s3=True)
        written[name] = {path for _, path in proxy.requests if path.endswith("/head")}
    daemon.flush()
    may_write, may_read, forward = Event(), Event(), proxy._next_fault

    def hold(method, path):
        if method == "PUT" or path in written["slow"]:
            (may_write if method == "PUT" else may_read).wait(60)
        return forward(method, path)

    monkeypatch.setattr(proxy, "_next_fault", hold)
    cache.save("chat", [1, 2])
    proxy.requests.clear()
    with ThreadPoolExecutor(1) as thread:
        page = thread.submit(daemon.call, pb.ExportHistoriesRequest(), pb.ExportHistoriesResponse)
        wait_until(lambda: any(path in written["chat"] for _, path in proxy.requests))
        may_write.set()
        daemon.flush()
        may_read.set()
        found = {(one["id"], one["version"]) for one in page.result()["histories"]}
    assert ("slow", 1) in found and ("chat", 1) not in found


def test_a_session_that_moves_back_and_forth_keeps_every_turn(node):
    caches = [node().cache(SPEC), node().cache(SPEC)]
    tokens, versions = tokens_for(1, 1800), []
    for turn in range(6):
        cache = caches[turn % 2]
        if turn in (1, 2, 3):
            assert cache.history("chat") == tokens[: 300 * turn]
        metadata = b"set once" if turn == 3 else None
        versions.append(
            cache.save("chat", tokens[: 300 * (turn + 1)], metadata=metadata, wait_for_s3=True)
        )
    assert versions[:4] == [1, 2, 3, 4]
    for cache in caches:
        info = cache.session("chat")
        assert (info.tokens, info.metadata) == (tokens, b"set once")


def test_the_write_that_loses_is_reported_and_kept_as_a_branch(node, tmp_path):
    a, b = node(), node()
    a.cache(SPEC).save("chat", [1], wait_for_s3=True)
    assert b.cache(SPEC).history("chat") == [1]
    a.cache(SPEC).save("chat", [1, 2], wait_for_s3=True)
    with pytest.raises(kvtier.Conflict, match="branch"):
        b.cache(SPEC).save("chat", [1, 3], wait_for_s3=True)
    info = b.cache(SPEC).session("chat")
    assert info.tokens == [1, 2]
    assert info.version > 2, "version 2 meant other tokens on this daemon"
    assert (b.counter("history_conflicts"), a.show("chat")["branches"]) == (1, 1)
    assert exported(a, tmp_path) == [("chat", False, [1, 2]), ("chat", True, [1, 3])]
    assert a.admin_json("import", tmp_path / "backup", "--branches")["imported"] == 1
    a.cache(SPEC).delete("chat")
    assert [tokens for _, _, tokens in exported(a, tmp_path)] == [[1, 3]]


def test_racing_writers_end_in_one_history_and_lose_nothing(node, tmp_path):
    daemons = [node() for _ in range(3)]

    def write(number):
        cache = daemons[number].cache(SPEC)
        for session in range(8):
            cache.save(str(session), [session, number], replace=True)

    # With the bucket asked before the first save, a later writer would rightly replace.
    for session in range(8):
        daemons[0].cache(SPEC).save(str(session), [session], wait_for_s3=True)
        assert [daemon.cache(SPEC).history(str(session)) for daemon in daemons] == [[session]] * 3
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write, range(3)))
    for daemon in daemons:
        daemon.flush()
    rows = exported(daemons[0], tmp_path)
    assert sorted(tokens for _, _, tokens in rows) == [[s, n] for s in range(8) for n in range(3)]
    for session, is_branch, tokens in rows:
        if not is_branch:
            assert [daemon.cache(SPEC).history(session) for daemon in daemons] == [tokens] * 3


def test_a_delete_reaches_the_bucket_and_every_daemon(node, bucket):
    tokens = tokens_for(1, 2000)
    a, polling, away = node(), node(s3_poll="0.1s"), node()
    save(a.cache(SPEC), "chat", tokens)
    a.flush()
    for daemon in (polling, away):
        assert restore(daemon.cache(SPEC), "chat", tokens).by_tier == {"s3": 2000}
    assert away.stop() == 0

    assert node().cache(SPEC).delete("chat")
    assert bucket.chunks() == []
    assert [name[-5:] for name in bucket.sizes("sessions/")] == ["/head"]
    with pytest.raises(kvtier.SessionNotFound):
        a.cache(SPEC).history("chat")
    wait_until(lambda: polling.status()["history"]["sessions"] == 0)
    assert away.start().status()["history"]["sessions"] == 0
    for daemon in (a, polling, away):
        daemon.flush()
        assert daemon.cache(SPEC).lookup(tokens) == 0
        daemon.assert_sound()

    assert away.cache(SPEC).save("chat", [5], wait_for_s3=True) == 1
    assert a.cache(SPEC).history("chat") == [5]


def test_a_save_on_a_stale_copy_does_not_bring_a_deleted_session_back(node):
    a, b = node(), node()
    b.cache(SPEC).save("chat", [1], wait_for_s3=True)
    assert a.cache(SPEC).delete("chat")
    with pytest.raises(kvtier.Conflict, match="deleted"):
        b.cache(SPEC).save("chat", [1, 2], wait_for_s3=True)
    for daemon in (a, b):
        with pytest.raises(kvtier.SessionNotFound):
            daemon.cache(SPEC).history("chat")


def test_a_session_can_be_deleted_and_made_anew_during_an_outage(node, proxy):
    daemon = node(s3_endpoint=proxy.endpoint)
    cache = daemon.cache(SPEC)
    cache.save("chat", tokens_for(1, 3000), wait_for_s3=True)
    proxy.fail("503")
    assert cache.delete("chat")
    cache.save("chat", tokens_for(2, 3000))
    daemon.kill()
    proxy.heal()
    daemon.start().flush()
    assert node().cache(SPEC).history("chat") == tokens_for(2, 3000)
    assert daemon.counter("history_conflicts") == 0


def test_invalidated_kv_comes_back_from_no_daemon_and_not_from_the_bucket(node, bucket):
    tokens = tokens_for(1, 600)
    a, polling, away = node(s3_poll="0.1s"), node(s3_poll="0.1s"), node()
    old = polling.cache(SPEC)
    for cache in (old, away.cache(SPEC)):
        save(cache, "chat", tokens)
    polling.flush()
    assert away.stop() == 0

    assert not a.invalidate(SPEC.name)["s3_pending"]
    wait_until(lambda: polling.status()["chunks"] == 0)
    with pytest.warns(RuntimeWarning, match="invalidated"):
        assert save(old, "chat", tokens).stored == 0
    for daemon in (a, polling, away.start(), node()):
        assert restore(daemon.cache(SPEC), "chat", tokens).ready == 0
    wait_until(lambda: bucket.chunks() == [])

    save(a.cache(SPEC), "chat", tokens)
    a.flush()
    assert restore(away.cache(SPEC), None, tokens, tokens=tokens).by_tier == {"s3": 512}


def test_two_invalidations_made_apart_both_hold(node, proxy):
    tokens = tokens_for(1, 512)
    apart, other = node(s3_endpoint=proxy.endpoint), node()
    proxy.fail("503")
    assert apart.invalidate(SPEC.name)["s3_pending"]
    save(apart.cache(SPEC), None, tokens)
    other.invalidate(SPEC.name)
    save(other.cache(SPEC), None, tokens_for(2, 512))
    apart.kill()
    proxy.heal()
    for daemon in (apart.start(), other):
        cache = daemon.cache(SPEC)
        assert cache.lookup(tokens) == cache.lookup(tokens_for(2, 512)) == 0


def test_a_session_in_use_elsewhere_does_not_expire(node):
    a, b = node(history_ttl="4s"), node(history_ttl="4s")
    busy = b.cache(SPEC)
    for session in ("busy", "idle"):
        a.cache(SPEC).save(session, [1], wait_for_s3=True)
    wait_until(lambda: busy.history("busy") == [1] and a.counter("expired_sessions"))
    assert a.cache(SPEC).history("busy") == [1]
    with pytest.raises(kvtier.SessionNotFound):
        a.cache(SPEC).history("idle")


@pytest.fixture
def pair(node):
    """Two daemons that both hold the session "chat" as [1, 2, 3]."""
    a, b = node(), node()
    a.cache(SPEC).save("chat", [1, 2, 3], wait_for_s3=True)
    assert b.cache(SPEC).history("chat") == [1, 2, 3]
    return a, b


def test_an_append_on_a_stale_copy_does_not_undo_a_truncation(pair):
    a, b = (daemon.cache(SPEC) for daemon in pair)
    a.save("chat", [1], replace=True, wait_for_s3=True)
    with pytest.raises(kvtier.Conflict, match="branch"):
        b.save("chat", [1, 2, 3, 4], wait_for_s3=True)
    assert a.history("chat") == b.history("chat") == [1]


def test_a_save_that_diverges_only_from_a_stale_copy_is_accepted(pair):
    a, b = (daemon.cache(SPEC) for daemon in pair)
    a.save("chat", [1, 5], replace=True, wait_for_s3=True)
    b.save("chat", [1, 5, 6], wait_for_s3=True)
    assert a.history("chat") == [1, 5, 6]


def test_a_save_that_changes_nothing_still_learns_of_a_delete(pair):
    a, b = (daemon.cache(SPEC) for daemon in pair)
    a.delete("chat")
    with pytest.raises(kvtier.Conflict, match="deleted"):
        b.save("chat", [1, 2], wait_for_s3=True)


def test_a_second_delete_removes_the_branch_that_a_late_save_left(pair, bucket):
    a, b = (daemon.cache(SPEC) for daemon in pair)
    a.delete("chat")
    with pytest.raises(kvtier.Conflict):
        b.save("chat", [1, 2, 3, 4], wait_for_s3=True)
    assert len(bucket.sizes("sessions/")) == 2
    assert not a.delete("chat")
    assert len(bucket.sizes("sessions/")) == 1


def test_a_head_mended_from_a_stale_copy_rolls_nothing_back(pair, bucket):
    a, b = (daemon.cache(SPEC) for daemon in pair)
    a.save("chat", [1, 2, 3, 4], wait_for_s3=True)
    (name,) = bucket.sizes("sessions/")
    bucket.put(name, bucket.get(name)[:-1])
    assert b.history("chat") == [1, 2, 3]
    pair[1].flush()
    assert a.history("chat") == [1, 2, 3, 4]
    pair[0].flush()
    assert b.history("chat") == [1, 2, 3, 4]


def test_an_expiry_spares_a_save_that_had_not_reached_the_bucket(node, proxy):
    a, cut_off = node(history_ttl="3s"), node(s3_endpoint=proxy.endpoint)
    cache = cut_off.cache(SPEC)
    cache.save("chat", [1], wait_for_s3=True)
    assert a.cache(SPEC).history("chat") == [1]
    proxy.fail("403")
    wait_until(lambda: cache.save("chat", [1, 2]) and a.counter("expired_sessions"))
    a.flush()
    cut_off.kill()
    proxy.heal()
    cut_off.start().flush()
    assert cache.history("chat") == [1, 2]
