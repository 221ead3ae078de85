"""`delete` of several sessions, of a prefix and of a whole tenant."""

import io
import json
import sys
import warnings
from contextlib import closing

import numpy as np
import pytest

import kvtier
from kvtier.cli import progress
from kvtier.client.connectors.pages import PageClient, PageKeys, Spans
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1.backup_pb2 import StoredHistory
from tests.support.damage import flip_row
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for
from tests.support.tls import NetworkDaemon

TOKENS = tokens_for(1, 600)
PAGE = np.arange(4096, dtype=np.uint8)
PAGE_SPEC = kvtier.ModelSpec(
    *("paged", 1, 1, 8, "uint8"),
    groups=(kvtier.LayerGroup(1, 1, 8, block_bytes=len(PAGE)),),
    layout="test",
    block_tokens=CHUNK,
)


def fill(daemon, tenant, ids):
    histories = [StoredHistory(tenant=tenant, id=one, tokenizer="t", ids=bytes(8)) for one in ids]
    daemon.call(pb.ImportHistoriesRequest(histories=histories), pb.ImportHistoriesResponse)


def test_several_ids_go_although_one_is_unknown(daemon, admin_of, cache, session):
    admin, (a, b, c, unknown) = admin_of(daemon), (session + letter for letter in "abcx")
    for name in (a, b, c):
        cache.save(name, [1])
    assert admin.text("delete", "--dry-run", a, b) == f"Would delete {a!r}.\nWould delete {b!r}.\n"
    assert "must not be empty" in admin("delete", a, "").code
    assert admin.ids("--prefix", session) == [a, b, c]

    code, output = admin("delete", a, unknown, b, a, "--json")
    assert code.endswith(f"no history is stored for session {unknown!r}")
    assert json.loads(output).items() >= {"ids": [a, b], "missing": [unknown]}.items()
    assert admin.ids("--prefix", session) == [c]
    assert admin.json("delete", c)["existed"] is True


def test_a_prefix_takes_its_sessions_and_their_kv_and_no_others(make_daemon, admin_of, monkeypatch):
    monkeypatch.setattr(progress, "_EVERY_SECONDS", 0)
    daemon = make_daemon().start()
    admin, cache, long = admin_of(daemon), daemon.cache(SPEC), "ann/" + "x" * 500
    doomed = ["ann/", "ann/\0", "ann/\U0001f600", long + "1", long + "2"]
    doomed += [f"ann/{number}" for number in range(1100)]
    spared = ["Ann/1", "ann", "ann0", "anna/1", "b/ann/1"]
    fill(daemon, "default", doomed + spared[:-1])
    fill(daemon, "default2", ["ann/1"])
    save(cache, "ann/1", TOKENS, replace=True)
    save(cache, spared[-1], TOKENS[:300])
    daemon.flush()

    planned = admin.json("delete", "--prefix", "ann/", "--dry-run")
    assert (planned["sessions"], sorted(planned["ids"])) == (len(doomed), sorted(doomed))
    assert admin.json("delete", "--prefix", long + "1", "--yes")["sessions"] == 1
    done = admin.text("delete", "--prefix", "ann/", "--yes")
    assert done == "Deleted 1,104 sessions of tenant 'default' whose ids start with 'ann/'.\n"
    assert admin.errors.endswith("Deleted 1,104 sessions so far.\n")
    assert admin.json("delete", "--prefix", "ann/", "--yes")["sessions"] == 0

    assert admin.ids() == spared
    assert admin_of(daemon, "--tenant", "default2").ids() == ["ann/1"]
    assert cache.lookup(TOKENS) == CHUNK
    assert restore(cache, spared[-1], TOKENS[:300]).ready == 300
    daemon.assert_sound()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["delete"], "Give session ids"),
        (["delete", "--yes"], "Give session ids"),
        (["delete", "--prefix", "", "--yes"], "--prefix is empty"),
        (["delete", "--yes", "--prefix"], "requires an argument"),
        (["delete", "--prefix", "--yes"], "add --yes"),
        (["delete", "--prefix", "tests"], "add --yes"),
        (["delete", "--prefix", "x", "--prefix", "tests", "--yes"], "one --prefix"),
        (["delete", "--prefix", "tests", "x", "--yes"], "Give session ids"),
        (["delete", "--all", "--yes"], "Name the tenant"),
        (["--tenant", "", "delete", "--all", "--yes"], "Name the tenant"),
        (["--tenant", "", "delete", "--prefix", "tests", "--yes"], "--tenant is empty"),
        (["--tenant", "", "delete", "chat"], "--tenant is empty"),
        (["--tenant", "", "export", "-"], "--tenant is empty"),
        (["--tenant", "", "import", "absent", "--replace"], "--tenant is empty"),
        (["--tenant", "default", "delete", "--all"], "add --yes"),
        (["--tenant", "default", "delete", "--all", "--prefix", "", "--yes"], "Give session ids"),
    ],
)
def test_a_slip_deletes_nothing(daemon, admin_of, cache, session, arguments, words):
    admin = admin_of(daemon)
    cache.save(session, [1])
    assert admin(*arguments).code == 2
    assert words in admin.errors
    assert cache.history(session) == [1]


