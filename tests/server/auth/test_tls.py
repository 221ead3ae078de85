import contextlib
import http.client
import socket
import ssl
import subprocess

import pytest

import kvtier
from kvtier.core.errors import StartupError
from kvtier.server.config.security import SecuritySettings, load_security
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.transports import bulk_frames
from kvtier.wire.v1 import transfer_pb2
from tests.support.daemon import BIN
from tests.support.kv import restore, save, tokens_for
from tests.support.tls import Authority, context_for

TOKENS = tokens_for(1, 9000)


@pytest.fixture(scope="module")
def outsider(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("outsider"), "outsider")


@pytest.mark.parametrize(("transport", "counter"), [("auto", "bulk"), ("streams", "stream")])
def test_variables_are_enough_for_mutual_tls(
    mutual, spec, session, monkeypatch, transport, counter
):
    for key, value in (mutual.options | {"address": mutual.tcp, "transport": transport}).items():
        monkeypatch.setenv(f"KVTIER_{key.upper()}", str(value))
    before = mutual.counter(f"{counter}_bytes")
    with kvtier.Client() as client:
        cache = client.cache(spec, timeout=20)
        save(cache, session, TOKENS)
        assert restore(cache, session, TOKENS).loaded == len(TOKENS)
    assert mutual.counter(f"{counter}_bytes") - before == 2 * 256 * len(TOKENS)


def test_the_admin_command_takes_tls_files(mutual):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in mutual.options.items()]
    command = [BIN / "kvtier-admin", "--address", mutual.tcp, *flags, "status"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "host" in done.stdout, done.stderr


def test_a_failed_handshake_says_what_to_check(mutual, outsider, spec):
    cert, key = outsider.issue("intruder")
    anonymous = {"tls_client_cert": "", "tls_client_key": ""}
    for options, message in (
        (anonymous | {"tls_ca": ""}, "If it uses TLS, give tls_ca"),
        (anonymous, "need tls_client_cert"),
        ({"tls_client_cert": cert, "tls_client_key": key}, "tls_client_ca sign this"),
        ({"tls_ca": outsider.cert}, "was refused; check tls_ca"),
        ({"address": mutual.tcp.replace("127.0.0.1", "localhost")}, "names this host"),
    ):
        with pytest.raises(kvtier.Unavailable, match=message):
            mutual.cache(spec, **options).lookup(TOKENS)
    with pytest.raises(kvtier.PermissionDenied):
        mutual.cache(spec, token="").lookup(TOKENS)


def test_the_bulk_socket_needs_tls_and_a_certificate(mutual, authority, outsider):
    def greeting(context):
        with socket.create_connection(("127.0.0.1", grant.bulk_port), 30) as peer:
            with contextlib.suppress(ssl.SSLError, ConnectionError):
                if context is None:
                    peer.sendall(
                        bulk_frames.HELLO.pack(bulk_frames.MAGIC, grant.connection, grant.bulk_key)
                    )
                    return peer.recv(8)
                with context.wrap_socket(peer, server_hostname="127.0.0.1") as secured:
                    return secured.recv(8)
            return b""

    credentials = find_credentials(**mutual.options)
    with contextlib.closing(Channel(parse_address(mutual.tcp), credentials)) as channel:
        request = transfer_pb2.ConnectRequest()
        grant = channel.call(request, transfer_pb2.ConnectResponse, Deadline.after(30))
    assert greeting(context_for(authority, authority.issue("friend"))) == bulk_frames.MAGIC
    for context in (None, context_for(authority), context_for(authority, outsider.issue("x"))):
        assert greeting(context) != bulk_frames.MAGIC
    assert grant.bulk_key.hex() not in mutual.log and repr(grant.bulk_key) not in mutual.log


def test_https_needs_a_certificate_for_all_but_health(mutual, authority):
    def status_of(path, identity=None, token=mutual.options["token"]):
        context = context_for(authority, identity)
        connection = http.client.HTTPSConnection(mutual.http, timeout=30, context=context)
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
        with connection.getresponse() as response:
            return response.status

    friend = authority.issue("friend")
    assert (status_of("/healthz"), status_of("/status")) == (200, 403)
    assert (status_of("/status", friend), status_of("/status", friend, "")) == (200, 401)
    with contextlib.closing(http.client.HTTPConnection(mutual.http, timeout=30)) as plain:
        plain.request("GET", "/healthz")
        with pytest.raises((http.client.HTTPException, ConnectionError)):
            plain.getresponse()


def test_bad_files_are_named_at_both_ends(authority, tmp_path):
    cert, key = authority.issue("good")
    (empty := tmp_path / "empty").touch()
    (binary := tmp_path / "der").write_bytes(ssl.PEM_cert_to_DER_cert(cert.read_text()))
    (cut := tmp_path / "cut").write_text(key.read_text()[:120])
    for files, message in (
        ((tmp_path / "absent", key), r"can't read \w+cert \(.*absent\): No such file"),
        ((cert, tmp_path), r"can't read \w+key .*Is a directory"),
        ((empty, key), r"cert \(.*empty\) holds no readable certificate"),
        ((binary, key), "expected PEM"),
        ((key, cert), "holds no readable certificate"),
        ((cert, cert), "holds no readable private key"),
        ((cert, cut), "holds no readable private key"),
        ((cert, authority.issue("other").key), "is not the key of the first certificate"),
        (authority.issue("locked", password=b"word"), "is encrypted"),
        (authority.issue("old", days=(-9, -1)), "has expired"),
        (authority.issue("early", days=(1, 9)), "not yet valid"),
        ((cert, key.read_text()), "not its contents"),
        ((cert, key.read_text().replace("\n", " ")), "not its contents"),
    ):
        settings = SecuritySettings(tls_cert=str(files[0]), tls_key=str(files[1]))
        with pytest.raises(StartupError, match=message) as at_daemon:
            load_security(settings, [])
        with pytest.raises(kvtier.InvalidArgument, match=message) as at_client:
            kvtier.Client(tls_ca=authority.cert, tls_client_cert=files[0], tls_client_key=files[1])
        assert key.read_text().split("\n")[1] not in f"{at_daemon.value}{at_client.value}{settings}"


def test_half_a_configuration_is_refused(authority):
    cert, key = map(str, authority.issue("good"))
    for keys in ({"tls_cert": cert}, {"tls_key": key}, {"tls_client_ca": cert}):
        with pytest.raises(StartupError, match="both tls_cert and tls_key"):
            load_security(SecuritySettings(**keys), [])
    with pytest.raises(StartupError, match=r"tls_client_ca .* no readable certificate"):
        load_security(SecuritySettings(tls_cert=cert, tls_key=key, tls_client_ca=key), [])
    with pytest.raises(kvtier.InvalidArgument, match="give both"):
        kvtier.Client(tls_ca=cert, tls_client_cert=cert)
    with pytest.raises(kvtier.InvalidArgument, match="needs tls_ca"):
        kvtier.Client(tls_client_cert=cert, tls_client_key=key)


def test_no_repr_shows_a_secret(mutual, tokens_file):
    credentials = find_credentials(**mutual.options)
    key = mutual.options["tls_client_key"].read_text().split("\n")[1]
    security = load_security(SecuritySettings(tokens_file=str(tokens_file)), [])
    shown = f"{credentials!r} {credentials.tls} {mutual.client()!r} {vars(security.tokens)}"
    assert "worker.key" in shown
    assert mutual.options["token"] not in shown and key not in shown
