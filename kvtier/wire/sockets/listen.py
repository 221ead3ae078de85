"""Binds addresses, and serves the sockets that they accept on an event loop."""

import asyncio
import contextlib
import errno
import logging
import math
import os
import socket
from collections.abc import Awaitable, Callable, Container, Sequence
from concurrent.futures import Executor
from pathlib import Path

from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.sockets.base import max_open_files, short_name

log = logging.getLogger(__name__)

_BACKLOG = 1024
_BIND_ATTEMPTS = 8
_ACCEPT_RETRY_SECONDS = 0.1
_WARNING_SECONDS = 60.0


class Acceptor:
    """Serves each socket in a task, and closes it when that ends. An `OSError` ends it quietly."""

    def __init__(
        self,
        listening: Sequence[socket.socket],
        serve: Callable[[AsyncSocket], Awaitable[None]],
        max_unauthenticated: int,
        threads: Executor | None = None,
    ) -> None:
        """Past the limit, the oldest unauthenticated socket makes way. Threads move payloads."""
        self._listening = listening
        self._serve = serve
        self._max_unauthenticated = max_unauthenticated
        self._threads = threads
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._unauthenticated: dict[AsyncSocket, asyncio.Task[None]] = {}
        self._warned_at = -math.inf
        for one in listening:
            one.setblocking(False)
            self._watch(one)

    def mark_authenticated(self, peer: AsyncSocket) -> None:
        self._unauthenticated.pop(peer, None)

    def _watch(self, listening: socket.socket) -> None:
        if listening.fileno() >= 0:
            self._loop.add_reader(listening, self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        try:
            peer = AsyncSocket(listening.accept()[0], self._threads)
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._warn(error)
            # Out of file descriptors, most likely. Trying again at once would spin.
            self._loop.remove_reader(listening)
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._watch, listening)
            return
        if len(self._unauthenticated) >= self._max_unauthenticated:
            self._unauthenticated.pop(next(iter(self._unauthenticated))).cancel()
        task = self._unauthenticated[peer] = self._loop.create_task(self._run(peer))
        self._tasks.add(task)
        task.add_done_callback(lambda done: self._forget(peer, done))

    def _warn(self, error: OSError) -> None:
        if self._loop.time() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = self._loop.time()
            log.warning(
                "can't accept a connection (%s); the limit of open files (ulimit -Hn) is %d",
                error.strerror,
                max_open_files(),
            )

    async def _run(self, peer: AsyncSocket) -> None:
        try:
            peer.configure()
            await self._serve(peer)
        except OSError as error:
            log.debug("closed an accepted socket: %r", error)

    def _forget(self, peer: AsyncSocket, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._unauthenticated.pop(peer, None)
        peer.close()

    def close(self) -> None:
        """Stop accepting, and cancel the tasks."""
        for listening in self._listening:
            self._loop.remove_reader(listening)
            listening.close()
        for task in self._tasks:
            task.cancel()

    async def wait_closed(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)


def listen_unix(path: Path) -> socket.socket:
    """Replaces what is at the path, so hold a lock on it."""
    path.unlink(missing_ok=True)
    with short_name(path) as name:
        return socket.create_server(name, family=socket.AF_UNIX, backlog=_BACKLOG)


def listen_tcp(ips: Sequence[str], port: int) -> list[socket.socket]:
    """One port on each of the addresses, or any that is free on all if it is 0."""
    # A port that the kernel picked for the first address may be taken on another.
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
                    (ip, port), family=family, backlog=_BACKLOG, dualstack_ipv6=":" in ip
                )
            except (OSError, ValueError) as error:
                # localhost names ::1 even on a host that has IPv6 turned off.
                code = getattr(error, "errno", errno.EAFNOSUPPORT)
                if code in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise
            bound.append(undo.enter_context(listening))
            port = listening.getsockname()[1]
        if not bound:
            raise OSError(f"this host has no address {' or '.join(ips)}")
        undo.pop_all()
    return bound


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
