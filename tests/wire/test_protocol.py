"""The daemon's end, against a worker that is slow, wrong or gone."""

import dataclasses
import random

import grpc
import numpy as np
import pytest

import kvtier
from kvtier.server.net.bulk import MAX_UNAUTHENTICATED
from kvtier.server.net.bulk_requests import MAX_SOCKETS_PER_CONNECTION
from kvtier.wire.status import Stale
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports.bulk_frames import Operation, encode_request
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, restore, save, tokens_for
from tests.support.raw import RawWorker, chunks_of, read_exactly, size_of, starts_of
from tests.support.tls import NetworkDaemon

TOKENS = tokens_for(1, 3 * CHUNK + 5)
# A window of 12 MiB, which no socket's buffers hold.
LONG = tokens_for(2, 192 * CHUNK)


@pytest.fixture
def daemon(daemons):
    yield daemons[False]
    daemons[False].close_clients()


@pytest.fixture
def raw(daemon, spec):
    # While earlier tests' chunks wait for the disk, a window gets only one slot.
    daemon.flush()
    with RawWorker(daemon.tcp, spec) as worker:
        yield worker
        worker.disconnect()
    daemon.assert_idle()


@pytest.fixture
def cache(daemon, spec):
    return daemon.cache(spec)


@pytest.fixture(scope="module")
def impatient():
    daemon = NetworkDaemon(host_memory="64MiB", disk_size=0, lease_timeout="2s")
    try:
        yield daemon.start()
    finally:
        daemon.close()


def test_grpc_alone_saves_and_restores_as_the_proto_says(raw, cache, spec, session):
    data = chunks_of(TOKENS, spec)
    lease, window = raw.begin_save(session, TOKENS)
    raw.write(lease, starts_of(window), data)
    assert raw.advance(lease, window).stored_tokens == len(TOKENS)
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)
    lease, window = raw.begin_restore(session)
    assert raw.read(lease, starts_of(window)) == data
    assert raw.read(lease, [2 * CHUNK, 0]) == data[2 * 65536 : 3 * 65536] + data[:65536]


@pytest.mark.parametrize("sent", ["nothing", "one slot", "a bulk frame but for one byte"])
def test_a_window_that_did_not_arrive_is_not_stored(raw, cache, spec, session, sent):
    data = chunks_of(TOKENS, spec)
    lease, window = raw.begin_save(session, TOKENS)
    if sent == "one slot":
        raw.write(lease, [0], data[:65536])
    elif sent != "nothing":
        raw.ask(Operation.WRITE, lease, window).sendall(data[:-1])
    with pytest.raises(kvtier.Unavailable, match="not all bytes"):
        raw.advance(lease, window)
    assert cache.lookup(TOKENS) == 0
    assert cache.history(session) == TOKENS
    assert save(cache, session, TOKENS).stored == len(TOKENS)
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)


@pytest.mark.parametrize(("excess", "message"), [(-1, "1 bytes short"), (1, "more than")])
def test_a_write_of_the_wrong_size_ends_its_lease(raw, cache, session, excess, message):
    lease, window = raw.begin_save(session, TOKENS)
    with pytest.raises(kvtier.InvalidArgument, match=message):
        raw.write(lease, starts_of(window), bytes(size_of(window) + excess))
    with pytest.raises(kvtier.Unavailable, match="has ended"):
        raw.advance(lease, window)
    assert cache.lookup(TOKENS) == 0


def test_a_lease_opens_only_its_own_window_in_its_own_direction(raw, cache, spec, session):
    lease, window = raw.begin_save(session, TOKENS)
    with pytest.raises(kvtier.InvalidArgument, match="only written"):
        raw.read(lease, [0])
    assert read_exactly(raw.ask(Operation.READ, lease, window), 99) == bulk_frames.REFUSED
    for starts in ([1], [0, 0], [4 * CHUNK]):
        with pytest.raises(kvtier.InvalidArgument, match="slots of the window"):
            raw.write(lease, starts, b"")
    raw.write(lease, starts_of(window), chunks_of(TOKENS, spec))
    with pytest.raises(kvtier.InvalidArgument, match="only once"):
        raw.write(lease, [0], bytes(65536))
    raw.advance(lease, window)
    lease, window = raw.begin_restore(session)
    with pytest.raises(kvtier.InvalidArgument, match="only read"):
        raw.write(lease, [0], bytes(65536))
    assert read_exactly(raw.ask(Operation.WRITE, lease, window), 99) == bulk_frames.REFUSED
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)


