"""A worker's calls go around gRPC where they can, and through it where they can't."""

import asyncio
import contextlib
import socket
from unittest import mock

import pytest

import kvtier
from kvtier.core.limits import MAX_MESSAGE_BYTES
from kvtier.server.net import calls
from kvtier.wire.rpc import call_frames as frames
from kvtier.wire.rpc import call_route
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.transports.remote import RemoteTransport
from kvtier.wire.v1 import admin_pb2
from kvtier.wire.v1 import cache_pb2 as pb
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, restore, save, tokens_for
from tests.support.raw import (
    RawWorker,
    call_frame,
    chunks_of,
    open_call_socket,
    read_answer,
    read_exactly,
)
from tests.support.workers import arenas

TOKENS = tokens_for(1, 2 * CHUNK)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def wait_for_call_sockets(cache):
    def is_direct():
        with spy(Channel, "_call_grpc") as grpc_calls:
            cache.lookup([])
        return not grpc_calls.called

    wait_until(is_direct)


@pytest.mark.parametrize("route", ["local", "bulk", "bulk-tls"], indirect=True)
@pytest.mark.parametrize("length", [3, 300, 32 * CHUNK])
def test_a_small_turn_needs_neither_grpc_nor_a_bulk_socket(route, spec, session, length):
    cache, tokens = route.cache(spec), tokens_for(1, length)
    wait_for_call_sockets(cache)
    wait_until(lambda: getattr(cache._link._transports.current, "has_bulk_sockets", True))
    before = route.moved()
    with contextlib.ExitStack() as spies:
        grpc_calls = spies.enter_context(spy(Channel, "_call_grpc"))
        others = [spies.enter_context(spy(RemoteTransport, n)) for n in ("send", "receive")]
        releases = spies.enter_context(spy(RemoteTransport, "release"))
        assert save(cache, session, tokens, metadata=bytes(2**20)).stored == length
        assert restore(cache, session, tokens).loaded == length
        assert cache.session(session).metadata == bytes(2**20)
        assert not any(one.called for one in (grpc_calls, releases, *others))
        with pytest.raises(kvtier.SessionNotFound, match="nobody"):
            cache.history("nobody")
        assert not grpc_calls.called
    route.assert_carried(before, 2 * length * len(chunks_of(TOKENS, spec)) // len(TOKENS))


@pytest.mark.parametrize("route", ["local", "bulk"], indirect=True)
def test_grpc_serves_where_the_daemon_knows_no_call_socket(route, spec, session, monkeypatch):
    monkeypatch.setattr(call_route.frames, "MAGIC", b"kvcall99")
    with spy(Channel, "_call_grpc") as grpc_calls:
        cache = route.cache(spec)
        assert save(cache, session, TOKENS).stored == len(TOKENS)
        assert restore(cache, session, TOKENS).loaded == len(TOKENS)
    kinds = {type(call.args[1]) for call in grpc_calls.mock_calls}
    assert kinds >= {pb.SaveRequest, pb.AdvanceRequest, pb.RestoreRequest}


@pytest.mark.parametrize("route", ["local"], indirect=True)
def test_a_process_that_copies_no_kv_maps_no_arena(route, spec):
    before = arenas()
    cache = route.cache(spec, transport="sockets")
    wait_for_call_sockets(cache)
    assert arenas() <= before


@pytest.mark.parametrize("route", ["local"], indirect=True)
def test_a_call_that_was_given_up_in_a_stall_is_never_begun(route, spec, session):
    cache = route.cache(spec)
    cache.save(session, [1])
    route.daemon.pause()
    try:
        with pytest.raises(kvtier.Unavailable, match="in time"):
            cache.delete(session, timeout=0.1)
    finally:
        route.daemon.resume()
    route.daemon.status()
    assert cache.history(session) == [1]


@pytest.mark.parametrize(
    "frame",
    [
        call_frame("Admin/GetStatus", admin_pb2.GetStatusRequest()),
        call_frame("Transfer/Read", pb.ReleaseRequest()),
        call_frame("Cache/Release", pb.ReleaseRequest()) + b"more",
        frames.CALL.pack(MAX_MESSAGE_BYTES + 1, 0, 0, 9000, 21) + b"/kvtier.v1.Cache/Save",
        frames.CALL.pack(0, frames.MAX_KV_BYTES + 1, 0, 9000, 21) + b"/kvtier.v1.Cache/Save",
    ],
    ids=["an admin's", "a stream", "too long", "large message", "large KV"],
)
def test_what_the_daemon_will_not_read_closes_the_socket(daemons, frame):
    with open_call_socket(daemons[False].unix) as connected:
        connected.sendall(frame, socket.MSG_NOSIGNAL)
        assert read_exactly(connected, 1) == b""


@pytest.mark.parametrize(("short_bytes", "ahead"), [(0, 0), (1, 0), (0, 1)])
def test_inline_kv_is_stored_only_if_it_is_the_windows(daemons, spec, session, short_bytes, ahead):
    daemon, kv = daemons[False], chunks_of(TOKENS, spec)
    with RawWorker(daemon.tcp, spec) as worker, open_call_socket(daemon.unix) as connected:
        lease, window = worker.begin_save(session, TOKENS)
        advance = pb.AdvanceRequest(lease=lease, window=window.number + ahead)
        is_right = not (short_bytes or ahead)
        with open_call_socket(daemon.unix) as writer:
            with contextlib.suppress(ConnectionError):
                writer.sendall(call_frame("Cache/Advance", advance, kv[short_bytes:]))
            assert bool(read_exactly(writer, 1)) == is_right
        request = pb.RestoreRequest(
            binding=worker.binding, session=session, limit=2**24, lease=worker.new_lease()
        )
        connected.sendall(call_frame("Cache/Restore", request, room_bytes=len(kv)))
        assert read_answer(connected)[2] == (kv if is_right else b"")
        worker.disconnect()
    daemon.assert_idle()


def test_one_tenant_leaves_call_sockets_for_another(monkeypatch):
    monkeypatch.setattr(calls, "MAX_SOCKETS", 8)
    monkeypatch.setattr(calls._CallSocket, "serve", lambda _: asyncio.sleep(60))

    async def run():
        server = calls.CallServer(mock.Mock(), mock.Mock())
        server.start([mock.Mock(role=calls.Role.WORKER, takes_stream=False, gives_stream=False)])
        callers = [mock.Mock(tenant=tenant, is_revoked=False) for tenant in "a" * 9 + "b"]
        tasks = [asyncio.create_task(server.serve(mock.Mock(), caller)) for caller in callers]
        await asyncio.sleep(0)
        return [not task.done() for task in tasks]

    assert asyncio.run(run()) == [True] * 6 + [False] * 3 + [True]
