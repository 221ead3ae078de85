"""The daemon's end of the local transport. local_frames.py describes what travels on it."""

import asyncio
import contextlib
import logging
import socket
import struct
from dataclasses import dataclass, field
from functools import partial

from kvtier.core.errors import Error
from kvtier.memory.pages import PageRef
from kvtier.server.auth.access import Access
from kvtier.server.auth.tokens import Caller, Role
from kvtier.server.net.bulk_requests import BulkRequests
from kvtier.server.net.calls import CallServer
from kvtier.server.net.misses import FilterServer
from kvtier.server.net.workers import WorkerRegistry
from kvtier.wire import filter_socket
from kvtier.wire.address import UnixAddress
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.listen import Acceptor, listen_unix
from kvtier.wire.transports import bulk_frames
from kvtier.wire.transports import local_frames as frames
from kvtier.wire.transports.local_frames import memory_socket

log = logging.getLogger(__name__)

_MAGICS = (frames.MAGIC, filter_socket.MAGIC)
_HELLO_SECONDS = 10.0
_MAX_UNAUTHENTICATED = 1024
# A killed process's socket can close before the driver has stopped its copies.
_GPU_QUIET_SECONDS = 1.0
_PEER_CREDENTIALS = struct.Struct("iII")


@dataclass
class _LocalWorker:
    socket: AsyncSocket
    connection: int
    unread: bytearray = field(default_factory=bytearray, repr=False)
    windows: dict[int, list[PageRef]] = field(default_factory=dict)
    """Once it is revoked: by lease, the pages that it may still be copying."""
    uses_gpu: bool = False


class LocalServer:
    def __init__(
        self,
        address: UnixAddress,
        access: Access,
        workers: WorkerRegistry,
        calls: CallServer,
        filters: FilterServer,
        bulk: BulkRequests,
    ) -> None:
        self._calls = calls
        self._filters = filters
        self._bulk = bulk
        self._path = memory_socket(address)
        self._host = workers.host
        self._tokens = access.tokens
        self._connections = workers
        self._workers: dict[int, _LocalWorker] = {}
        self._acceptor = Acceptor(
            [listen_unix(self._path)], self._serve, _MAX_UNAUTHENTICATED, bulk.threads
        )
        access.on_revoked.append(self._end_revoked)

    async def _serve(self, peer: AsyncSocket) -> None:
        async with asyncio.timeout(_HELLO_SECONDS):
            hello = await peer.receive(frames.HELLO.size)
        if (caller := self._calls.identify(peer, hello)) is not None:
            self._acceptor.mark_authenticated(peer)
            await self._calls.serve(peer, caller)
            return
        if hello.startswith(bulk_frames.MAGIC):
            await self._serve_bulk(peer, hello.removeprefix(bulk_frames.MAGIC))
            return
        magic, token = frames.HELLO.unpack(hello)
        caller = self._tokens.find(token.rstrip(b"\0")) if magic in _MAGICS else None
        # Shared memory shows every tenant's KV, so it takes a trusted worker.
        if caller is None or caller.role < Role.TRUSTED:
            await peer.send(frames.REFUSAL)
            return
        self._acceptor.mark_authenticated(peer)
        if magic == filter_socket.MAGIC:
            await self._filters.serve(peer)
        else:
            await self._share_memory(peer, caller)

    async def _serve_bulk(self, peer: AsyncSocket, hello: bytes) -> None:
        try:
            serve = await self._bulk.admit(peer, hello)
            self._acceptor.mark_authenticated(peer)
            await serve()
        except Error as error:
            log.debug("closed a bulk socket: %s", error)

    async def _share_memory(self, peer: AsyncSocket, caller: Caller) -> None:
        connection = self._connections.connect_local(caller)
        worker = self._workers[connection] = _LocalWorker(peer, connection)
        magic = frames.MAGIC if self._host.is_whole else frames.GROWING_MAGIC
        with contextlib.suppress(OSError):
            socket.send_fds(
                peer.raw, [frames.GREETING.pack(magic, connection)], [self._host.arena.fd]
            )
        await peer.receive_until_closed(partial(self._on_releases, worker))
        # Not in a `finally`: when the daemon stops, the worker may still be copying.
        del self._workers[connection]
        self._connections.disconnect(connection)
        pages = [one for window in worker.windows.values() for one in window]
        delay_seconds = _GPU_QUIET_SECONDS if worker.uses_gpu else 0
        asyncio.get_running_loop().call_later(delay_seconds, _release, pages)

    def _on_releases(self, worker: _LocalWorker, data: bytes) -> None:
        worker.unread += data
        whole = len(worker.unread) - len(worker.unread) % frames.RELEASE.size
        for (marked,) in frames.RELEASE.iter_unpack(worker.unread[:whole]):
            if (lease := marked & ~frames.FINISHED) != marked:
                self._connections.leases.finish(worker.connection, lease)
            self._connections.release(worker.connection, lease)
            if lease in worker.windows:
                _release(worker.windows.pop(lease))
                if not worker.windows:
                    worker.socket.shut_down()
        del worker.unread[:whole]

    def _end_revoked(self) -> None:
        for worker in self._workers.values():
            if self._connections.is_revoked(worker.connection):
                self._revoke(worker)

    def _revoke(self, worker: _LocalWorker) -> None:
        """Its leases end at once, but nothing can stop its copies, so their pages are set aside.

        A client unmaps the arena when its socket closes. That waits until it has released each
        window: it would answer by closing its own end in mid-copy, and nothing would tell of the
        copy's end.
        """
        connection = self._connections.leases.connections[worker.connection]
        worker.uses_gpu = connection.uses_gpu
        for number, lease in list(connection.leases.items()):
            # In `advance`, the worker is done with one window and has not heard of the next.
            if not lease.is_advancing and (pins := lease.pin_window()):
                worker.windows[number] = pins
            self._connections.release(worker.connection, number)
        self._connections.disconnect(worker.connection)
        found = worker.socket.raw.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size
        )
        log.warning(
            "process %d of user %d has lost its connection with its token, but it has mapped the "
            "daemon's memory; if it may be hostile, end it or restart the daemon",
            *_PEER_CREDENTIALS.unpack(found)[:2],
        )
        if not worker.windows:
            worker.socket.shut_down()

    def close(self) -> None:
        """Workers may still be copying, so their leases stay as they are."""
        self._acceptor.close()
        self._path.unlink(missing_ok=True)


def _release(pins: list[PageRef]) -> None:
    for pin in pins:
        pin.release()
