"""A delete outlasts the turns that were running, and their saves."""

import asyncio
import contextlib
import time

import pytest

import kvtier
from kvtier.history import tombstones
from kvtier.history.database import Database
from kvtier.history.database.journal import Journal
from tests.support.kv import SPEC, restore, save, tokens_for


@pytest.mark.parametrize("exists", [True, False], ids=["a later turn", "the first turn"])
def test_a_turn_that_began_before_a_delete_stores_nothing(make_daemon, exists):
    daemon, tokens = make_daemon().start(), tokens_for(1, 600)
    cache = daemon.cache(SPEC)
    if exists:
        save(cache, "chat", tokens[:300])
    began_at = time.time()
    assert cache.delete("chat") == exists
    daemon.kill()
    daemon.start()
    with pytest.raises(kvtier.SessionNotFound, match="deleted during"):
        save(cache, "chat", tokens, replace=True, began_at=began_at)
    assert cache.lookup(tokens) == daemon.status()["history"]["sessions"] == 0

    new = tokens_for(2, 300)
    assert save(cache, "chat", new, began_at=time.time()) == 1
    with pytest.raises(kvtier.SessionNotFound):
        save(cache, "chat", tokens, replace=True, began_at=began_at)
    assert restore(cache, "chat", new).by_tier == {"host": 300}
    daemon.assert_sound()


def test_the_oldest_tombstones_give_way_to_a_horizon(tmp_path, monkeypatch):
    monkeypatch.setattr(tombstones, "MAX_TOMBSTONES", 3)
    digests = [bytes([number]) * 32 for number in range(5)]

    async def run():
        with contextlib.closing(Journal(Database(tmp_path / "sessions", 2**20))) as journal:
            kept = tombstones.Tombstones(journal)
            for number, digest in enumerate(digests):
                await journal.commit(kept.move(digest, 0.0, 10.0 + number))
            await journal.commit(kept.move(digests[0], 10.0, 20.0))
            await kept.prune()
            again = tombstones.Tombstones(journal)
            return [again.read(digest) for digest in digests], again.horizon

    assert asyncio.run(run()) == ([20.0, 0.0, 0.0, 13.0, 14.0], 12.0)
