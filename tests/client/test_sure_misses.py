"""A miss that the daemon's filter makes sure costs no call, and no hit is ever taken for one."""

import contextlib
import hashlib
from unittest import mock

import pytest

import kvtier
from kvtier.client.connection.misses import Spared
from kvtier.core.prompt import Prompt
from kvtier.memory.key_filter import KeyFilter, OwnedKeyFilter
from kvtier.memory.tokens import pack_tokens
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.v1 import admin_pb2
from tests.support.daemon import wait_until
from tests.support.kv import (
    CHUNK,
    SPEC,
    assert_exact,
    kv_for,
    poisoned,
    prefill_from,
    restore,
    save,
    tokens_for,
)
from tests.support.tenants import TenantsDaemon

KNOWN, NEW = tokens_for(1, 2 * CHUNK), tokens_for(2, 2 * CHUNK)


def is_sure(cache, tokens, session=None, start=0):
    prompt = Prompt(pack_tokens(tokens))
    return cache._binding.is_sure_miss(Spared.PREFETCH, session, prompt, start)


def test_a_sure_miss_makes_no_call_and_counts_as_one(daemon, cache, session):
    save(cache, None, KNOWN)
    longer = KNOWN + NEW
    kv, into = kv_for(longer, cache.spec), poisoned(len(longer), cache.spec)
    cache.restore(None, into, KNOWN)
    before = daemon.status()["counters"]
    with mock.patch.object(Channel, "call_inline", side_effect=AssertionError):
        assert cache.lookup(NEW, session_id=session) == cache.prefetch(None, NEW) == 0
        assert cache.restore(session, into, longer, start=len(KNOWN)).ready == len(KNOWN)
    got = cache.restore(None, into, longer, prefill_from(kv, into), start=len(KNOWN))
    assert (got.ready, got.recomputed) == (len(longer), len(NEW))
    assert_exact(into, kv, len(KNOWN), len(longer))
    expected = {"sure_misses": 4, "restores": 2, "lookup_tokens.no_history": len(NEW)}
    expected |= {"requested_tokens": 2 * len(NEW), "miss_tokens.no_history": 2 * len(NEW)}
    after = daemon.status()["counters"]
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected


def test_what_is_stored_is_no_miss_until_it_goes_even_across_a_restart(make_daemon):
    daemon = make_daemon().start()
    reader, short = daemon.cache(SPEC), KNOWN + NEW[:19]
    assert is_sure(reader, KNOWN) and is_sure(reader, short, "chat", len(KNOWN))
    save(daemon.cache(SPEC), "chat", short)
    for _ in range(2):
        wait_until(lambda: is_sure(reader, NEW))
        assert reader.lookup(KNOWN) == len(KNOWN)
        assert not is_sure(reader, short, "chat", len(KNOWN))
        assert is_sure(reader, short, "other", len(KNOWN))
        assert restore(reader, "chat", short).loaded == len(short)
        daemon.restart()
    wait_until(lambda: is_sure(reader, NEW))
    assert reader.delete("chat")
    wait_until(lambda: is_sure(reader, KNOWN, "chat"))
    daemon.kill()
    with pytest.raises(kvtier.Unavailable):
        reader.lookup(NEW)


def test_a_worker_that_only_misses_still_learns_of_an_invalidation(daemon, cache):
    assert is_sure(cache, NEW)
    daemon.invalidate(cache.spec.name)
    with pytest.warns(RuntimeWarning, match="was invalidated"):
        assert cache.lookup(NEW) == 0


def test_each_tenant_has_its_own_keys_and_a_deleted_one_new_keys():
    with contextlib.closing(TenantsDaemon("a", "b", "c")) as daemon:
        tokens = daemon.settings["tokens_file"]
        tokens.write_text(tokens.read_text().replace("c trusted", "c worker"))
        ours, theirs, untrusted = map(daemon.start().of, "abc")
        save(ours, "chat", KNOWN)
        assert is_sure(theirs, KNOWN, "chat") and is_sure(ours, NEW)
        assert untrusted._link.filter.socket is None and not is_sure(untrusted, NEW)
        request = admin_pb2.DeleteSessionsRequest(tenant="a", all=True)
        daemon.call(request, admin_pb2.DeleteSessionsResponse)
        save(ours, None, NEW)
        assert ours.lookup(NEW) == len(NEW)


def test_a_crowded_filter_never_loses_a_key():
    keys = [hashlib.sha256(b"%d" % number).digest() for number in range(20_000)]
    with contextlib.closing(OwnedKeyFilter(64)) as owned:
        shown = KeyFilter.attach(owned.fd)
        owned.add(keys[:9])
        owned.remove(keys[:9])
        assert not shown.may_hold_any(keys)
        owned.add(keys)
        owned.remove(keys[100:])
        assert all(shown.may_hold_any([key]) for key in keys[:100])
