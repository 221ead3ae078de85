"""Runs the Python in the manual, as it stands there, against a real daemon."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest

import kvtier
from tests.manual.pages import PAGES, blocks, name
from tests.support.daemon import Daemon
from tests.support.kv import assert_exact, kv_for, poisoned, prefill_from, tokens_for

LLAMA = kvtier.ModelSpec("org/model", 32, 8, 128, "bfloat16")
TOKENS = tokens_for(0, 40)


@pytest.fixture(scope="module")
def own_daemon():
    """The manual calls every session chat-42, so it can't share a daemon with other tests."""
    daemon = Daemon(host_memory="256MiB", disk_size=0).start()
    yield daemon
    daemon.close()


@pytest.fixture
def client(own_daemon, monkeypatch):
    monkeypatch.setenv("KVTIER_ADDRESS", own_daemon.address)
    with kvtier.Client() as client:
        yield client
        client.cache(LLAMA).delete("chat-42")


def run(page, number, **names):
    exec(blocks(page, "python")[number], names)
    return names


def test_no_page_has_code_that_is_not_run_here():
    counts = {name(page): count for page in PAGES if (count := len(blocks(page, "python")))}
    assert counts == {
        "docs/admission.md": 2,
        "docs/fleet.md": 1,
        "docs/python.md": 4,
        "docs/security.md": 1,
        # The last three need a tokenizer, and run in tests/engines/transformers/test_pipelines.py.
        "docs/transformers.md": 4,
        # It runs in tests/real_engines/vllm/test_tutorial.py.
        "docs/tutorial.md": 1,
    }


def test_generating(client):
    from tests.engines.transformers.models import ids, tiny

    model, input_ids = tiny(), ids(20)
    for _ in range(2):
        names = run("docs/transformers.md", 0, model=model, input_ids=input_ids)
    assert names["output"].tolist() == model.generate(input_ids, max_new_tokens=64).tolist()
    assert names["chat"].restored.by_tier == {"host": 19}


def test_saving_and_restoring(client):
    kv = kv_for(TOKENS, LLAMA)
    got = run("docs/python.md", 0, tokens=TOKENS, kv=kv, run_model=prefill_from(kv, kv))["got"]
    assert got.by_tier == {"host": len(TOKENS)}
    assert_exact(kv, kv_for(TOKENS, LLAMA), 0, len(TOKENS))


def test_recurrent_state(client):
    state, calls = [np.full((4, 64, 64), np.nan, np.float32)], []

    def run_model(start, end):
        assert (state[0] == start).all()
        state[0][...] = end
        calls.append((start, end))

    for tokens in (TOKENS, TOKENS + TOKENS):
        names = {"kvtier": kvtier, "client": client, "state": state, "run_model": run_model}
        run("docs/python.md", 3, tokens=tokens, kv=kv_for(tokens), **names)
    assert calls == [(0, 24), (24, 40), (40, 64), (64, 80)]


def test_admitting(client):
    calls = []
    names = {"kvtier": kvtier, "cache": client.cache(LLAMA)}
    run("docs/admission.md", 0, generate=lambda **asked: calls.append(asked), **names)
    assert calls == [{"model": "org/model", "max_tokens": 500}]


def test_giving_way(client):
    cache, kv = client.cache(LLAMA), kv_for(TOKENS, LLAMA)
    cache.report(slots=1)
    with cache.admit("chat-42", tokens=len(TOKENS)) as ticket:
        asked = SimpleNamespace(should_yield=True, give_way=ticket.give_way)
        names = {"cache": cache, "session": "chat-42", "tokens": TOKENS, "kv": kv}
        run("docs/admission.md", 1, ticket=asked, run_model=prefill_from(kv, kv), **names)
    assert cache.history("chat-42") == TOKENS


def test_locating(client, own_daemon, capsys):
    client.cache(LLAMA).save("chat-42", TOKENS, kv_for(TOKENS, LLAMA))
    run("docs/fleet.md", 0, client=client)
    address, _, tokens = capsys.readouterr().out.split()
    assert (address, int(tokens)) == (own_daemon.address, len(TOKENS))


def test_block_pools(client):
    rng = np.random.default_rng(0)
    pools = [rng.integers(0, 2**16, (2, 6, 16, 8, 128), np.uint16) for _ in range(32)]
    names = {"kvtier": kvtier, "client": client, "tokens": TOKENS, "pools": pools}
    got = run("docs/python.md", 1, table=[4, 0, 2], new_table=[1, 5, 3], **names)["got"]
    assert got.ready == 32
    assert all(np.array_equal(pool[:, [1, 5]], pool[:, [4, 0]]) for pool in pools)


def test_layer_by_layer(client):
    cache, right, kv = client.cache(LLAMA), kv_for(TOKENS, LLAMA), poisoned(len(TOKENS), LLAMA)
    cache.save("chat-42", TOKENS[:30], kv_for(TOKENS[:30], LLAMA))

    def layer(number, start):
        prefill_from([right[number]], [kv[number]])(start, len(TOKENS))
        return number + 1

    model = SimpleNamespace(layers=[layer] * LLAMA.layers)
    names = run("docs/python.md", 2, cache=cache, kv=kv, prompt=TOKENS, model=model, hidden=0)
    assert names["loading"].ready == 30
    into = poisoned(len(TOKENS), LLAMA)
    assert cache.restore("chat-42", into).ready == len(TOKENS)
    assert_exact(into, right, 0, len(TOKENS))


def test_a_remote_client_takes_those_arguments():
    """It names another host, so its arguments are only matched against the signature."""
    signature = inspect.signature(kvtier.Client)
    names = run("docs/security.md", 0, kvtier=SimpleNamespace(Client=signature.bind), token="t")
    assert names["client"].arguments.keys() == {"address", "token", "tls_ca"}
