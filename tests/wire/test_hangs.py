"""The daemon is stopped, so it reads nothing, and the worker's sockets fill."""

import asyncio
import contextlib
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

import kvtier
from kvtier.client.aio import threads as aio_threads
from kvtier.client.connectors.pages import PageClient, PageKeys
from kvtier.wire.transports.remote import RemoteTransport
from tests.support.daemon import wait_until
from tests.support.kv import (
    SPEC,
    assert_exact,
    kv_for,
    poisoned,
    prefill_from,
    restore,
    save,
    tokens_for,
)
from tests.support.workers import run, within

TOKENS, LONG = tokens_for(1, 600), tokens_for(2, 128_000)
# More than a TCP socket holds.
METADATA = bytes(2**24)


@contextlib.contextmanager
def stopped(daemon):
    """It wakes by itself in the end, so that a call which ignores its deadline fails the test."""
    waker = threading.Timer(20, daemon.resume)
    waker.start()
    daemon.pause()
    try:
        with within(20):
            yield
    finally:
        waker.cancel()
        daemon.resume()


def assert_times_out(call):
    with pytest.raises(kvtier.Unavailable):
        call()


def test_every_call_ends_at_its_deadline_and_leaves_nothing_behind(route, spec, session):
    ours = psutil.Process()
    save(route.cache(spec), session, TOKENS)
    gc.collect()
    threads, fds = set(threading.enumerate()), ours.num_fds()
    client = route.daemon.client(**route.options)
    cache, soon = client.cache(spec, timeout=20), {"timeout": 0.2}
    # Or their misses would be sure, and take no call.
    save(cache, None, LONG[:256])
    # Lets gRPC's windows grow, or they would fill before the socket.
    cache.save(session + "wide", [1], metadata=METADATA)
    ticket = cache.admit(session, 10)
    pages, keys = PageClient(client, spec), PageKeys([bytes(32)] * 2048)
    pages.bind(20)
    calls = [
        lambda: pages.find(spec, keys, **soon),
        lambda: cache.lookup(LONG, **soon),
        lambda: cache.save(session + "wide", [1], metadata=METADATA, **soon),
        lambda: cache.submit_save(session + "long", LONG, **soon).result(),
        lambda: cache.restore(None, poisoned(600, spec), LONG, **soon),
        lambda: cache.restore_layers(None, poisoned(600, spec), LONG, **soon),
        lambda: cache.prefetch(None, LONG, **soon),
        lambda: cache.plan(None, LONG, **soon),
        lambda: cache.history(session, **soon),
        lambda: cache.admit(session, 10, **soon),
        lambda: ticket.grow(10, **soon),
        lambda: client.locate(session, **soon),
    ]
    with stopped(route.daemon):
        with ThreadPoolExecutor(len(calls)) as pool:
            list(pool.map(assert_times_out, calls))
        assert_times_out(lambda: cache.lookup(LONG, **soon))
    ticket.release()
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)
    route.daemon.assert_idle()
    client.close()
    wait_until(lambda: set(threading.enumerate()) <= threads and ours.num_fds() <= fds)


@pytest.mark.parametrize("route", ["local"], indirect=True)
def test_many_short_calls_end_too_and_their_leases_with_them(route, spec, session):
    cache, tokens, into = route.cache(spec), tokens_for(3, 2000), poisoned(600, spec)
    save(cache, session, TOKENS)
    save(cache, None, tokens[:256])
    held = cache.save_layers(session + "held", tokens[:600], kv_for(tokens[:600], spec))
    with stopped(route.daemon):
        for _ in range(40):
            assert_times_out(lambda: cache.lookup(tokens, timeout=0.005))
        # Enough releases to fill the memory socket, and then one that counts.
        for _ in range(600):
            assert_times_out(lambda: cache.restore(session, into, timeout=0))
        held.close()
    route.daemon.assert_idle()
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)


