"""What a token lets its holder do, and what it does not."""

import http.client
import json
import socket
import traceback

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvtier
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import SERVICES
from kvtier.wire.status import Stale
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports.local import LocalTransport, NotTrusted
from kvtier.wire.transports.local_frames import memory_socket
from kvtier.wire.v1 import admin_pb2, cache_pb2
from tests.support.kv import CHUNK, assert_untouched, poisoned, restore, save, tokens_for
from tests.support.raw import RawWorker, chunks_of, read_exactly, starts_of

TOKENS = tokens_for(1, 2 * CHUNK + 5)
WRONG = "not-a-token-that-the-daemon-knows"


def codes_of(address, token, services=SERVICES):
    """The status of an empty call to each method there is."""
    metadata = [("authorization", token)] if token else []
    codes = {}
    with grpc.insecure_channel(address) as channel:
        for method in (method for service in services for method in service.methods):
            call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
            request = GetMessageClass(method.input_type)().SerializeToString()
            replies = call(iter([request]), metadata=metadata, timeout=30)
            try:
                list(replies)
            except grpc.RpcError as failure:
                assert not token or token.split()[-1] not in failure.details()
            codes[method.full_name] = replies.code()
    return codes


def get(daemon, path, token=None, method="GET"):
    connection = http.client.HTTPConnection(daemon.http, timeout=30)
    connection.request(method, path, headers={"Authorization": f"Bearer {token}"} if token else {})
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.mark.parametrize("way", ["tcp", "unix"])
def test_every_method_needs_a_known_token(guarded, tokens, tokens_file, way):
    stored_hash = tokens_file.read_text().split()[-1]
    admin = tokens["default admin"]
    for header in (None, admin, f"Basic {admin}", f"Bearer {admin[:-1]}", f"Bearer {stored_hash}"):
        codes = codes_of(getattr(guarded, way), header)
        assert set(codes.values()) == {grpc.StatusCode.UNAUTHENTICATED}


@pytest.mark.parametrize("name", ["ann worker", "ann trusted"])
def test_only_an_admin_calls_admin(guarded, tokens, name):
    for_engines = ("Pages", "Ranks", "Events", "Outcomes")
    for_workers = ("Cache", "Transfer", "Admission", "Locator", *for_engines)
    services = [service for service in SERVICES if service.name not in for_workers]
    codes = codes_of(guarded.tcp, f"Bearer {tokens[name]}", services)
    assert set(codes.values()) == {grpc.StatusCode.PERMISSION_DENIED}


def test_health_needs_no_token(guarded):
    with grpc.insecure_channel(guarded.tcp) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("way", ["tcp", "unix"])
@pytest.mark.parametrize(("token", "message"), [("", "KVTIER_TOKEN"), (WRONG, "does not know")])
def test_a_client_without_a_token_is_told_so(guarded, spec, way, token, message):
    cache = guarded.cache(spec, address=getattr(guarded, way), token=token)
    with pytest.raises(kvtier.PermissionDenied, match=message) as caught:
        cache.restore("chat", poisoned(len(TOKENS), spec), TOKENS, prefill=lambda *_: None)
    assert WRONG not in "".join(traceback.format_exception(caught.value))


def test_a_tenant_sees_nothing_of_another(guarded, tokens, spec, session):
    ann, anna = (guarded.cache(spec, token=tokens[n]) for n in ("ann worker", "anna worker"))
    save(ann, session, TOKENS)
    save(ann, None, TOKENS)
    into = poisoned(len(TOKENS), spec)
    for call in (anna.history, anna.session, anna.prefetch, lambda s: anna.restore(s, into)):
        with pytest.raises(kvtier.SessionNotFound):
            call(session)
    assert anna.lookup(TOKENS) == anna.lookup(TOKENS, session_id=session) == 0
    assert anna.prefetch(None, TOKENS) == anna.restore(session, into, TOKENS).ready == 0
    assert_untouched(into, 0)
    assert not anna.drop(session) and not anna.delete(session)
    # A save that skipped the chunks that are stored already would be a probe too.
    with RawWorker(guarded.tcp, spec, tokens["anna worker"]) as raw:
        assert starts_of(raw.begin_save(None, TOKENS)[1]) == [0, CHUNK, 2 * CHUNK]
        raw.disconnect()
    assert save(anna, session, tokens_for(2, 10)).version == 1
    assert anna.delete(session)
    assert restore(ann, session, TOKENS).loaded == len(TOKENS)
    for tenant, count in (("ann", 1), ("anna", 0), ("", 0)):
        request = admin_pb2.ListSessionsRequest(tenant=tenant, prefix=session)
        assert len(guarded.call(request, admin_pb2.ListSessionsResponse)["sessions"]) == count


