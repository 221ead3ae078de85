"""While S3 fails, the local tiers serve, and what it lacks waits in a durable queue."""

import pytest

import kvtier
from tests.support.daemon import wait_until
from tests.support.damage import flip_history
from tests.support.kv import SPEC, kv_for, poisoned, prefill_from, restore, save, tokens_for
from tests.support.s3 import SECRET_KEY


def flushes(daemon):
    try:
        daemon.flush()
    except kvtier.Unavailable:
        return False
    return True


@pytest.mark.parametrize("fault", ["503", "403", "silence", "short body", "lost answer"])
def test_local_tiers_serve_and_the_bucket_catches_up(node, proxy, fault):
    # The cost model would find this prefill cheaper than S3, and upload no KV.
    daemon = node(s3_endpoint=proxy.endpoint, s3_poll="0.2s", policy="lru")
    cache, old, new = daemon.cache(SPEC), tokens_for(1, 600), tokens_for(2, 3000)
    save(cache, "old", old)
    daemon.move("old", "s3")

    proxy.fail(fault)
    assert save(cache, "new", new, timeout=10).stored == 3000
    assert restore(cache, "new", new, timeout=10).by_tier == {"host": 3000}
    assert cache.history("new", timeout=10) == new
    into = poisoned(600)
    got = cache.restore("old", into, prefill=prefill_from(kv_for(old), into), timeout=2)
    assert (got.ready, got.recomputed) == (600, 600)
    new = [*new[:2000], 1]
    save(cache, "new", new, replace=True, timeout=10)
    proxy.heal()

    wait_until(lambda: flushes(daemon), 60)
    assert restore(node().cache(SPEC), "new", new).by_tier == {"s3": 2001}
    daemon.move("old", "s3")
    assert restore(cache, "old", old).by_tier == {"s3": 600}
    assert daemon.counter("history_conflicts") == 0
    assert SECRET_KEY not in daemon.log + str(daemon.status())
    log = daemon.log
    assert log.count("S3 fails: ") <= 1 + log.count("S3 works again"), log
    daemon.assert_sound()


def test_an_upload_that_an_invalidate_overtakes_is_never_served(node, proxy, bucket):
    daemon, tokens = node(s3_endpoint=proxy.endpoint, write_delay="1h"), tokens_for(1, 600)
    cache = daemon.cache(SPEC)
    cache.save("chat", tokens, kv_for(tokens, identity="old weights"), wait_for_s3=True)
    # The chunks arrive, but the daemon does not hear of it, and goes on sending them.
    proxy.fail("lost answer", methods=("PUT",), within="/chunks/")
    assert not flushes(daemon) and bucket.chunks()
    proxy.fail("lost answer", methods=("PUT",))
    daemon.invalidate(SPEC.name)
    daemon.kill()
    proxy.heal()
    daemon.start()
    wait_until(lambda: flushes(daemon))
    for one in (daemon, node()):
        assert restore(one.cache(SPEC), "chat", tokens).ready == 0


def test_the_queue_shows_in_status_and_survives_a_kill(node, proxy):
    daemon = node(s3_endpoint=proxy.endpoint)
    cache = daemon.cache(SPEC)
    cache.save("doomed", [4], wait_for_s3=True)
    proxy.fail("503")
    with pytest.raises(kvtier.Unavailable, match="durable in this daemon"):
        cache.save("chat", [1, 2, 3], wait_for_s3=True, timeout=4)
    assert cache.delete("doomed")
    with pytest.raises(kvtier.Unavailable, match="S3"):
        cache.history("perhaps elsewhere")
    assert not flushes(daemon)
    status = daemon.status()
    assert status["history"]["s3_pending"] == 2
    assert status["history"]["s3_lag_seconds"] > 1
    assert "SlowDown" in status["tiers"]["s3"]["note"]

    daemon.kill()
    assert daemon.start().cache(SPEC).history("chat") == [1, 2, 3]
    proxy.heal()
    wait_until(lambda: daemon.status()["history"]["s3_pending"] == 0, 60)
    other = node().cache(SPEC)
    assert other.history("chat") == [1, 2, 3]
    with pytest.raises(kvtier.SessionNotFound):
        other.history("doomed")


def test_a_delete_that_fails_key_by_key_is_finished_later(node, proxy, bucket):
    daemon = node(s3_endpoint=proxy.endpoint)
    save(daemon.cache(SPEC), "chat", tokens_for(1, 3000))
    daemon.flush()
    proxy.fail("key errors")
    assert daemon.cache(SPEC).delete("chat")
    assert daemon.cache(SPEC).lookup(tokens_for(1, 3000)) == 0
    assert not flushes(daemon)
    proxy.heal()
    wait_until(lambda: flushes(daemon), 60)
    assert bucket.chunks() == []
    assert len(bucket.sizes("sessions/")) == 1


@pytest.mark.parametrize("victim", ["head", "part"])
def test_a_damaged_history_is_an_error_until_a_sound_copy_mends_it(node, bucket, victim):
    tokens, owner = tokens_for(1, 3000), node().cache(SPEC)
    owner.save("chat", tokens, wait_for_s3=True)
    name = next(
        name for name in bucket.sizes("sessions/") if name.endswith("head") == (victim == "head")
    )
    sound = bucket.get(name)
    bucket.put(name, sound[:-1] + bytes([sound[-1] ^ 1]))
    other = node().cache(SPEC)
    with pytest.raises(kvtier.Error, match="damaged") as raised:
        other.history("chat")
    assert not isinstance(raised.value, kvtier.SessionNotFound | kvtier.Unavailable)
    other.save("chat", tokens, replace=True, wait_for_s3=True)
    assert node().cache(SPEC).history("chat") == tokens


def test_a_head_in_a_newer_format_is_refused_and_left_as_it_is(node, bucket):
    owner = node().cache(SPEC)
    owner.save("chat", [1], wait_for_s3=True)
    (name,) = bucket.sizes("sessions/")
    newer = bucket.get(name)[:8] + b"\3" + bucket.get(name)[9:]
    bucket.put(name, newer)
    with pytest.raises(kvtier.Error, match="upgrade kvtier"):
        node().cache(SPEC).history("chat")
    with pytest.raises(kvtier.Unavailable, match="upgrade kvtier"):
        owner.save("chat", [1, 2], wait_for_s3=True, timeout=3)
    assert bucket.get(name) == newer


def test_a_history_that_is_damaged_on_disk_is_taken_from_the_bucket(node):
    daemon, tokens = node(), tokens_for(1, 900)
    daemon.cache(SPEC).save("chat", tokens, wait_for_s3=True)
    assert daemon.stop() == 0
    flip_history(daemon, "chat")
    assert daemon.start().cache(SPEC).history("chat") == tokens
    daemon.assert_sound()


def test_damaged_epochs_keep_no_history_from_being_saved(node, bucket):
    daemon = node()
    bucket.put("epochs", b"not kvtier's")
    assert daemon.cache(SPEC).save("chat", [1], wait_for_s3=True) == 1
