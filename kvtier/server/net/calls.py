"""The daemon's end of the call sockets. wire/rpc/call_frames.py describes what travels on them."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import grpc
from google.protobuf.message import Message

from kvtier.core.errors import Error
from kvtier.core.limits import MAX_MESSAGE_BYTES
from kvtier.server.auth.access import Access
from kvtier.server.auth.tokens import Caller, Role
from kvtier.server.net.inline import InlineCopies
from kvtier.server.rpc.guard import Call, Method, deadline_within
from kvtier.wire.rpc import call_frames as frames
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.base import IoVector, max_open_files
from kvtier.wire.status import to_status
from kvtier.wire.transports.bulk_frames import KEY_BYTES

log = logging.getLogger(__name__)

MAX_SOCKETS = 4096
# One tenant leaves sockets for the others.
_HELD_PER_FREE = 3
# They stay open when idle, and must not keep a new worker or an admin out.
_FILES_SHARE = 1 / 4
_OK = grpc.StatusCode.OK


class _Frame(NamedTuple):
    method: Method
    message: memoryview
    kv_bytes: int
    kv_head: bytes
    """What was read of the KV, along with the message."""
    room_bytes: int
    timeout_seconds: float


class _CallSocket:
    """Serves one socket's calls in the task that it is made in, so a call costs no task."""

    def __init__(
        self, peer: AsyncSocket, caller: Caller, methods: dict[bytes, Method], inline: InlineCopies
    ) -> None:
        self.caller = caller
        self._peer = peer
        self._methods = methods
        self._inline = inline
        self._loop = asyncio.get_running_loop()
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        self._head = b""
        """The start of a call, until its path has come."""
        self._filling: tuple[_Frame, IoVector] | None = None
        self._next: asyncio.Future[_Frame] = self._loop.create_future()
        """Done for as long as its call is under way."""
        self._is_paused = False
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
                if self._next.result().kv_bytes:
                    await self._receive_kv(self._next.result())
                await self._answer(self._next.result())
                self._next = self._loop.create_future()
                self._resume()
        finally:
            self._loop.remove_reader(fd)
            del self.task  # A cancelled task's traceback refers to this.

    def end(self) -> None:
        """After the call that is under way."""
        self._is_ending = True
        if not self._next.done():
            self._hang_up()

    def _hang_up(self) -> None:
        self._loop.remove_reader(self._peer.raw.fileno())
        self.task.cancel()

    def _read(self) -> None:
        try:
            if self._next.done():
                return self._read_too_soon()
            if self._filling is None:
                self._read_head()
            while self._filling is not None:
                frame, rest = self._filling
                moved_bytes = self._peer.pump(rest, 0, 0)
                if rest.is_done:
                    self._filling = None
                    self._take(frame)
                elif not (moved_bytes and self._peer.has_buffered):
                    break
        except OSError as error:
            log.debug("closed a call socket: %r", error)
            self._hang_up()

    def _read_too_soon(self) -> None:
        if self._peer.is_closed:
            raise ConnectionResetError("the worker has given its call up")
        self._pause()

    def _pause(self) -> None:
        """Leave what comes in the socket, until `_resume`."""
        self._is_paused = True
        self._loop.remove_reader(self._peer.raw.fileno())

    def _resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._loop.add_reader(self._peer.raw.fileno(), self._read)

    def _read_head(self) -> None:
        data = self._head = self._head + self._peer.receive_now(frames.FIRST_READ_BYTES)
        if len(data) < frames.CALL.size:
            return
        message_bytes, kv_bytes, room_bytes, timeout_ms, path_bytes = frames.CALL.unpack_from(data)
        message_at = frames.CALL.size + path_bytes
        if len(data) < message_at:
            return
        if (method := self._methods.get(data[frames.CALL.size : message_at])) is None:
            raise ConnectionError("a call names no method that is served here")
        kv_at, end = message_at + message_bytes, message_at + message_bytes + kv_bytes
        if message_bytes > MAX_MESSAGE_BYTES or kv_bytes > frames.MAX_KV_BYTES or len(data) > end:
            raise ConnectionError("a call has the wrong size")
        self._head, whole, rest = b"", memoryview(data), None
        if len(data) < kv_at:
            whole, rest = IoVector.completing(data, kv_at)
        frame = _Frame(
            method, whole[message_at:kv_at], kv_bytes, data[kv_at:], room_bytes, timeout_ms / 1000
        )
        if rest is None:
            self._take(frame)
        else:
            self._filling = frame, rest

    def _take(self, frame: _Frame) -> None:
        # After a stall, it could otherwise undo a later call that came on another socket.
        if self._peer.is_closed:
            raise ConnectionResetError("the worker has given its call up")
        self._next.set_result(frame)

    async def _receive_kv(self, frame: _Frame) -> None:
        """An error ends the socket, which is in mid-call."""
        self._pause()
        request = frame.method.decode(frame.message, self.caller)
        await self._inline.write(self._peer, request, frame.kv_bytes, frame.kv_head)
        self._resume()

    async def _answer(self, frame: _Frame) -> None:
        method, began_at = frame.method, time.monotonic()
        code, text, retry_seconds = grpc.StatusCode.CANCELLED, "", 0.0
        try:
            call = Call(self.caller, deadline_within(frame.timeout_seconds))
            request, call = method.decode_call(frame.message, call)
            response: Message = await method.serve(request, call)
            code = _OK
        except Error as error:
            code, text, _ = to_status(error)
            retry_seconds = getattr(error, "retry_after", 0.0)
        except Exception as error:
            log.exception("%s failed", method.path)
            code, text = grpc.StatusCode.UNKNOWN, f"Unexpected {type(error)}"
        finally:
            method.on_end("OK" if code is _OK else code.name, time.monotonic() - began_at)
        if code is not _OK:
            message = text.encode(errors="replace")
            answer = frames.ANSWER.pack(len(message), 0, code.value[0], retry_seconds) + message
        elif frame.room_bytes and await self._inline.answer(
            self._peer, request, response, frame.room_bytes
        ):
            return
        else:
            message = response.SerializeToString()
            answer = frames.ANSWER.pack(len(message), 0, 0, 0.0) + message
        if (sent_bytes := self._peer.send_now(answer)) < len(answer):
            async with asyncio.timeout_at(began_at + frame.timeout_seconds):
                await self._peer.send(memoryview(answer)[sent_bytes:])


class CallServer:
    """Takes over sockets of the memory socket's and the bulk port's listeners."""

    def __init__(self, access: Access, inline: InlineCopies) -> None:
        self.key = secrets.token_bytes(KEY_BYTES)
        """Tells this daemon from another that a worker may find on the bulk port."""
        self._access = access
        self._inline = inline
        self._methods: dict[bytes, Method] = {}
        self._sockets: set[_CallSocket] = set()
        self._held: Counter[str] = Counter()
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
        free = min(MAX_SOCKETS, _FILES_SHARE * max_open_files()) - len(self._sockets)
        has_room = self._held[caller.tenant] < _HELD_PER_FREE * free
        if self._methods and has_room and not caller.is_revoked:
            socket = _CallSocket(peer, caller, self._methods, self._inline)
            self._sockets.add(socket)
            self._held[caller.tenant] += 1
            try:
                await socket.serve()
            except Error as error:
                log.debug("closed a call socket: %s", error)
            finally:
                self._sockets.remove(socket)
                self._held[caller.tenant] -= 1

    def _end_revoked(self) -> None:
        for socket in self._sockets:
            if socket.caller.is_revoked:
                socket.end()
