import dataclasses

import ml_dtypes
import numpy as np
import pytest
import torch

import kvtier
from tests.support.daemon import wait_until
from tests.support.kv import (
    CHUNK,
    assert_exact,
    assert_untouched,
    kv_for,
    poisoned,
    prefill_from,
    restore,
    save,
    tokens_for,
)


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("count", [1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 1000])
def test_every_length_comes_back_from_every_tier(daemon, cache, session, count, tier):
    tokens = tokens_for(1, count)
    saved = save(cache, session, tokens)
    assert (saved, saved.version, saved.stored) == (1, 1, count)
    daemon.move(session, tier)
    assert restore(cache, session, tokens) == kvtier.Restored(count, count, 0, {tier: count}, 1)
    assert cache.history(session) == tokens


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_every_bit_pattern_of_a_dtype_survives(daemon, spec, session, dtype, tier):
    spec = dataclasses.replace(spec, dtype=dtype)
    cache, kind = daemon.cache(spec), getattr(torch, dtype)
    shape = (spec.layers, 2, 1, spec.kv_heads, 300, spec.head_dim * kind.itemsize)
    raw = torch.randint(0, 256, shape, dtype=torch.uint8)
    cache.save(session, tokens_for(1, 300), [(k, v) for k, v in raw.view(kind)])
    daemon.move(session, tier)
    into = torch.zeros_like(raw)
    got = cache.restore(session, into=[(k, v) for k, v in into.view(kind)])
    assert got.by_tier == {tier: 300}
    assert torch.equal(into, raw)


def test_strided_torch_tensors_restore_into_numpy_arrays(daemon, spec, session):
    cache = daemon.cache(dataclasses.replace(spec, dtype=torch.bfloat16))
    by_token = torch.randn(2, 2, 300, 2, 16).bfloat16()
    cache.save(session, torch.arange(300)[None], [(k, v) for k, v in by_token.transpose(2, 3)])
    into = np.zeros((2, 2, 2, 600, 16), ml_dtypes.bfloat16)[:, :, :, ::2]
    assert cache.restore(session, into=[(k, v) for k, v in into]).ready == 300
    assert np.array_equal(into.astype(np.float32), by_token.transpose(2, 3).float().numpy())


def test_empty_work_does_nothing(cache, session):
    assert save(cache, session, []).stored == 0
    assert cache.history(session) == []
    into = poisoned(10, cache.spec)
    got = cache.restore(session, into=into, prefill=pytest.fail)
    assert (got.ready, got.by_tier) == (0, {})
    assert cache.lookup([]) == 0
    assert_untouched(into, 0)


@pytest.mark.parametrize("start", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 599, 600])
@pytest.mark.parametrize("limit", [None, 0, CHUNK, 599, 5000])
def test_only_the_tokens_from_start_to_limit_are_written(cache, session, start, limit):
    tokens = tokens_for(1, 600)
    save(cache, session, tokens)
    into = poisoned(700, cache.spec)
    got = cache.restore(session, into=into, start=start, limit=limit)
    ready = max(start, 600 if limit is None else min(600, limit))
    assert (got.ready, got.loaded, got.recomputed) == (ready, ready - start, 0)
    assert_untouched(into, 0, start)
    assert_exact(into, kv_for(tokens, cache.spec), start, ready)
    assert_untouched(into, ready)


def test_a_restore_stops_at_the_end_of_into(cache, session):
    tokens = tokens_for(1, 600)
    save(cache, session, tokens)
    assert restore(cache, session, tokens[:300]).ready == 300


def test_kv_may_cover_fewer_tokens_than_the_history(cache, session):
    tokens = tokens_for(1, 513)
    cache.save(session, tokens, kv_for(tokens[:500], cache.spec))
    assert restore(cache, session, tokens).ready == 500
    into, calls = poisoned(513, cache.spec), []
    prefill = prefill_from(kv_for(tokens, cache.spec), into, calls)
    got = cache.restore(session, into=into, prefill=prefill)
    assert (got.ready, got.loaded, got.recomputed, calls) == (513, 500, 13, [(500, 513)])


@pytest.mark.parametrize("differs_at", [0, 1, 255, 256, 257, 511, 512, 599])
def test_another_prompt_matches_its_session_to_the_token(cache, session, differs_at):
    tokens = tokens_for(1, 600)
    save(cache, session, tokens)
    prompt = [*tokens[:differs_at], *[60_000] * 300]
    assert restore(cache, session, prompt, tokens=prompt).ready == differs_at
    assert cache.lookup(prompt, session_id=session) == differs_at
    whole_chunks = differs_at - differs_at % CHUNK
    assert restore(cache, None, prompt, tokens=prompt).ready == whole_chunks
    assert cache.lookup(prompt) == whole_chunks
    assert cache.history(session) == tokens


def test_a_bare_prefix_is_stored_for_anyone(cache):
    tokens = tokens_for(1, 600)
    saved = save(cache, None, tokens)
    assert (saved.version, saved.stored) == (0, 600)
    assert restore(cache, "a new session", tokens, tokens=tokens).by_tier == {"host": 600}


def test_a_dropped_session_is_rebuilt_from_its_history(cache, session):
    tokens = tokens_for(1, 600)
    save(cache, session, tokens)
    assert cache.drop(session)
    assert cache.lookup(tokens) == restore(cache, session, tokens).ready == 0
    into = poisoned(600, cache.spec)
    got = cache.restore(session, into=into, prefill=prefill_from(kv_for(tokens, cache.spec), into))
    assert got == kvtier.Restored(600, 0, 600, {}, 1)


def test_an_error_in_prefill_reaches_the_caller(cache, session):
    cache.save(session, [1, 2, 3])
    with pytest.raises(ZeroDivisionError):
        cache.restore(session, into=poisoned(3, cache.spec), prefill=lambda start, end: 1 / 0)


def test_a_save_sends_only_what_is_not_stored(daemon, cache, session):
    tokens = tokens_for(1, 1100)
    save(cache, session, tokens[:1000])
    before = daemon.counter("saved_bytes")
    save(cache, session, tokens)
    assert daemon.counter("saved_bytes") - before == (1100 - 768) * 256
    save(cache, session, tokens)
    save(cache, session, tokens[:900])
    save(cache, session + "twin", tokens)
    assert daemon.counter("saved_bytes") - before == (1100 - 768) * 256
    assert restore(cache, session + "twin", tokens).ready == 1100


def test_the_first_writer_of_a_chunk_wins(cache, session):
    tokens = tokens_for(1, 512)
    save(cache, session, tokens)
    cache.save(session + "twin", tokens, kv_for(tokens, cache.spec, identity="other rounding"))
    assert restore(cache, session + "twin", tokens).ready == 512


def test_prefetch_brings_a_session_into_memory(daemon, cache, session):
    tokens = tokens_for(1, 1000)
    save(cache, session, tokens)
    daemon.move(session, "disk")
    assert cache.lookup(tokens) == 768
    assert daemon.show(session)["kv"][0]["tiers"] == {"disk": 1000}
    assert cache.prefetch(session) == 1000
    wait_until(lambda: daemon.show(session)["kv"][0]["tiers"].get("host") == 1000)
    assert restore(cache, session, tokens).by_tier == {"host": 1000}