@pytest.mark.parametrize("route", ["rings", "bulk", "bulk-tls", "streams"], indirect=True)
@pytest.mark.parametrize("copy", ["send", "receive"])
def test_a_stop_in_mid_copy_is_a_shorter_hit(route, spec, session, copy):
    cache, tokens = route.cache(spec), tokens_for(4, 60_000)
    kv, into = kv_for(tokens, spec), poisoned(len(tokens), spec)
    cache.save(session + "warm", tokens[1:], kv_for(tokens[1:], spec))
    if copy == "receive":
        cache.save(session, tokens, kv)
    real = getattr(RemoteTransport, copy)
    with contextlib.ExitStack() as stops:

        def after_a_stop(transport, lease, view, slots, deadline):
            stops.enter_context(stopped(route.daemon))
            real(transport, lease, view, slots, deadline.within(0.2))

        with mock.patch.object(RemoteTransport, copy, after_a_stop):
            if copy == "send":
                assert cache.save(session, tokens, kv).stored == 0
            else:
                assert cache.restore(session, into, prefill=prefill_from(kv, into)).loaded == 0
                assert_exact(into, kv, 0, len(tokens))
    route.daemon.assert_idle()
    assert save(cache, session, tokens).stored == len(tokens)


@pytest.mark.parametrize("route", ["local"], indirect=True)
def test_a_call_that_waits_for_a_thread_keeps_its_own_deadline(route, spec, session, monkeypatch):
    monkeypatch.setattr(aio_threads, "_THREADS", 2)
    kv, into = kv_for(TOKENS, spec), poisoned(len(TOKENS), spec)

    async def talk():
        async with kvtier.AsyncClient(**route.options, timeout=60) as client:
            cache = client.cache(spec)
            await cache.save(session, TOKENS)
            with stopped(route.daemon):
                patient = [
                    asyncio.ensure_future(cache.lookup(LONG, session_id=session)) for _ in range(2)
                ]
                patient += [cache.submit_save(f"{session}{n}", TOKENS) for n in range(4)]
                await asyncio.sleep(0)
                hasty = [
                    cache.history(session, timeout=0.1),
                    cache.save(session, LONG, timeout=0.1),
                    cache.submit_save(f"{session}0", LONG, replace=True, timeout=0.1),
                    cache.submit_save(session + "fifth", LONG, timeout=0.1),
                ]
                for error in await asyncio.gather(*hasty, return_exceptions=True):
                    assert isinstance(error, kvtier.Unavailable)
                got = await cache.restore(
                    session, into, TOKENS, prefill_from(kv, into), timeout=0.1
                )
                assert got.recomputed == len(TOKENS)
            assert await asyncio.gather(*patient) == [0, 0, 1, 1, 1, 1]
            assert await cache.history(f"{session}0") == TOKENS

    asyncio.run(talk())


def test_kvtier_admin_gives_up_too(daemons):
    daemons[False].pause()
    try:
        done = daemons[False].admin("--timeout", "0.2", "status")
    finally:
        daemons[False].resume()
    assert done.returncode and "did not answer in time" in done.stderr


def fork_close_and_exit(options, pid):
    client = kvtier.Client(**options, timeout=600)
    cache = client.cache(SPEC, timeout=20)
    save(cache, "forks", LONG[:600])
    os.kill(pid, signal.SIGSTOP)
    threads = ThreadPoolExecutor()
    threads.submit(cache.lookup, LONG)
    threads.submit(kvtier.Client(**options).cache, SPEC, timeout=1)
    wait_until(cache.submit_save("late", LONG).running)
    assert_times_out(lambda: cache.lookup(LONG, timeout=0.2))
    if not (child := os.fork()):
        assert_times_out(lambda: cache.lookup(LONG, timeout=0.1))
        os._exit(0)
    print(os.waitpid(child, 0)[1])
    assert_times_out(lambda: client.close(timeout=0.1))


@pytest.mark.parametrize("route", ["local", "rings", "bulk-tls"], indirect=True)
def test_fork_close_and_exit_do_not_wait_for_calls_that_hang(route):
    try:
        assert run(fork_close_and_exit, route.options, route.daemon.process.pid) == "0"
    finally:
        route.daemon.resume()
