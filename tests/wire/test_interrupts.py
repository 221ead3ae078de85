"""An exception from a signal handler, wherever it comes, leaves no lock held and no lease open."""

import asyncio
import contextlib
import gc
import random
import signal
import threading
import time

import pytest

import kvtier
from kvtier.wire.transports import bulk
from tests.support.daemon import wait_until
from tests.support.interrupts import interrupted
from tests.support.kv import assert_exact, kv_for, poisoned, prefill_from, restore, tokens_for

TOKENS = tokens_for(1, 600)
POINTS = 12

# Python reports an interrupt that lands in a finalizer, and goes on.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Work:
    """Each kind of call, on tensors that are made beforehand."""

    def __init__(self, cache, session):
        self.cache, self.session = cache, session
        self.kv, self.into = kv_for(TOKENS, cache.spec), poisoned(len(TOKENS), cache.spec)
        self.prepare(0)
        cache.save(session, TOKENS, self.kv)

    def prepare(self, seed):
        self.tokens = tokens_for(1000 + seed, 300)
        self.new = self.session + "new", self.tokens, kv_for(self.tokens, self.cache.spec)

    def save(self):
        self.cache.save(*self.new, replace=True)

    def submit_save(self):
        self.cache.submit_save(*self.new, replace=True).result()

    def save_layers(self):
        with self.cache.save_layers(*self.new, replace=True) as saving:
            for layer in range(self.cache.spec.layers):
                saving.layer_computed(layer)

    def restore(self):
        self.cache.restore(self.session, self.into)

    def rebuild(self):
        self.cache.restore(None, self.into, TOKENS, prefill_from(self.kv, self.into))

    def restore_layers(self):
        with self.cache.restore_layers(self.session, self.into) as loading:
            loading.wait_layer(0)

    def reconnect(self):
        self.cache._link.reconnect()
        self.restore()

    def admit(self):
        with self.cache.admit(self.session, 10) as ticket:
            ticket.grow(10)

    def report(self):
        self.cache.report(slots=100)

    def assert_usable(self):
        """From another thread, since most locks let their holder in again."""

        def use():
            self.cache.submit_save(*self.new, replace=True).result()
            done.append(restore(self.cache, self.new[0], self.tokens).loaded)
            self.report()
            self.admit()

        done, thread = [], threading.Thread(target=use, daemon=True)
        thread.start()
        thread.join(60)
        assert not thread.is_alive() and done == [len(self.tokens)]


LEASING = [
    "save",
    "submit_save",
    "save_layers",
    "restore",
    "rebuild",
    "restore_layers",
    "reconnect",
]


def assert_all_ends(route, client, threads):
    route.daemon.assert_idle()
    client.close()
    wait_until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("call", LEASING)
def test_an_interrupt_at_any_point_of_a_call(route, spec, session, call):
    threads, client = set(threading.enumerate()), route.daemon.client(**route.options)
    work = Work(client.cache(spec, timeout=20), session)
    count, _ = interrupted(getattr(work, call), 0)
    # They are kept, so that nothing is released only because its frame is garbage.
    errors = []
    for point in random.Random(session).sample(range(1, count), min(POINTS, count - 1)):
        work.prepare(point)
        kind = TimeoutError if point % 2 else KeyboardInterrupt
        errors.append(interrupted(getattr(work, call), point, kind)[1])
    assert any(errors)
    work.assert_usable()
    if call.endswith("layers"):
        # A handle that is interrupted on its way into or out of a `with` ends when it is dropped.
        errors.clear()
        gc.collect()
    assert_all_ends(route, client, threads)


