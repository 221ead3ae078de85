"""The worker's end of the call sockets. call_frames.py describes what travels on them.

Each call has a socket to itself, which is kept for the next. So no thread hands an answer to
another, a small call never waits behind a large one, and closing the socket cancels the call.
"""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvtier.core.limits import MAX_MESSAGE_BYTES
from kvtier.threads.interrupts import finishing
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc import call_frames as frames
from kvtier.wire.rpc.call_route import CallRoute, is_interrupt
from kvtier.wire.security.credentials import Credentials
from kvtier.wire.sockets.base import IoVector, max_open_files
from kvtier.wire.sockets.blocking import BlockingSocket
from kvtier.wire.status import Status, status_of

_MAX_SOCKETS = 128
# They stay open when idle, and the engine needs files too.
_FILES_SHARE = 1 / 8


class Request(NamedTuple):
    path: bytes
    message: bytes
    kv: IoVector | None
    place_kv: Callable[[bytes], IoVector] | None
    """Given the answer's message, it says where the KV behind it goes."""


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

    def call(self, request: Request, deadline: Deadline) -> bytes | Status | None:
        """None leaves the call to gRPC. The daemon may have had it even so."""
        if len(request.message) > MAX_MESSAGE_BYTES:
            return None
        checkout = _Checkout()
        attempt = partial(self._attempt, checkout, request, deadline)
        return finishing(attempt, partial(self._check_in, checkout))

    def _attempt(
        self, checkout: _Checkout, request: Request, deadline: Deadline
    ) -> bytes | Status | None:
        self._busy.add(checkout)
        token = self._credentials.token
        shown = token, self._credentials.tls
        self._take_idle(checkout, shown)
        if checkout.socket is None and self._may_open():
            checkout.socket = self.route.open(token, deadline)
        if (socket := checkout.socket) is None or self._is_closed:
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

    def _may_open(self) -> bool:
        return len(self._busy) <= min(_MAX_SOCKETS, _FILES_SHARE * max_open_files())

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


def _exchange(socket: BlockingSocket, request: Request, deadline: Deadline) -> bytes | Status:
    path, message, kv, place_kv = request
    sent_bytes, room_bytes = kv.left_bytes if kv else 0, frames.MAX_KV_BYTES if place_kv else 0
    timeout_ms = math.ceil(1000 * deadline.left_seconds)
    call = frames.CALL.pack(len(message), sent_bytes, room_bytes, timeout_ms, len(path)) + path
    if kv is None:
        socket.send(call + message, deadline)
    else:
        kv.prepend(call + message)
        socket.transfer(kv, deadline)

    data = socket.receive_some(frames.FIRST_READ_BYTES, deadline)
    if len(data) < frames.ANSWER.size:
        data += socket.receive(frames.ANSWER.size - len(data), deadline)
    message_bytes, kv_bytes, code, retry_seconds = frames.ANSWER.unpack_from(data)
    kv_at = frames.ANSWER.size + message_bytes
    if message_bytes > MAX_MESSAGE_BYTES or kv_bytes > room_bytes or len(data) > kv_at + kv_bytes:
        raise ConnectionError("an answer is malformed")
    reply = data[frames.ANSWER.size : kv_at]
    if len(data) < kv_at:
        reply += socket.receive(kv_at - len(data), deadline)
    if place_kv and kv_bytes:
        if (destination := place_kv(reply)).left_bytes != kv_bytes:
            raise ConnectionError("an answer's KV is not its window's")
        destination.fill(data[kv_at:])
        socket.transfer(destination, deadline)
    return status_of(code, reply.decode(errors="replace"), retry_seconds) if code else reply


_pools: weakref.WeakSet[CallSockets] = weakref.WeakSet()


def _after_fork() -> None:
    for pool in list(_pools):
        pool._reset()


os.register_at_fork(after_in_child=_after_fork)
