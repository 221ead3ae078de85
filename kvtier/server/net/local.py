"""The daemon's end of the local transport. wire/memory_socket.py describes what travels on it."""

import asyncio
import contextlib
import logging
import socket
import struct
from dataclasses import dataclass, field

from kvtier.memory.pages import PageRef
from kvtier.server.auth.access import Access
from kvtier.server.auth.tokens import Role
from kvtier.server.net.workers import Workers
from kvtier.wire.address import UnixAddress
from kvtier.wire.memory_socket import (
    GREETING,
    HELLO,
    MAGIC,
    REFUSAL,
    RELEASE,
    memory_socket,
    short_name,
)

log = logging.getLogger(__name__)

_HELLO_SECONDS = 10.0
# A killed process's socket can close before the driver has stopped its copies.
_GPU_QUIET_SECONDS = 1.0
_PEER_CREDENTIALS = struct.Struct("iII")


@dataclass
class _Worker:
    hello_timer: asyncio.TimerHandle
    unread: bytearray = field(default_factory=bytearray, repr=False)
    connection: int = 0
    """0 until it is admitted."""
    windows: dict[int, list[PageRef]] = field(default_factory=dict)
    """Once it is revoked: by lease, the pages that it may still be copying."""
    uses_gpu: bool = False


class LocalServer:
    def __init__(self, address: UnixAddress, access: Access, workers: Workers) -> None:
        self._path = memory_socket(address)
        self._arena = workers.arena
        self._tokens = access.tokens
        self._connections = workers
        self._workers: dict[socket.socket, _Worker] = {}
        self._loop = asyncio.get_running_loop()
        self._listener = socket.socket(socket.AF_UNIX)
        self._path.unlink(missing_ok=True)
        with short_name(self._path) as name:
            self._listener.bind(name)
        self._listener.listen(1024)
        self._listener.setblocking(False)
        self._listen()
        access.on_revoked.append(self._end_revoked)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            worker, _ = self._listener.accept()
        except OSError:
            # Out of file descriptors, most likely. Trying again at once would spin.
            self._loop.remove_reader(self._listener)
            self._loop.call_later(0.1, self._listen)
            return
        worker.setblocking(False)
        timer = self._loop.call_later(_HELLO_SECONDS, self._hang_up, worker)
        self._workers[worker] = _Worker(timer)
        self._loop.add_reader(worker, self._read, worker)

    def _read(self, worker: socket.socket) -> None:
        state = self._workers[worker]
        try:
            data = worker.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._hang_up(worker)
            self._connections.disconnect(state.connection)
            pins = [pin for window in state.windows.values() for pin in window]
            self._loop.call_later(_GPU_QUIET_SECONDS if state.uses_gpu else 0, _release, pins)
            return
        state.unread += data
        if not state.connection and len(state.unread) >= HELLO.size:
            self._greet(worker, state)
        if state.connection:
            whole = len(state.unread) - len(state.unread) % RELEASE.size
            for (lease,) in RELEASE.iter_unpack(state.unread[:whole]):
                self._connections.release(state.connection, lease)
                if lease in state.windows:
                    _release(state.windows.pop(lease))
                    if not state.windows:
                        self._hang_up(worker)
            del state.unread[:whole]

    def _greet(self, worker: socket.socket, state: _Worker) -> None:
        magic, token = HELLO.unpack_from(state.unread)
        del state.unread[: HELLO.size]
        state.hello_timer.cancel()
        caller = self._tokens.find(token.rstrip(b"\0")) if magic == MAGIC else None
        # Shared memory shows every tenant's KV, so it takes a trusted worker.
        if caller is None or caller.role < Role.TRUSTED:
            with contextlib.suppress(OSError):
                worker.send(REFUSAL, socket.MSG_NOSIGNAL)
            self._hang_up(worker)
        else:
            state.connection = self._connections.connect_local(caller)
            with contextlib.suppress(OSError):
                greeting = GREETING.pack(MAGIC, state.connection)
                socket.send_fds(worker, [greeting], [self._arena.fd])

    def _end_revoked(self) -> None:
        for worker, state in list(self._workers.items()):
            if self._connections.is_revoked(state.connection):
                self._revoke(worker, state)

    def _revoke(self, worker: socket.socket, state: _Worker) -> None:
        """Its leases end at once, but nothing can stop its copies, so their pages are set aside.

        A client unmaps the arena when its socket closes. That waits until it has released each
        window: it would answer by closing its own end in mid-copy, and nothing would tell of the
        copy's end.
        """
        connection = self._connections.leases.connections[state.connection]
        state.uses_gpu = connection.uses_gpu
        for number, lease in list(connection.leases.items()):
            # In `advance`, the worker is done with one window and has not heard of the next.
            if lease.window and not lease.is_advancing:
                state.windows[number] = [one.pages.share() for one in lease.window if one.pages]
            self._connections.release(state.connection, number)
        self._connections.disconnect(state.connection)
        found = worker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        log.warning(
            "process %d of user %d has lost its connection with its token, but it has mapped the "
            "daemon's memory; if it may be hostile, end it or restart the daemon",
            *_PEER_CREDENTIALS.unpack(found)[:2],
        )
        if not state.windows:
            self._hang_up(worker)

    def _hang_up(self, worker: socket.socket) -> None:
        self._loop.remove_reader(worker)
        worker.close()
        self._workers.pop(worker).hello_timer.cancel()

    def close(self) -> None:
        """Workers may still be copying, so their leases stay as they are."""
        self._loop.remove_reader(self._listener)
        self._listener.close()
        self._path.unlink(missing_ok=True)
        for worker in list(self._workers):
            self._hang_up(worker)


def _release(pins: list[PageRef]) -> None:
    for pin in pins:
        pin.release()
