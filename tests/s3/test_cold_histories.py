"""With a bucket, the local quota of histories is a cache's size and no limit."""

import pytest

import kvtier
from tests.s3.test_outages import flushes
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, restore, save, tokens_for


def test_three_times_the_quota_is_saved_and_comes_back(node):
    daemon = node(history_size="64KiB")
    cache, warm = daemon.cache(SPEC), tokens_for(99, 600)
    save(cache, "cold", tokens_for(98, 600))
    save(cache, "warm", warm)
    for number in range(24):
        assert cache.save(str(number), tokens_for(number, 2000), metadata=b"%d" % number) == 1
    assert daemon.counter("evicted_histories") >= 16
    assert daemon.status()["history"]["used_bytes"] <= 64 * 1024
    for number in range(24):
        info = cache.session(str(number))
        assert (info.tokens, info.metadata) == (tokens_for(number, 2000), b"%d" % number)
        assert info.version == 1
    assert restore(cache, "cold", tokens_for(98, 600)).by_tier == {"host": 600}
    assert cache.delete("warm") and cache.lookup(warm) == 0
    assert daemon.counter("history_conflicts") == 0
    daemon.flush()
    daemon.assert_sound()


def test_a_cold_session_s_own_kv_ttl_still_passes(node):
    daemon, tokens = node(history_size="32KiB"), tokens_for(99, 512)
    cache = daemon.cache(SPEC)
    assert save(cache, "brief", tokens, kv_ttl=4).stored == 512
    for number in range(4):
        cache.save(str(number), tokens_for(number, 2000), wait_for_s3=True)
    wait_until(lambda: daemon.counter("evicted_histories") and not daemon.status()["chunks"])


def test_no_history_leaves_that_the_bucket_cannot_give_back(node, bucket):
    daemon = node(history_size="64KiB")
    cache = daemon.cache(SPEC)
    cache.save("first", tokens_for(99, 2048), wait_for_s3=True)
    (part,) = (name for name in bucket.sizes("sessions/") if not name.endswith("head"))
    bucket.put(part, b"damaged")
    for number in range(8):
        cache.save(str(number), tokens_for(number, 2000), wait_for_s3=True)
    wait_until(lambda: daemon.counter("evicted_histories") >= 4)
    daemon.flush()
    assert cache.history("first") == node().cache(SPEC).history("first") == tokens_for(99, 2048)


def test_during_an_outage_the_quota_refuses_and_loses_nothing(node, proxy):
    daemon = node(s3_endpoint=proxy.endpoint, history_size="32KiB")
    cache = daemon.cache(SPEC)
    proxy.fail("403")
    for number in range(3):
        cache.save(str(number), tokens_for(number, 2400))
    with pytest.raises(kvtier.Overloaded):
        cache.save("3", tokens_for(3, 2400))
    assert [cache.history(str(n)) for n in range(3)] == [tokens_for(n, 2400) for n in range(3)]


def test_during_an_outage_a_cold_history_does_not_start_over(node, proxy):
    daemon, tokens = node(s3_endpoint=proxy.endpoint, history_size="32KiB"), tokens_for(99, 2000)
    cache = daemon.cache(SPEC)
    for name in ("cold", "deleted"):
        cache.save(name, tokens[:1000], metadata=b"kept")
        cache.save(name, tokens, wait_for_s3=True)
    for number in range(3):
        cache.save(str(number), tokens_for(number, 2000), wait_for_s3=True)
    wait_until(lambda: daemon.counter("evicted_histories") >= 3)
    assert cache.delete("deleted")
    for is_restarted in (False, True):
        if is_restarted:
            daemon.kill()
            proxy.heal()
            cache = daemon.start().cache(SPEC)
        proxy.fail("403")
        with pytest.raises(kvtier.Overloaded, match="only in S3"):
            cache.save("cold", [*tokens, 7])
    assert cache.save("new", [1]) == cache.save("deleted", [1]) == 1
    proxy.heal()
    wait_until(lambda: flushes(daemon))
    assert cache.save("cold", [*tokens, 7]) == 3
    assert cache.session("cold").metadata == b"kept"
