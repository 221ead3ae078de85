"""Calls to other nodes, on pooled sockets. Threads do the waiting, and move the bytes."""

import asyncio
import contextlib
import hashlib
import hmac
import logging
import secrets
import select
import socket
import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from google.protobuf.message import DecodeError

from kvtier.core.chunks import ChunkInfo
from kvtier.remote.fleet.secret import MAC_BYTES, Secret
from kvtier.remote.peers import protocol
from kvtier.tiers.base import Buffers
from kvtier.tiers.buffers import checksum
from kvtier.wire import frames
from kvtier.wire.deadline import Deadline
from kvtier.wire.flow import Flow, is_ready, tune
from kvtier.wire.v1.nodes_pb2 import Answer, MemberRecord, Question, ReadQuestion

log = logging.getLogger(__name__)

ASK_SECONDS = 2.0
_SILENCE_SECONDS = 3.0
# A trickle must not keep a restore, and the pages that it fills, for ever.
SLOWEST_BYTES_PER_SECOND = 4 * 2**20
_TURN_SECONDS = 0.1
_SHUN_SECONDS = 5.0
_SUSPECT_SECONDS = 10.0
_READERS, _ASKERS = 8, 32
_IDLE_SOCKETS_PER_NODE = _READERS


class _Failure(NamedTuple):
    at: float
    has_hung: bool


class PeerClient:
    """Each call gives None if the node fails. One that hangs is left alone for a while."""

    def __init__(
        self, secret: Callable[[], Secret | None], context: Callable[[], ssl.SSLContext]
    ) -> None:
        """`context` is for nodes with TLS. It checks nothing: their records name a certificate."""
        self._secret = secret
        self.context = context
        """Asked at each new socket, since this node's own certificate may be renewed."""
        self._readers = ThreadPoolExecutor(_READERS, "kvtier-peer-read")
        self._askers = ThreadPoolExecutor(_ASKERS, "kvtier-peer-ask")
        self._lock = threading.Lock()
        self._idle: defaultdict[str, list[tuple[socket.socket, float]]] = defaultdict(list)
        self._failures: dict[str, _Failure] = {}
        self._is_closed = False

    def is_suspect(self, node: str) -> bool:
        failure = self._failures.get(node)
        return failure is not None and time.monotonic() - failure.at < _SUSPECT_SECONDS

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
        node = member.node.id
        failure = self._failures.get(node)
        if failure and failure.has_hung and time.monotonic() - failure.at < _SHUN_SECONDS:
            return None
        try:
            with contextlib.ExitStack() as if_failed:
                connected = if_failed.enter_context(self._take(node) or self._open(member))
                answer = self._exchange(connected, question, into, seconds)
                if_failed.pop_all()
        except (OSError, DecodeError, UnicodeError) as error:
            with self._lock:
                is_news = node not in self._failures and not self._is_closed
                self._failures[node] = _Failure(time.monotonic(), isinstance(error, TimeoutError))
            if is_news:
                log.warning(
                    "the node %s fails on its bulk socket, port %d of %s: %s",
                    *(member.node.address, member.bulk_port, member.bulk_host, _explain(error)),
                )
            return None
        with self._lock:
            self._failures.pop(node, None)
            if self._is_closed or len(self._idle[node]) >= _IDLE_SOCKETS_PER_NODE:
                connected.close()
            else:
                self._idle[node].append((connected, time.monotonic()))
        return answer

    def _exchange(
        self, connected: socket.socket, question: Question, into: Buffers, seconds: float
    ) -> Answer:
        self._write(connected, protocol.encode(question))
        size_bytes = protocol.decode_length(self._read(connected, protocol.LENGTH.size, seconds))
        answer = Answer.FromString(self._read(connected, size_bytes))
        if into and not answer.refusal:
            if answer.size_bytes != question.read.size_bytes:
                raise ConnectionError("it offers a chunk of another size")
            self._finish(connected, Flow.over(into, receive=True), _SILENCE_SECONDS)
            expected = protocol.CHECKSUM.pack(checksum(question.read.key, into))
            if self._read(connected, len(expected)) != expected:
                raise ConnectionError("a chunk was damaged on its way")
        return answer

    def _take(self, node: str) -> socket.socket | None:
        with self._lock:
            while self._idle.get(node):
                idle, _ = self._idle[node].pop()
                if not is_ready(idle, select.POLLRDHUP, 0):
                    return idle
                idle.close()
        return None

    def _open(self, member: MemberRecord) -> socket.socket:
        if (secret := self._secret()) is None or self._is_closed:
            raise ConnectionError("this node is not in the fleet")
        with contextlib.ExitStack() as if_failed:
            opened = if_failed.enter_context(
                socket.create_connection((member.bulk_host, member.bulk_port), ASK_SECONDS)
            )
            unlisted = b""
            if member.certificate:
                opened = secured = if_failed.enter_context(self.context().wrap_socket(opened))
                shown = hashlib.sha256(secured.getpeercert(binary_form=True) or b"").digest()
                unlisted = b"" if shown == member.certificate else shown
            tune(opened)
            if self._read(opened, len(frames.MAGIC)) != frames.MAGIC:
                raise ConnectionError("something other than kvtier answers")
            node, nonce = member.node.id, secrets.token_bytes(protocol.NONCE_BYTES)
            self._write(opened, frames.HELLO.pack(frames.NODE_MAGIC, int(node, 16), nonce))
            its_nonce = self._read(opened, protocol.NONCE_BYTES)
            ours, its = protocol.proofs(secret, node, nonce, its_nonce, unlisted)
            self._write(opened, ours)
            if not hmac.compare_digest(self._read(opened, MAC_BYTES), its):
                raise ConnectionError("it does not have the fleet's secret")
            if_failed.pop_all()
        return opened

    def _write(self, connected: socket.socket, data: bytes) -> None:
        self._finish(connected, Flow.over([data], receive=False), ASK_SECONDS)

    def _read(
        self, connected: socket.socket, size_bytes: int, seconds: float = ASK_SECONDS
    ) -> bytes:
        data = bytearray(size_bytes)
        self._finish(connected, Flow.over([data], receive=True), seconds)
        return bytes(data)

    def _finish(self, connected: socket.socket, flow: Flow, silence_seconds: float) -> None:
        give_up_at = time.monotonic() + silence_seconds
        while not flow.is_done:
            if self._is_closed:
                raise ConnectionError("this daemon is stopping")
            moved_bytes = flow.pump(connected, _TURN_SECONDS, _TURN_SECONDS)
            now = time.monotonic()
            earned_seconds = moved_bytes / SLOWEST_BYTES_PER_SECOND
            give_up_at = min(give_up_at + earned_seconds, now + silence_seconds)
            if now > give_up_at and not flow.is_done:
                raise TimeoutError("it did not answer in time")

    def tidy(self, idle_seconds: float = protocol.IDLE_SECONDS / 2) -> None:
        cutoff = time.monotonic() - idle_seconds
        with self._lock:
            for node, sockets in list(self._idle.items()):
                while sockets and sockets[0][1] <= cutoff:
                    sockets.pop(0)[0].close()
                if not sockets:
                    del self._idle[node]
            self._failures = {node: one for node, one in self._failures.items() if one.at > cutoff}

    def close(self) -> None:
        self._is_closed = True
        for threads in (self._askers, self._readers):
            threads.shutdown()
        self.tidy(0.0)


def _explain(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return f"{error}; under mutual TLS, its tls_client_ca must accept this node's tls_cert"
    if isinstance(error, ConnectionRefusedError | TimeoutError):
        return f"{error}; if it is running, check its advertise and bulk_port"
    return str(error)
