"""A delete leaves nothing of the session in the bucket, and no daemon brings it back."""

import asyncio
import contextlib
import sys
import time
from contextlib import closing
from unittest import mock

import pytest
from botocore.exceptions import ClientError

import kvtier
from kvtier.history.database import Database
from kvtier.history.database.journal import Journal
from kvtier.memory.tokens import pack_tokens
from kvtier.remote.histories import delete_log
from kvtier.remote.histories.delete_log import SLOTS, slot_name
from kvtier.remote.histories.heads import folder
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.state import BucketState
from kvtier.tiers.bucket import Bucket, sealed
from kvtier.wire.v1.records_pb2 import DeletionRecord, HeadRecord, NoticeRecord
from tests.s3.test_outages import flushes
from tests.s3.test_two_daemons import exported
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, restore, save, tokens_for

ID, METADATA, TOKENS = "alice@example.com", b"what alice said", tokens_for(1, 3000)


def traces(bucket):
    """The objects in which something of the session can be found."""
    needles = [ID.encode(), METADATA, pack_tokens(TOKENS[8:16]), pack_tokens(TOKENS[-8:])]
    found = []
    for name in bucket.sizes():
        with contextlib.suppress(ClientError):  # It has gone since the listing.
            data = name.encode() + bucket.get(name)
            found += [name] if any(needle in data for needle in needles) else []
    return found


def sessions(daemon):
    return daemon.status()["history"]["sessions"]


def is_absent(daemon, session):
    try:
        daemon.cache(SPEC).history(session)
    except kvtier.SessionNotFound:
        return True
    return False


def test_a_delete_leaves_no_id_token_or_metadata(node, bucket):
    a, b = node().cache(SPEC), node().cache(SPEC)
    a.save(ID, TOKENS[:2000], metadata=METADATA, wait_for_s3=True)
    assert b.history(ID) == TOKENS[:2000]
    a.save(ID, TOKENS, wait_for_s3=True)
    with pytest.raises(kvtier.Conflict, match="branch"):
        b.save(ID, [*TOKENS[:2500], *TOKENS], wait_for_s3=True)
    assert len(traces(bucket)) > 2
    assert a.delete(ID)
    assert traces(bucket) == []


def test_a_session_that_no_daemon_holds_expires_and_leaves_nothing(node, bucket):
    lost, lasting = node(history_ttl="2s"), node()
    lasting.cache(SPEC).save("kept", [1], wait_for_s3=True)
    lost.cache(SPEC).save(ID, TOKENS, metadata=METADATA, wait_for_s3=True)
    lost.kill()
    assert traces(bucket)
    other = node(history_ttl="1s")
    wait_until(lambda: other.counter("expired_sessions") and not traces(bucket))
    assert other.cache(SPEC).history("kept") == [1]


@pytest.mark.parametrize("state", ["no copy", "stale copy", "cut off", "made anew"])
def test_a_turn_that_a_delete_elsewhere_interrupts_is_not_kept(node, proxy, bucket, state):
    daemon, other = node(s3_endpoint=proxy.endpoint), node().cache(SPEC)
    cache = daemon.cache(SPEC)
    (other if state == "no copy" else cache).save(ID, TOKENS[:100], wait_for_s3=True)
    began_at = time.time()
    assert other.delete(ID)
    if state == "made anew":
        other.save(ID, [7], wait_for_s3=True)
    if state == "cut off":
        proxy.fail("403")
        cache.save(ID, TOKENS, metadata=METADATA, replace=True, began_at=began_at)
        daemon.kill()
        proxy.heal()
        daemon.start()
    else:
        with pytest.raises(kvtier.SessionNotFound if state == "no copy" else kvtier.Conflict):
            cache.save(ID, TOKENS, replace=True, began_at=began_at, wait_for_s3=True)
    daemon.flush()
    if state == "made anew":
        assert cache.history(ID) == [7]
        assert traces(bucket) == [folder("default", ID) + "head"]
    else:
        assert is_absent(daemon, ID) and traces(bucket) == []


