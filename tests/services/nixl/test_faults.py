"""Workers that stop, die or give up in mid-transfer, and set-ups in which NIXL must not be used."""

import contextlib
import ctypes.util
import dataclasses
import os
import signal
import subprocess
import sys
from functools import partial
from unittest import mock

import psutil
import pytest

import kvtier
from kvtier.wire.nixl import frames, staging
from kvtier.wire.nixl.agent import Agent
from kvtier.wire.sockets.blocking import BlockingSocket
from kvtier.wire.transports import bulk, bulk_frames, connector
from kvtier.wire.transports.bulk_frames import Operation
from tests.services.nixl import ucx
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, assert_exact, kv_for, poisoned, restore, save, tokens_for
from tests.support.raw import RawWorker
from tests.support.tls import Authority, NetworkDaemon
from tests.support.workers import run, spawned

pytestmark = pytest.mark.usefixtures("over_tcp")

TOKENS = tokens_for(1, 40 * CHUNK)
SIZE_BYTES = 256 * len(TOKENS)


@contextlib.contextmanager
def running(options=None, **settings):
    daemon = NetworkDaemon(options, **{"nixl": True, "disk_size": 0} | settings)
    try:
        yield daemon.start()
    finally:
        daemon.close()


@pytest.fixture(scope="module")
def _shared():
    with ucx.using(ucx.TCP), running(host_memory="32MiB", lease_timeout="2s") as daemon:
        yield daemon


@pytest.fixture
def daemon(_shared):
    yield _shared
    _shared.close_clients()
    _shared.assert_sound()


def round_trip(cache, daemon, session):
    """The bytes that went with NIXL, and over sockets."""

    def moved():
        return [daemon.counter(name) for name in ("nixl_bytes", "bulk_bytes")]

    before, tokens = moved(), tokens_for(hash(session) % 1000, len(TOKENS))
    assert save(cache, session, tokens).stored == restore(cache, session, tokens).loaded
    wait_until(lambda: sum(moved()) - sum(before) == 2 * SIZE_BYTES)
    cache.delete(session)
    return tuple(now - then for now, then in zip(moved(), before, strict=True))


BY_NIXL, BY_SOCKETS = (2 * SIZE_BYTES, 0), (0, 2 * SIZE_BYTES)


@contextlib.contextmanager
def around_pieces(before=lambda: None, after=lambda: None):
    """Around the sending of each request for a piece."""
    send = BlockingSocket.send

    def hooked(socket, data, deadline):
        if len(data) != frames.PIECE.size:
            return send(socket, data, deadline)
        before()
        send(socket, data, deadline)
        return after()

    with mock.patch.object(BlockingSocket, "send", hooked):
        yield


def stop_in_a_transfer(address, daemon_pid, session, is_save):
    """Its agent stops with it, so the daemon's transfer has begun and can't end."""
    cache = kvtier.Client(address, transport="nixl").cache(SPEC, timeout=20)
    save(cache, session + " first", TOKENS)
    stop_daemon, stop = (partial(os.kill, pid, signal.SIGSTOP) for pid in (daemon_pid, os.getpid()))
    with around_pieces(stop_daemon, stop), contextlib.suppress(kvtier.Unavailable):
        if is_save:
            save(cache, session, tokens_for(2, len(TOKENS)))
        else:
            restore(cache, session + " first", TOKENS)


@pytest.mark.parametrize("end", [signal.SIGCONT, signal.SIGKILL], ids=["wakes", "dies"])
@pytest.mark.parametrize("is_save", [True, False], ids=["save", "restore"])
def test_a_stopped_worker_s_transfer_damages_nothing(daemon, spec, session, is_save, end):
    cache, expired = daemon.cache(spec, transport="nixl"), daemon.counter("expired_leases")
    with spawned(stop_in_a_transfer, daemon.tcp, daemon.process.pid, session, is_save) as worker:
        wait_until(lambda: psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED, 60)
        daemon.resume()
        wait_until(lambda: daemon.counter("expired_leases") > expired)
        status = daemon.status()
        assert (status["leases"], status["leased_bytes"]) == (0, SIZE_BYTES)
        # These go round the whole host tier, and would take the pages if they were free.
        prompts = [tokens_for(10 + at, len(TOKENS)) for at in range(16)]
        for at, tokens in enumerate(prompts):
            assert save(cache, f"{session}{at}", tokens).stored == len(tokens)
        held = [at for at, tokens in enumerate(prompts) if cache.lookup(tokens)]
        assert 8 < len(held) < 16
        worker.send_signal(end)
        daemon.assert_idle()
        worker.wait(60)
    for at in held:
        assert restore(cache, f"{session}{at}", prompts[at]).loaded
    for at in range(16):
        cache.delete(f"{session}{at}")
    assert daemon.cache(SPEC).lookup(tokens_for(2, len(TOKENS))) == 0
    daemon.cache(SPEC).delete(session + " first")


