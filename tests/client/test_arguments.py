"""A wrong argument is named, and stores nothing."""

import re

import numpy as np
import pytest

import kvtier
from kvtier.core import limits
from tests.support.kv import assert_untouched, kv_for, poisoned, restore, save, tokens_for

TOKENS = tokens_for(1, 300)
KV = kv_for(TOKENS)


def each(change):
    return [tuple(change(tensor) for tensor in pair) for pair in KV]


BAD_PROMPTS = [
    ({"session_id": ""}, "session id must not be empty"),
    ({"session_id": 42}, "session id must be a str"),
    ({"session_id": b"chat"}, "session id must be a str"),
    ({"session_id": "x" * 1025}, "session id has 1025 characters; the limit is 1024"),
    ({"session_id": "\ud800"}, "not valid Unicode"),
    ({"tokens": "some text"}, "tokens must be"),
    ({"tokens": [*TOKENS[1:], -1]}, "tokens[299] is -1"),
    ({"tokens": [*TOKENS[1:], 2**32]}, "tokens[299] is 4294967296"),
    ({"tokens": [*TOKENS[1:], 1.0]}, "tokens[299] is 1.0"),
    ({"tokens": [*TOKENS[1:], None]}, "tokens[299] is None"),
    ({"tokens": np.array([TOKENS, TOKENS])}, "tokens has shape [2, 300]"),
    ({"tokens": np.zeros(2**24 + 1, np.uint8)}, "the limit is 16777216"),
    ({"media": [(0, 301, "cat")]}, "media end"),
    ({"media": [(5, 5, "cat")]}, "media end"),
    ({"media": [(-1, 5, "cat")]}, "media start"),
    ({"media": [(0, 5, "cat"), (4, 9, "dog")]}, "overlap"),
    ({"media": [(0, 5, 1234)]}, "media hash"),
    ({"media": (0, 5, "cat")}, "each item of media"),
    ({"timeout": -1}, "timeout"),
    ({"timeout": "5s"}, "timeout"),
    ({"timeout": float("nan")}, "timeout"),
]
BAD_TENSORS = [
    (KV[:1], "layers"),
    (KV * 2, "layers"),
    ([KV[0], KV[1][:1]], "layer 1"),
    ([KV[0], (KV[1][0], None)], "layer 1 V"),
    ([KV[0], (KV[1][0], KV[1][1][:, :299])], "layer 1 V"),
    (each(lambda tensor: tensor.astype(np.float32)), "dtype float32; expected float16"),
    (each(lambda tensor: tensor.view(np.int16)), "dtype int16"),
    (each(lambda tensor: tensor.view(">f2")), "dtype"),
    (each(lambda tensor: tensor.transpose(1, 0, 2)), "shape [300, 2, 16]"),
    (each(lambda tensor: tensor[..., :8]), "shape [2, 300, 8]"),
    (each(lambda tensor: np.stack([tensor] * 2)), "shape [2, 2, 300, 16]"),
]


def ids(cases):
    return [named for _, named in cases]


BAD_SAVES = [
    *BAD_PROMPTS,
    *(({"kv": kv}, named) for kv, named in BAD_TENSORS),
    ({"tokens": None}, "tokens"),
    ({"tokens": TOKENS[:299]}, "kv holds 300 tokens, but tokens has 299"),
    ({"metadata": "text"}, "metadata must be bytes"),
    ({"metadata": bytes(2**24 + 1)}, "the limit is 16777216"),
    ({"began_at": "now"}, "began_at must be a number"),
    ({"began_at": 1.8e12}, "began_at must be 0 or more, and at most"),
    ({"if_version": -1}, "if_version"),
    ({"if_version": True}, "if_version"),
    ({"session_id": None, "metadata": b"m"}, "need a session id"),
]


