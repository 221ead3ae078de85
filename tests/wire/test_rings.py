"""A local worker with a tenant's token: what its rings show it, and what it can do with them."""

import contextlib
import dataclasses
import mmap
import os
import socket
import struct
from pathlib import Path

import pytest

from kvtier import memfd
from kvtier.server.net.bulk_requests import MAX_RING_BYTES_PER_TENANT, MAX_SOCKETS_PER_CONNECTION
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.sockets.ring import AGREED, DECLINED, RING_BYTES
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports.bulk_frames import Operation, encode_request
from kvtier.wire.transports.bulk_routes import UnixRoute
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, restore, save, tokens_for
from tests.support.raw import RawWorker, chunks_of, read_exactly, size_of, starts_of
from tests.support.tls import NetworkDaemon

ADMIN, ANN, BOB = "a" * 16, "n" * 16, "b" * 16
NOTE = struct.Struct("=i")
START = 2048


def later():
    return Deadline.after(30)


@pytest.fixture(scope="module")
def _daemon(tmp_path_factory):
    file = tmp_path_factory.mktemp("rings") / "tokens"
    file.write_text(f"default admin {ADMIN}\nann worker {ANN}\nbob worker {BOB}\n")
    sizes = {"host_memory": "256MiB", "disk_size": 0, "lease_timeout": "3s"}
    with contextlib.closing(NetworkDaemon({"token": ADMIN}, tokens_file=file, **sizes)) as daemon:
        yield daemon.start()


@pytest.fixture
def daemon(_daemon):
    yield _daemon
    _daemon.close_clients()
    _daemon.assert_idle()
    wait_until(lambda: not ring_bytes(_daemon))
    wait_until(lambda: "kvtier-ring" not in Path(f"/proc/{_daemon.process.pid}/maps").read_text())


def ring_bytes(daemon):
    return daemon.status().get("ring_bytes", 0)


class Tenant(RawWorker):
    def __init__(self, daemon, spec, token=ANN):
        super().__init__(daemon.unix, spec, token)
        self.callback(self.disconnect)
        hello = bulk_frames.HELLO.pack(
            bulk_frames.MAGIC, self.grant.connection, self.grant.bulk_key
        )
        self.route = UnixRoute(parse_address(daemon.unix), hello)

    def open(self):
        return self.enter_context(contextlib.closing(self.route.open_for_copies(later())))

    def offered(self):
        """A socket on which the worker has yet to answer, the ring's file, and its mapping."""
        raw = self.enter_context(self.route.open_control(later()).raw)
        raw.settimeout(30)
        raw.sendall(encode_request(Operation.RING))
        answer, (fd,), _, _ = socket.recv_fds(raw, 1, 1)
        self.callback(os.close, fd)
        assert answer == AGREED
        return raw, fd, self.enter_context(mmap.mmap(fd, RING_BYTES))

    def agreed(self):
        raw, fd, memory = self.offered()
        os.posix_fallocate(fd, 0, RING_BYTES)
        memfd.add_seals(fd, memfd.SEAL_FUTURE_WRITE)
        raw.sendall(AGREED)
        return raw, fd, memory


