"""Saves and deletes on daemons whose clocks differ by less than the bucket's answers can show."""

import asyncio
import contextlib
import time

import pytest

from kvtier import SessionNotFound
from kvtier.history.session import Edit, SentPrompt
from kvtier.history.sync import Need
from kvtier.memory.tokens import pack_tokens
from kvtier.server.assembly.core import build_core
from kvtier.server.config.settings import Settings
from kvtier.wire.deadline import Deadline
from tests.s3.test_deletes import ID, TOKENS, traces
from tests.support.core import NO_PLANS


class Node:
    """A core in this process. It sends nothing to the bucket until it is told to."""

    def __init__(self, core):
        self.core = core

    def skew(self, seconds):
        self.core.sessions.ahead_seconds = lambda: seconds

    async def save(self, tokens, began_at=None):
        edit = Edit(SentPrompt(pack_tokens(tokens)), "t", replace=True, began_at=began_at)
        await self.core.sync.save("default", ID, edit, (), Deadline.after(60))

    async def history(self):
        session = await self.core.sync.session("default", ID, Need.LATEST, Deadline.after(60))
        return session.history.prompt.ids

    async def sending(self, work):
        outbox = asyncio.create_task(self.core.sync.outbox.run())
        await work
        await self.core.sync.flush()
        outbox.cancel()

    async def flush(self):
        await self.sending(asyncio.sleep(0))

    async def delete(self):
        await self.sending(self.core.lifecycle.delete("default", ID, Deadline.after(60)))


@pytest.fixture
def run(tmp_path, bucket, endpoint, monkeypatch):
    monkeypatch.setattr("kvtier.remote.s3.calls.BEST_EFFORT_SECONDS", 60)
    monkeypatch.setattr("kvtier.remote.histories.consistency._DELETE_SECONDS", 60)
    shared = {"s3": bucket.url, "s3_endpoint": endpoint, "host_memory": "8MiB", "disk_size": "0"}

    async def run(test):
        with contextlib.ExitStack() as cleanup:
            nodes = []
            for name in ("saver", "deleter"):
                (tmp_path / name).mkdir()
                settings = Settings(data_dir=tmp_path / name, **shared)
                nodes.append(Node(await build_core(settings, NO_PLANS, None, cleanup)))
            await test(*nodes)

    return lambda test: asyncio.run(run(test))


@pytest.mark.parametrize("state", ["unsent", "sent, but unseen"])
def test_a_save_on_a_fast_clock_does_not_outlive_a_later_delete(run, bucket, state):
    async def test(saver, deleter):
        saver.skew(4)
        await saver.save(TOKENS)
        if state != "unsent":
            await saver.flush()
            deleter.core.sync.puller.pull = lambda *_: asyncio.sleep(0)
        await deleter.delete()
        await saver.flush()
        assert await saver.history() == b"" and traces(bucket) == []

    run(test)


def test_a_turn_on_a_fast_clock_does_not_outlive_a_later_delete(run):
    async def test(saver, deleter):
        saver.skew(4)
        began_at = time.time()
        assert await saver.history() == b""
        await deleter.delete()
        with pytest.raises(SessionNotFound):
            await saver.save(TOKENS, began_at)

    run(test)


def test_a_turn_that_begins_after_a_delete_on_a_fast_clock_is_known_stands(run):
    async def test(saver, deleter):
        deleter.skew(4)
        await deleter.delete()
        assert await saver.history() == b""
        await saver.save(TOKENS, time.time())
        await saver.flush()
        assert await deleter.history() == pack_tokens(TOKENS)

    run(test)


def test_a_save_on_a_stale_copy_is_kept_if_the_delete_s_clock_is_seen_to_be_fast(run, bucket):
    async def test(saver, deleter):
        await saver.save([1])
        await saver.flush()
        deleter.skew(120)
        await deleter.delete()
        await saver.save(TOKENS)
        await saver.flush()
        assert await saver.history() == b""
        assert any("branches/" in name for name in traces(bucket))

    run(test)


def test_a_delete_that_reaches_the_bucket_after_its_call_spares_a_later_save(run):
    async def test(saver, deleter):
        await deleter.core.sessions.delete("default", ID, None)
        await saver.save(TOKENS)
        await deleter.flush()
        await saver.flush()
        assert await deleter.history() == pack_tokens(TOKENS)

    run(test)
