"""Many daemons' ends of the log of deletes, on a bucket in memory."""

import asyncio
import contextlib
import os
import time
from types import SimpleNamespace

import pytest

from kvtier.remote.histories import delete_log
from kvtier.remote.histories.delete_log import SPOOL, DeleteLog
from kvtier.remote.s3.calls import BucketCalls
from kvtier.wire.v1.records_pb2 import BucketStateRecord
from tests.support.dict_bucket import DictBucket


@pytest.fixture
def bucket():
    return DictBucket()


@pytest.fixture
def join(bucket):
    """Gives a daemon's log, with the digests that it has heard of as `heard`."""

    async def join():
        async def records(digests):
            log.heard.update(digests)
            return []

        record = BucketStateRecord(next_number=1)
        state = SimpleNamespace(record=record, grace_seconds=900.0, clock=bucket.clock)
        log = DeleteLog(None, calls, SimpleNamespace(records=records), state)
        log.heard, log.record = set(), record
        await log.sync()
        return log

    with contextlib.closing(BucketCalls(bucket)) as calls:
        yield join


def test_any_number_of_deletes_makes_few_notices_and_all_are_heard(join, bucket, monkeypatch):
    monkeypatch.setattr(delete_log, "NOTICE_SECONDS", 0.05)

    async def delete(log):
        digests = [os.urandom(32) for _ in range(50)]
        for digest in digests:
            await log.post([digest])
            await log.merge_if_due()
        return digests

    async def run():
        reader, *writers = [await join() for _ in range(9)]
        began_at, posted = time.monotonic(), await asyncio.gather(*map(delete, writers))
        while any(bucket.list(SPOOL)):
            await asyncio.gather(asyncio.sleep(0.01), *(log.merge_if_due() for log in writers))
        assert len(list(bucket.list("deletes/"))) <= 1 + (time.monotonic() - began_at) / 0.05
        await reader.poll()
        assert reader.heard == {digest for digests in posted for digest in digests}

    asyncio.run(asyncio.wait_for(run(), 60))


def test_a_delete_whose_daemon_dies_after_spooling_is_heard_all_the_same(join, bucket, monkeypatch):
    async def run():
        dead, reader, other = [await join() for _ in range(3)]
        with monkeypatch.context() as patch:
            patch.setattr(delete_log, "NOTICE_SECONDS", 1000.0)
            for digest in (b"1" * 32, b"2" * 32):
                await dead.post([digest])
        read_at = reader.record.deletes_read_at
        await reader.poll()
        # It must not take the log alone for all deletes, or s3_grace would not bound this one.
        assert (reader.heard, reader.record.deletes_read_at) == ({b"1" * 32}, read_at)
        with monkeypatch.context() as patch:
            patch.setattr(delete_log, "_SPOOL_SECONDS", 0.0)
            patch.setattr(delete_log, "NOTICE_SECONDS", 0.0)
            await reader.poll()
            await reader.merge_if_due()
        await other.poll()
        assert reader.heard == other.heard == {b"1" * 32, b"2" * 32}
        assert reader.record.deletes_read_at > read_at and not any(bucket.list(SPOOL))

    asyncio.run(run())


def test_a_second_delete_of_a_session_is_not_swept_away_with_its_first(join, bucket, monkeypatch):
    async def run():
        writer, merger, reader = [await join() for _ in range(3)]
        monkeypatch.setattr(delete_log, "NOTICE_SECONDS", 1000.0)
        for _ in range(2):
            await writer.post([b"1" * 32])
        await merger.sync()
        append = merger._calls.run

        async def delete_again_first(call, *arguments):
            if call == bucket.delete:
                await reader.poll()
                reader.heard.clear()
                await writer.post([b"1" * 32])
            return await append(call, *arguments)

        monkeypatch.setattr(merger._calls, "run", delete_again_first)
        assert await merger._append((), 0.0)
        await reader.sync()
        assert reader.heard == {b"1" * 32}

    asyncio.run(run())