def test_a_daemon_s_late_write_reaches_neither_tensors_nor_the_next_copy(daemon, spec, session):
    cache, other = daemon.cache(spec, transport="nixl"), tokens_for(2, len(TOKENS))
    save(cache, session, TOKENS)
    save(cache, session + " other", other)
    into, set_aside = poisoned(len(TOKENS), spec), len(staging._set_aside)
    try:
        with around_pieces(before=daemon.pause):
            assert cache.restore(session, into=into, timeout=0.5).loaded == 0
    finally:
        daemon.resume()
    assert restore(cache, session + " other", other).loaded == len(other)
    wait_until(lambda: len(staging._set_aside) > set_aside)
    daemon.assert_idle()
    assert_exact(into, poisoned(len(TOKENS), spec), 0, len(TOKENS))
    wait_until(lambda: round_trip(cache, daemon, session + " again") == BY_NIXL)


def misplace_pieces():
    """As with any fault in NIXL, the daemon then can't move them."""
    return mock.patch.object(frames, "PIECE", mock.Mock(size=16, pack=lambda _, size: _piece(size)))


def _piece(size, pack=frames.PIECE.pack):
    return pack(4096, size)


def test_a_restore_that_fails_in_nixl_goes_on_over_the_socket(daemon, spec, session, caplog):
    cache, failures = daemon.cache(spec, transport="nixl"), daemon.counter("nixl_failures")
    save(cache, session, TOKENS)
    with misplace_pieces():
        assert restore(cache, session, TOKENS).loaded == len(TOKENS)
    assert daemon.counter("nixl_failures") > failures
    assert "KV moves over sockets" in caplog.text
    assert round_trip(cache, daemon, session + " later") == BY_SOCKETS


def test_a_save_that_fails_in_nixl_stores_no_kv(daemon, spec, session):
    cache = daemon.cache(spec, transport="nixl")
    with misplace_pieces(), contextlib.suppress(kvtier.Unavailable):
        assert save(cache, session, TOKENS).stored == 0
    assert cache.lookup(TOKENS) == 0
    assert save(cache, session, TOKENS).stored == len(TOKENS)
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)


@pytest.mark.parametrize("variables", [ucx.SHARED_MEMORY, {"UCX_TLS": "self"}], ids=["sm", "none"])
def test_sockets_serve_where_nixl_does_not_get_through(daemon, spec, session, caplog, variables):
    with ucx.using(variables):
        assert round_trip(daemon.cache(spec, transport="nixl"), daemon, session) == BY_SOCKETS
    assert caplog.text.count("KV moves over sockets") == 1


def test_sockets_serve_after_a_probe_that_outlasts_its_call(daemon, spec, session):
    save(daemon.cache(spec, transport="sockets"), session, TOKENS)
    cache = daemon.cache(spec, transport="nixl")
    assert cache.lookup(TOKENS) == len(TOKENS)

    def never_answered(socket, deadline, _):
        return socket.receive(1, deadline)

    with mock.patch.object(bulk, "_attach", never_answered):
        wait_until(lambda: not restore(cache, session, TOKENS, timeout=1).loaded)
        assert round_trip(cache, daemon, session + " later") == BY_SOCKETS
    cache.delete(session)


def test_pieces_in_turn_and_across_segments_of_the_arena(spec, session):
    """A chunk is more than a piece, and the arena more than a segment."""
    spec = dataclasses.replace(spec, layers=5, kv_heads=8, head_dim=512)
    tokens = tokens_for(1, 14 * CHUNK)
    with running(host_memory="320MiB") as daemon:
        cache, kv = daemon.cache(spec, transport="nixl", timeout=100), kv_for(tokens, spec)
        assert cache.save(session, tokens, kv).stored == len(tokens)
        into = poisoned(len(tokens), spec)
        assert cache.restore(session, into=into).loaded == len(tokens)
        assert_exact(into, kv, 0, len(tokens))
        assert daemon.counter("nixl_bytes") == 2 * 14 * 20 * 2**20


def fork_and_exit(address):
    cache = kvtier.Client(address, transport="nixl").cache(SPEC, timeout=20)

    def turn(name, seed):
        save(cache, name, tokens_for(seed, len(TOKENS)))
        assert restore(cache, name, tokens_for(seed, len(TOKENS))).loaded == len(TOKENS)

    turn("before the fork", 31)
    if not (child := os.fork()):
        return turn("child", 32)
    assert os.waitpid(child, 0)[1] == 0
    last = tokens_for(33, len(TOKENS))
    cache.submit_save("at the exit", last, kv_for(last))
    return None


