"""Each way to miss gets its own answer, with a session and without."""

import dataclasses
import time
import zlib

import pytest

import kvtier
from kvtier.wire.v1 import admin_pb2
from kvtier.wire.v1 import requests_pb2 as pb
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, kv_for, poisoned, restore, save, tokens_for
from tests.support.requests import causes, differing, listed, main_cause, requests_of
from tests.support.tenants import TenantsDaemon


@pytest.fixture
def tokens(request):
    """No other test has them, since the daemon compares a prompt with all of its tenant's."""
    return tokens_for(zlib.crc32(request.node.nodeid.encode()), 700)


@pytest.fixture(params=["session", "bare"])
def name(request, session):
    return session if request.param == "session" else None


def ask(cache, name, tokens, **options):
    return cache.restore(name, poisoned(len(tokens), cache.spec), tokens, **options)


def test_it_names_the_field_of_the_key_that_differs(daemon, spec, name, tokens):
    client = daemon.client()
    changes = {
        "weights": {"revision": "v2"},
        "dtype": {"dtype": "float32"},
        "ranks": {"ranks": 2},
        "salt": {"salt": "acme"},
        "adapter": {"adapter": "lora-1"},
        "chunk_tokens": {"chunk_tokens": 128},
        "shape": {"head_dim": 8},
    }
    save(client.cache(spec), name, tokens)
    for fields in changes.values():
        assert ask(client.cache(dataclasses.replace(spec, **fields)), name, tokens).loaded == 0
    found = [causes(daemon, one)[0] for one in requests_of(daemon, spec.name, len(changes))]
    assert [differing(cause) for cause in found] == [[one] for one in changes]
    assert found[0]["differences"] == [{"name": "weights", "earlier": "none", "now": "v2"}]
    other = dataclasses.replace(spec, name=f"other {spec.name}", head_dim=8)
    ask(client.cache(other), name, tokens)
    assert differing(main_cause(daemon, other.name, 1)) == ["model"]


def test_it_names_an_image(daemon, cache, name, tokens):
    save(cache, name, tokens, media=[(300, 400, "cat.png")])
    ask(cache, name, tokens, media=[(300, 400, "dog.png")])
    [difference] = main_cause(daemon, cache.spec.name, 1)["differences"]
    assert list(difference.values()) == ["image or other media at token 300", "cat.png", "dog.png"]


@pytest.mark.parametrize("position", [0, 5, CHUNK, 411])
def test_it_names_the_token_at_which_the_prompt_diverged(daemon, cache, name, tokens, position):
    save(cache, name, tokens)
    changed = [*tokens[:position], 60_000, *tokens[position + 1 :]]
    ask(cache, name, changed)
    # The turn's own save comes before the question, and changes no answer.
    save(cache, name, changed, replace=True)
    cause = main_cause(daemon, cache.spec.name, 1)
    assert cause["reason"] == "diverged"
    assert cause["divergence"] == {
        "position": position,
        "before": tokens[max(position - 12, 0) : position],
        "earlier": tokens[position : position + 12],
        "now": changed[position : position + 12],
    }


def test_a_next_turn_and_a_new_conversation_are_new(daemon, cache, name, tokens):
    save(cache, name, tokens[:300])
    ask(cache, name, tokens)
    ask(cache, None, [*tokens[:40], *(one + 1 for one in tokens[40:])])
    later, other = (causes(daemon, one)[-1] for one in requests_of(daemon, cache.spec.name, 2))
    assert (later["reason"], later["start"], later["divergence"]) == ("new", 300, None)
    assert (other["reason"], other["divergence"]["position"]) == ("new", 40)


@pytest.mark.parametrize("length", [100, 700])
def test_it_names_the_eviction(small, spec, name, tokens, length):
    cache, tokens = small.cache(spec), tokens[:length]
    save(cache, name, tokens)
    for seed in range(5):
        save(cache, None, tokens_for(seed, 8 * CHUNK))
    tokens += range(300)
    assert ask(cache, name, tokens).loaded == 0
    save(cache, name, tokens)
    [request] = requests_of(small, spec.name, 1)
    assert length - 16 < request["reasons"]["evicted"] <= length
    assert "evicted from the host tier" in causes(small, request)[0]["text"]


def test_it_names_the_expiry_and_then_the_restart(make_daemon, tokens):
    daemon = make_daemon(kv_ttl="0.3s", disk_size=0).start()
    cache = daemon.cache(SPEC)
    save(cache, None, tokens)
    wait_until(lambda: not daemon.status()["chunks"])
    ask(cache, None, tokens)
    assert "expired" in main_cause(daemon, SPEC.name, 1)["text"]
    daemon.restart(kv_ttl="never")
    save(cache, "chat", tokens)
    daemon.restart()
    ask(cache, "chat", tokens)
    assert "when the daemon last stopped" in main_cause(daemon, SPEC.name, 1)["text"]


def test_it_names_a_drop_an_edit_and_a_delete(daemon, cache, session, tokens):
    save(cache, session, tokens)
    cache.drop(session)
    ask(cache, session, tokens)
    assert main_cause(daemon, cache.spec.name, 1)["reason"] == "dropped"
    save(cache, session, tokens)
    save(cache, session, tokens[::-1], replace=True)
    ask(cache, None, tokens)
    assert main_cause(daemon, cache.spec.name, 2)["reason"] == "replaced"
    save(cache, session, tokens[1:], replace=True)
    cache.delete(session)
    ask(cache, session, tokens[1:])
    assert main_cause(daemon, cache.spec.name, 2)["reason"] == "deleted"


