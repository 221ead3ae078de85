"""Saves that overlap share commits, and nothing else waits for them."""

import asyncio
from unittest import mock

from kvtier.history.database import journal


def test_saves_wait_for_each_other_only_once_they_have_overlapped(run, monkeypatch):
    async def test(rig):
        def save():
            return rig.journal.commit([], is_save=True)

        monkeypatch.setattr(journal, "_GATHER_SECONDS", 3600.0)
        for _ in range(3):
            await save()
        await asyncio.gather(save(), save(), save())
        with mock.patch.object(rig.journal.database, "apply") as apply:
            early = [save(), save()]
            await asyncio.sleep(0.02)
            assert not apply.called and rig.journal.mark is None
            await asyncio.gather(*early, save())
            assert apply.call_count == 1

        monkeypatch.setattr(journal, "_GATHER_SECONDS", 0.01)
        await asyncio.gather(save(), save(), rig.journal.commit([]))
        monkeypatch.setattr(journal, "_GATHER_SECONDS", 3600.0)
        for _ in range(3):
            await save()

    run(test)