@pytest.mark.parametrize(
    "request_",
    [
        pb.DeleteSessionsRequest(),
        pb.DeleteSessionsRequest(tenant="default", prefix=""),
        pb.DeleteSessionsRequest(tenant="default", all=False),
        pb.DeleteSessionsRequest(all=True),
        pb.DeleteSessionsRequest(prefix="tests", page_token="zz"),
        pb.DropTenantRequest(),
    ],
)
def test_the_daemon_refuses_a_slip_too(daemon, cache, session, request_):
    cache.save(session, [1])
    with pytest.raises(kvtier.InvalidArgument):
        daemon.call(request_, pb.DeleteSessionsResponse)
    assert cache.history(session) == [1]


@pytest.mark.parametrize(("answer", "left"), [("y\n", 0), ("n\n", 2), ("\n", 2), ("", 2)])
def test_a_terminal_is_asked_with_the_count(daemon, admin_of, session, monkeypatch, answer, left):
    admin, terminal = admin_of(daemon), io.StringIO(answer)
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    fill(daemon, "default", [session + "a", session + "b"])
    assert admin("delete", "--prefix", session).code == bool(left)
    assert "Delete 2 sessions of tenant 'default'" in admin.errors
    assert len(admin.ids("--prefix", session)) == left


def test_a_damaged_session_goes_with_its_prefix(make_daemon, admin_of):
    daemon = make_daemon().start()
    fill(daemon, "default", ["a1", "a2", "a3", "b"])
    assert daemon.stop() == 0
    flip_row(daemon, "sessions", "default", "a1")
    flip_row(daemon, "tokens", "default", "a2")
    admin = admin_of(daemon.start())
    assert admin.json("delete", "--prefix", "a", "--yes")["sessions"] == 3
    assert admin.ids() == ["b"]
    daemon.assert_sound()


class Tenant:
    """Workers with a session, a bare prefix and a page."""

    def __init__(self, daemon, token):
        client = daemon.client(token=token)
        self.cache, self.pages = client.cache(SPEC), PageClient(client, PAGE_SPEC)
        self.bare = tokens_for(2, 2 * CHUNK)

    def store(self):
        save(self.cache, "chat", TOKENS)
        save(self.cache, None, self.bare)
        spans = Spans([[PAGE.ctypes.data]], [len(PAGE)], PAGE)
        self.pages.save(PAGE_SPEC, PageKeys([b"page"]), spans, 20)

    def hits(self):
        ready = [restore(self.cache, None, one, tokens=one).ready for one in (TOKENS, self.bare)]
        return [*ready, *self.pages.find(PAGE_SPEC, PageKeys([b"page"]), 20)]


def test_a_tenant_goes_whole_and_its_workers_start_afresh(admin_of, tmp_path):
    names = {"default": "admin", "ann": "worker", "anna": "worker"}
    tokens = {tenant: tenant.ljust(32, "0") for tenant in names}
    (tmp_path / "tokens").write_text("".join(f"{n} {names[n]} {tokens[n]}\n" for n in names))
    daemon = NetworkDaemon({"token": tokens["default"]}, tokens_file=tmp_path / "tokens")
    with closing(daemon), warnings.catch_warnings(action="error"):
        admin = admin_of(daemon.start(policy="lru"), "--token", tokens["default"], "--tenant=ann")
        ann, anna = Tenant(daemon, tokens["ann"]), Tenant(daemon, tokens["anna"])
        everything, nothing = [2 * CHUNK, 2 * CHUNK, True], [0, 0, False]
        ann.store()
        anna.store()
        daemon.flush()
        planned = admin.json("delete", "--all", "--dry-run")
        assert (planned["ids"], planned["chunks"], ann.hits()) == (["chat"], 6, everything)

        done = admin.json("delete", "--all", "--yes")
        assert (done["sessions"], done["chunks"], admin.ids()) == (1, 3, [])
        status = daemon.status()
        assert (status["chunks"], status["tiers"]["disk"]["chunks"]) == (6, 6)
        assert (ann.hits(), anna.hits()) == (nothing, everything)
        assert anna.cache.history("chat") == TOKENS

        ann.store()
        assert ann.hits() == everything
        daemon.close_clients()
        daemon.restart()
        assert Tenant(daemon, tokens["ann"]).hits() == everything
        assert admin.json("delete", "--all", "--yes")["chunks"] == 3
        daemon.kill()
        daemon.start()
        assert [Tenant(daemon, tokens[n]).hits() for n in ("ann", "anna")] == [nothing, everything]
        daemon.assert_sound()
