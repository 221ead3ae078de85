"""A conversation comes back on any machine."""

import dataclasses
from urllib.parse import parse_qs, urlsplit

import pytest

import kvtier
from tests.support.daemon import wait_until
from tests.support.identities import assert_only_its_own_identity_hits
from tests.support.kv import SPEC, kv_for, poisoned, prefill_from, restore, save, tokens_for


def test_a_daemon_with_an_empty_disk_resumes_a_session(node, proxy):
    tokens, media = tokens_for(1, 5000), [(10, 20, b"image")]
    first = node()
    save(first.cache(SPEC), "../chat", tokens[:3000], media=media, metadata=b"m" * 5000)
    first.flush()
    save(first.cache(SPEC), "../chat", tokens, media=media)
    save(first.cache(SPEC), None, tokens_for(2, 600))
    assert first.stop() == 0

    second = node(s3_endpoint=proxy.endpoint)
    cache = second.cache(SPEC)
    second.flush()
    proxy.requests.clear()
    assert restore(cache, "../chat", tokens) == kvtier.Restored(5000, 5000, 0, {"s3": 5000}, 2)
    assert restore(cache, "../chat", tokens).by_tier == {"host": 5000}
    info = cache.session("../chat")
    assert (info.tokens, info.media, info.metadata) == (tokens, media, b"m" * 5000)
    bare = tokens_for(2, 900)
    assert cache.lookup(bare[:570] + bare) == 560
    assert restore(cache, None, bare, tokens=bare).by_tier == {"s3": 600}
    assert save(cache, "../chat", [*tokens, 7], media=media, wait_for_s3=True) == 3
    with pytest.raises(kvtier.SessionNotFound):
        cache.history("another")
    # Only background jobs list anything: those of the delete log, and the collection of KV.
    queries = [parse_qs(urlsplit(path).query) for _, path in proxy.requests]
    listed = {query["prefix"][0] for query in queries if "list-type" in query}
    background = ("/deleted/", "/deleting/", "/chunks/", "/uses/", "/uses/r/")
    assert all(prefix.endswith(background) for prefix in listed), listed
    second.assert_sound()


def test_one_prefix_comes_from_three_tiers(node):
    daemon, tokens = node(), tokens_for(1, 1000)
    cache = daemon.cache(SPEC)
    save(cache, "chat", tokens)
    assert daemon.move("chat", "s3")["kv"][0]["tiers"] == {"s3": 1000}
    for session, count, tier in (("middle", 512, "disk"), ("head", 256, "host")):
        save(cache, session, tokens[:count])
        daemon.move(session, tier)
    assert restore(cache, "chat", tokens).by_tier == {"host": 256, "disk": 256, "s3": 488}
    daemon.assert_sound()


def test_s3_serves_with_the_other_tiers_off(node):
    daemon, tokens = node(host_memory=0, disk_size=0), tokens_for(1, 600)
    assert save(daemon.cache(SPEC), "chat", tokens).stored == 600
    assert restore(daemon.cache(SPEC), "chat", tokens).by_tier == {"s3": 600}


def test_an_append_uploads_only_what_is_new(node, bucket, proxy):
    daemon, tokens = node(s3_endpoint=proxy.endpoint), tokens_for(1, 100_100)
    cache = daemon.cache(SPEC)
    cache.save("chat", tokens[:100_000], wait_for_s3=True)
    proxy.requests.clear()
    cache.save("chat", tokens, wait_for_s3=True)
    written = [path for method, path in proxy.requests if method == "PUT" and "/kv/" not in path]
    assert [path[-5:] for path in written] == ["/head"]
    cache.save("chat", tokens[:5000], replace=True, wait_for_s3=True)
    assert sum(bucket.sizes("sessions/").values()) < 5000 * 4 + 1000

    save(cache, "kv", tokens[:1000])
    daemon.flush()
    daemon.restart()
    proxy.requests.clear()
    save(daemon.cache(SPEC), "kv", tokens[:1010])
    daemon.flush()
    assert (
        len([path for method, path in proxy.requests if method == "PUT" and "chunks" in path]) == 1
    )


def test_a_damaged_or_foreign_chunk_is_a_shorter_hit_and_is_written_again(node, bucket):
    daemon, tokens = node(), tokens_for(1, 1024)
    cache = daemon.cache(SPEC)
    save(cache, "chat", tokens)
    daemon.move("chat", "s3")
    names = bucket.chunks()
    sound = bucket.get(names[1])
    bucket.put(names[1], sound[:-1] + bytes([sound[-1] ^ 1]))
    bucket.put(names[3], bucket.get(names[2]))
    into = poisoned(1024)
    got = cache.restore("chat", into, prefill=prefill_from(kv_for(tokens), into))
    assert (got.ready, got.by_tier) == (1024, {"s3": 512})
    save(cache, "chat", tokens)
    daemon.move("chat", "s3")
    assert restore(cache, "chat", tokens).by_tier == {"s3": 1024}


def test_the_quota_holds_with_two_daemons_and_the_newest_kv_stays(node, bucket):
    daemons = [node(s3_size="2MiB", s3_poll="0.2s", s3_compression="off") for _ in "ab"]
    for number in range(24):
        daemon = daemons[number % 2]
        save(daemon.cache(SPEC), f"chat-{number}", tokens_for(number, 1024))
        daemon.flush()
    wait_until(lambda: sum(bucket.sizes("kv/v1/chunks/").values()) <= 2 * 2**20)
    cache = node().cache(SPEC)
    assert restore(cache, "chat-23", tokens_for(23, 1024)).by_tier == {"s3": 1024}
    assert restore(cache, "chat-0", tokens_for(0, 1024)).ready == 0
    assert cache.history("chat-0") == tokens_for(0, 1024)


def test_lossy_kv_never_reaches_a_caller_who_did_not_ask_for_it(node):
    lossy, tokens = dataclasses.replace(SPEC, lossy="int8"), tokens_for(1, 512)
    first = node()
    save(first.cache(lossy), "chat", tokens)
    first.flush()
    second = node()
    assert restore(second.cache(SPEC), "chat", tokens).ready == 0
    assert second.cache(lossy).restore("chat", poisoned(512)).by_tier == {"s3": 512}


def test_sessions_from_before_s3_was_set_are_uploaded(make_daemon, node, bucket, endpoint):
    daemon = make_daemon().start()
    cache = daemon.cache(SPEC)
    with pytest.raises(kvtier.InvalidArgument, match="--s3"):
        cache.save("chat", [9], wait_for_s3=True)
    cache.save("chat", [1, 2, 3])
    daemon.restart(s3=bucket.url, s3_endpoint=endpoint).flush()
    assert node().cache(SPEC).history("chat") == [1, 2, 3]


def test_a_wrong_bucket_stops_the_daemon_with_its_name(make_daemon, endpoint):
    daemon = make_daemon(s3="s3://no-such-bucket/x", s3_endpoint=endpoint).spawn()
    assert daemon.process.wait(60) == 1
    assert "no-such-bucket" in daemon.log


def test_a_lagging_save_of_a_session_that_is_only_in_s3_is_harmless(node):
    daemon, tokens = node(), tokens_for(1, 300)
    cache = daemon.cache(SPEC)
    save(cache, "chat", tokens)
    daemon.move("chat", "s3")
    assert save(cache, "chat", tokens[:280]).stored == 280
    assert restore(cache, "chat", tokens).ready == 300


def test_any_change_of_identity_misses(node):
    assert assert_only_its_own_identity_hits(node(), SPEC, "chat", "s3") == {"s3": 600}