@pytest.mark.parametrize(("wrong", "named"), BAD_SAVES, ids=ids(BAD_SAVES))
def test_a_bad_save(cache, session, wrong, named):
    for call in (cache.save, cache.submit_save):
        with pytest.raises(kvtier.InvalidArgument, match=re.escape(named)):
            call(**{"session_id": session, "tokens": TOKENS, "kv": KV} | wrong)
    assert cache.lookup(TOKENS) == 0
    assert not cache.drop(session)


BAD_RESTORES = [
    *BAD_PROMPTS,
    *(({"into": kv}, named) for kv, named in BAD_TENSORS),
    ({"into": None}, "into"),
    ({"into": each(lambda tensor: np.frombuffer(bytes(tensor), "f2").reshape(2, -1, 16))}, "into"),
    ({"start": -1}, "start"),
    ({"start": 301}, "start"),
    ({"start": 301, "tokens": None}, "start"),
    ({"start": 1.0}, "start"),
    ({"limit": -1}, "limit"),
    ({"prefill": "model"}, "prefill"),
    ({"session_id": None, "tokens": None}, "needs tokens"),
    ({"tokens": None, "media": []}, "media needs tokens"),
]


@pytest.mark.parametrize(("wrong", "named"), BAD_RESTORES, ids=ids(BAD_RESTORES))
def test_a_bad_restore(cache, session, wrong, named):
    save(cache, session, TOKENS)
    into = poisoned(400)
    with pytest.raises(kvtier.InvalidArgument, match=re.escape(named)):
        cache.restore(**{"session_id": session, "into": into, "tokens": TOKENS} | wrong)
    assert_untouched(into, 0)


def test_a_coroutine_prefill_is_refused_by_the_blocking_client(cache, session):
    """It would never run, and its tokens would count as ready."""

    async def prefill(start, end):
        pytest.fail("nobody can await this")

    with pytest.raises(kvtier.InvalidArgument, match="prefill"):
        cache.restore(session, poisoned(300), TOKENS, prefill)


@pytest.mark.parametrize("call", ["history", "session", "drop", "delete"])
@pytest.mark.parametrize("session_id", [None, "", 42])
def test_a_call_that_needs_a_session_id(cache, call, session_id):
    with pytest.raises(kvtier.InvalidArgument, match="session id"):
        getattr(cache, call)(session_id)


@pytest.mark.parametrize(
    "address",
    ["", "/a/path", "http://host:1", "host", "host:70000", "unix://", 7, "unix:" + "/x" * 54],
)
def test_a_bad_address(address):
    with pytest.raises(kvtier.InvalidArgument, match="address"):
        kvtier.Client(address)


def test_a_bad_spec(daemon):
    with pytest.raises(kvtier.InvalidArgument, match=r"spec must be a kvtier\.ModelSpec"):
        daemon.client().cache({"name": "org/model"})


def test_the_address_comes_from_the_environment(daemon, spec, session, monkeypatch):
    monkeypatch.setenv("KVTIER_ADDRESS", daemon.address)
    with kvtier.Client() as client:
        save(client.cache(spec), session, TOKENS)
    monkeypatch.setenv("KVTIER_ADDRESS", "no address")
    assert restore(daemon.cache(spec), session, TOKENS).by_tier == {"host": 300}


def test_a_save_at_every_limit_at_once_is_stored(cache):
    name = "\U0001f600" * limits.MAX_NAME_CHARACTERS
    tokens = np.full(limits.MAX_TOKENS, limits.MAX_TOKEN_ID, np.uint32)
    media = [(at, at + 1, b"h" * limits.MAX_MEDIA_HASH_BYTES) for at in range(limits.MAX_MEDIA)]
    kv, metadata = kv_for(tokens[:300], cache.spec), bytes(limits.MAX_METADATA_BYTES)
    assert cache.save(name, tokens, kv, media=media, metadata=metadata, timeout=120) == 1
    assert restore(cache, name, tokens[:600]).by_tier == {"host": 300}
    assert cache.delete(name)
