"""Calls to other nodes, on pooled sockets. Threads do the waiting, and move the bytes."""

import asyncio
import hashlib
import hmac
import logging
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from google.protobuf.message import DecodeError

from kvtier.core.chunks import ChunkInfo
from kvtier.remote.fleet.secret import MAC_BYTES, Secret
from kvtier.remote.peers import protocol
from kvtier.threads.breaker import Breaker
from kvtier.threads.interrupts import undoing
from kvtier.threads.outage import Outage
from kvtier.tiers.base import Buffers
from kvtier.tiers.buffers import checksum, scatter, window
from kvtier.wire.address import TcpAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.nixl.frames import PROBE_SECONDS
from kvtier.wire.nixl.staging import PIECE_BYTES, Declined, Lane, Staging
from kvtier.wire.security.tls import TlsContext, TlsError
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.sockets.blocking import BlockingSocket, connect, try_addresses
from kvtier.wire.sockets.pool import SocketPool
from kvtier.wire.transports import bulk_frames
from kvtier.wire.v1.nodes_pb2 import Answer, MemberRecord, Question, ReadQuestion

log = logging.getLogger(__name__)

ASK_SECONDS = 2.0
_SILENCE_SECONDS = 3.0
# A trickle must not keep a restore, and the pages that it fills, for ever.
SLOWEST_BYTES_PER_SECOND = 4 * 2**20
_SLOWEST_NIXL_BYTES_PER_SECOND = 16 * 2**20
_PAUSE_AFTER_HANG_SECONDS = 5.0
_SUSPECT_SECONDS = 10.0
_READERS, _ASKERS = 8, 32


class PeerClient:
    """Each call gives None if the node fails. One that hangs is left alone for a while."""

    def __init__(
        self,
        secret: Callable[[], Secret | None],
        context: Callable[[], TlsContext],
        nixl: Staging | None = None,
    ) -> None:
        """`context` is for nodes with TLS. It checks nothing: their records name a certificate."""
        self._secret = secret
        self._nixl = nixl
        self.context = context
        """Asked at each new socket, since this node's own certificate may be renewed."""
        self._readers = ThreadPoolExecutor(_READERS, "kvtier-peer-read")
        self._askers = ThreadPoolExecutor(_ASKERS, "kvtier-peer-ask")
        self._pool = SocketPool(_READERS + _ASKERS, max_idle_per_destination=_READERS)
        self._breakers: dict[str, Breaker] = {}
        """Of the nodes that have failed lately."""
        self._outages: dict[str, Outage] = {}
        """By address, which a node keeps when it is replaced."""
        self._is_closed = False

    def is_suspect(self, node: str) -> bool:
        breaker = self._breakers.get(node)
        return breaker is not None and breaker.has_failed_within(_SUSPECT_SECONDS)

    def ask(
        self, member: MemberRecord, question: Question, seconds: float = ASK_SECONDS
    ) -> asyncio.Future[Answer | None]:
        """Cancelling it is harmless."""
        loop, queued = asyncio.get_running_loop(), Deadline.after(seconds)

        def call() -> Answer | None:
            return self._call(member, question, (), seconds) if queued.left_seconds else None

        return loop.run_in_executor(self._askers, call)

    async def ask_all(
        self, members: Sequence[MemberRecord], question: Question, deadline: Deadline
    ) -> dict[str, Answer]:
        """The answers that come in time, by node."""
        asked = {member.node.id: self.ask(member, question) for member in members}
        if asked:
            await asyncio.wait(asked.values(), timeout=deadline.within(ASK_SECONDS).left_seconds)
        done = {node: one.result() for node, one in asked.items() if one.done()}
        return {node: answer for node, answer in done.items() if answer is not None}

    def read(
        self, member: MemberRecord, chunk: ChunkInfo, into: Buffers
    ) -> asyncio.Future[Answer | None]:
        """Unless it refuses, `into` holds the chunk. Never cancel it: a thread writes there."""
        question = Question(read=ReadQuestion(key=chunk.key, size_bytes=chunk.size_bytes))
        return asyncio.get_running_loop().run_in_executor(
            self._readers, self._call, member, question, into, _SILENCE_SECONDS
        )

    def _call(
        self, member: MemberRecord, question: Question, into: Buffers, seconds: float
    ) -> Answer | None:
        node, address = member.node.id, member.node.address
        breaker = self._breakers.get(node)
        if self._is_closed or (breaker is not None and breaker.wait_seconds):
            return None
        exchange = partial(_exchange, question, into, seconds)
        run = partial(self._pool.run, node, partial(self._open, member), deadline=_soon())
        try:
            try:
                by_nixl = partial(self._read_by_nixl, member, question, into)
                answer = run(by_nixl if into and self._nixl else exchange)
            except Declined:
                answer = run(exchange)
        except (OSError, DecodeError, UnicodeError) as error:
            breaker = self._breakers.setdefault(node, Breaker(1, pause_seconds=0.0))
            pause_seconds = _PAUSE_AFTER_HANG_SECONDS if isinstance(error, TimeoutError) else None
            breaker.failed(str(error), pause_seconds)
            if not self._is_closed:
                self._outages.setdefault(address, Outage(log, f"the node {address}")).failed(
                    f"on its bulk socket, port {member.bulk_port} of {member.bulk_host}, "
                    f"{_explain(error)}"
                )
            return None
        self._breakers.pop(node, None)
        if outage := self._outages.get(address):
            outage.succeeded()
        return answer

    def _read_by_nixl(
        self, member: MemberRecord, question: Question, into: Buffers, socket: BlockingSocket
    ) -> Answer:
        """Or over the socket, for as long as NIXL does not get through to that node."""
        answers: list[Answer] = []

        def attach(message: bytes) -> bool:
            seconds = PROBE_SECONDS + ASK_SECONDS
            return not _exchange(Question(attach=message), (), seconds, socket).refusal

        def work(lane: Lane) -> None:
            offer = Question(read=question.read)
            offer.read.by_nixl = True
            answers.append(_exchange(offer, into, _SILENCE_SECONDS, socket, lane))

        if self._nixl is not None and self._nixl.run(member.node.address, socket, attach, work):
            return answers[0]
        return _exchange(question, into, _SILENCE_SECONDS, socket)

    def _open(self, member: MemberRecord) -> BlockingSocket:
        if (secret := self._secret()) is None:
            raise ConnectionError("this node is not in the fleet")
        attempt = partial(connect, tls=self.context() if member.certificate else None)
        opened = try_addresses(TcpAddress(member.bulk_host, member.bulk_port), _soon(), attempt)
        undoing(partial(_authenticate, opened, member, secret), opened.close)
        return opened

    def close_idle(self) -> None:
        idle_seconds = protocol.IDLE_SECONDS / 2
        self._pool.close_idle(idle_seconds)
        for node, breaker in self._breakers.copy().items():
            if breaker.is_tripped and not breaker.has_failed_within(idle_seconds):
                self._breakers.pop(node, None)

    def close(self) -> None:
        self._is_closed = True
        self._pool.close()
        for threads in (self._askers, self._readers):
            threads.shutdown()
        if self._nixl is not None:
            self._nixl.close()


