"""Under mutual TLS without tokens, a certificate's holder is a worker unless it is named."""

import contextlib

import pytest

import kvtier
from kvtier.core.errors import StartupError
from kvtier.server.auth.certificates import parse_certificates
from kvtier.server.auth.tokens import Caller, Role, read_callers_file
from kvtier.server.config.security import SecuritySettings, load_security
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.v1 import admin_pb2, capacity_pb2
from tests.support.kv import restore, save, tokens_for
from tests.support.raw import RawWorker
from tests.support.tls import NetworkDaemon, context_for
from tests.support.watching import get

TOKENS = tokens_for(1, 600)
ROLES = """\
# TENANT ROLE NAME
default admin   Jane Doe
default monitor prometheus.example
acme    trusted spiffe://example/ns/acme/sa/gateway
acme    worker  engine
acme    admin   also.example
"""


def serve(authority, **settings):
    own = authority.issue("daemon", ["127.0.0.1"])
    settings |= {"tls_cert": own.cert, "tls_key": own.key, "tls_client_ca": authority.cert}
    return contextlib.closing(NetworkDaemon(disk_size=0, **settings))


@pytest.fixture(scope="module")
def named(authority, tmp_path_factory):
    (roles := tmp_path_factory.mktemp("roles") / "roles").write_text(ROLES)
    with serve(authority, tls_client_roles=roles) as daemon:
        yield daemon.start()


def files(authority, identity):
    return {
        "tls_ca": authority.cert,
        "tls_client_cert": identity.cert,
        "tls_client_key": identity.key,
    }


def rights(daemon, authority, identity, spec):
    options, found = files(authority, identity), set()
    cache = daemon.cache(spec, **options)
    channel = Channel(parse_address(daemon.tcp), find_credentials(**options))
    attempts = {
        "work": lambda: cache.lookup(TOKENS),
        "report": lambda: cache.report(slots=1),
        "admin": lambda: channel.call(
            admin_pb2.GetStatusRequest(), admin_pb2.Status, Deadline.after(30)
        ),
    }
    for name, attempt in attempts.items():
        with contextlib.suppress(kvtier.PermissionDenied):
            attempt()
            found.add(name)
    channel.close()
    for path in ("/metrics", "/status", "/page.json"):
        status = get(daemon.http, path, context=context_for(authority, identity)).status
        assert status in (200, 403)
        found |= {path} if status == 200 else set()
    return found


def test_without_names_a_holder_is_a_worker_and_the_operator_an_admin(authority, spec):
    with serve(authority) as daemon:
        daemon.start()
        identity = authority.issue("admin", [])
        assert rights(daemon, authority, identity, spec) == {"work", "/metrics"}
        cache = daemon.cache(spec, **files(authority, identity))
        save(cache, "chat", TOKENS)
        assert restore(cache, "chat", TOKENS).loaded == 600
        assert daemon.counter("bulk_bytes") == 2 * 256 * 600
        assert restore(daemon.cache(spec, address=daemon.unix), "chat", TOKENS).loaded == 600
        assert daemon.counter("stream_bytes") == 0
        assert get(daemon.http, "/healthz", context=context_for(authority)).status == 200
        assert get(daemon.http, "/metrics", context=context_for(authority)).status == 403


@pytest.mark.parametrize(
    ("common_name", "others", "expected"),
    [
        ("stranger", ["jane.example"], {"work"}),
        ("Jane Doe", [], {"work", "report", "admin", "/metrics", "/status", "/page.json"}),
        ("pod-1", ["prometheus.example"], {"/metrics"}),
        ("pod-2", ["spiffe://example/ns/acme/sa/gateway"], {"work", "report"}),
        ("engine", ["also.example"], {"work"}),
    ],
)
def test_the_first_line_with_one_of_its_names_gives_its_role(
    named, authority, spec, common_name, others, expected
):
    assert rights(named, authority, authority.issue(common_name, others), spec) == expected


@pytest.mark.parametrize("transport", ["auto", "streams"])
def test_a_name_gives_a_tenant(named, authority, spec, session, transport):
    acme, default = (
        named.cache(spec, transport=transport, **files(authority, authority.issue(name, [])))
        for name in ("engine", "stranger")
    )
    save(acme, session, TOKENS)
    assert (restore(acme, session, TOKENS).loaded, default.lookup(TOKENS)) == (600, 0)
    with pytest.raises(kvtier.SessionNotFound):
        default.history(session)
    request = admin_pb2.ListSessionsRequest(tenant="acme", prefix=session)
    assert len(named.call(request, admin_pb2.ListSessionsResponse)["sessions"]) == 1


def test_a_name_that_is_taken_out_loses_its_role_and_its_leases(named, authority, spec, session):
    def name(lines):
        named.settings["tls_client_roles"].write_text(ROLES + lines)
        named.call(capacity_pb2.ReloadRequest(), capacity_pb2.ReloadResponse)

    identity = authority.issue("leaver", [])
    options = files(authority, identity)
    name("default admin leaver\n")
    assert "admin" in rights(named, authority, identity, spec)
    with RawWorker(named.tcp, spec, **options) as raw:
        raw.begin_save(session, TOKENS)
        name("default admin leaver\n# nothing changes\n")
        assert named.status()["leases"] == 1
        name("")
        assert named.status()["leases"] == 0
    assert rights(named, authority, identity, spec) == {"work"}


def test_a_tenants_holder_does_not_pass_into_the_default_tenant(named, authority, spec):
    def rights_under(lines):
        named.settings["tls_client_roles"].write_text(ROLES + lines)
        named.call(capacity_pb2.ReloadRequest(), capacity_pb2.ReloadResponse)
        return rights(named, authority, identity, spec)

    identity = authority.issue("customer", [])
    assert rights_under("acme worker customer\n") == {"work"}
    assert rights_under("") == rights_under("# another change\n") == set()
    assert rights_under("acme worker customer\n") == {"work"}
    assert rights_under("acme none customer\n") == set()


@pytest.mark.parametrize(
    "text", ['tenant,role,name\r\n"zoë","Admin","a, b"\r\n,,\r\n', "\n zoë\tadmin  a, b  # May"]
)
def test_a_roles_file_is_read_however_it_was_saved(tmp_path, text):
    (tmp_path / "roles").write_text(text)
    certificates = parse_certificates(read_callers_file("roles", str(tmp_path / "roles")))
    assert certificates.find(frozenset(["a, b"])) == Caller("zoë", Role.ADMIN)
    assert certificates.find(frozenset(["a"])) == Caller("default", Role.WORKER)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("\n", {}, "is empty"),
        ("acme admin", {}, "line 1: expected the 3 fields"),
        ("acme root jane", {}, "must be the role"),
        ("a worker jane\nb admin jane", {}, "line 2: its name is also on line 1"),
        (ROLES, {"tls_client_ca": None}, "set tls_client_ca"),
        (ROLES, {"tokens_file": "tokens"}, "set only it or tls_client_roles"),
    ],
)
def test_bad_roles_are_explained(authority, tmp_path, text, keys, message):
    (tmp_path / "roles").write_text(text)
    cert, key = map(str, authority.issue("daemon"))
    good = {"tls_cert": cert, "tls_key": key, "tls_client_ca": str(authority.cert)}
    with pytest.raises(StartupError, match=message):
        load_security(SecuritySettings(tls_client_roles=str(tmp_path / "roles"), **good | keys), [])
