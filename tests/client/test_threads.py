"""Threads that share a client, and saves that do not block."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtier
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.v1.cache_pb2 import SaveRequest
from tests.support.kv import CHUNK, SPEC, kv_for, restore, save, tokens_for
from tests.support.workers import Hold, within

TOKENS = tokens_for(1, 600)


def test_threads_that_share_a_client_take_turns_at_a_small_pool(make_daemon):
    daemon = make_daemon(host_memory="1MiB").start()
    cache = daemon.client(timeout=120).cache(SPEC)

    def talk(seed):
        tokens = tokens_for(0, CHUNK) + tokens_for(seed, 2000)
        for version, count in enumerate(range(300, len(tokens), 400), start=1):
            saved = save(cache, str(seed), tokens[:count])
            assert (saved.version, saved.stored) == (version, count)
            assert restore(cache, str(seed), tokens).ready == count
        return cache.history(str(seed)) == tokens[:count]

    with ThreadPoolExecutor(12) as threads:
        assert all(threads.map(talk, range(1, 13)))
    assert daemon.status()["connections"] == 1
    daemon.assert_sound()


def test_threads_that_append_to_one_session_end_with_the_longest(cache, session):
    tokens = tokens_for(1, 3000)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: save(cache, session, tokens[:n]), range(100, 3001, 100)))
    assert cache.history(session) == tokens
    assert restore(cache, session, tokens).by_tier == {"host": 3000}


def test_submitted_saves_apply_in_order_and_later_calls_wait_for_them(cache, session):
    prompts = [tokens_for(seed, 300) for seed in range(20)]
    with Hold() as hold:
        futures = [
            cache.submit_save(session, tokens, kv_for(tokens, cache.spec), if_version=version)
            for version, tokens in enumerate(prompts)
        ]
        hold.wait_until_reached()
        assert not any(future.done() for future in futures)
        with pytest.raises(kvtier.Unavailable, match="earlier save"):
            cache.history(session, timeout=0.05)
    assert restore(cache, session, prompts[-1]) == kvtier.Restored(300, 300, 0, {"host": 300}, 20)
    assert [future.result(0) for future in futures] == list(range(1, 21))


def test_one_slow_session_does_not_hold_up_the_saves_of_others(cache, session):
    with Hold() as hold:
        for count in range(100, 601, 50):
            cache.submit_save(session, TOKENS[:count], kv_for(TOKENS[:count], cache.spec))
        hold.wait_until_reached()
        assert cache.submit_save(session + "other", [1, 2, 3]).result(10) == 1
    assert cache.history(session) == TOKENS


def test_a_failed_or_cancelled_save_does_not_stop_the_next(cache, session):
    cache.save(session, [1, 2])
    failed = cache.submit_save(session, [1, 3])
    cache.submit_save(session, [1, 2]).cancel()
    assert cache.submit_save(session, [1, 2, 3]).result() == 2
    assert isinstance(failed.exception(), kvtier.Conflict)


def test_the_tokens_of_a_submitted_save_may_be_changed_at_once(cache, session):
    tokens = list(TOKENS)
    with Hold():
        cache.submit_save(session, tokens[:10], kv_for(tokens[:10], cache.spec))
        cache.submit_save(session, tokens)
        tokens.clear()
    assert cache.history(session) == TOKENS


def test_the_age_of_a_turn_counts_its_time_in_the_queue(cache, session, monkeypatch):
    ages, call = [], Channel.call

    def noting(channel, request, *rest):
        if isinstance(request, SaveRequest) and request.HasField("turn_seconds"):
            ages.append(request.turn_seconds)
        return call(channel, request, *rest)

    monkeypatch.setattr(Channel, "call", noting)
    began_at = time.time() - 100
    with Hold() as hold:
        cache.submit_save(session, TOKENS, kv_for(TOKENS, cache.spec))
        queued = cache.submit_save(session, TOKENS, began_at=began_at)
        hold.wait_until_reached()
        time.sleep(0.05)
    queued.result()
    assert 100.05 <= ages.pop() <= time.time() - began_at
    with within(20):
        cache.save(session, TOKENS, began_at=time.time() + 3600)
    assert 0 <= ages.pop() <= 20
    cache.save(None, TOKENS, kv_for(TOKENS, cache.spec), began_at=began_at)
    assert not ages


def test_the_queue_of_saves_is_bounded(cache, session):
    with Hold() as hold:
        cache.submit_save(session, TOKENS, kv_for(TOKENS, cache.spec))
        hold.wait_until_reached()
        for _ in range(255):
            cache.submit_save(session, TOKENS)
        with within(10), pytest.raises(kvtier.Overloaded) as refused:
            cache.submit_save(session, TOKENS, timeout=0.05)
    assert refused.value.retry_after > 0
    assert cache.submit_save(session, [*TOKENS, 1]).result() == 2


def test_close_finishes_pending_saves_and_later_calls_say_that_it_is_closed(daemon, cache, session):
    client = daemon.client()
    closing = client.cache(cache.spec)
    with Hold() as hold:
        futures = [
            closing.submit_save(session, TOKENS[:count], kv_for(TOKENS[:count], cache.spec))
            for count in range(100, 601, 100)
        ]
        hold.wait_until_reached()
        threading.Timer(0.1, hold.let_go).start()
        client.close()
    assert [future.result(0).stored for future in futures] == list(range(100, 601, 100))
    assert restore(cache, session, TOKENS).by_tier == {"host": 600}
    client.close()
    for call in (
        lambda: save(closing, session, TOKENS),
        lambda: closing.submit_save(session, TOKENS),
        lambda: restore(closing, session, TOKENS),
        lambda: client.cache(cache.spec).history(session),
    ):
        with pytest.raises(kvtier.Unavailable, match="closed"):
            call()


def test_a_close_under_another_threads_copy_leaves_it_its_pages(daemon, cache, session):
    save(cache, session, TOKENS)
    daemon.assert_idle()
    client = daemon.client()
    with ThreadPoolExecutor() as threads, Hold() as hold:
        reading = threads.submit(restore, client.cache(cache.spec), session, TOKENS)
        hold.wait_until_reached()
        client.close()
        cache.delete(session)
        save(cache, session, tokens_for(2, 600))
        assert daemon.status()["leases"] == 1
    assert reading.result().by_tier == {"host": 600}
