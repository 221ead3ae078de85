"""Orders of events that a daemon's own process can be made to take, and its clients can't."""

import asyncio
import contextlib
import time
from unittest import mock

import pytest

from kvtier import Conflict
from kvtier.history.session import Edit, SentPrompt
from kvtier.history.sync import Need
from kvtier.memory.tokens import pack_tokens
from kvtier.server.config.settings import Settings
from kvtier.server.maintenance import retention
from kvtier.wire.deadline import Deadline
from tests.support.core import in_core
from tests.support.kv import SPEC, tokens_for


@pytest.fixture
def run(tmp_path, bucket, endpoint):
    """Gives a test a core whose periodic work does not run, but for its outbox."""

    def run(test, **settings):
        async def work(core):
            sending = asyncio.create_task(core.sync.outbox.run())
            await asyncio.wait_for(test(core), 60)
            sending.cancel()

        sizes = {"host_memory": "32MiB", "disk_size": "0"}
        given = Settings(data_dir=tmp_path, s3=bucket.url, s3_endpoint=endpoint, **sizes | settings)
        in_core(given, work)

    return run


async def save(core, name, tokens):
    session = await core.sync.session("default", name, Need.TO_SAVE, Deadline.after(30))
    edit = Edit(SentPrompt(pack_tokens(tokens)), "t", replace=True)
    assert (await core.sessions.save("default", name, edit, ())).session is session
    return session


def test_a_notice_that_overtakes_a_first_read_still_deletes(node, run):
    other = node().cache(SPEC)
    other.save("chat", [1, 2], wait_for_s3=True)

    async def test(core):
        adopt, is_read = core.sessions.adopt, asyncio.Event()
        sync = asyncio.get_running_loop().create_future()

        async def adopt_late(*arguments):
            is_read.set()
            await asyncio.wait([await sync], timeout=1)
            await adopt(*arguments)

        core.sessions.adopt = adopt_late
        pull = asyncio.create_task(core.sync.puller.histories.pull("default", "chat"))
        await is_read.wait()
        assert await asyncio.to_thread(other.delete, "chat")
        sync.set_result(asyncio.create_task(core.sync.puller.delete_log.sync()))
        await asyncio.gather(pull, sync.result())
        assert core.sessions.count == 0

    run(test)


@pytest.mark.parametrize("turns", [0, 1, 2], ids="{} turns ahead".format)
def test_a_save_that_meets_its_eviction_is_no_conflict(run, turns):
    async def test(core):
        await save(core, "chat", [1, 2, 3])
        await core.sync.flush()
        locked, saves = core.sessions.locked, []

        @contextlib.asynccontextmanager
        async def meet_a_save(*name):
            core.sessions.locked = locked
            saves.append(asyncio.create_task(save(core, "chat", [1, 9])))
            for _ in range(turns):
                await asyncio.sleep(0)
            async with locked(*name) as session:
                yield session

        core.sessions.locked = meet_a_save
        await core.sync.puller.histories.evict("default", "chat")
        session = await saves[0]
        await core.sync.flush()
        assert (session.history.version, session.history.prompt.ids) == (2, pack_tokens([1, 9]))
        assert core.cache.counters["history_conflicts"] == 0

    run(test)


def test_refused_saves_share_one_search_for_cold_histories(run):
    async def test(core):
        # A replaced history keeps its session on the disk.
        await save(core, "chat", [1])
        await save(core, "chat", tokens_for(1, 3000))
        evictor, scans = core.sync.evictor, []
        coldest = evictor._coldest
        evictor._coldest = lambda: scans.append(time.sleep(0.2)) or coldest()
        for _ in range(2):
            rooms = (core.sync.evictor.make_room(Deadline.after(30)) for _ in range(8))
            await asyncio.gather(*rooms)
        assert len(scans) == 1

    run(test, history_size="16KiB")


def test_expiry_does_not_outrun_the_bucket(run, monkeypatch):
    monkeypatch.setattr(retention, "_AT_ONCE", 2)
    monkeypatch.setattr(retention, "_MAX_UNSENT", 2)

    async def test(core):
        await asyncio.gather(*(save(core, str(number), [1]) for number in range(8)))
        await core.sync.flush()
        histories, queued = core.sync.puller.histories, []
        write_tombstone = histories.write_tombstone

        async def bury_slowly(deletion):
            await asyncio.sleep(0.2)
            queued.append(len(core.sessions.unsent.deletions))
            await write_tombstone(deletion)

        histories.write_tombstone = bury_slowly
        expiry = retention.Retention(core.sync, core.cache, core.lifecycle, 0.001)
        await expiry._scan()
        while core.sessions.count:
            await expiry._expire()
            await core.sync.flush()
        assert len(queued) == 8 and max(queued) < 4

    run(test)


@pytest.mark.parametrize("need", [Need.IF_ANY, Need.REQUIRED])
def test_a_read_after_a_gap_in_the_log_does_not_revive_what_has_expired(run, need):
    async def test(core):
        sync, session = core.sync, await save(core, "chat", [1])
        await sync.flush()
        sync.puller.histories.heads.write_tombstone(
            session.digest, None, session.replica.etag, time.time(), True
        )
        # As after a restart, before the comparison has come to this session.
        sync.puller.histories._confirmed_at.clear()
        sync.puller.state.record.must_recheck = True
        await sync.session("default", "chat", need, Deadline.after(30))
        assert core.sessions.count == 0

    with mock.patch("kvtier.remote.s3.calls.BEST_EFFORT_SECONDS", 20):
        run(test)


def test_an_eviction_does_not_pass_for_an_earlier_delete(run):
    async def test(core):
        await save(core, "chat", [1])
        await core.sessions.delete("default", "chat", None)
        session = await save(core, "chat", [2])
        await core.sync.flush()
        assert await core.sync.puller.histories.evict("default", "chat")
        await core.sync.wait_for_history(session, 1, Deadline.after(30))

        assert await core.lifecycle.delete("default", "chat", Deadline.after(30))
        with pytest.raises(Conflict):
            await core.sync.wait_for_history(session, 1, Deadline.after(30))

    run(test)