def _soon() -> Deadline:
    return Deadline.after(ASK_SECONDS)


def _authenticate(socket: BlockingSocket, member: MemberRecord, secret: Secret) -> None:
    unlisted = b""
    if socket.tls is not None:
        shown = hashlib.sha256(socket.tls.certificate).digest()
        unlisted = b"" if shown == member.certificate else shown
    socket.expect(bulk_frames.MAGIC, "something other than kvtier answers", _soon())
    node, nonce = member.node.id, secrets.token_bytes(protocol.NONCE_BYTES)
    socket.send(bulk_frames.HELLO.pack(bulk_frames.NODE_MAGIC, int(node, 16), nonce), _soon())
    its_nonce = socket.receive(protocol.NONCE_BYTES, _soon())
    ours, its = protocol.proofs(secret, node, nonce, its_nonce, unlisted)
    socket.send(ours, _soon())
    if not hmac.compare_digest(socket.receive(MAC_BYTES, _soon()), its):
        raise ConnectionError("it does not have the fleet's secret")


def _exchange(
    question: Question,
    into: Buffers,
    seconds: float,
    socket: BlockingSocket,
    lane: Lane | None = None,
) -> Answer:
    socket.send(protocol.encode(question), _soon())
    length = socket.receive(protocol.LENGTH.size, Deadline.after(seconds))
    answer = Answer.FromString(socket.receive(protocol.decode_length(length), _soon()))
    if into and not answer.refusal:
        if answer.size_bytes != question.read.size_bytes:
            raise ConnectionError("it offers a chunk of another size")
        if lane is not None and answer.by_nixl:
            _receive_pieces(lane, into, answer.size_bytes)
        else:
            vector = IoVector.over(into, receive=True)
            socket.transfer(vector, Deadline.after(_SILENCE_SECONDS), SLOWEST_BYTES_PER_SECOND)
        expected = protocol.CHECKSUM.pack(checksum(question.read.key, into))
        socket.expect(expected, "a chunk was damaged on its way", _soon())
    return answer


def _receive_pieces(lane: Lane, into: Buffers, size_bytes: int) -> None:
    def drain(at: int, data: memoryview) -> None:
        scatter(data, window(into, at * PIECE_BYTES, (at + 1) * PIECE_BYTES))

    sizes = [min(PIECE_BYTES, size_bytes - at) for at in range(0, size_bytes, PIECE_BYTES)]
    seconds = _SILENCE_SECONDS + size_bytes / _SLOWEST_NIXL_BYTES_PER_SECOND
    lane.move(sizes, None, drain, Deadline.after(seconds))


def _explain(error: Exception) -> str:
    if isinstance(error, TlsError):
        return f"{error}; under mutual TLS, its tls_client_ca must accept this node's tls_cert"
    if isinstance(error, ConnectionRefusedError | TimeoutError):
        return f"{error}; if it is running, check its advertise and bulk_port"
    return str(error)
