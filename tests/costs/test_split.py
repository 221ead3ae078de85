"""The split restore, against a real daemon. Reads are held back, so no test leans on a clock."""

import asyncio
import random
import signal
import socket
import threading
import time

import pytest

import kvtier
from kvtier.client.connection.lease import ClientLease
from tests.costs.rig import Worker, loaders, report_speed
from tests.support.daemon import wait_until
from tests.support.damage import flip_chunk
from tests.support.kv import CHUNK, assert_untouched, restore, save, tokens_for

CHUNKS = 12
TOKENS = tokens_for(1, CHUNKS * CHUNK)
ALL = range(CHUNKS)
# Beside so quick a prefill, every tier but memory is slow.
QUICK = 1e-8


@pytest.fixture
def cache(ruled, ruled_cache, session):
    ruled.store(ruled_cache, session, TOKENS)
    return ruled_cache


def test_the_head_is_computed_while_the_tail_loads(ruled, cache, session, spec):
    ruled.rule(held=range(3))
    worker = Worker(TOKENS, spec, lambda *_: wait_until(lambda: worker.has_loaded(CHUNKS - 1)))
    # As slow as the disk is thought to be, so that the first step leaves the tail alone.
    report_speed(cache, ruled.predicted(session)["load"] / len(TOKENS))
    got = worker.restore(cache, session)
    assert worker.steps[0][0] == 0
    assert got.recomputed >= 3 * CHUNK and got.by_tier["disk"] >= CHUNK


@pytest.mark.parametrize("seed", range(8))
def test_wherever_they_meet_each_token_has_one_writer(ruled, cache, session, spec, seed):
    rng = random.Random(seed)
    token_seconds = rng.choice([1e-6, 1e-5, 4e-5])
    report_speed(cache, token_seconds / 100)
    ruled.rule(rng.choice([0.002, 0.02]), failing=rng.sample(ALL, rng.randrange(3)))
    worker = Worker(TOKENS, spec, lambda start, end: time.sleep((end - start) * token_seconds))
    worker.restore(cache, session, start=rng.randrange(600), limit=len(TOKENS) - rng.randrange(600))


def test_memory_needs_no_thread(ruled_cache, session, spec, monkeypatch):
    report_speed(ruled_cache, QUICK)
    save(ruled_cache, session, TOKENS[:1000])
    monkeypatch.setattr("kvtier.client.transfer.restore.SplitRestore", pytest.fail)
    worker = Worker(TOKENS, spec)
    assert worker.restore(ruled_cache, session, tokens=TOKENS).by_tier == {"host": 1000}
    assert worker.steps == [(1000, len(TOKENS))]


def test_an_unmeasured_prefill_waits_for_the_patience_and_then_starts_small(
    ruled, cache, session, spec
):
    ruled.rule(held=ALL)
    began_at, times = time.monotonic(), []
    worker = Worker(TOKENS, spec, lambda *_: times.append(time.monotonic() - began_at))
    assert worker.restore(cache, session).loaded == 0
    assert worker.steps[0] == (0, 64) and times[0] >= 0.5


def test_a_failing_tier_is_computed_over(ruled, cache, session, spec):
    ruled.rule(failing=ALL)
    assert Worker(TOKENS, spec).restore(cache, session).loaded == 0


def test_a_missing_middle_chunk_is_computed_while_loading_goes_on(own_ruled, spec):
    cache = own_ruled.start().cache(spec)
    own_ruled.store(cache, "chat", TOKENS)
    flip_chunk(own_ruled, TOKENS, 2, spec)
    assert restore(cache, "chat", TOKENS).ready == 2 * CHUNK
    own_ruled.move("chat", "disk")
    report_speed(cache, 1.0)

    def let_the_tail_load(start, end):
        if end > 2 * CHUNK:
            own_ruled.rule()
            wait_until(lambda: worker.has_loaded(CHUNKS - 1))

    own_ruled.rule(held=range(3, CHUNKS))
    worker = Worker(TOKENS, spec, let_the_tail_load)
    assert worker.restore(cache, "chat").loaded >= CHUNK
    assert (2 * CHUNK, 3 * CHUNK) in worker.steps
    own_ruled.assert_left_nothing()


@pytest.mark.parametrize("fault", ["kill", "pause"])
def test_a_daemon_that_dies_or_hangs_midway_is_computed_over(own_ruled, spec, fault):
    cache = own_ruled.start().cache(spec)
    own_ruled.store(cache, "chat", TOKENS)
    own_ruled.rule(held=range(6))
    faults = [getattr(own_ruled, fault)]
    worker = Worker(TOKENS, spec, lambda *_: faults and faults.pop()())
    assert worker.restore(cache, "chat").recomputed >= 6 * CHUNK
    own_ruled.kill()
    wait_until(lambda: not loaders())


@pytest.mark.parametrize("transport", [None, "streams"])
def test_a_remote_worker_splits_too(own_ruled, spec, transport):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cache = own_ruled.start(listen=address).cache(spec, transport=transport)
    own_ruled.store(cache, "chat", TOKENS)
    own_ruled.rule(held=range(2))

    def let_the_rest_load(start, end):
        if start == 0:
            own_ruled.rule()
            wait_until(lambda: worker.has_loaded(0))

    # The first chunk is computed in part, and so is copied in part.
    worker = Worker(TOKENS, spec, let_the_rest_load)
    assert worker.restore(cache, "chat").by_tier == {"disk": len(TOKENS) - 64}
    own_ruled.assert_left_nothing()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, kvtier.Unavailable])
def test_after_prefill_raises_nothing_is_written(ruled, cache, session, spec, error):
    def fail(start, end):
        raise error("from prefill")

    report_speed(cache, QUICK)
    ruled.rule(held=ALL)
    worker = Worker(TOKENS, spec, fail)
    with pytest.raises(error, match="from prefill"):
        worker.restore(cache, session, tokens=TOKENS)
    ruled.rule()
    ruled.assert_left_nothing()
    assert_untouched(worker.into, 0)
    assert len(worker.steps) == 1


def test_ctrl_c_waits_for_the_copy_that_is_under_way(ruled, cache, session, spec, monkeypatch):
    receive, events = ClientLease.receive, []

    def interrupted(*arguments):
        monkeypatch.undo()
        for _ in range(2):
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.7)
        receive(*arguments)
        events.append("copied")

    def interrupt(*_):
        raise KeyboardInterrupt

    report_speed(cache, 1.0)
    monkeypatch.setattr(ClientLease, "receive", interrupted)
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            Worker(TOKENS, spec).restore(cache, session)
        events.append("raised")
    finally:
        signal.signal(signal.SIGINT, before)
    assert events == ["copied", "raised"]


def test_an_async_restore_splits_and_can_be_cancelled(ruled, cache, session, spec):
    async def main():
        async with kvtier.AsyncClient(ruled.address, timeout=3600) as client:
            cache, worker = client.cache(spec), Worker(TOKENS, spec)
            call = asyncio.create_task(cache.restore(session, worker.into, None, hang))
            await asyncio.to_thread(wait_until, loaders)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            ruled.assert_left_nothing()
            assert_untouched(worker.into, 0)

            await cache.report(prefills=[(0, 1000, 1000 * QUICK)])
            got = await cache.restore(session, worker.into, None, worker.prefill)
            assert worker.check(got).loaded == 0
            assert (await cache.plan(session)).stored == len(TOKENS)

    async def hang(start, end):
        await asyncio.Event().wait()

    ruled.rule(held=ALL)
    asyncio.run(main())