@pytest.mark.parametrize("late", [[TOKENS[0]], [TOKENS[0], 5]], ids=["prefix", "replacement"])
def test_a_later_save_on_a_stale_copy_keeps_only_what_it_sent(node, bucket, tmp_path, late):
    daemon = node()
    cache = daemon.cache(SPEC)
    cache.save("chat", TOKENS, metadata=METADATA, wait_for_s3=True)
    assert node().cache(SPEC).delete("chat")
    with pytest.raises(kvtier.Conflict, match="branch"):
        cache.save("chat", late, replace=len(late) > 1, wait_for_s3=True)
    assert exported(daemon, tmp_path) == [("chat", True, late)]
    assert traces(bucket) == []


def test_an_expiry_does_not_hide_an_earlier_delete_of_the_same_id(node, proxy, bucket):
    away, other = node(s3_endpoint=proxy.endpoint), node(history_ttl="2s")
    cache = away.cache(SPEC)
    cache.save(ID, TOKENS, metadata=METADATA, wait_for_s3=True)
    proxy.fail("403")
    assert other.cache(SPEC).delete(ID)
    other.cache(SPEC).save(ID, [7], wait_for_s3=True)
    wait_until(lambda: other.counter("expired_sessions") and not traces(bucket))
    assert cache.history(ID) == TOKENS
    proxy.heal()
    wait_until(lambda: flushes(away), 60)
    assert sessions(away) == 0 and traces(bucket) == []


def test_a_daemon_that_the_log_has_lapped_resurrects_nothing(node, bucket):
    away, other = node(), node()
    for session in (ID, "kept"):
        save(away.cache(SPEC), session, tokens_for(len(session), 300), wait_for_s3=True)
    assert away.stop() == 0
    assert other.cache(SPEC).delete(ID)
    (name,) = bucket.sizes("deletes/")
    assert name == slot_name(1) == slot_name(1 + SLOTS)
    bucket.put(name, sealed.seal(name, NoticeRecord(number=1 + SLOTS), 2))

    away.start().flush()
    assert sessions(away) == 1 and traces(bucket) == []
    assert away.cache(SPEC).lookup(tokens_for(len(ID), 300)) == 0


