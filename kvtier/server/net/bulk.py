"""The daemon's end of the bulk socket. wire/frames.py describes what travels on it.

Chunks go between the arena and the kernel, with no copy in between. sendfile would save the
kernel's copy too, but it leaves the kernel referring to pages for as long as a stalled worker
likes, and by then they may hold another tenant's KV.
"""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from kvtier.core.errors import Error, InvalidArgument
from kvtier.server.auth.tls import ServerTls
from kvtier.server.net.sockets import Listener, Peer
from kvtier.server.net.workers import Passage, Remote, Workers
from kvtier.transfer.leases import LeaseId
from kvtier.wire import frames
from kvtier.wire.flow import Flow
from kvtier.wire.frames import Operation
from kvtier.wire.watched import Watched

log = logging.getLogger(__name__)

MAX_STRANGERS = 256
MAX_SOCKETS_PER_CONNECTION = 16
_MAX_SOCKETS = 8192
_HELLO_SECONDS = 10.0
# A thread leaves a socket that is idle this long, so stalled workers can't take them all.
_WAIT_SECONDS = 0.005
_TURN_SECONDS = 0.05
# Less is moved on the loop, where it costs less than the way to a thread and back.
_INLINE_BYTES = 128 * 2**10


Pump = Callable[[Peer, Flow], Awaitable[int]]
"""Moves some of a flow on a thread, and gives the number of bytes."""


class Nodes(Protocol):
    """Serves the other daemons of a fleet."""

    async def greet(self, peer: Peer, node: int, nonce: bytes) -> None:
        """Takes the rest of a HELLO. Raises `Error` unless the other end is of the fleet."""

    async def attend(self, peer: Peer, pump: Pump) -> None: ...


class BulkServer:
    def __init__(
        self,
        ips: Sequence[str],
        port: int,
        tls: Watched[ServerTls] | None,
        workers: Workers,
        nodes: Nodes | None = None,
    ) -> None:
        self._nodes = nodes
        self._tls = tls
        self._workers = workers
        self._sockets = 0
        threads = min(32, max(4, 2 * len(os.sched_getaffinity(0))))
        self._threads = ThreadPoolExecutor(threads, "kvtier-bulk")
        self._listener = Listener(ips, port, self._serve, MAX_STRANGERS)
        self.port = self._listener.port

    async def close(self) -> None:
        await self._listener.close()
        self._threads.shutdown()

    async def _serve(self, peer: Peer) -> None:
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                attend = await self._greet(peer)
            self._listener.vouch(peer)
            await attend()
        except Error as error:
            log.debug("closed a bulk socket: %s", error)

    async def _greet(self, peer: Peer) -> Callable[[], Awaitable[None]]:
        if self._tls is not None:
            files = self._tls.value
            peer.shown_certificate = files.fingerprint
            await peer.secure(files.bulk)
        await peer.write(frames.MAGIC)
        magic, connection, key = frames.HELLO.unpack(await peer.read(frames.HELLO.size))
        if magic == frames.NODE_MAGIC and (nodes := self._nodes) is not None:
            await nodes.greet(peer, connection, key)
            return lambda: nodes.attend(peer, self._pump_on_thread)
        remote = self._workers.unlock(connection, key) if magic == frames.MAGIC else None
        if (
            remote is None
            or len(remote.sockets) >= MAX_SOCKETS_PER_CONNECTION
            or self._sockets >= _MAX_SOCKETS
        ):
            await peer.write(frames.REFUSED)
            raise InvalidArgument("its key is unknown, or too many sockets are open")
        return lambda: self._attend(peer, connection, remote)

    async def _attend(self, peer: Peer, connection: int, remote: Remote) -> None:
        task = asyncio.current_task()
        assert task is not None
        remote.sockets.add(task)
        self._sockets += 1
        is_keeper = False
        try:
            await peer.write(frames.OK)
            while True:
                header = await peer.read(frames.HEADER.size)
                operation, count, number, size_bytes = frames.HEADER.unpack(header)
                is_bare = not count and not size_bytes
                if operation == Operation.KEEP and is_bare:
                    is_keeper = remote.is_kept = True
                elif operation == Operation.RELEASE and is_bare:
                    self._workers.release(connection, number)
                elif operation in (Operation.READ, Operation.WRITE) and count <= frames.MAX_SLOTS:
                    async with asyncio.timeout(self._workers.timeout_seconds):
                        starts = frames.decode_starts(await peer.read(4 * count))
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
            if is_keeper:
                self._workers.disconnect(connection)

    async def _copy(
        self, peer: Peer, lease: LeaseId, starts: Sequence[int], size_bytes: int, is_write: bool
    ) -> None:
        try:
            passage = self._workers.passage(lease, starts, is_write=is_write, counter="bulk_bytes")
        except Error:
            await peer.write(frames.REFUSED)
            raise
        async with passage:
            if size_bytes != passage.size_bytes:
                await peer.write(frames.REFUSED)
                raise InvalidArgument("a frame's size is not that of its slots")
            if not is_write:
                await peer.write(frames.OK)
            await self._move(peer, Flow.over(passage.buffers, receive=is_write), passage)
            passage.complete()
            if is_write:
                await peer.write(frames.OK)

    async def _move(self, peer: Peer, flow: Flow, passage: Passage) -> None:
        while True:
            if passage.left_bytes <= _INLINE_BYTES:
                passage.note(flow.pump(peer.socket, 0, _TURN_SECONDS))
            else:
                passage.note(await self._pump_on_thread(peer, flow))
            if flow.is_done:
                return
            await peer.ready(to_read=flow.wants_read)

    async def _pump_on_thread(self, peer: Peer, flow: Flow) -> int:
        """If cancelled, it still ends only when the thread has let go of the pages."""
        work = asyncio.get_running_loop().run_in_executor(
            self._threads, flow.pump, peer.socket, _WAIT_SECONDS, _TURN_SECONDS
        )
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            # Not SSLSocket's own shutdown, after which the thread would go on in plain text.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(peer.socket, socket.SHUT_RDWR)
            while not work.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([work])
            work.exception()
            raise
