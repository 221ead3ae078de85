"""The daemon's end of the call sockets. wire/rpc/call_frames.py describes what travels on them."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable

import grpc

from kvtier.core.errors import Error
from kvtier.core.limits import MAX_MESSAGE_BYTES
from kvtier.server.auth.access import Access
from kvtier.server.auth.tokens import Caller, Role
from kvtier.server.rpc.guard import Call, Method, deadline_within
from kvtier.wire.rpc import call_frames as frames
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.status import to_status
from kvtier.wire.transports.bulk_frames import KEY_BYTES

log = logging.getLogger(__name__)

MAX_SOCKETS = 4096
_READ_BYTES = 64 * 2**10
# After so much, the loop turns to the other sockets.
_TURN_BYTES = 256 * 2**10


class _CallSocket:
    """Serves one socket's calls in the task that it is made in, so a call costs no task."""

    def __init__(self, peer: AsyncSocket, caller: Caller, methods: dict[bytes, Method]) -> None:
        self.caller = caller
        self._peer = peer
        self._methods = methods
        self._loop = asyncio.get_running_loop()
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        self._unread = bytearray()
        self._next: asyncio.Future[tuple[Method, bytes, float]] = self._loop.create_future()
        """Done for as long as its call is under way."""
        self._is_ending = False

    async def serve(self) -> None:
        fd = self._peer.raw.fileno()
        self._loop.add_reader(fd, self._read)
        try:
            await self._peer.send(frames.OK)
            while not self._is_ending:
                await self._next
                if self.caller.is_revoked:
                    return
                await self._answer(*self._next.result())
                self._next = self._loop.create_future()
        finally:
            self._loop.remove_reader(fd)

    def end(self) -> None:
        """After the call that is under way."""
        self._is_ending = True
        if not self._next.done():
            self._hang_up()

    def _hang_up(self) -> None:
        self._loop.remove_reader(self._peer.raw.fileno())
        self.task.cancel()

    def _read(self) -> None:
        """It reads on past a call, so one that its worker has given up already is never begun."""
        try:
            turn_end = len(self._unread) + _TURN_BYTES
            while data := self._peer.receive_now(_READ_BYTES):
                if self._next.done():
                    raise ConnectionError("the worker did not await its answer")
                self._unread += data
                if len(self._unread) >= turn_end and not self._peer.has_buffered:
                    break
            self._take_call()
        except OSError as error:
            log.debug("closed a call socket: %r", error)
            self._hang_up()

    def _take_call(self) -> None:
        unread = self._unread
        if len(unread) < frames.CALL.size:
            return
        size_bytes, milliseconds, path_bytes = frames.CALL.unpack_from(unread)
        start = frames.CALL.size + path_bytes
        if size_bytes > MAX_MESSAGE_BYTES or len(unread) > start + size_bytes:
            raise ConnectionError("a call has the wrong size")
        if len(unread) == start + size_bytes:
            if (method := self._methods.get(bytes(unread[frames.CALL.size : start]))) is None:
                raise ConnectionError("a call names no method that is served here")
            self._next.set_result((method, bytes(memoryview(unread)[start:]), milliseconds / 1000))
            unread.clear()

    async def _answer(self, method: Method, request: bytes, seconds: float) -> None:
        began_at, code, retry_seconds = time.monotonic(), grpc.StatusCode.CANCELLED, 0.0
        try:
            message = await method.answer(request, Call(self.caller, deadline_within(seconds)))
            code = grpc.StatusCode.OK
        except Error as error:
            code, details, _ = to_status(error)
            message = details.encode(errors="replace")
            retry_seconds = getattr(error, "retry_after", 0.0)
        except Exception as error:
            log.exception("%s failed", method.path)
            code, message = grpc.StatusCode.UNKNOWN, f"Unexpected {type(error)}".encode()
        finally:
            method.on_end(code.name, time.monotonic() - began_at)
        answer = frames.ANSWER.pack(len(message), code.value[0], retry_seconds) + message
        if (sent_bytes := self._peer.send_now(answer)) < len(answer):
            async with asyncio.timeout_at(began_at + seconds):
                await self._peer.send(memoryview(answer)[sent_bytes:])


class CallServer:
    """Takes over sockets of the memory socket's and the bulk port's listeners."""

    def __init__(self, access: Access) -> None:
        self.key = secrets.token_bytes(KEY_BYTES)
        """Tells this daemon from another that a worker may find on the bulk port."""
        self._access = access
        self._methods: dict[bytes, Method] = {}
        self._sockets: set[_CallSocket] = set()
        access.on_revoked.append(self._end_revoked)

    def start(self, methods: Iterable[Method]) -> None:
        self._methods = {
            method.path.encode(): method
            for method in methods
            if method.role is Role.WORKER and not (method.takes_stream or method.gives_stream)
        }

    async def stop(self, grace_seconds: float) -> None:
        self._methods = {}
        if tasks := [socket.task for socket in self._sockets]:
            for socket in self._sockets:
                socket.end()
            await asyncio.wait(tasks, timeout=grace_seconds)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def identify(self, peer: AsyncSocket, hello: bytes) -> Caller | None:
        """None unless it is a worker."""
        magic, token = frames.HELLO.unpack(hello)
        certificates, names = self._access.certificates, peer.certificate_names
        if certificates is not None and names is not None:
            caller: Caller | None = certificates.find(names)
        else:
            caller = self._access.tokens.find(token.rstrip(b"\0"))
        return caller if caller and caller.role >= Role.WORKER and magic == frames.MAGIC else None

    async def serve(self, peer: AsyncSocket, caller: Caller) -> None:
        if self._methods and len(self._sockets) < MAX_SOCKETS and not caller.is_revoked:
            socket = _CallSocket(peer, caller, self._methods)
            self._sockets.add(socket)
            try:
                await socket.serve()
            finally:
                self._sockets.remove(socket)

    def _end_revoked(self) -> None:
        for socket in self._sockets:
            if socket.caller.is_revoked:
                socket.end()
