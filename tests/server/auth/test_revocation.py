"""A token that is revoked or demoted loses all that it holds, and no other token does."""

import contextlib
import secrets
import threading
from pathlib import Path

import grpc
import pytest

import kvtier
from kvtier.memory import copy
from kvtier.wire.transports import bulk_frames
from kvtier.wire.v1 import capacity_pb2, transfer_pb2
from tests.support.daemon import wait_until
from tests.support.kv import (
    CHUNK,
    assert_exact,
    kv_for,
    poisoned,
    restore,
    save,
    tokens_for,
)
from tests.support.raw import RawWorker, read_exactly, size_of, starts_of
from tests.support.tls import NetworkDaemon

HOST_BYTES = 32 * 2**20
TOKENS = tokens_for(1, 3 * CHUNK)
each_change = pytest.mark.parametrize("change", [None, "ann worker", "bob trusted"])


class Guarded(NetworkDaemon):
    def __init__(self):
        super().__init__(disk_size=0, policy="lru", lease_timeout="1h", ticket_timeout="1h")
        self.lines = {}
        self.settings["tokens_file"] = self.folder / "tokens"
        self.options = {"token": secrets.token_hex(16)}
        self._write(self.options["token"], "default admin")

    def _write(self, token, who):
        self.lines[token] = who
        text = "".join(f"{who} {token}\n" for token, who in self.lines.items() if who)
        self.settings["tokens_file"].write_text(text)

    def change(self, token, who):
        self._write(token, who)
        self.call(capacity_pb2.ReloadRequest(), capacity_pb2.ReloadResponse)
        return token

    def issue(self, who):
        return self.change(secrets.token_hex(16), who)

    def model(self, name):
        status = self.call(capacity_pb2.GetCapacityRequest(), capacity_pb2.CapacityStatus)
        return next(one for one in status["models"] if one["model"] == name)


@pytest.fixture(scope="module")
def running():
    with contextlib.closing(Guarded()) as daemon:
        yield daemon.start()


@pytest.fixture
def daemon(running):
    yield running
    running.close_clients()
    running.assert_sound()


@pytest.fixture
def empty():
    """No earlier test's KV has a share of its host tier."""
    with contextlib.closing(Guarded()) as daemon:
        yield daemon.start()
        daemon.assert_sound()


def arenas():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "kvtier-arena" in line}


def arena_of(daemon):
    lines = Path(f"/proc/{daemon.process.pid}/maps").read_text().splitlines()
    return next(line.split()[4] for line in lines if "kvtier-arena" in line)


@each_change
def test_a_remote_worker_loses_its_leases_sockets_and_streams(daemon, spec, session, change):
    token, twin = daemon.issue("ann trusted"), daemon.issue("ann trusted")
    long = tokens_for(2, 64 * CHUNK)
    save(daemon.cache(spec, token=twin), session, long)
    with RawWorker(daemon.tcp, spec, token) as raw, RawWorker(daemon.tcp, spec, twin) as other:
        kept = other.begin_restore(session)
        idle, writing = (
            raw.bulk(),
            raw.ask(bulk_frames.Operation.WRITE, *raw.begin_save(None, TOKENS)),
        )
        lease, window = raw.begin_restore(session)
        channel = raw.enter_context(
            grpc.insecure_channel(daemon.tcp, [("grpc.http2.bdp_probe", 0)])
        )
        request = transfer_pb2.ReadRequest(lease=lease, starts=starts_of(window))
        reading = channel.unary_stream("/kvtier.v1.Transfer/Read")(
            request.SerializeToString(), timeout=60, metadata=raw.channel.credentials.metadata
        )
        received = [next(reading)]
        assert daemon.status()["leases"] == 3

        daemon.change(token, change)
        assert daemon.status()["leases"] == 1
        assert read_exactly(idle, 1) == read_exactly(writing, 1) == b""
        with pytest.raises(grpc.RpcError, match="rights have changed"):
            received.extend(reading)
        assert sum(map(len, received)) < size_of(window)
        with pytest.raises(kvtier.Unavailable if change else kvtier.PermissionDenied):
            raw.read(lease, [0])
        assert len(other.read(kept[0], [0])) == 256 * CHUNK
        other.disconnect()


