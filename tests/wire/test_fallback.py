"""A bulk socket that is out of reach, or breaks, behind a relay of the test's own."""

import contextlib
import logging
import select
import socket
import threading

import pytest

import kvtier
from tests.support.daemon import wait_until
from tests.support.kv import (
    CHUNK,
    assert_exact,
    kv_for,
    poisoned,
    prefill_from,
    restore,
    save,
    tokens_for,
)
from tests.support.raw import RawWorker
from tests.support.tls import NetworkDaemon

# Also loopback, but the daemon is not on it: only the ports that are relayed lead there.
PROXY = "127.0.0.2"
TOKENS = tokens_for(1, 64 * CHUNK)
SIZE_BYTES = 64 * 65536


class Relay:
    """Passes a port on. A socket is cut once `budget_bytes` have gone through it."""

    def __init__(self, port):
        self.budget_bytes = float("inf")
        self._port = port
        self._listener = socket.create_server((PROXY, port))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                accepted = self._listener.accept()[0]
                threading.Thread(target=self._pass, args=(accepted,), daemon=True).start()

    def _pass(self, near):
        passed_bytes = 0
        with near, socket.socket() as far, contextlib.suppress(OSError):
            far.connect(("127.0.0.1", self._port))
            while passed_bytes < self.budget_bytes:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                (far if source is near else near).sendall(data)
                passed_bytes += len(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


@pytest.fixture
def proxied(daemons, spec):
    """The daemon, its address behind the proxy, and its bulk port."""
    daemon = daemons[False]
    port = int(daemon.tcp.rpartition(":")[2])
    with RawWorker(daemon.tcp, spec) as raw:
        raw.disconnect()
    with contextlib.closing(Relay(port)):
        yield daemon, f"{PROXY}:{port}", raw.grant.bulk_port
        daemon.assert_idle()
        daemon.close_clients()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("port_is", ["closed", "silent", "another service's"])
def test_streams_take_over_with_one_log_line(proxied, spec, session, caplog, port_is):
    daemon, address, bulk_port = proxied
    before = daemon.counter("stream_bytes")
    with contextlib.ExitStack() as cleanup:
        if port_is != "closed":
            listener = cleanup.enter_context(socket.create_server((PROXY, bulk_port)))
        cache = daemon.cache(spec, address=address)
        assert save(cache, session, TOKENS).stored == len(TOKENS)
        if port_is == "another service's":
            stranger = cleanup.enter_context(listener.accept()[0])
            stranger.sendall(b"220 ready")
            with contextlib.suppress(ConnectionResetError):
                assert stranger.recv(99) == b"", "the key must go to no one else"
    wait_until(lambda: warnings_in(caplog))
    cache._link.reconnect()
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)
    assert daemon.counter("stream_bytes") == before + 2 * SIZE_BYTES
    (line,) = warnings_in(caplog)
    assert f"{PROXY}:{bulk_port}" in line and "gRPC streams" in line


def test_a_socket_that_breaks_in_mid_copy_is_a_shorter_hit(proxied, spec, session):
    daemon, address, bulk_port = proxied
    with contextlib.closing(Relay(bulk_port)) as relay:
        cache = daemon.cache(spec, address=address)
        relay.budget_bytes = SIZE_BYTES // 2
        assert save(cache, session, TOKENS).stored == 0
        assert (cache.history(session), cache.lookup(TOKENS)) == (TOKENS, 0)
        save(daemon.cache(spec), session, TOKENS)
        kv, into = kv_for(TOKENS, spec), poisoned(len(TOKENS), spec)
        got = cache.restore(session, into, prefill=prefill_from(kv, into))
        assert got.ready == len(TOKENS) and got.recomputed > 0
        assert_exact(into, kv, 0, len(TOKENS))
        relay.budget_bytes = float("inf")
        assert restore(cache, session, TOKENS).loaded == len(TOKENS)


def test_a_daemon_without_a_bulk_port_streams_in_silence(spec, session, caplog):
    with contextlib.closing(NetworkDaemon(bulk_port="off", disk_size=0)) as daemon:
        save(daemon.start().cache(spec), session, TOKENS)
        assert daemon.counter("stream_bytes") == SIZE_BYTES
    assert warnings_in(caplog) == []


def test_the_variable_chooses_the_transport(daemons, spec, session, monkeypatch):
    daemon = daemons[False]
    before = daemon.counter("stream_bytes")
    monkeypatch.setenv("KVTIER_TRANSPORT", "streams")
    with kvtier.Client(daemon.unix) as client:
        save(client.cache(spec), session, TOKENS)
    assert daemon.counter("stream_bytes") == before + SIZE_BYTES
    with pytest.raises(kvtier.InvalidArgument, match="'nixl', 'sockets' or 'streams', not 'rdma'"):
        kvtier.Client(daemon.tcp, transport="rdma")
