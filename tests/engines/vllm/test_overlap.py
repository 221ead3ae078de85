"""Copies of a shard's blocks run beside the forward passes, on the stand-in device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvtier
from kvtier.client.connectors.startup import try_copy
from tests.engines.vllm import stubs
from tests.memory import late_device
from tests.support.kv import tokens_for

BLOCKS = 16
TOKENS = tokens_for(1, BLOCKS * 16)


@pytest.fixture
def device():
    with late_device.installed() as platform:
        yield platform.device(0)


@pytest.fixture
def shard(device, session):
    pool = device.empty((2 * BLOCKS, 32))
    pool[:] = np.random.default_rng(0).integers(0, 256, pool.shape)
    spec = kvtier.ModelSpec(session, 1, 1, 1, "uint8", block_tokens=16)
    return stubs.package.worker.shards.Shard(0, spec, [pool], [0], stubs.FULL_PART)


@pytest.fixture
def cache(daemon, shard):
    with kvtier.Client(daemon.address) as client:
        yield client.cache(shard.spec, timeout=20)


def test_no_copy_waits_for_a_later_forward_pass(device, shard, cache):
    (pool,), passes = shard.layers, []

    def blocks_from(first):
        return shard.paged((list(range(first, first + BLOCKS)),), 0, len(TOKENS))

    device.compute_stream().enqueue(lambda: passes.append("ran"))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(cache.save, None, TOKENS, blocks_from(0)).result()
        got = thread.submit(cache.restore, None, blocks_from(BLOCKS), TOKENS).result()
    assert got.ready == len(TOKENS) and np.array_equal(pool[BLOCKS:], pool[:BLOCKS])
    assert not passes


def test_the_trial_copy_waits_for_the_zeroing_of_a_new_pool(device, shard, cache):
    (pool,) = shard.layers
    device.compute_stream().enqueue(lambda: pool.fill(0))
    try_copy(cache, shard.paged(([0],), 0, 16))
    assert not pool.any()
