"""What an edit, a drop, a delete and a lifetime take away, and what they leave."""

import dataclasses
import json
import time

import pytest

import kvtier
from kvtier.core.salts import RESPONSES_PREFIX, response_list_id
from kvtier.history.session import Edit, SentPrompt
from kvtier.server.config.settings import Settings
from kvtier.wire.deadline import Deadline
from tests.support.core import in_core
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, kv_for, restore, save, tokens_for

HEAD = tokens_for(1, 2 * CHUNK)
OURS, THEIRS = HEAD + tokens_for(2, 600), HEAD + tokens_for(3, 600)


def chunks_of(daemon, spec):
    """How many chunks the model had stored, reachable or not. It has none afterwards."""
    return daemon.invalidate(spec.name)["chunks"]


def test_a_short_last_chunk_is_retired_by_a_longer_one(daemon, cache, session):
    tokens = tokens_for(1, 600)
    for count in (1, 100, 255, 256, 257, 300, 520, 600):
        save(cache, session, tokens[:count])
        assert restore(cache, session, tokens[:count]).by_tier == {"host": count}
        daemon.flush()
    assert chunks_of(daemon, cache.spec) == 3


def test_a_short_chunk_stays_while_another_session_ends_in_it(daemon, cache, session):
    tokens = tokens_for(1, 600)
    for name in (session, session + "twin"):
        save(cache, name, tokens[:300])
    save(cache, session, tokens)
    assert restore(cache, session + "twin", tokens).ready == 300
    save(cache, session + "twin", tokens)
    assert chunks_of(daemon, cache.spec) == 3


