"""Serves a worker's bulk sockets, TCP or Unix. wire/transports/bulk_frames.py has the frames.

Chunks go between the arena and the kernel, with no copy in between. sendfile would save the
kernel's copy too, but it leaves the kernel referring to pages for as long as a stalled worker
likes, and by then they may hold another tenant's KV.
"""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvtier.core.errors import Error, InvalidArgument, Unavailable
from kvtier.server.net.nixl import Attachment, NixlCopier, decline
from kvtier.server.net.workers import RemoteWorker, WindowCopy, WorkerRegistry
from kvtier.transfer.leases import LeaseId
from kvtier.wire.nixl import frames as nixl_frames
from kvtier.wire.nixl.agent import NixlError
from kvtier.wire.sockets import ring
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports.bulk_frames import Operation

MAX_SOCKETS_PER_CONNECTION = 16
MAX_RING_BYTES_PER_TENANT = 256 * ring.RING_BYTES
_MAX_SOCKETS = 8192
_PLAIN = (Operation.READ, Operation.WRITE)
_BY_NIXL = (Operation.NIXL_READ, Operation.NIXL_WRITE)


class BulkRequests:
    def __init__(self, workers: WorkerRegistry, nixl: NixlCopier | None) -> None:
        self._workers = workers
        self._nixl = nixl
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        threads = min(32, max(4, 2 * len(os.sched_getaffinity(0))))
        self.threads = ThreadPoolExecutor(threads, "kvtier-bulk")
        """For the listeners, whose sockets move their payloads on these."""

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        self.threads.shutdown()

    async def admit(self, peer: AsyncSocket, hello: bytes) -> Callable[[], Awaitable[None]]:
        """Call what it returns at once, to serve the socket. Both raise `Error`."""
        magic, connection, key = bulk_frames.HELLO.unpack_from(hello)
        remote = self._workers.authenticate(connection, key) if magic == bulk_frames.MAGIC else None
        if (
            remote is None
            or self._is_closed
            or len(remote.sockets) >= MAX_SOCKETS_PER_CONNECTION
            or len(self._tasks) >= _MAX_SOCKETS
        ):
            await peer.send(bulk_frames.REFUSED)
            raise InvalidArgument("its key is unknown, or too many sockets are open")
        return partial(self._serve, peer, connection, remote)

    async def _serve(self, peer: AsyncSocket, connection: int, remote: RemoteWorker) -> None:
        task = asyncio.current_task()
        assert task is not None
        remote.sockets.add(task)
        self._tasks.add(task)
        is_control, may_ask_for_ring = False, peer.raw.family == socket.AF_UNIX
        nixl = Attachment(self._nixl) if self._nixl and remote.is_trusted else None
        try:
            await peer.send(bulk_frames.OK)
            while True:
                header = await peer.receive(bulk_frames.HEADER.size)
                operation, count, number, size_bytes = bulk_frames.HEADER.unpack(header)
                is_bare = not count and not size_bytes
                if operation == Operation.KEEP and is_bare:
                    is_control = remote.has_control_socket = True
                elif operation == Operation.RELEASE and is_bare:
                    self._workers.release(connection, number)
                elif operation == Operation.RING and is_bare and may_ask_for_ring:
                    may_ask_for_ring = False
                    await self._offer_ring(peer, remote.tenant)
                elif operation == Operation.ATTACH and nixl and not count:
                    await self._attach(peer, nixl, size_bytes)
                elif count <= bulk_frames.MAX_SLOTS and (
                    operation in _PLAIN or (operation in _BY_NIXL and nixl and nixl.is_attached)
                ):
                    async with asyncio.timeout(self._workers.timeout_seconds):
                        starts = bulk_frames.decode_starts(await peer.receive(4 * count))
                    is_write = operation in (Operation.WRITE, Operation.NIXL_WRITE)
                    lease, way = LeaseId(connection, number), None if operation in _PLAIN else nixl
                    await self._copy(peer, lease, starts, size_bytes, is_write, way)
                else:
                    raise InvalidArgument("a frame is malformed")
                # A socket that always has a frame waiting would keep the loop to itself.
                await asyncio.sleep(0)
        finally:
            self._tasks.remove(task)
            remote.sockets.remove(task)
            if nixl is not None:
                nixl.close()
            if peer.ring is not None:
                self._workers.ring_bytes[remote.tenant] -= ring.RING_BYTES
            if is_control:
                self._workers.disconnect(connection)

    async def _attach(self, peer: AsyncSocket, nixl: Attachment, size_bytes: int) -> None:
        if size_bytes > nixl_frames.MAX_ATTACH_BYTES:
            raise InvalidArgument("NIXL's metadata is too long")
        async with asyncio.timeout(self._workers.timeout_seconds):
            message = await peer.receive(size_bytes)
        await peer.send(bulk_frames.OK if await nixl.attach(message) else nixl_frames.DECLINED)

    async def _offer_ring(self, peer: AsyncSocket, tenant: str) -> None:
        ring_bytes = self._workers.ring_bytes
        if ring_bytes[tenant] >= MAX_RING_BYTES_PER_TENANT:
            return await peer.send(ring.DECLINED)
        ring_bytes[tenant] += ring.RING_BYTES
        try:
            async with asyncio.timeout(self._workers.timeout_seconds):
                await ring.offer_ring(peer)
        finally:
            if peer.ring is None:
                ring_bytes[tenant] -= ring.RING_BYTES

    async def _copy(
        self,
        peer: AsyncSocket,
        lease: LeaseId,
        starts: Sequence[int],
        size_bytes: int,
        is_write: bool,
        nixl: Attachment | None,
    ) -> None:
        counter = "bulk_bytes" if nixl is None else "nixl_bytes"
        try:
            copy = self._workers.begin_copy(lease, starts, is_write=is_write, counter=counter)
        except Error:
            await peer.send(bulk_frames.REFUSED)
            raise
        async with copy:
            if size_bytes != copy.size_bytes:
                await peer.send(bulk_frames.REFUSED)
                raise InvalidArgument("a frame's size is not that of its slots")
            if nixl is not None:
                await _copy_by_nixl(peer, nixl, copy, is_write)
                return
            if not is_write:
                await peer.send(bulk_frames.OK)
            await peer.transfer(IoVector.over(copy.buffers, receive=is_write), copy.advance)
            copy.complete()
            if is_write:
                await peer.send(bulk_frames.OK)


async def _copy_by_nixl(
    peer: AsyncSocket, nixl: Attachment, copy: WindowCopy, is_write: bool
) -> None:
    def on_moved(size_bytes: int) -> None:
        copy.advance(size_bytes)
        if not copy.left_bytes:
            copy.complete()

    try:
        await nixl.serve(peer, copy.runs, copy.pins, on_moved, fills_pages=is_write)
    except NixlError as error:
        # A save's pages may yet be written by what is left of the transfer, so its lease ends.
        if not is_write:
            copy.give_up()
            await decline(peer)
        raise Unavailable(str(error)) from None
