"""KV is served to its own identity only, and to that one from anywhere."""

import dataclasses
import warnings

import numpy as np
import pytest

import kvtier
from tests.support.identities import assert_only_its_own_identity_hits
from tests.support.kv import CHUNK, SPEC, kv_for, restore, save, tokens_for
from tests.support.workers import Hold, run

TOKENS = tokens_for(1, 600)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_any_change_of_identity_misses(daemon, spec, session, tier):
    assert assert_only_its_own_identity_hits(daemon, spec, session, tier) == {tier: 600}


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize(
    ("media", "common"),
    [
        ([(300, 400, "cat")], 600),
        ([(300, 400, b"cat")], 600),
        ([(300, 400, "dog")], 300),
        ([(300, 401, "cat")], 300),
        ([(299, 400, "cat")], 299),
        ([(300, 400, "cat"), (590, 595, "dog")], 590),
        ([(10, 20, "dog"), (300, 400, "cat")], 10),
        ([], 300),
    ],
)
def test_another_image_misses_from_its_position_on(daemon, cache, session, tier, media, common):
    save(cache, session, TOKENS, media=[(300, 400, "cat")])
    daemon.move(session, tier)
    assert restore(cache, session, TOKENS, tokens=TOKENS, media=media).by_tier == {tier: common}
    assert cache.lookup(TOKENS, media=media) == common - common % CHUNK


def save_elsewhere(address, name):
    with kvtier.Client(address) as client:
        save(client.cache(dataclasses.replace(SPEC, name=name)), None, TOKENS, media=[(1, 2, "a")])


def test_keys_are_the_same_in_another_process_and_for_any_token_type(daemon, cache):
    run(save_elsewhere, daemon.address, cache.spec.name, PYTHONHASHSEED="12345")
    wide = np.array(TOKENS, np.int64)
    for tokens in (TOKENS, tuple(TOKENS), wide, wide[None], wide.astype(np.int32), list(wide)):
        got = restore(cache, None, TOKENS, tokens=tokens, media=[(1, 2, "a")])
        assert got.by_tier == {"host": 600}


def test_a_cache_on_old_weights_warns_once_misses_and_saves_histories_only(daemon, cache, session):
    bystander = daemon.cache(dataclasses.replace(cache.spec, name=session + "2"))
    save(cache, session, TOKENS[:300])
    save(bystander, session + "2", TOKENS)
    daemon.flush()
    assert daemon.invalidate(cache.spec.name)["chunks"] == 2

    with pytest.warns(RuntimeWarning, match=r"invalidated.*client\.cache\(\)") as caught:
        saved = cache.save(session, TOKENS, kv_for(TOKENS, cache.spec, "old weights"))
        assert restore(cache, session, TOKENS).ready == 0
    assert (len(caught), saved.version, saved.stored) == (1, 2, 0)

    fresh = daemon.cache(cache.spec)
    assert fresh.history(session) == TOKENS
    assert restore(fresh, session, TOKENS).ready == 0
    save(fresh, session, TOKENS)
    assert restore(fresh, session, TOKENS).by_tier == {"host": 600}
    assert cache.lookup(TOKENS) == cache.prefetch(session) == 0
    assert restore(bystander, session + "2", TOKENS).by_tier == {"host": 600}


@pytest.mark.parametrize("step", ["granted", "copied"])
def test_an_upload_that_an_invalidate_overtakes_stores_nothing(daemon, cache, session, step):
    with Hold(step) as hold:
        upload = cache.submit_save(session, TOKENS, kv_for(TOKENS, cache.spec, "old weights"))
        hold.wait_until_reached()
        daemon.invalidate(cache.spec.name)
    assert (upload.result().version, upload.result().stored) == (1, 0)
    assert restore(daemon.cache(cache.spec), session, TOKENS).ready == 0
    assert daemon.invalidate(cache.spec.name)["chunks"] == 0


@pytest.mark.filterwarnings("ignore:the KV of")
def test_invalidated_kv_never_returns(make_daemon):
    daemon = make_daemon().start()
    old, old_kv = daemon.cache(SPEC), kv_for(TOKENS, identity="old weights")
    old.save("chat", TOKENS, old_kv)
    # With the disk tier off, the invalidate can't reach its files.
    daemon.restart(disk_size=0)
    daemon.invalidate(SPEC.name)
    daemon.kill()
    daemon.start(disk_size="128MiB")
    assert old.save("chat", TOKENS, old_kv).stored == old.lookup(TOKENS) == 0
    fresh = daemon.cache(SPEC)
    assert restore(fresh, "chat", TOKENS).ready == daemon.status()["chunks"] == 0
    save(fresh, "chat", TOKENS)
    daemon.restart()
    with warnings.catch_warnings(action="error"):
        assert restore(fresh, "chat", TOKENS).by_tier == {"disk": 600}
    daemon.assert_sound()