def test_a_call_that_was_begun_before_is_refused(daemon):
    token, go = daemon.issue("ann worker"), threading.Event()

    def late():
        go.wait(60)
        yield b""

    with grpc.insecure_channel(daemon.tcp) as channel:
        path, metadata = "/kvtier.v1.Transfer/Connect", [("authorization", f"Bearer {token}")]
        begun = channel.stream_unary(path).future(late(), timeout=60, metadata=metadata)
        # Calls on one channel arrive in order.
        channel.unary_unary(path)(b"", timeout=60, metadata=metadata)
        daemon.change(token, None)
        go.set()
        assert begun.code() is grpc.StatusCode.UNAUTHENTICATED


@each_change
def test_its_tickets_and_its_capacity_go(daemon, spec, change):
    token = daemon.issue("ann trusted")
    stays = daemon.cache(spec, token=daemon.issue("ann trusted"))
    stays.report(slots=2)
    with stays.admit("a", 1), RawWorker(daemon.tcp, spec, token) as raw:
        offer = capacity_pb2.OfferCapacityRequest(holder=1, model=spec.name, slots=5)
        raw.call(offer, capacity_pb2.OfferCapacityResponse)
        wish = capacity_pb2.AdmitRequest(holder=1, number=1, session="b", model=spec.name, tokens=1)
        raw.call(wish, capacity_pb2.Ticket)
        assert ((model := daemon.model(spec.name))["capacity_slots"], model["held_slots"]) == (7, 2)
        daemon.change(token, change)
        assert ((model := daemon.model(spec.name))["capacity_slots"], model["held_slots"]) == (2, 1)


@pytest.mark.parametrize("change", [None, "ann worker"])
def test_an_idle_local_worker_unmaps_the_arena(daemon, spec, session, change):
    token = daemon.issue("ann trusted")
    cache = daemon.cache(spec, address=daemon.unix, token=token)
    save(cache, session, TOKENS)
    assert arena_of(daemon) in arenas()
    daemon.change(token, change)
    wait_until(lambda: arena_of(daemon) not in arenas())
    assert "if it may be hostile, end it or restart the daemon" in daemon.log
    if change is None:
        with pytest.raises(kvtier.PermissionDenied):
            restore(cache, session, TOKENS)
    else:
        before = daemon.counter("bulk_bytes")
        assert restore(cache, session, TOKENS).loaded == len(TOKENS)
        assert daemon.counter("bulk_bytes") - before == 256 * len(TOKENS)


@pytest.mark.parametrize("direction", ["gather", "scatter"])
def test_a_copy_that_outlasts_its_token_meets_nobody_elses_pages(
    empty, spec, session, monkeypatch, direction
):
    daemon, token = empty, empty.issue("ann trusted")
    ann = daemon.cache(spec, address=daemon.unix, token=token)
    real, bobs, bobs_token = getattr(copy, direction), [], daemon.issue("bob worker")

    def late(*arguments, **options):
        monkeypatch.undo()
        assert daemon.status()["leases"] == 1
        daemon.change(token, None)
        assert daemon.status()["leases"] == 0
        # Its stored chunks go too, so that only the copy can be keeping their pages.
        daemon.invalidate(spec.name)
        bob = daemon.cache(spec, token=bobs_token)
        # More than the host tier holds, so that every page that may be reused is.
        bobs.extend(tokens_for(seed, 32 * CHUNK) for seed in range(10, 30))
        for tokens in bobs:
            save(bob, None, tokens)
        return real(*arguments, **options)

    into = poisoned(len(TOKENS), spec)
    if direction == "gather":
        monkeypatch.setattr(copy, direction, late)
        with pytest.raises(kvtier.PermissionDenied):
            save(ann, session, TOKENS)
    else:
        save(ann, session, TOKENS)
        monkeypatch.setattr(copy, direction, late)
        assert ann.restore(session, into).loaded == len(TOKENS)
        assert_exact(into, kv_for(TOKENS, spec), 0, len(TOKENS))
    bob = daemon.cache(spec, token=bobs_token)
    loaded = sum(restore(bob, None, tokens, tokens=tokens).loaded for tokens in bobs)
    assert 256 * loaded == HOST_BYTES - 256 * len(TOKENS)

    # Once the copy is over, the worker unmaps the arena, and its pages are used again.
    wait_until(lambda: arena_of(daemon) not in arenas())
    save(bob, None, last := tokens_for(99, 32 * CHUNK))
    assert 256 * sum(bob.lookup(tokens) for tokens in (*bobs, last)) == HOST_BYTES
