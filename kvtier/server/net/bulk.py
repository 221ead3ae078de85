"""The bulk port, where workers' bulk sockets, their call sockets and other nodes arrive."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from kvtier.core.errors import Error, InvalidArgument
from kvtier.server.auth.tls import ServerTls
from kvtier.server.net.bulk_requests import BulkRequests
from kvtier.server.net.calls import CallServer
from kvtier.wire.rpc import call_frames
from kvtier.wire.security.watched import Watched
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.listen import Acceptor, listen_tcp
from kvtier.wire.transports import bulk_frames

log = logging.getLogger(__name__)

MAX_UNAUTHENTICATED = 256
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
        requests: BulkRequests,
        calls: CallServer,
        nodes: NodeServer | None = None,
    ) -> None:
        self._calls = calls
        self._nodes = nodes
        self._tls = tls
        self._requests = requests
        listening = listen_tcp(ips, port)
        self.port: int = listening[0].getsockname()[1]
        self._acceptor = Acceptor(listening, self._serve, MAX_UNAUTHENTICATED, requests.threads)

    async def close(self) -> None:
        self._acceptor.close()
        await self._acceptor.wait_closed()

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
        hello = await peer.receive(bulk_frames.HELLO.size)
        magic, connection, key = bulk_frames.HELLO.unpack(hello)
        if magic == bulk_frames.NODE_MAGIC and (nodes := self._nodes) is not None:
            await nodes.greet(peer, connection, key, fingerprint)
            return lambda: nodes.serve_requests(peer)
        if magic == call_frames.MAGIC and hmac.compare_digest(key, self._calls.key):
            await peer.send(bulk_frames.OK)
            caller = self._calls.identify(peer, await peer.receive(call_frames.HELLO.size))
            if caller is None:
                raise InvalidArgument("its caller is no worker")
            return lambda: self._calls.serve(peer, caller)
        return await self._requests.admit(peer, hello)
