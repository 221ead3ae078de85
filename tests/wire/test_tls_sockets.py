"""The socket layer's TLS, against Python's ssl module as the other end."""

import contextlib
import os
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvtier._sockets import TlsError, TlsSession
from kvtier.wire.deadline import Deadline
from kvtier.wire.security.tls import read_pem, socket_context
from kvtier.wire.sockets.blocking import BlockingSocket
from tests.support.tls import Authority, context_for, read_identity

DATA = os.urandom(2**20)
VERSIONS = (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3)


def later():
    return Deadline.after(30)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def pair():
    """Our end, the plain socket of the other, and a thread for that."""
    ours, theirs = socket.socketpair()
    theirs.settimeout(30)
    with ThreadPoolExecutor(1) as thread, ours, theirs:
        (connected := BlockingSocket(ours)).configure()
        yield connected, theirs, thread


@pytest.fixture
def connect(pair, authority):
    """Shakes hands with a server that shows these files, and returns that server's end."""
    ours, theirs, thread = pair

    def shake(shown, host="localhost", version=VERSIONS[1], trusted=authority.cert, **options):
        server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.maximum_version = version
        server.load_cert_chain(*shown)
        accepted = thread.submit(server.wrap_socket, theirs, server_side=True)
        context = socket_context(is_server=False, authorities=read_pem("ca", trusted), **options)
        ours.start_tls(context, host, later())
        return cleanup.enter_context(accepted.result())

    with contextlib.ExitStack() as cleanup:
        yield shake


@pytest.mark.parametrize("version", VERSIONS)
def test_bytes_pass_both_ways_across_changes_of_key(pair, connect, authority, version):
    ours, _, thread = pair
    theirs = connect(authority.issue("daemon"), version=version, rekey_bytes=50_000)
    with theirs.makefile("rb") as stream:
        echoed = thread.submit(lambda: theirs.sendall(stream.read(len(DATA))))
        ours.send(DATA, later())
        assert ours.receive(len(DATA), later()) == DATA
        echoed.result()
    thread.submit(theirs.unwrap)
    with pytest.raises(ConnectionResetError):
        ours.receive(1, later())
    ours.shut_down()


def test_a_key_is_changed_and_no_byte_is_in_the_clear(pair, connect, authority):
    theirs = connect(authority.issue("daemon"), rekey_bytes=100)
    records = []
    for _ in range(3):
        pair[0].send(b"x" * 50, later())
        records.append(socket.socket.recv(theirs, 999))
    assert len(records[0]) == len(records[1]) < len(records[2])
    assert not any(b"xxxxxx" in record for record in records)


@pytest.mark.parametrize(
    ("issued", "host", "problem"),
    [
        ({}, "other.example", "hostname mismatch"),
        ({}, "127.0.0.2", "IP address mismatch"),
        ({"hosts": ["a*.b.example"]}, "ab.b.example", "hostname mismatch"),
        ({}, "", "host name"),
        ({"days": (-9, -1)}, "localhost", "expired"),
    ],
)
def test_a_certificate_must_be_for_this_host_and_day(connect, authority, issued, host, problem):
    with pytest.raises(TlsError, match=problem):
        connect(authority.issue("daemon", **issued), host)


def test_a_certificate_must_be_of_a_trusted_authority(connect, tmp_path):
    with pytest.raises(TlsError, match="certificate verify failed"):
        connect(Authority(tmp_path, "outsider").issue("daemon"))


def test_authorities_may_be_joined_from_files_saved_on_windows(pair, connect, authority, tmp_path):
    files = (Authority(tmp_path, "other").cert, authority.cert)
    joined = b"".join(b"\xef\xbb\xbf" + one.read_bytes().replace(b"\n", b"\r\n") for one in files)
    (tmp_path / "joined").write_bytes(joined)
    connect(authority.issue("daemon"), trusted=tmp_path / "joined").sendall(b"!")
    assert pair[0].receive(1, later()) == b"!"


def test_a_damaged_record_is_an_error(pair, connect, authority):
    theirs = connect(authority.issue("daemon"))
    socket.socket.sendall(theirs, b"\x17\x03\x03\x00\x40" + bytes(64))
    with pytest.raises(TlsError, match="bad record mac"):
        pair[0].receive(1, later())


def test_a_handshake_ends_at_its_deadline_or_when_it_is_cancelled(pair):
    ours, context = pair[0], socket_context(is_server=False)
    with pytest.raises(TimeoutError):
        ours.start_tls(context, "", Deadline.after(0.02))
    threading.Timer(0.02, ours.shut_down).start()
    with pytest.raises(ConnectionError):
        ours.start_tls(context, "", later())


@pytest.mark.parametrize("version", VERSIONS)
def test_a_server_learns_the_names_of_its_client(pair, authority, version):
    ours, theirs, thread = pair
    client = context_for(authority, authority.issue("Zoë", ("a.example", "10.0.0.1", "x://y/z")))
    client.maximum_version = version
    identity, trusted = read_identity(authority.issue("daemon")), read_pem("ca", authority.cert)
    ours.tls = TlsSession(socket_context(is_server=True, identity=identity, authorities=trusted))
    connected = thread.submit(client.wrap_socket, theirs, server_hostname="localhost")
    while events := ours.tls.handshake(ours.raw.fileno()):
        assert ours.poll(events, 30)
    with connected.result():
        assert ours.certificate_names == {"Zoë", "a.example", "x://y/z"}


@pytest.mark.skipif(not Path("/usr/include/openssl").exists(), reason="needs OpenSSL's headers")
def test_our_declarations_of_openssl_are_those_of_its_headers():
    source = """
        #include <openssl/err.h>
        #include <openssl/ssl.h>
        #include <openssl/x509v3.h>
        #include <type_traits>
        #include "openssl.h"
        #define CONSTANT(ours, theirs, value) static_assert((theirs) == (value));
        #define FUNCTION(name, type) static_assert(std::is_same_v<decltype(name), type>);
        KVTIER_OPENSSL_CONSTANTS(CONSTANT)
        KVTIER_OPENSSL_FUNCTIONS(FUNCTION)
    """
    folder = Path(__file__).parents[2] / "native" / "sockets"
    command = ["c++", "-std=c++17", "-fsyntax-only", "-iquote", folder, "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