@pytest.mark.parametrize("route", ["local"], indirect=True)
@pytest.mark.parametrize("call", ["admit", "report"])
def test_an_interrupt_leaves_no_slot_taken(route, spec, session, call):
    threads, client = set(threading.enumerate()), route.daemon.client(**route.options)
    work = Work(client.cache(spec, timeout=20), session)
    work.report()
    count, _ = interrupted(getattr(work, call), 0)
    points = random.Random(session).sample(range(1, count), min(5 * POINTS, count - 1))
    assert any([bool(interrupted(getattr(work, call), point)[1]) for point in points])  # noqa: C419
    gc.collect()
    work.assert_usable()
    work.cache.report(slots=1)
    work.cache.admit(session, 10, timeout=20).release()
    assert_all_ends(route, client, threads)


@pytest.mark.parametrize("route", ["bulk"], indirect=True)
def test_no_share_of_a_spread_copy_outlasts_an_interrupt(route, spec, session, monkeypatch):
    monkeypatch.setattr(bulk, "_MIN_SHARE_BYTES", 1)
    monkeypatch.setenv("KVTIER_COPY_THREADS", "3")
    threads, client = set(threading.enumerate()), route.daemon.client(**route.options)
    work = Work(client.cache(spec, timeout=20), session)
    sockets = wait_until(lambda: work.cache._link._transports.current._bulk)
    count, _ = interrupted(work.restore, 0)
    for point in random.Random(session).sample(range(1, count), min(3 * POINTS, count - 1)):
        interrupted(work.restore, point)
        assert not sockets._pool.is_busy
    work.assert_usable()
    assert_all_ends(route, client, threads)


def test_real_signals_at_random_moments(route, spec, session):
    """They also come while gRPC waits, where no profiler reaches."""
    threads, client = set(threading.enumerate()), route.daemon.client(**route.options)
    work, chance = Work(client.cache(spec, timeout=20), session), random.Random(session)
    is_armed, caught = False, 0

    def interrupt(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    def signal_after(seconds):
        time.sleep(seconds)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        for seed in range(3 * POINTS):
            work.prepare(seed)
            call = getattr(work, chance.choice(LEASING))
            sender = threading.Thread(target=signal_after, args=(chance.uniform(0, 0.003),))
            sender.start()
            try:
                is_armed = True
                call()
                while sender.is_alive():
                    work.restore()
                is_armed = False
            except KeyboardInterrupt:
                caught += 1
            sender.join()
    finally:
        is_armed = False
        signal.signal(signal.SIGUSR1, before)
    assert caught
    work.assert_usable()
    gc.collect()
    assert_all_ends(route, client, threads)


def test_a_cancellation_at_any_moment(route, spec, session):
    kv, into, chance = kv_for(TOKENS, spec), poisoned(len(TOKENS), spec), random.Random(session)

    async def turn(cache, seed):
        tokens = tokens_for(1000 + seed, 300)
        async with cache.admit(session, 10):
            async with await cache.restore_layers(session, into) as loading:
                await loading.wait_layer(0)
            await cache.restore(None, into, TOKENS, prefill_from(kv, into))
            async with await cache.save_layers(None, tokens, kv_for(tokens, spec)) as saving:
                for layer in range(spec.layers):
                    saving.layer_computed(layer)
            await cache.submit_save(None, tokens, kv_for(tokens, spec))

    async def talk():
        async with kvtier.AsyncClient(**route.options) as client:
            cache = client.cache(spec)
            await cache.save(session, TOKENS, kv)
            await cache.report(slots=1)
            began_at = time.monotonic()
            await turn(cache, 0)
            seconds, tasks = time.monotonic() - began_at, []
            for seed in range(1, 1 + POINTS):
                tasks.append(task := asyncio.ensure_future(turn(cache, seed)))
                await asyncio.sleep(chance.uniform(0, seconds) if seed > 1 else 0)
                while task.cancel():
                    await asyncio.sleep(0.001)
                with contextlib.suppress(asyncio.CancelledError):
                    task.result()
            assert any(task.cancelled() for task in tasks)
            await turn(cache, 0)
            assert_exact(into, kv, 0, len(TOKENS))
            await asyncio.to_thread(route.daemon.assert_idle)

    asyncio.run(talk())
