"""The daemon's end of the bulk socket. wire/transports/bulk_frames.py describes what travels on it.

Chunks go between the arena and the kernel, with no copy in between. sendfile would save the
kernel's copy too, but it leaves the kernel referring to pages for as long as a stalled worker
likes, and by then they may hold another tenant's KV.
"""

import asyncio
import hmac
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from kvtier.core.errors import Error, InvalidArgument
from kvtier.server.auth.tls import ServerTls
from kvtier.server.net.calls import CallServer
from kvtier.server.net.workers import RemoteWorker, WorkerRegistry
from kvtier.transfer.leases import LeaseId
from kvtier.wire.rpc import call_frames
from kvtier.wire.security.watched import Watched
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.sockets.listen import Acceptor, listen_tcp
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports.bulk_frames import Operation

log = logging.getLogger(__name__)

MAX_UNAUTHENTICATED = 256
MAX_SOCKETS_PER_CONNECTION = 16
_MAX_SOCKETS = 8192
_HELLO_SECONDS = 10.0


class NodeServer(Protocol):
    """Serves the other daemons of a fleet."""

    async def greet(self, peer: AsyncSocket, node: int, nonce: bytes, fingerprint: bytes) -> None:
        """Takes the rest of a HELLO. Raises `Error` unless the other end is of the fleet.

        `fingerprint` is the SHA-256 of the certificate that this daemon has shown, if any.
        """

    async def serve_requests(self, peer: AsyncSocket) -> None: ...


class BulkServer:
    def __init__(
        self,
        ips: Sequence[str],
        port: int,
        tls: Watched[ServerTls] | None,
        workers: WorkerRegistry,
        calls: CallServer,
        nodes: NodeServer | None = None,
    ) -> None:
        self._calls = calls
        self._nodes = nodes
        self._tls = tls
        self._workers = workers
        self._sockets = 0
        threads = min(32, max(4, 2 * len(os.sched_getaffinity(0))))
        self._threads = ThreadPoolExecutor(threads, "kvtier-bulk")
        listening = listen_tcp(ips, port)
        self.port: int = listening[0].getsockname()[1]
        self._acceptor = Acceptor(listening, self._serve, MAX_UNAUTHENTICATED, self._threads)

    async def close(self) -> None:
        self._acceptor.close()
        await self._acceptor.wait_closed()
        self._threads.shutdown()

    async def _serve(self, peer: AsyncSocket) -> None:
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                serve = await self._greet(peer)
            self._acceptor.mark_authenticated(peer)
            await serve()
        except Error as error:
            log.debug("closed a bulk socket: %s", error)

    async def _greet(self, peer: AsyncSocket) -> Callable[[], Awaitable[None]]:
        fingerprint = b""
        if self._tls is not None:
            files = self._tls.value
            fingerprint = files.fingerprint
            await peer.start_tls(files.bulk)
        await peer.send(bulk_frames.MAGIC)
        magic, connection, key = bulk_frames.HELLO.unpack(
            await peer.receive(bulk_frames.HELLO.size)
        )
        if magic == bulk_frames.NODE_MAGIC and (nodes := self._nodes) is not None:
            await nodes.greet(peer, connection, key, fingerprint)
            return lambda: nodes.serve_requests(peer)
        if magic == call_frames.MAGIC and hmac.compare_digest(key, self._calls.key):
            await peer.send(bulk_frames.OK)
            caller = self._calls.identify(peer, await peer.receive(call_frames.HELLO.size))
            if caller is None:
                raise InvalidArgument("its caller is no worker")
            return lambda: self._calls.serve(peer, caller)
        remote = self._workers.authenticate(connection, key) if magic == bulk_frames.MAGIC else None
        if (
            remote is None
            or len(remote.sockets) >= MAX_SOCKETS_PER_CONNECTION
            or self._sockets >= _MAX_SOCKETS
        ):
            await peer.send(bulk_frames.REFUSED)
            raise InvalidArgument("its key is unknown, or too many sockets are open")
        return lambda: self._serve_requests(peer, connection, remote)

    async def _serve_requests(
        self, peer: AsyncSocket, connection: int, remote: RemoteWorker
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        remote.sockets.add(task)
        self._sockets += 1
        is_control = False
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
                elif (
                    operation in (Operation.READ, Operation.WRITE)
                    and count <= bulk_frames.MAX_SLOTS
                ):
                    async with asyncio.timeout(self._workers.timeout_seconds):
                        starts = bulk_frames.decode_starts(await peer.receive(4 * count))
                    is_write = operation == Operation.WRITE
                    lease = LeaseId(connection, number)
                    await self._copy(peer, lease, starts, size_bytes, is_write)
                else:
                    raise InvalidArgument("a frame is malformed")
                # A socket that always has a frame waiting would keep the loop to itself.
                await asyncio.sleep(0)
        finally:
            self._sockets -= 1
            remote.sockets.remove(task)
            if is_control:
                self._workers.disconnect(connection)

    async def _copy(
        self,
        peer: AsyncSocket,
        lease: LeaseId,
        starts: Sequence[int],
        size_bytes: int,
        is_write: bool,
    ) -> None:
        try:
            copy = self._workers.begin_copy(lease, starts, is_write=is_write, counter="bulk_bytes")
        except Error:
            await peer.send(bulk_frames.REFUSED)
            raise
        async with copy:
            if size_bytes != copy.size_bytes:
                await peer.send(bulk_frames.REFUSED)
                raise InvalidArgument("a frame's size is not that of its slots")
            if not is_write:
                await peer.send(bulk_frames.OK)
            await peer.transfer(IoVector.over(copy.buffers, receive=is_write), copy.advance)
            copy.complete()
            if is_write:
                await peer.send(bulk_frames.OK)