def test_it_names_an_invalidate_to_old_caches_and_new(daemon, cache, name, tokens):
    save(cache, name, tokens)
    daemon.invalidate(cache.spec.name)
    with pytest.warns(match="invalidate"):
        ask(cache, name, tokens)
    assert "client.cache() again" in main_cause(daemon, cache.spec.name, 1)["text"]
    ask(daemon.cache(cache.spec), name, tokens)
    assert main_cause(daemon, cache.spec.name, 2)["reason"] == "invalidated"


def test_it_names_a_save_that_never_finished_or_never_came(daemon, cache, name, tokens):
    ask(cache, name, tokens)
    ask(cache, name, tokens)
    cause = main_cause(daemon, cache.spec.name, 2)
    first = requests_of(daemon, cache.spec.name, 2)[0]["id"]
    assert cause["reason"] == "unsaved" and first in cause["text"]
    cache.save_layers(name, tokens, kv_for(tokens, cache.spec)).close()
    daemon.assert_idle()
    ask(cache, name, tokens)
    assert main_cause(daemon, cache.spec.name, 3)["reason"] == "unfinished"


def test_a_delete_erases_all_that_was_remembered_even_what_is_reported_after_it(
    daemon, cache, session, tokens
):
    ask(cache, session, tokens)
    save(cache, session, tokens)
    requests_of(daemon, cache.spec.name, 1)
    ask(cache, session, tokens)
    cache.delete(session)
    ask(cache, None, [*tokens[:400], 1, 2, 3])
    [request] = requests_of(daemon, cache.spec.name, 1)
    assert request["session"] is None
    assert [(one["reason"], one["divergence"]) for one in causes(daemon, request)] == [
        ("new", None)
    ]
    assert session not in str({**daemon.admin_json("top"), "requests": None})


def test_tenants_are_apart_and_a_tenants_delete_erases_its_requests(tokens):
    daemon = TenantsDaemon("ann", "bob").start()
    try:
        ann, bob = daemon.of("ann"), daemon.of("bob")
        save(ann, None, tokens)
        restore(ann, None, tokens, tokens=tokens)
        ask(bob, None, tokens)
        [hers], [his] = (requests_of(daemon, SPEC.name, 1, who) for who in ("ann", "bob"))
        assert [one["reason"] for one in causes(daemon, his)] == ["new"]
        assert listed(daemon) == []
        with pytest.raises(kvtier.SessionNotFound, match="'bob'"):
            causes(daemon, hers | {"tenant": "bob"})
        for request, response in (
            (pb.ListRequestsRequest(tenant="ann"), pb.ListRequestsResponse),
            (pb.ReadTranscriptRequest(tenant="ann", session="x"), pb.Transcript),
        ):
            with pytest.raises(kvtier.PermissionDenied):
                bob._link.channel.call(request, response, bob._link.deadline(20))
        daemon.call(admin_pb2.DropTenantRequest(tenant="ann"), admin_pb2.DropTenantResponse)
        assert (listed(daemon, tenant="ann"), len(listed(daemon, tenant="bob"))) == ([], 1)
    finally:
        daemon.close()


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """A folder with a tokenizer of bytes, and a function that encodes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder = tmp_path_factory.mktemp("vocabulary")
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder), lambda text: tokenizer.encode(text).ids


def test_the_commands_show_text_and_no_control_character(daemon, spec, admin_of, vocabulary):
    folder, encode = vocabulary
    admin, name = admin_of(daemon), "chat\x1b[2J"
    cache = daemon.cache(dataclasses.replace(spec, tokenizer=folder))
    text = "It is 10:31.\n\tSay \x1b]0;hi\x07\r\u202e \u4f1a" + " and so on" * 30
    save(cache, name, [*encode(text), 70_000])
    ask(cache, name, encode(text.replace("10:31", "10:\x9b2")))
    [request] = requests_of(daemon, spec.name, 1)

    shown = admin("transcript", name).output
    escaped = "It is 10:31.\n\tSay " + r"\x1b]0;hi\x07\r\u202e " + "\u4f1a"
    assert shown == escaped + " and so on" * 30 + "<id 70000>\n"
    assert admin.json("transcript", name)["text"] == f"{text}<id 70000>"
    outputs = [admin.text("explain", *it) for it in ([name], ["--request", request["id"]], [])]
    for output in outputs:
        assert "At token 9," in output and "then: '31.\\n" in output and r"now: '\x9b2." in output
    assert "Chance of returning" in outputs[0]
    assert admin.json("explain", name)["last_request"]["request"]["id"] == request["id"]
    outputs.append(admin.text("requests", "--misses", "--session", name))
    assert request["id"] in outputs[-1] and "diverged" in outputs[-1]
    assert all(output.replace("\n", "").isprintable() for output in outputs)
    assert "no such request" in admin("explain", "--request", "nobody").code
    assert "no history" in admin("explain", "nobody").code


def test_a_transcript_is_no_use_and_needs_no_tokenizer(daemon, cache, session, admin_of, tmp_path):
    admin = admin_of(daemon)
    save(cache, session, [5, 6, 7])
    before = daemon.show(session)["session"]["used_at"]
    time.sleep(0.002)
    assert admin("transcript", session).output == "5 6 7\n"
    assert "--tokenizer" in admin.errors
    assert daemon.show(session)["session"]["used_at"] == before
    (tmp_path / "tokenizer.json").write_text("{")
    assert "is no tokenizer" in admin("transcript", session, "--tokenizer", tmp_path).code
    assert "no tokenizer.json" in admin("transcript", session, "--tokenizer", "/no/such").code
