"""A trusted engine stores for the tenant that a gateway has signed for, and for no other."""

import secrets

import pytest

import kvtier
from kvtier.client.connectors.tenants import for_tenant
from kvtier.core.owners import SECRET_VARIABLE, Owner, signed_params
from kvtier.wire.v1 import admin_pb2 as pb
from tests.support.kv import tokens_for
from tests.support.tenants import TenantsDaemon

SECRET = secrets.token_hex(32)
PROMPT = tokens_for(1, 600)


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, SECRET)


def signed(session, tenant, secret=SECRET, salt=None):
    return signed_params(Owner(session, tenant, "alice"), salt, secret.encode())


def stored_tokens(daemon, tenant, session, user=""):
    request = pb.ListSessionsRequest(tenant=tenant, prefix=session, user=user)
    found = daemon.call(request, pb.ListSessionsResponse)["sessions"]
    return [one["tokens"] for one in found if one["id"] == session]


def test_tenants_have_their_own_sessions_and_kv_under_plain_ids(start, daemon, session):
    engine = start(tensor=2)
    acme = engine.run(PROMPT, 20, kv_transfer_params=signed(session, "acme"))
    guest = engine.run(PROMPT, 30, kv_transfer_params=signed(session, "guest"))
    assert (acme.promised, guest.promised, engine.run(PROMPT, 1).promised) == (0, 0, 0)
    found = [stored_tokens(daemon, tenant, session) for tenant in ("acme", "guest", "default")]
    assert found == [[620], [630], []]
    assert [stored_tokens(daemon, "acme", session, it) for it in ("alice", "bob")] == [[620], []]
    again = engine.run(acme.all_token_ids, 1, kv_transfer_params=signed(session, "acme"))
    assert again.promised == 608
    assert engine.run(PROMPT, 1, kv_transfer_params=signed(None, "acme")).promised >= 512

    daemon.call(pb.DropTenantRequest(tenant="acme"), pb.DropTenantResponse)
    for tenant, is_hit in [("acme", False), ("guest", True), ("acme", True)]:
        request = engine.run(PROMPT, 1, kv_transfer_params=signed(None, tenant))
        assert bool(request.promised) == is_hit


def test_a_tenant_that_is_not_signed_for_is_served_without_kvtier(
    start, daemon, session, monkeypatch
):
    engine, good = start(), signed(session, "acme")
    engine.run(PROMPT, 20, kv_transfer_params=good)
    for params in [
        {"session_id": session, "tenant": "acme"},
        signed(session, "acme", secret="x" * 32),
        signed(session, "acme", salt="other"),
        signed(session, "guest") | {"tenant": "acme"},
        signed("other", "acme") | {"session_id": session},
        good | {"user": "bob"},
        good | {"signature": "\ud800"},
        good | {"tenant": ["acme"]},
    ]:
        assert engine.run(PROMPT, 1, kv_transfer_params=params).promised == 0
    monkeypatch.delenv(SECRET_VARIABLE)
    assert start().run(PROMPT, 1, kv_transfer_params=good).promised == 0
    assert stored_tokens(daemon, "acme", session) == [620]
    assert stored_tokens(daemon, "default", session) == []
    assert engine.run(PROMPT, 1).promised == 0


def test_an_engine_with_a_workers_token_reaches_no_other_tenant(
    start, session, monkeypatch, caplog, request
):
    worker, trusted = secrets.token_hex(16), secrets.token_hex(16)
    daemon = TenantsDaemon(disk_size=0)
    request.addfinalizer(daemon.close)
    with daemon.settings["tokens_file"].open("a") as tokens:
        tokens.write(f"guest worker {worker}\nengines trusted {trusted}\n")
    daemon.start()
    monkeypatch.setenv("KVTIER_TOKEN", trusted)
    start({"address": daemon.address}).run(PROMPT, 1, kv_transfer_params=signed(session, "acme"))
    assert stored_tokens(daemon, "acme", session) == [601]
    monkeypatch.setenv("KVTIER_TOKEN", worker)
    engine = start({"address": daemon.address})
    assert engine.run(PROMPT, 1, kv_transfer_params=signed(session, "acme")).promised == 0
    assert "needs the trusted role" in caplog.text

    # The daemon does not take the client's word for that.
    cache = daemon.cache(kvtier.ModelSpec("m", 1, 1, 1, "uint8"))
    cache._binding.may_name_tenants = True
    theirs = for_tenant(cache, "acme")
    for call in (theirs.plan, theirs.history, theirs.delete, lambda it: theirs.save(it, [1])):
        with pytest.raises(kvtier.PermissionDenied, match="another tenant"):
            call(session)
    with pytest.raises(kvtier.PermissionDenied, match="another tenant"):
        daemon.client().locate(session, tenant="acme")