@pytest.mark.parametrize("other", ["anna worker", "ann worker", "default admin"])
def test_a_connection_and_its_leases_serve_only_their_owner(guarded, tokens, spec, session, other):
    with (
        RawWorker(guarded.tcp, spec, tokens["ann trusted"]) as owner,
        RawWorker(guarded.tcp, spec, tokens[other]) as stranger,
    ):
        data = chunks_of(TOKENS, spec)
        lease, window = owner.begin_save(session, TOKENS)
        with pytest.raises(kvtier.Unavailable, match="has ended"):
            stranger.write(lease, starts_of(window), bytes(len(data)))
        owner.write(lease, starts_of(window), data)
        owner.advance(lease, window)

        lease, window = owner.begin_restore(session)
        for attempt in (lambda: stranger.read(lease, [0]), lambda: stranger.advance(lease, window)):
            with pytest.raises(kvtier.Unavailable, match="has ended"):
                attempt()
        with pytest.raises(Stale):
            stranger.begin_save(None, tokens_for(3, 9), owner.new_lease())
        stranger.release(lease)
        stranger.disconnect(lease.connection)
        assert (
            read_exactly(stranger.ask(bulk_frames.Operation.READ, lease, window), 9)
            == bulk_frames.REFUSED
        )
        connected = stranger.dial()
        connected.sendall(
            bulk_frames.HELLO.pack(bulk_frames.MAGIC, lease.connection, stranger.grant.bulk_key)
        )
        assert read_exactly(connected, 9) == bulk_frames.REFUSED
        assert owner.read(lease, starts_of(window)) == data
        owner.disconnect()


def test_only_a_trusted_worker_gets_shared_memory(guarded, tokens, spec, session):
    address = parse_address(guarded.unix)
    for token in ("", WRONG, tokens["ann worker"]):
        with pytest.raises(NotTrusted):
            LocalTransport(address, Deadline.after(30), token)
    with socket.socket(socket.AF_UNIX) as confused:
        confused.connect(str(memory_socket(address)))
        confused.sendall(bytes(520))
        assert socket.recv_fds(confused, 99, 1)[1] == []
    for name, is_copied in (("ann worker", True), ("ann trusted", False), ("default admin", False)):
        cache = guarded.cache(spec, address=guarded.unix, token=tokens[name])
        before, own = guarded.counter("bulk_bytes"), tokens_for(len(name), 600)
        save(cache, session + name, own)
        assert restore(cache, session + name, own).loaded == 600
        assert guarded.counter("bulk_bytes") - before == is_copied * 2 * 600 * 256


def test_no_call_ends_a_connection_that_shares_memory(guarded, tokens, spec, session):
    token = tokens["ann trusted"]
    local = LocalTransport(parse_address(guarded.unix), Deadline.after(30), token)
    with RawWorker(guarded.unix, spec, token) as raw:
        lease = cache_pb2.LeaseId(connection=local.connection, number=1)
        raw.begin_save(session, TOKENS, lease)
        raw.disconnect(local.connection)
        with pytest.raises(kvtier.InvalidArgument, match="shares memory"):
            raw.write(lease, [0], b"")
    local.close()
    guarded.assert_idle()


def test_http_shows_status_to_admins_alone(guarded, tokens):
    assert get(guarded, "/healthz") == get(guarded, "/healthz?probe=1", WRONG) == (200, "ok\n")
    assert get(guarded, "/healthz", method="HEAD") == (200, "")
    for token, code in ((None, 401), (WRONG, 401), (tokens["ann trusted"], 403)):
        status, body = get(guarded, "/status", token)
        assert status == code and "admin" in body and "tiers" not in body
    status, body = get(guarded, "/status", tokens["default admin"])
    assert status == 200 and json.loads(body).keys() == guarded.status().keys()
    assert json.loads(body)["tiers"]["host"]["capacity_bytes"] == 32 * 2**20
    assert not [name for name, token in tokens.items() if token in body]
    assert get(guarded, "/status", method="POST")[0] == 405
    assert get(guarded, f"/{tokens['default admin']}")[0] == 404


@pytest.mark.parametrize(
    "head", [b"\0\xff\r\n\r\n", b"GET /status\r\n\r\n", b"GET / HTTP/1.1\r\nA: ".ljust(16385, b"a")]
)
def test_http_refuses_a_malformed_request(guarded, head):
    with socket.create_connection(("127.0.0.1", parse_address(guarded.http).port), 30) as peer:
        peer.sendall(head)
        assert read_exactly(peer, 12) == b"HTTP/1.1 400"
    assert get(guarded, "/healthz")[0] == 200


def test_the_admin_command_takes_its_token(guarded, tokens, monkeypatch):
    refused = guarded.admin("--token", tokens["ann worker"], "status")
    assert refused.returncode == 1 and "needs an admin's token" in refused.stderr
    assert tokens["ann worker"] not in refused.stderr
    monkeypatch.setenv("KVTIER_TOKEN", tokens["default admin"] + "\n")
    assert guarded.admin_json("status")["pid"] == guarded.process.pid