def test_the_log_stays_within_its_ring(bucket, endpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(delete_log, "SLOTS", 4)
    monkeypatch.setattr(delete_log, "NOTICE_SECONDS", 0)

    async def run(cleanup):
        calls = cleanup.enter_context(closing(BucketCalls(Bucket(bucket.url, endpoint))))

        async def join(name):
            journal = cleanup.enter_context(closing(Journal(Database(tmp_path / name, 2**20))))
            state = BucketState(journal, calls.bucket)
            histories = mock.Mock(records=mock.AsyncMock(return_value=[]))
            log = delete_log.DeleteLog(journal.database, calls, histories, state)
            await log.join()
            await log.recheck()
            return log, state.record

        (writer, _), (reader, read) = await join("writer"), await join("reader")
        for posts, is_lapped in ((4, False), (5, True), (3, False), (11, True)):
            expected = read.next_number + posts
            for _ in range(posts):
                await writer.post([bytes(32)])
            await reader.sync()
            assert (read.next_number, read.must_recheck) == (expected, is_lapped)
            await reader.recheck()
        assert (await join("newcomer"))[1].next_number == 24

    with contextlib.ExitStack() as cleanup:
        asyncio.run(run(cleanup))
    assert len(bucket.sizes("deletes/")) == 4


def test_a_damaged_notice_hides_no_delete(node, bucket):
    a, b = node(), node()
    a.cache(SPEC).save(ID, TOKENS, wait_for_s3=True)
    assert b.cache(SPEC).delete(ID)
    bucket.put(slot_name(1), b"damaged")
    a.flush()
    assert sessions(a) == 0


def test_ids_leave_the_tombstones_and_the_log_of_version_1(node, bucket):
    head, notice = folder("default", ID) + "head", "deleted/000000000001"
    deletion = DeletionRecord(tenant="default", id=ID, life=5, deleted_at=time.time())
    tombstone = HeadRecord(
        tenant="default", id=ID, life=5, writer=1, deleted=True, changed_at=deletion.deleted_at
    )
    bucket.put(head, sealed.seal(head, tombstone))
    bucket.put(notice, sealed.seal(notice, NoticeRecord(deletions=[deletion])))
    daemon = node()
    wait_until(lambda: not traces(bucket))
    with pytest.raises(kvtier.SessionNotFound, match="deleted"):
        daemon.cache(SPEC).save(ID, [1], began_at=deletion.deleted_at - 60)


def test_an_outage_hides_a_delete_or_an_invalidate_for_no_longer_than_the_grace(node, proxy):
    daemon, other = node(s3_endpoint=proxy.endpoint, s3_poll="0.2s", s3_grace="2s"), node()
    cache, tokens = daemon.cache(SPEC), tokens_for(1, 600)
    for session in (ID, "kept"):
        save(cache, session, tokens, wait_for_s3=True)
    proxy.fail("503")
    assert other.cache(SPEC).delete(ID)
    time.sleep(2.3)

    def assert_nothing_is_served():
        assert restore(cache, "kept", tokens, tokens=tokens).ready == 0
        with pytest.raises(kvtier.Unavailable, match=r"s3_grace|S3"):
            cache.history(ID)
        assert "s3_grace" in daemon.status()["tiers"]["s3"]["note"]

    assert_nothing_is_served()
    assert cache.save("kept", [*tokens, 1]) == 2
    daemon.kill()
    daemon.start(shutdown_timeout="1s")
    assert_nothing_is_served()
    proxy.heal()
    wait_until(lambda: cache.lookup(tokens) == 512 and sessions(daemon) == 1, 60)
    assert cache.history("kept") == [*tokens, 1] and is_absent(daemon, ID)


def test_a_session_that_is_made_anew_unawares_keeps_nothing_of_the_deleted_one(node, proxy):
    stale, unaware = node(), node(s3_endpoint=proxy.endpoint)
    stale.cache(SPEC).save(ID, TOKENS, wait_for_s3=True)
    assert node().cache(SPEC).delete(ID)
    proxy.fail("403", times=1, within="/sessions/")
    unaware.cache(SPEC).save(ID, [7], wait_for_s3=True)
    assert stale.cache(SPEC).history(ID) == [7]
    assert stale.show(ID)["replaced"] == 0


def test_a_branch_that_outlives_its_session_expires(node, bucket):
    stale, other = node(), node()
    stale.cache(SPEC).save(ID, TOKENS[:10], wait_for_s3=True)
    assert other.cache(SPEC).delete(ID)
    with pytest.raises(kvtier.Conflict, match="branch"):
        stale.cache(SPEC).save(ID, TOKENS, wait_for_s3=True)
    assert traces(bucket)
    other.restart(history_ttl="1s")
    wait_until(lambda: not traces(bucket))


def test_a_delete_that_a_crash_cut_short_ends_though_the_session_is_made_anew(node, proxy, bucket):
    daemon = node(s3_endpoint=proxy.endpoint)
    daemon.cache(SPEC).save(ID, TOKENS, wait_for_s3=True)
    proxy.fail("403", methods=["POST", "DELETE"])
    assert daemon.cache(SPEC).delete(ID)
    head = folder("default", ID) + "head"
    wait_until(lambda: ID.encode() not in bucket.get(head))
    daemon.kill()
    node().cache(SPEC).save(ID, [7], wait_for_s3=True)
    proxy.heal()
    daemon.start().flush()
    assert list(bucket.sizes("sessions/")) == [head]
    assert daemon.cache(SPEC).history(ID) == [7]


def test_a_delete_finds_the_bare_turns_that_only_the_bucket_has(node, make_daemon, bucket):
    prefiller = node()
    decoder = make_daemon(**{name: prefiller.settings[name] for name in ("s3", "s3_endpoint")})
    # It waits for each probe, however busy this machine is.
    patient = f"import {BucketCalls.__module__} as calls; calls.BEST_EFFORT_SECONDS = 60"
    serve = "from kvtier.cli import serve; serve.main()"
    decoder.command = [sys.executable, "-c", f"{patient}; {serve}", "serve"]
    decoder.start()
    for length in (700, 300, 100):
        save(prefiller.cache(SPEC), None, TOKENS[:length], stop="stop")
    prefiller.flush()
    assert len(bucket.chunks()) == 2 + 12 + 3 + 7
    save(decoder.cache(SPEC), ID, TOKENS[:800], wait_for_s3=True)
    assert decoder.cache(SPEC).delete(ID)
    decoder.flush()
    assert bucket.chunks() == []
