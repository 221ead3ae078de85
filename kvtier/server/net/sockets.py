"""TCP on the daemon's loop, for the bulk socket and HTTP. An idle socket costs no thread."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Container, Sequence

from kvtier.wire.flow import tune

log = logging.getLogger(__name__)

_BIND_ATTEMPTS = 8


class Peer:
    """An accepted socket. Each method raises `OSError`, also at an end of file."""

    def __init__(self, accepted: socket.socket) -> None:
        self.socket = accepted
        self.shown_certificate = b""
        """The SHA-256 of the certificate that the daemon has shown on a bulk socket."""

    async def secure(self, context: ssl.SSLContext) -> None:
        self.socket = secured = context.wrap_socket(
            self.socket, server_side=True, do_handshake_on_connect=False
        )
        while True:
            try:
                return secured.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
                wants_read = isinstance(blocked, ssl.SSLWantReadError)
            await self.ready(to_read=wants_read)

    async def ready(self, *, to_read: bool) -> None:
        loop, fd, event = asyncio.get_running_loop(), self.socket.fileno(), asyncio.Event()
        (loop.add_reader if to_read else loop.add_writer)(fd, event.set)
        try:
            await event.wait()
        finally:
            (loop.remove_reader if to_read else loop.remove_writer)(fd)

    async def read_some(self, limit_bytes: int) -> bytes:
        while True:
            try:
                if data := self.socket.recv(limit_bytes):
                    return data
                raise ConnectionResetError("the socket was closed at the other end")
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
                wants_read = not isinstance(blocked, ssl.SSLWantWriteError)
            await self.ready(to_read=wants_read)

    async def read(self, size_bytes: int) -> bytes:
        data = bytearray()
        while len(data) < size_bytes:
            data += await self.read_some(size_bytes - len(data))
        return bytes(data)

    async def write(self, data: bytes) -> None:
        while data:
            try:
                data = data[self.socket.send(data) :]
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
                await self.ready(to_read=isinstance(blocked, ssl.SSLWantReadError))


class Listener:
    """Listens on one port of several IP addresses, and serves each socket in a task."""

    def __init__(
        self, ips: Sequence[str], port: int, serve: Callable[[Peer], Awaitable[None]], limit: int
    ) -> None:
        """`limit` bounds the sockets that have not been `vouched` for: the oldest makes way."""
        self._sockets = _bind_all(ips, port)
        self.port: int = self._sockets[0].getsockname()[1]
        self._serve = serve
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._strangers: dict[Peer, asyncio.Task[None]] = {}
        for listening in self._sockets:
            self._listen(listening)

    def vouch(self, peer: Peer) -> None:
        self._strangers.pop(peer, None)

    def _listen(self, listening: socket.socket) -> None:
        if listening.fileno() >= 0:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        try:
            peer = Peer(listening.accept()[0])
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            # Out of file descriptors, most likely. Trying again at once would spin.
            self._loop.remove_reader(listening)
            self._loop.call_later(0.1, self._listen, listening)
            return
        if len(self._strangers) >= self._limit:
            self._strangers.pop(next(iter(self._strangers))).cancel()
        task = self._strangers[peer] = self._loop.create_task(self._run(peer))
        self._tasks.add(task)
        task.add_done_callback(lambda _: self._forget(peer, task))

    async def _run(self, peer: Peer) -> None:
        try:
            tune(peer.socket)
            await self._serve(peer)
        except OSError as error:
            log.debug("closed a socket on port %d: %r", self.port, error)

    def _forget(self, peer: Peer, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._strangers.pop(peer, None)
        peer.socket.close()

    async def close(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening)
            listening.close()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)


def shut_down_accepted(ports: Container[int]) -> None:
    """End every TCP connection to these ports of this process. gRPC has no call for that."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It is no socket, or has no other end.
            borrowed = socket.socket(fileno=int(name))
            try:
                is_ip = borrowed.family in (socket.AF_INET, socket.AF_INET6)
                if is_ip and borrowed.getsockname()[1] in ports and borrowed.getpeername():
                    borrowed.shutdown(socket.SHUT_RDWR)
            finally:
                borrowed.detach()


def _bind_all(ips: Sequence[str], port: int) -> list[socket.socket]:
    """A port that the kernel picked for the first address may be taken on another."""
    for _ in range(0 if port else _BIND_ATTEMPTS):
        with contextlib.suppress(OSError):
            return _bind(ips, port)
    return _bind(ips, port)


def _bind(ips: Sequence[str], port: int) -> list[socket.socket]:
    # As in gRPC, :: stands for IPv4 too. A wildcard would collide with the addresses it covers.
    if "::" in ips:
        ips = ["::"]
    elif "0.0.0.0" in ips:
        ips = ["0.0.0.0", *(ip for ip in ips if ":" in ip)]
    bound: list[socket.socket] = []
    with contextlib.ExitStack() as undo:
        for ip in ips:
            family = socket.AF_INET6 if ":" in ip else socket.AF_INET
            try:
                listening = socket.create_server(
                    (ip, port), family=family, backlog=1024, dualstack_ipv6=":" in ip
                )
            except (OSError, ValueError) as error:
                # localhost names ::1 even on a host that has IPv6 turned off.
                code = getattr(error, "errno", errno.EAFNOSUPPORT)
                if code in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise
            bound.append(undo.enter_context(listening))
            listening.setblocking(False)
            port = listening.getsockname()[1]
        if not bound:
            raise OSError(f"this host has no address {' or '.join(ips)}")
        undo.pop_all()
    return bound
