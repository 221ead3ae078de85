"""The worker's end of the call sockets. call_frames.py describes what travels on them.

Each call has a socket to itself, which is kept for the next. So no thread hands an answer to
another, a small call never waits behind a large one, and closing the socket cancels the call.
"""

import contextlib
import math
import os
import threading
import weakref
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvtier.core.limits import MAX_MESSAGE_BYTES
from kvtier.threads.interrupts import finishing
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc import call_frames as frames
from kvtier.wire.rpc.call_route import CallRoute, is_interrupt
from kvtier.wire.security.credentials import Credentials
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.sockets.blocking import BlockingSocket
from kvtier.wire.status import Status, status_of

_MAX_SOCKETS = 128


class Request(NamedTuple):
    path: bytes
    message: bytes
    kv: memoryview
    room_bytes: int
    """For KV that comes with the answer."""


class Answer(NamedTuple):
    message: bytes
    kv: memoryview


@dataclass(eq=False, slots=True)
class _Checkout:
    socket: BlockingSocket | None = None


class CallSockets:
    """Safe across threads, fork and interrupts."""

    def __init__(self, route: CallRoute, credentials: Credentials) -> None:
        self.route = route
        self._credentials = credentials
        self._is_closed = False
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        """Also in a forked child, where the socket layer has closed the parent's sockets."""
        self._idle: list[tuple[BlockingSocket, object]] = []
        """Each with the credentials that it has shown."""
        self._busy: set[_Checkout] = set()
        self._closing = threading.RLock()

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    def call(self, request: Request, deadline: Deadline) -> Answer | Status | None:
        """None leaves the call to gRPC. The daemon may have had it even so."""
        if len(self._busy) >= _MAX_SOCKETS or len(request.message) > MAX_MESSAGE_BYTES:
            return None
        checkout = _Checkout()
        attempt = partial(self._attempt, checkout, request, deadline)
        return finishing(attempt, partial(self._check_in, checkout))

    def _attempt(
        self, checkout: _Checkout, request: Request, deadline: Deadline
    ) -> Answer | Status | None:
        self._busy.add(checkout)
        token = self._credentials.token
        shown = token, self._credentials.tls
        self._take_idle(checkout, shown)
        socket = checkout.socket = checkout.socket or self.route.open(token, deadline)
        if socket is None or self._is_closed:
            return None
        try:
            answer = _exchange(socket, request, deadline)
        except OSError as error:
            if is_interrupt(error, deadline):
                raise
            if deadline.left_seconds:
                self._close_idle()  # They have most likely gone the same way.
            return None
        checkout.socket = None
        self._idle.append((socket, shown))
        if self._is_closed:
            self._close_idle()
        return answer

    def _take_idle(self, checkout: _Checkout, shown: object) -> None:
        while checkout.socket is None:
            try:
                checkout.socket, its_shown = self._idle.pop()
            except IndexError:
                return
            if its_shown != shown:
                self._discard(checkout)

    def _check_in(self, checkout: _Checkout) -> None:
        if checkout.socket is not None:
            self._discard(checkout)
        self._busy.discard(checkout)

    def _discard(self, checkout: _Checkout) -> None:
        with self._closing:
            if checkout.socket is not None:
                checkout.socket.close()
            checkout.socket = None

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def close(self) -> None:
        """Calls that are under way go on, until `cancel`."""
        self._is_closed = True
        self._close_idle()

    def cancel(self) -> None:
        with self._closing:
            for checkout in self._busy.copy():
                if (socket := checkout.socket) is not None:
                    socket.shut_down()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self._close_idle()


def _exchange(socket: BlockingSocket, request: Request, deadline: Deadline) -> Answer | Status:
    path, message, kv, room_bytes = request
    timeout_ms = math.ceil(1000 * deadline.left_seconds)
    head = frames.CALL.pack(len(message), len(kv), room_bytes, timeout_ms, len(path)) + path
    if len(message) + len(kv) <= frames.FIRST_READ_BYTES:
        socket.send(b"".join((head, message, kv)), deadline)
    else:
        socket.transfer(IoVector.over((head, message, kv), receive=False), deadline)
    data = socket.receive_some(frames.FIRST_READ_BYTES, deadline)
    if len(data) < frames.ANSWER.size:
        data += socket.receive(frames.ANSWER.size - len(data), deadline)
    message_bytes, kv_bytes, code, retry_seconds = frames.ANSWER.unpack_from(data)
    kv_at = frames.ANSWER.size + message_bytes
    if message_bytes > MAX_MESSAGE_BYTES or kv_bytes > room_bytes or len(data) > kv_at + kv_bytes:
        raise ConnectionError("an answer is malformed")
    whole = memoryview(data)
    if len(data) < kv_at + kv_bytes:
        whole, rest = IoVector.completing(data, kv_at + kv_bytes)
        socket.transfer(rest, deadline)
    reply = bytes(whole[frames.ANSWER.size : kv_at])
    if code:
        return status_of(code, reply.decode(errors="replace"), retry_seconds)
    return Answer(reply, whole[kv_at:])


_pools: weakref.WeakSet[CallSockets] = weakref.WeakSet()


def _after_fork() -> None:
    for pool in list(_pools):
        pool._reset()


os.register_at_fork(after_in_child=_after_fork)
