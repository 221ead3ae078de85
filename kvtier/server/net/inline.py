"""Small windows that travel with a call or its answer, as wire/rpc/call_frames.py describes."""

from typing import Any

from google.protobuf.message import Message

from kvtier.core.errors import InvalidArgument, Unavailable
from kvtier.server.net.workers import WindowCopy, WorkerRegistry
from kvtier.transfer.leases import Lease, LeaseId
from kvtier.wire.rpc import call_frames as frames
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.v1.cache_pb2 import AdvanceRequest, RestoreRequest, Window
from kvtier.wire.v1.pages_pb2 import RestorePagesRequest

_COUNTER = "bulk_bytes"


async def _move(peer: AsyncSocket, vector: IoVector) -> None:
    """All on the loop."""
    await peer.transfer(vector, inline_bytes=vector.left_bytes)


class InlineCopies:
    """The caller has checked that each request's connection is its own."""

    def __init__(self, workers: WorkerRegistry) -> None:
        self._workers = workers

    async def write(
        self, peer: AsyncSocket, request: Message, size_bytes: int, head: bytes
    ) -> None:
        """Fill the window that the request is about to commit. `head` has been read already."""
        if not isinstance(request, AdvanceRequest):
            raise InvalidArgument("only an Advance may bring KV")
        lease_id = LeaseId(request.lease.connection, request.lease.number)
        lease = self._workers.leases.get(lease_id)
        if request.window != lease.window_number:
            raise Unavailable(f"the lease is at window {lease.window_number}, not {request.window}")
        async with self._begin(lease_id, lease, is_write=True) as copy:
            if size_bytes != copy.size_bytes:
                raise InvalidArgument(f"got {size_bytes} bytes for a window of {copy.size_bytes}")
            vector = IoVector.over(copy.buffers, receive=True)
            vector.fill(head)
            await _move(peer, vector)
            copy.advance(copy.size_bytes)
            copy.complete()

    async def answer(
        self, peer: AsyncSocket, request: Message, response: Any, room_bytes: int
    ) -> bool:
        """Send the response with its window's chunks. False, and nothing is sent, if they can't."""
        if not isinstance(request, RestoreRequest | RestorePagesRequest | AdvanceRequest):
            return False
        lease_id = LeaseId(request.lease.connection, request.lease.number)
        connection = self._workers.leases.connections.get(lease_id.connection)
        lease = connection.leases.get(lease_id.number) if connection else None
        if lease is None or lease.is_save or not lease.connection.is_remote:
            return False
        size_bytes = sum(grant.piece.size_bytes for grant in lease.window)
        if not 0 < size_bytes <= min(room_bytes, frames.MAX_KV_BYTES):
            return False
        message = response.SerializeToString()
        async with self._begin(lease_id, lease, is_write=False) as copy:
            head = frames.ANSWER.pack(len(message), copy.size_bytes, 0, 0.0) + message
            await _move(peer, IoVector.over([head, *copy.buffers], receive=False))
            copy.advance(copy.size_bytes)
            copy.complete()
        if (response if isinstance(response, Window) else response.window).last:
            self._workers.release(*lease_id)
        return True

    def _begin(self, lease_id: LeaseId, lease: Lease, *, is_write: bool) -> WindowCopy:
        starts = lease.slot_starts()
        return self._workers.begin_copy(lease_id, starts, is_write=is_write, counter=_COUNTER)