def test_a_malformed_frame_closes_its_socket_and_nothing_else(raw, cache, spec, session):
    save(cache, session, TOKENS)
    lease, window = raw.begin_restore(session)
    other, bystander = raw.begin_restore(session)[0], raw.bulk()
    noise = random.Random(0)
    for frame in (
        bulk_frames.HEADER.pack(0, 0, 0, 0),
        bulk_frames.HEADER.pack(99, 0, 1, 0),
        bulk_frames.HEADER.pack(Operation.READ, 2**32 - 1, lease.number, 0),
        bulk_frames.HEADER.pack(Operation.KEEP, 1, 0, 0),
        bulk_frames.HEADER.pack(Operation.RELEASE, 0, lease.number, 1),
        encode_request(Operation.READ, 12345, [0], 65536),
        encode_request(Operation.READ, other.number, [0], 2**64 - 1),
        *(noise.randbytes(200) for _ in range(20)),
    ):
        with raw.bulk() as connected:
            connected.sendall(frame)
            assert read_exactly(connected, 99) in (b"", bulk_frames.REFUSED)
    connection, key = raw.grant.connection, raw.grant.bulk_key
    for hello in (
        bulk_frames.HELLO.pack(b"kvbulk02", connection, key),
        bulk_frames.HELLO.pack(bulk_frames.MAGIC, connection + 1, key),
        bulk_frames.HELLO.pack(bulk_frames.MAGIC, connection, bytes(32)),
        b"GET / HTTP/1.1\r\n" * 3,
    ):
        with raw.dial() as connected:
            connected.sendall(hello)
            assert read_exactly(connected, 99) == bulk_frames.REFUSED
    size_bytes = size_of(window)
    bystander.sendall(encode_request(Operation.READ, lease.number, starts_of(window), size_bytes))
    assert read_exactly(bystander, 1 + size_bytes) == bulk_frames.OK + chunks_of(TOKENS, spec)
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)


def test_sockets_are_bounded_and_silent_ones_make_way(raw):
    silent = [raw.dial() for _ in range(MAX_UNAUTHENTICATED)]
    for _ in range(MAX_SOCKETS_PER_CONNECTION):
        raw.bulk()
    assert read_exactly(silent[0], 1) == b""
    extra = raw.dial()
    extra.sendall(
        bulk_frames.HELLO.pack(bulk_frames.MAGIC, raw.grant.connection, raw.grant.bulk_key)
    )
    assert read_exactly(extra, 2) == bulk_frames.REFUSED


def test_pages_outlast_their_lease_while_the_daemon_sends_them(raw, cache, spec, session):
    save(cache, session, LONG)
    lease, window = raw.begin_restore(session)
    slow = raw.ask(Operation.READ, lease, window)
    assert slow.recv(1) == bulk_frames.OK
    raw.release(lease)
    cache.delete(session)
    for seed in range(3):
        save(cache, None, tokens_for(100 + seed, 400 * CHUNK))
    is_exact = read_exactly(slow, size_of(window)) == chunks_of(LONG, spec)
    assert is_exact


def test_a_late_writer_damages_nothing(daemon, raw, cache, session):
    lease, window = raw.begin_save(session, TOKENS)
    before = daemon.counter("bulk_bytes")
    late = raw.ask(Operation.WRITE, lease, window)
    late.sendall(b"x")
    wait_until(lambda: daemon.counter("bulk_bytes") > before)
    raw.release(lease)
    save(cache, session, TOKENS)
    late.sendall(bytes(size_of(window) - 1))
    assert late.recv(1) == bulk_frames.OK
    assert restore(cache, session, TOKENS).loaded == len(TOKENS)


