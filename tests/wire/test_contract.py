"""What every transport must do."""

import asyncio
import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import kvtier
from kvtier.memory.views.paged import Paged
from tests.support.daemon import wait_until
from tests.support.kv import (
    CHUNK,
    POISON,
    assert_exact,
    assert_untouched,
    kv_for,
    poisoned,
    prefill_from,
    restore,
    save,
    tokens_for,
)

TOKEN_BYTES = 256


def test_every_length_comes_back_exactly(route, spec, session):
    cache = route.cache(spec)
    for count in (1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 40 * CHUNK + 3):
        tokens, before = tokens_for(count, count), route.moved()
        assert save(cache, f"{session}{count}", tokens).stored == count
        assert restore(cache, f"{session}{count}", tokens).by_tier == {"host": count}
        route.assert_carried(before, 2 * count * TOKEN_BYTES)


@pytest.mark.parametrize("wide", [False, True], ids=["small chunks", "chunks of 6 MiB"])
def test_a_restore_touches_only_its_own_tokens(route, spec, session, wide):
    if wide:
        spec = dataclasses.replace(spec, layers=12, kv_heads=4, head_dim=128)
    cache, tokens = route.cache(spec), tokens_for(1, 3 * CHUNK + 9)
    kv = kv_for(tokens, spec)
    cache.save(session, tokens, kv)
    for start, limit in ((5, 9), (CHUNK - 1, 3 * CHUNK + 1)):
        into = poisoned(len(tokens), spec)
        assert cache.restore(session, into=into, start=start, limit=limit).loaded == limit - start
        assert_untouched(into, 0, start)
        assert_exact(into, kv, start, limit)
        assert_untouched(into, limit)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1)], ids=["tokens first", "tokens last"])
def test_strided_tensors_match_contiguous_ones(route, spec, session, order):
    def strided(kv):
        return [
            tuple(np.ascontiguousarray(t.transpose(order)).transpose(order) for t in pair)
            for pair in kv
        ]

    cache, tokens = route.cache(spec), tokens_for(2, 50 * CHUNK + 7)
    kv = kv_for(tokens, spec)
    cache.save(session, tokens, strided(kv))
    assert restore(cache, session, tokens).loaded == len(tokens)
    into = strided(poisoned(len(tokens), spec))
    assert cache.restore(session, into=into).loaded == len(tokens)
    assert_exact(into, kv, 0, len(tokens))


@pytest.mark.parametrize("block_tokens", [4, 64])
def test_a_block_pool_is_filled_by_its_table(route, spec, session, block_tokens):
    spec = dataclasses.replace(spec, layout="test", block_tokens=block_tokens)
    cache, rng, blocks = route.cache(spec), np.random.default_rng(3), 3 * CHUNK // block_tokens + 1
    shape = (spec.layers, 2, 2 * blocks, block_tokens * TOKEN_BYTES // 4)
    source, target = rng.integers(0, 256, shape, np.uint8), np.full(shape, POISON, np.uint8)
    ours, theirs = (rng.permutation(2 * blocks)[:blocks] for _ in range(2))
    tokens = tokens_for(3, blocks * block_tokens)
    cache.save(session, tokens, Paged(list(source), ours, block_axis=1, tokens=len(tokens)))
    got = cache.restore(session, into=Paged(list(target), theirs, block_axis=1))
    assert got.loaded == len(tokens)
    assert np.array_equal(target[:, :, theirs], source[:, :, ours])
    assert (np.delete(target, theirs, axis=2) == POISON).all()


def test_what_one_transport_saves_a_local_worker_restores_from_disk(route, spec, session):
    tokens = tokens_for(4, 300 * CHUNK)  # More than one window.
    cache, local = route.cache(spec), route.daemon.cache(spec, address=route.daemon.unix)
    assert save(cache, session, tokens).stored == len(tokens)
    for reader in (local, cache):
        route.daemon.move(session, "disk")
        assert restore(reader, session, tokens).by_tier == {"disk": len(tokens)}


def test_threads_share_a_client_and_leave_nothing_behind(route, spec, session):
    def work(seed):
        tokens = tokens_for(seed, 5 * CHUNK + seed)
        save(cache, f"{session}{seed}", tokens)
        return restore(cache, f"{session}{seed}", tokens).loaded == len(tokens)

    daemon = psutil.Process(route.daemon.process.pid)
    threads, files = set(threading.enumerate()), daemon.num_fds()
    cache = route.cache(spec)
    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(work, range(36)))
    route.daemon.close_clients()
    wait_until(lambda: set(threading.enumerate()) <= threads and daemon.num_fds() <= files)


def test_the_async_client_takes_the_same_options(route, spec, session):
    async def main():
        async with kvtier.AsyncClient(**route.options) as client:
            cache = client.cache(spec, timeout=20)
            await cache.save(session, tokens, kv)
            return await cache.restore(session, into=into)

    tokens = tokens_for(5, 700)
    kv, into = kv_for(tokens, spec), poisoned(700, spec)
    assert asyncio.run(main()).loaded == 700
    assert_exact(into, kv, 0, 700)


def test_a_hung_daemon_costs_only_the_timeout(route, spec, session):
    cache, tokens = route.cache(spec), tokens_for(6, 3 * CHUNK)
    save(cache, session, tokens)
    kv, into = kv_for(tokens, spec), poisoned(len(tokens), spec)
    route.daemon.pause()
    try:
        began = time.monotonic()
        got = cache.restore(session, into, tokens, prefill_from(kv, into), timeout=0.2)
        assert time.monotonic() - began < 10
    finally:
        route.daemon.resume()
    assert got.recomputed == len(tokens)
    assert restore(cache, session, tokens).loaded == len(tokens)


def test_a_worker_outlives_its_daemon(route, spec, session):
    cache, tokens = route.cache(spec), tokens_for(7, 3 * CHUNK)
    save(cache, session, tokens)
    route.daemon.flush()
    route.daemon.kill()
    try:
        kv, into = kv_for(tokens, spec), poisoned(len(tokens), spec)
        assert cache.restore(session, into, tokens, prefill_from(kv, into)).recomputed == 3 * CHUNK
        with pytest.raises(kvtier.Unavailable, match="no kvtier daemon answers"):
            save(cache, session, tokens)
    finally:
        route.daemon.start()
    before = route.moved()
    assert restore(cache, session, tokens).by_tier == {"disk": len(tokens)}
    route.assert_carried(before, len(tokens) * TOKEN_BYTES)


FORKING_WORKER = """
import json, os, sys
import kvtier
from tests.support.kv import SPEC, restore, save, tokens_for

def round_trip(name, seed):
    tokens = tokens_for(seed, 3000)
    save(cache, sys.argv[2] + name, tokens)
    return restore(cache, sys.argv[2] + name, tokens).loaded

with kvtier.Client(**json.loads(sys.argv[1])) as client:
    cache = client.cache(SPEC, timeout=20)
    loaded = [round_trip("before", 1)]
    if not (child := os.fork()):
        code = int(round_trip("child", 2) != 3000)
        client.close()
        os._exit(code)
    loaded += [round_trip("meanwhile", 3), os.waitpid(child, 0)[1], round_trip("after", 4)]
print(loaded)
"""


def test_parent_and_child_both_work_after_a_fork(route, session):
    command = [sys.executable, "-c", FORKING_WORKER, json.dumps(route.options), session]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert done.stdout.strip() == "[3000, 3000, 0, 3000]", done.stderr