def request(raw, memory, frame):
    """The first on a ring."""
    memory.seek(RING_BYTES // 2 + START)
    memory.write(frame)
    raw.sendall(NOTE.pack(len(frame)))


def read_frame(lease, window):
    return encode_request(Operation.READ, lease.number, starts_of(window), size_of(window))


def test_a_tenant_gets_rings_and_no_arena(daemon, spec, session):
    wide = dataclasses.replace(spec, layers=12, kv_heads=4, head_dim=128)
    cache, tokens = daemon.cache(wide, address=daemon.unix, token=ANN), tokens_for(1, 3 * CHUNK)
    assert save(cache, session, tokens).stored == restore(cache, session, tokens).loaded == 768
    assert ring_bytes(daemon) >= RING_BYTES and not daemon.counter("stream_bytes")


def test_a_ring_holds_only_what_its_own_socket_has_carried(daemon, spec, session):
    mine, others = tokens_for(1, 300), tokens_for(2, 30_000)
    save(daemon.cache(spec, address=daemon.unix, token=BOB), session, others)
    save(daemon.cache(spec, address=daemon.unix, token=ANN), session, mine)
    with Tenant(daemon, spec) as ann:
        raw, _, memory = ann.agreed()
        assert memory[:] == bytes(RING_BYTES)
        request(raw, memory, read_frame(*ann.begin_restore(session)))
        expected, arrived_bytes = bulk_frames.OK + chunks_of(mine, spec), 0
        while arrived_bytes < len(expected):
            arrived_bytes += NOTE.unpack(read_exactly(raw, NOTE.size))[0]
        assert memory[: RING_BYTES // 2] == (bytes(START) + expected).ljust(RING_BYTES // 2, b"\0")


def test_the_file_can_be_neither_cut_nor_holed(daemon, spec):
    with Tenant(daemon, spec) as ann:
        _, fd, memory = ann.agreed()
        for change in (lambda: os.ftruncate(fd, 0), lambda: memory.madvise(mmap.MADV_REMOVE)):
            with pytest.raises(PermissionError):
                change()


@pytest.mark.parametrize("skipped", ["pages", "seal"])
def test_a_worker_must_take_and_seal_the_pages(daemon, spec, skipped):
    with Tenant(daemon, spec) as ann:
        raw, fd, _ = ann.offered()
        if skipped == "pages":
            memfd.add_seals(fd, memfd.SEAL_FUTURE_WRITE)
        else:
            os.posix_fallocate(fd, 0, RING_BYTES)
        raw.sendall(AGREED)
        assert read_exactly(raw, 1) == b""


@pytest.mark.parametrize("note", [0, -1, RING_BYTES // 2 + 1, 2**31 - 1, -(2**31)])
def test_a_note_that_cannot_be_true_closes_the_socket(daemon, spec, note):
    with Tenant(daemon, spec) as ann:
        raw, _, _ = ann.agreed()
        for byte in NOTE.pack(note):
            raw.sendall(bytes([byte]))
        assert read_exactly(raw, 1) == b""


def test_a_worker_that_stops_reading_loses_its_lease_and_holds_up_nobody(daemon, spec, session):
    tokens, expired = tokens_for(1, 9000), daemon.counter("expired_leases")
    save(daemon.cache(spec, address=daemon.unix, token=ANN), session, tokens)
    with Tenant(daemon, spec) as ann:
        raw, _, memory = ann.agreed()
        request(raw, memory, read_frame(*ann.begin_restore(session)))
        bob = daemon.cache(spec, address=daemon.unix, token=BOB)
        assert save(bob, session, tokens).stored == restore(bob, session, tokens).loaded == 9000
        wait_until(lambda: daemon.counter("expired_leases") == expired + 1)


def test_a_socket_whose_worker_declines_carries_the_bytes_itself(daemon, spec, session):
    save(daemon.cache(spec, address=daemon.unix, token=ANN), session, tokens := tokens_for(1, 300))
    with Tenant(daemon, spec) as ann:
        raw, _, _ = ann.offered()
        raw.sendall(DECLINED + read_frame(*ann.begin_restore(session)))
        assert read_exactly(raw, 1 + 300 * 256) == bulk_frames.OK + chunks_of(tokens, spec)
        assert not ring_bytes(daemon)


def test_a_tenants_rings_are_bounded_and_leave_the_others_theirs(daemon, spec):
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_RING_BYTES_PER_TENANT // RING_BYTES // MAX_SOCKETS_PER_CONNECTION):
            ann = stack.enter_context(Tenant(daemon, spec))
            assert all(ann.open().ring for _ in range(MAX_SOCKETS_PER_CONNECTION))
        assert ring_bytes(daemon) == MAX_RING_BYTES_PER_TENANT
        assert stack.enter_context(Tenant(daemon, spec)).open().ring is None
        assert stack.enter_context(Tenant(daemon, spec, BOB)).open().ring is not None