def test_stalled_readers_take_no_thread_from_others(daemon, cache, spec, session):
    save(cache, session, LONG)
    workers = [RawWorker(daemon.tcp, spec) for _ in range(3)]
    for worker in workers:
        lease, window = worker.begin_restore(session)
        for _ in range(12):
            assert worker.ask(Operation.READ, lease, window).recv(1) == bulk_frames.OK
    assert restore(cache, session, LONG, timeout=20).loaded == len(LONG)
    for worker in workers:
        worker.disconnect()
        worker.close()
    daemon.assert_idle()


def test_a_dead_worker_gives_its_leases_back_at_once(daemon, raw, session):
    keeper = raw.bulk()
    keeper.sendall(encode_request(Operation.KEEP))
    lease, window = raw.begin_save(session, LONG)
    copying = raw.ask(Operation.WRITE, lease, window)
    copying.sendall(bytes(2**20))
    assert daemon.status()["leases"] == 1
    keeper.close()
    assert read_exactly(copying, 1) == b""
    daemon.assert_idle()
    assert daemon.counter("expired_leases") == 0
    with pytest.raises(Stale):
        raw.begin_restore(session)


def test_a_stream_that_breaks_off_ends_its_lease(daemon, raw, cache, session):
    save(cache, session, LONG)
    replies = raw.start_read(*raw.begin_restore(session))
    next(replies)
    replies.cancel()
    daemon.assert_idle()
    assert daemon.counter("expired_leases") == 0


def test_stalled_workers_lose_their_leases_and_their_pages(impatient, spec, session):
    cache = impatient.cache(spec)
    save(cache, session, LONG)
    workers = [RawWorker(impatient.tcp, spec) for _ in range(4)]
    idle, reader, writer, streamer = workers
    lease, window = idle.begin_save("idle", TOKENS)
    reading = reader.ask(Operation.READ, *reader.begin_restore(session))
    writing = writer.ask(Operation.WRITE, *writer.begin_save("writer", tokens_for(3, 2000)))
    writing.sendall(bytes(1000))
    streamed, slots = streamer.begin_restore(session)
    replies = streamer.start_read(streamed, slots)
    impatient.assert_idle()
    assert impatient.counter("expired_leases") == 4
    assert read_exactly(writing, 2) in (b"", bulk_frames.REFUSED)
    with pytest.raises(kvtier.Unavailable, match="has ended"):
        idle.write(lease, starts_of(window), chunks_of(TOKENS, spec))
    # This fits only if the pages are free again.
    whole = tokens_for(4, 1020 * CHUNK)
    wait_until(lambda: save(cache, None, whole).stored == len(whole))
    rest = read_exactly(reading, 2**30)[1:]
    is_exact = chunks_of(LONG, spec).startswith(rest)
    assert is_exact and len(rest) < size_of(slots)
    with pytest.raises(grpc.RpcError, match="lease_timeout"):
        list(replies)
    for worker in workers:
        worker.close()


@pytest.mark.parametrize("block_tokens", [1, 32], ids=["tensors", "paged"])
def test_a_worker_gets_no_kv_of_tokens_that_it_did_not_present(daemon, spec, block_tokens):
    daemon.flush()
    with RawWorker(daemon.tcp, dataclasses.replace(spec, block_tokens=block_tokens)) as raw:
        lease, window = raw.begin_save(None, TOKENS[: 2 * CHUNK])
        while window.slots:
            raw.write(lease, starts_of(window), b"\7" * size_of(window))
            window = raw.advance(lease, window)
        lease, window = raw.begin_restore(None, tokens=TOKENS[: CHUNK + 70] + LONG[:CHUNK])
        assert [slot.end for slot in window.slots] == [CHUNK, CHUNK + 64]
        answer = read_exactly(raw.ask(Operation.READ, lease, window), 1 + size_of(window))
        assert answer == bulk_frames.OK + raw.read(lease, starts_of(window))
        raw.disconnect()
    rows = spec.layers * (2 * spec.kv_heads if block_tokens == 1 else 1)
    whole, parted = np.frombuffer(answer[1:], np.uint8).reshape(2, rows, CHUNK, -1)
    assert (whole == 7).all() and (parted[:, :64] == 7).all() and not parted[:, 64:].any()
