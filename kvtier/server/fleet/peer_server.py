"""This node's end of other nodes' sockets. remote/peers/protocol.py describes the traffic."""

import asyncio
import hmac
import secrets
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from kvtier.cache import CacheManager
from kvtier.core.errors import InvalidArgument, PermissionDenied, Unavailable
from kvtier.memory.pages import PageRef, Scratch
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.members import Members
from kvtier.remote.fleet.secret import MAC_BYTES
from kvtier.remote.peers import protocol
from kvtier.remote.peers.answers import Responder
from kvtier.remote.peers.client import ASK_SECONDS, SLOWEST_BYTES_PER_SECOND
from kvtier.remote.peers.source import PeerSource
from kvtier.server.net.nixl import Attachment, NixlCopier, decline
from kvtier.tiers.buffers import checksum
from kvtier.transfer import Piece
from kvtier.transfer.leases import Connection
from kvtier.wire.deadline import Deadline
from kvtier.wire.nixl.agent import NixlError
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.v1.nodes_pb2 import Answer, Question, ReadQuestion

_MAX_SOCKETS = 8192
_SEND_SECONDS = 5.0


@dataclass(eq=False)
class PeerServer:
    directory: Directory
    members: Members
    responder: Responder
    cache: CacheManager
    source: PeerSource
    nixl: NixlCopier | None = None

    def __post_init__(self) -> None:
        self._sockets = 0
        # All other nodes together may hold what one worker may.
        self._peer_reads = Connection(self.cache.host.tier.capacity_bytes // 4, is_remote=True)

    async def greet(self, peer: AsyncSocket, node: int, nonce: bytes, fingerprint: bytes) -> None:
        secret, our_id = self.directory.secret, self.members.id
        if secret is None or node != int(our_id, 16) or self._sockets >= _MAX_SOCKETS:
            raise PermissionDenied("it is meant for another node, or too many sockets are open")
        our_nonce = secrets.token_bytes(protocol.NONCE_BYTES)
        await peer.send(our_nonce)
        proof = await peer.receive(MAC_BYTES)
        for certificate in (b"", fingerprint):
            its, ours = protocol.proofs(secret, our_id, nonce, our_nonce, certificate)
            if hmac.compare_digest(proof, its):
                return await peer.send(ours)
        raise PermissionDenied("it does not have the fleet's secret")

    async def serve_requests(self, peer: AsyncSocket) -> None:
        self._sockets += 1
        nixl = Attachment(self.nixl) if self.nixl else None
        try:
            while True:
                async with asyncio.timeout(protocol.IDLE_SECONDS):
                    size_bytes = protocol.decode_length(await peer.receive(protocol.LENGTH.size))
                    question = Question.FromString(await peer.receive(size_bytes))
                if question.HasField("read"):
                    await self._serve_read(peer, question.read, nixl)
                elif question.HasField("attach"):
                    is_taken = nixl is not None and await nixl.attach(question.attach)
                    await _send(peer, Answer(refusal="" if is_taken else "NIXL can't be used"))
                else:
                    await _send(peer, await self.responder.answer(question))
                # A socket that always has a question waiting would keep the loop to itself.
                await asyncio.sleep(0)
        except DecodeError:
            raise InvalidArgument("a question is malformed") from None
        finally:
            self._sockets -= 1
            if nixl is not None:
                nixl.close()

    async def _serve_read(
        self, peer: AsyncSocket, read: ReadQuestion, nixl: Attachment | None
    ) -> None:
        chunk = self.cache.local(read.key)
        if chunk is None or chunk.info.size_bytes != read.size_bytes:
            return await _send(peer, Answer(refusal="the chunk is not here"))
        piece = Piece.whole((chunk,))
        if not (
            grant := await self._peer_reads.wait_to_claim(piece, "", Deadline.after(ASK_SECONDS))
        ):
            return await _send(peer, Answer(refusal="too many chunks are being lent"))
        self.source.served_reads += 1
        try:
            grant.pages = await self.cache.loader.stage(chunk)
            if grant.pages is None:
                return await _send(peer, Answer(refusal="the chunk can't be read"))
            # Scratch memory is not registered.
            if not (read.by_nixl and nixl and nixl.is_attached) or isinstance(grant.pages, Scratch):
                nixl = None
            await _send(peer, Answer(size_bytes=read.size_bytes, by_nixl=nixl is not None))
            buffers = self.cache.loader.views(grant.pages)
            async with asyncio.timeout(_SEND_SECONDS + read.size_bytes / SLOWEST_BYTES_PER_SECOND):
                if nixl is None:
                    await peer.transfer(IoVector.over(buffers, receive=False))
                else:
                    await self._send_by_nixl(peer, nixl, grant.pages)
                # Meanwhile the other node works out its own.
                digest = await asyncio.to_thread(checksum, read.key, buffers)
                await peer.send(protocol.CHECKSUM.pack(digest))
            self.cache.counters["lent_bytes"] += read.size_bytes
        finally:
            self.source.served_reads -= 1
            grant.release()

    async def _send_by_nixl(self, peer: AsyncSocket, nixl: Attachment, pages: PageRef) -> None:
        def count(size_bytes: int) -> None:
            self.cache.counters["nixl_bytes"] += size_bytes

        try:
            await nixl.serve(peer, pages.runs, [pages], count, fills_pages=False)
        except NixlError as error:
            await decline(peer)
            raise Unavailable(str(error)) from None


async def _send(peer: AsyncSocket, answer: Answer) -> None:
    async with asyncio.timeout(_SEND_SECONDS):
        await peer.send(protocol.encode(answer))