@pytest.mark.parametrize("kept", [0, 1, 256, 300, 512, 1100])
def test_an_edit_keeps_the_common_prefix_to_the_token(daemon, cache, session, kept):
    save(cache, session, OURS)
    edited = OURS[:kept] + [60_000] * 300
    cache.save(session, edited, replace=True)
    assert restore(cache, session, edited).ready == kept
    save(cache, session, edited)
    assert restore(cache, session, edited).by_tier == {"host": kept + 300}
    assert chunks_of(daemon, cache.spec) == -(-len(edited) // CHUNK)


def test_a_history_that_is_cut_and_regrown_never_gets_the_old_tail(cache, session):
    save(cache, session, OURS[:400])
    cache.save(session, OURS[:300], replace=True)
    regrown = OURS[:300] + [60_000] * 100
    cache.save(session, regrown)
    assert restore(cache, session, regrown).ready == 300


def test_an_edit_retires_old_kv_but_not_what_others_share(cache, session):
    save(cache, session, OURS)
    save(cache, session + "other", THEIRS)
    save(cache, session, tokens_for(4, 300), replace=True)
    assert cache.lookup(OURS) == len(HEAD)
    assert restore(cache, session + "other", THEIRS).by_tier == {"host": len(THEIRS)}


@pytest.mark.parametrize("forget", ["drop", "delete"])
@pytest.mark.parametrize("theirs", [THEIRS, OURS, HEAD], ids=["branch", "twin", "head"])
def test_shared_kv_goes_with_its_last_session(daemon, cache, session, forget, theirs):
    save(cache, session, OURS)
    save(cache, session + "other", theirs)
    daemon.move(session, "disk")
    assert getattr(cache, forget)(session)
    assert cache.lookup(OURS) == (4 * CHUNK if theirs is OURS else len(HEAD))
    assert restore(cache, session + "other", theirs).ready == len(theirs)
    assert getattr(cache, forget)(session + "other")
    assert chunks_of(daemon, cache.spec) == 0


def test_a_shared_head_outlives_a_delete_when_the_others_tail_was_evicted(make_daemon):
    cache = make_daemon(host_memory="1MiB", disk_size=0).start().cache(SPEC)
    save(cache, "theirs", THEIRS)
    save(cache, "ours", HEAD + tokens_for(2, 14 * CHUNK))
    assert cache.lookup(THEIRS) == len(HEAD)
    cache.delete("ours")
    assert restore(cache, "theirs", THEIRS).by_tier == {"host": len(HEAD)}
    cache.delete("theirs")
    assert cache.lookup(HEAD) == 0


@pytest.mark.parametrize("forget", ["drop", "delete"])
def test_one_rank_forgets_for_all(daemon, spec, session, forget):
    ranks = [daemon.cache(dataclasses.replace(spec, rank=rank, ranks=3)) for rank in range(3)]
    for cache, count in zip(ranks, (900, 300, 600), strict=True):
        assert save(cache, session, OURS[:count]) == 1
    assert [restore(cache, session, OURS[:900]).ready for cache in ranks] == [900, 300, 600]
    assert getattr(ranks[1], forget)(session)
    assert chunks_of(daemon, spec) == 0


def test_a_deleted_session_is_gone_and_its_id_is_free(cache, session):
    assert not cache.drop(session)
    assert not cache.delete(session)
    save(cache, session, OURS, metadata=b"secret")
    assert cache.delete(session)
    assert not cache.delete(session)
    with pytest.raises(kvtier.SessionNotFound):
        cache.history(session)
    save(cache, session, THEIRS)
    assert cache.session(session).metadata == b""
    assert restore(cache, session, THEIRS).by_tier == {"host": len(THEIRS)}


def test_sharing_is_remembered_across_restarts_and_forgetting_survives_a_kill(make_daemon):
    daemon = make_daemon().start()
    ranks = [daemon.cache(dataclasses.replace(SPEC, rank=rank, ranks=2)) for rank in range(2)]
    for cache in ranks:
        for name, tokens in (("ours", OURS), ("twin", OURS), ("theirs", THEIRS), ("head", HEAD)):
            save(cache, name, tokens)
    daemon.restart()
    assert ranks[0].delete("ours")
    assert restore(ranks[1], "twin", OURS).by_tier == {"disk": len(OURS)}
    assert ranks[0].drop("twin")
    assert ranks[0].delete("theirs")
    daemon.kill()
    daemon.start()
    assert daemon.status()["history"]["sessions"] == 2
    assert daemon.status()["chunks"] == 4
    for cache in ranks:
        assert cache.history("twin") == OURS
        assert restore(cache, "twin", OURS).by_tier == {"disk": len(HEAD)}
    ranks[1].delete("head")
    ranks[1].delete("twin")
    status = daemon.status()
    assert status["chunks"] == status["history"]["used_bytes"] == 0
    assert status["tiers"]["host"]["used_bytes"] == status["tiers"]["disk"]["used_bytes"] == 0


def test_kv_ttl_drops_idle_kv_from_every_tier_and_keeps_the_history(make_daemon):
    daemon = make_daemon(kv_ttl="2s").start()
    cache = daemon.cache(SPEC)
    save(cache, "idle", OURS)
    save(cache, "busy", THEIRS)
    daemon.flush()

    def only_the_shared_head_is_left():
        assert restore(cache, "busy", THEIRS).ready == len(THEIRS)
        return cache.lookup(OURS) == len(HEAD)

    wait_until(only_the_shared_head_is_left)
    wait_until(lambda: daemon.status()["chunks"] == 0)
    assert daemon.counter("expired_chunks") == 8
    assert (cache.history("idle"), cache.history("busy")) == (OURS, THEIRS)
    daemon.assert_sound()


def test_history_ttl_deletes_idle_sessions_with_their_kv(make_daemon):
    daemon = make_daemon(history_ttl="2s").start()
    cache = daemon.cache(SPEC)
    began = time.monotonic()
    cache.save("busy", THEIRS, kv_for(THEIRS))
    save(cache, "idle", OURS)

    def one_is_left():
        assert restore(cache, "busy", THEIRS).ready == len(THEIRS)
        return daemon.status()["history"]["sessions"] == 1

    wait_until(one_is_left)
    assert time.monotonic() - began >= 2
    assert cache.lookup(OURS) == len(HEAD)
    with pytest.raises(kvtier.SessionNotFound):
        cache.history("idle")
    daemon.restart()
    wait_until(lambda: daemon.status()["history"]["sessions"] == daemon.status()["chunks"] == 0)


@pytest.mark.parametrize("end", ["delete", "expiry"])
def test_a_list_of_responses_lasts_as_long_as_one_that_is_polled(tmp_path, end):
    ids, listing = [f"resp_{digit * 32}" for digit in "01"], response_list_id("chat")
    polled, idle = (RESPONSES_PREFIX + one for one in ids)

    async def test(core):
        sessions, expire = core.sessions, core.lifecycle.expire
        listed = json.dumps(dict.fromkeys(ids, 1), separators=(",", ":")).encode()
        for name, metadata in [(listing, listed), (polled, b"text"), (idle, b"text")]:
            await sessions.save("default", name, Edit(SentPrompt(b""), "t", metadata), ())
        sessions.ahead_seconds = lambda: 1000.0
        sessions.touch(await sessions.get("default", polled))
        cutoff = sessions.now() - 500
        expired = [await expire("default", name, cutoff) for name in (idle, listing, polled)]
        assert expired == [True, False, False]
        assert (await sessions.get("default", listing)).used_at > cutoff
        if end == "delete":
            await core.lifecycle.forget("default", "chat", True, Deadline.after(60))
        else:
            for name in (polled, listing):
                await expire("default", name, cutoff + 1000)
        assert sessions.count == 0

    in_core(Settings(data_dir=tmp_path, host_memory="8MiB", disk_size="0"), test)
