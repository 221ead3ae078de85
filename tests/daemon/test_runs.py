"""Contexts of more chunks than one run, one window or one slice of the daemon's books."""

import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtier.memory.pages import PAGE_BYTES
from tests.support.kv import SPEC, restore, save, tokens_for

FINE = dataclasses.replace(SPEC, chunk_tokens=4)
LONG = tokens_for(1, 4 * 700 + 3)


@pytest.fixture
def spec(request):
    return dataclasses.replace(FINE, name=request.node.nodeid)


@pytest.mark.parametrize("forget", ["drop", "delete"])
@pytest.mark.parametrize("shared", [0, 4 * 100, 4 * 650])
def test_a_long_session_takes_along_just_what_nobody_shares(daemon, cache, session, forget, shared):
    theirs = LONG[:shared] + tokens_for(2, 8)
    save(cache, session, LONG[:1000])
    daemon.move(session, "disk")
    save(cache, session, LONG)
    save(cache, session + "other", theirs)
    assert getattr(cache, forget)(session)
    assert cache.lookup(LONG) == shared
    assert restore(cache, session + "other", theirs).ready == len(theirs)
    assert daemon.invalidate(cache.spec.name)["chunks"] == len(theirs) // 4


def test_long_saves_that_race_with_deletes_leave_nothing_after_a_kill(make_daemon):
    daemon = make_daemon(host_memory="64MiB", write_delay="10ms").start()
    cache = daemon.cache(FINE)

    def churn(seed):
        rng = random.Random(seed)
        for _ in range(8):
            name = rng.choice("ab")
            if rng.random() < 0.6:
                save(cache, name, LONG)
            else:
                cache.delete(name)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))
    daemon.assert_sound()
    for name in "ab":
        cache.delete(name)
    daemon.kill()
    assert daemon.start().status()["chunks"] == 0


@pytest.mark.parametrize("policy", ["lru", "learned"])
def test_a_full_tier_gives_up_just_the_pages_that_a_save_needs(make_daemon, policy):
    daemon = make_daemon(host_memory=1000 * PAGE_BYTES, disk_size=0, policy=policy).start()
    cache, new = daemon.cache(FINE), tokens_for(2, 4 * 600)
    save(cache, "old", LONG[:-3])
    save(cache, "new", new)
    assert restore(cache, "new", new).by_tier == {"host": len(new)}
    assert restore(cache, "old", LONG[:-3]).by_tier == {"host": 4 * 400}
    assert daemon.counter("evicted_chunks.host") == 300
    daemon.assert_sound()


def test_a_fork_keeps_its_head_when_one_branch_is_evicted_from_disk(make_daemon):
    daemon = make_daemon(disk_size="8MiB", policy="lru").start()
    cache, head = daemon.cache(FINE), LONG[:400]
    kept = head + tokens_for(2, 400)
    for seed in range(3, 9):
        save(cache, f"branch {seed}", head + tokens_for(seed, 4 * 600))
        save(cache, "kept", kept)
        daemon.flush()
    assert daemon.counter("evicted_chunks.disk") > 600
    daemon.assert_sound()
    daemon.restart()
    assert restore(cache, "kept", kept).by_tier == {"disk": len(kept)}