def test_a_fork_and_an_exit_with_a_save_pending(daemon):
    before = daemon.counter("nixl_bytes")
    run(fork_and_exit, daemon.tcp)
    # The child's two go over sockets.
    assert daemon.counter("nixl_bytes") - before == 3 * SIZE_BYTES
    last = tokens_for(33, len(TOKENS))
    assert restore(daemon.cache(SPEC), "at the exit", last).loaded == len(last)


def test_only_trusted_workers_get_nixl_and_tls_needs_consent(tmp_path, spec, session, caplog):
    authority, tokens = Authority(tmp_path), tmp_path / "tokens"
    cert, key = authority.issue("daemon")
    names = {role: f"{role}-0123456789abcdef" for role in ("admin", "trusted", "worker")}
    tokens.write_text("".join(f"default {role} {token}\n" for role, token in names.items()))
    tokens.chmod(0o600)
    settings = {"tls_cert": cert, "tls_key": key, "tokens_file": tokens}
    options = {"token": names["admin"], "tls_ca": str(authority.cert)}
    with pytest.raises(AssertionError, match="unencrypted"), running(options, **settings):
        pass
    with running(options, allow_plaintext_nixl=True, **settings) as daemon:
        for role, transport, way in (
            ("trusted", "nixl", BY_NIXL),
            ("trusted", "auto", BY_SOCKETS),
            ("worker", "nixl", BY_SOCKETS),
        ):
            cache = daemon.cache(spec, token=names[role], transport=transport)
            assert round_trip(cache, daemon, session + role + transport) == way
        assert "trusted role" in caplog.text

        # A worker that attaches without the offer loses its socket.
        def ignore_the_offer(self, is_offered, deadline, open_nixl=connector.Connector._open_nixl):
            return open_nixl(self, True, deadline)

        before = daemon.counter("nixl_bytes")
        with mock.patch.object(connector.Connector, "_open_nixl", ignore_the_offer):
            cache = daemon.cache(spec, token=names["worker"], transport="nixl")
            with contextlib.suppress(kvtier.Unavailable):
                assert save(cache, session, TOKENS).stored == 0
        assert daemon.counter("nixl_bytes") == before

        # UCX would have taken this signal, and a stop waits for no agent.
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded" in daemon.log)
        assert not any(
            "torch" in one.path for one in psutil.Process(daemon.process.pid).memory_maps()
        )
        assert daemon.stop() == 0


def test_without_rdma_the_daemon_opens_no_port_of_ucx_s(spec, session, monkeypatch):
    monkeypatch.delenv("UCX_TLS")
    with running() as daemon:
        wait_until(lambda: "finds no RDMA device" in daemon.log)
        sockets = psutil.Process(daemon.process.pid).net_connections("tcp")
        # gRPC, HTTP and the bulk socket.
        assert len([one for one in sockets if one.status == psutil.CONN_LISTEN]) == 3
        monkeypatch.setenv("UCX_TLS", "tcp")
        assert round_trip(daemon.cache(spec, transport="nixl"), daemon, session) == BY_SOCKETS


def test_bad_frames_close_their_socket_and_nothing_else(daemon, spec, session):
    attach, agent = Operation.ATTACH, Agent()
    for frame in (
        bulk_frames.encode_request(Operation.NIXL_READ, 1, [0], 1),
        bulk_frames.encode_request(attach, size_bytes=2**40),
        bulk_frames.encode_request(attach, size_bytes=4) + bytes(4),
    ):
        with RawWorker(daemon.tcp, spec) as worker, worker.bulk() as socket:
            socket.sendall(frame)
            with contextlib.suppress(ConnectionResetError):
                assert socket.recv(1) == b""
    for metadata in (b"nonsense", agent.metadata()[:-9], agent.metadata()):
        with RawWorker(daemon.tcp, spec) as worker, worker.bulk() as socket:
            message = frames.ATTACH.pack(4096) + metadata
            socket.sendall(bulk_frames.encode_request(attach, size_bytes=len(message)) + message)
            assert socket.recv(1) == frames.DECLINED
    assert round_trip(daemon.cache(spec, transport="nixl"), daemon, session) == BY_NIXL


def test_without_the_package_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(connector, "find_build", lambda: None)
    with pytest.raises(kvtier.InvalidArgument, match=r"kvtier\[nixl\]"):
        kvtier.Client("127.0.0.1:1", transport="nixl")


@pytest.mark.skipif(not ctypes.util.find_library("efa"), reason="it needs rdma-core's drivers")
def test_a_process_exits_cleanly_beside_the_machine_s_own_rdma_libraries():
    program = "from kvtier.wire.nixl.agent import Agent; Agent()"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
