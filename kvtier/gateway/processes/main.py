"""The main process: it listens, keeps the fronts running, and follows the file's keys."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

import kvtier
from kvtier.core.errors import StartupError
from kvtier.gateway.config import Config, ConfigFile
from kvtier.gateway.processes import front
from kvtier.gateway.processes.shared import SharedMemory
from kvtier.gateway.server import Gateway, serving

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0
_CORES_PER_FRONT = 4
_MOST_FRONTS_BY_DEFAULT = 16


def serve(path: Path, flags: Mapping[str, object]) -> None:
    """Until SIGTERM, and then until the requests under way have ended. Raises `StartupError`."""
    file = ConfigFile(path, flags)
    try:
        asyncio.run(_serve(file))
    except (OSError, kvtier.Error) as error:
        raise StartupError(str(error)) from None


async def _serve(file: ConfigFile) -> None:
    config, cores = file.config, len(os.sched_getaffinity(0))
    count = config.processes or min(max(cores // _CORES_PER_FRONT, 1), _MOST_FRONTS_BY_DEFAULT)
    shared, is_stopping = SharedMemory(count + 1), asyncio.Event()
    gateway = Gateway(config, shared)
    listeners = _listen(config, count)
    front.prepare_process()
    # The kernel names it, with no file. It asks for the same keys as the callers' port.
    private = socket.socket(socket.AF_UNIX)
    private.bind("")
    async with serving(gateway, [private]), asyncio.TaskGroup() as tasks:
        for stop in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(stop, is_stopping.set)
        fronts = []
        for number, own in enumerate(listeners, 1):
            orders = front.Orders(
                config=config,
                process=number,
                processes=shared.processes,
                memory=shared.descriptor,
                listeners=[one.fileno() for one in own],
                main_address=private.getsockname(),
            )
            fronts.append(_Front(orders, own))
            tasks.create_task(fronts[-1].keep_running(gateway))
        port = listeners[0][0].getsockname()[1]
        log.info("listening on %s, port %d, with %d processes", config.host, port, count)
        following = tasks.create_task(_follow(file, gateway, fronts))
        await is_stopping.wait()
        following.cancel()
        for one in fronts:
            one.stop()


def _listen(config: Config, count: int) -> list[list[socket.socket]]:
    """Sockets of its own for each front, or the first to wake would take a whole burst."""
    listeners: list[list[socket.socket]] = [[] for _ in range(count)]
    host, port = config.host or None, config.port
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    for family, _, _, _, address in dict.fromkeys(found):
        # This fails if the port is another gateway's, which the others would share unnoticed.
        with socket.create_server((address[0], port, *address[2:]), family=family) as first:
            address = first.getsockname()
        port = address[1]
        for own in listeners:
            own.append(socket.create_server(address, family=family, reuse_port=True))
    return listeners


async def _follow(file: ConfigFile, gateway: Gateway, fronts: list["_Front"]) -> None:
    while True:
        await asyncio.sleep(_PAUSE_SECONDS)
        if await asyncio.to_thread(file.reload):
            gateway.use_keys(file.config)
            for one in fronts:
                one.send(file.config)
        gateway.metrics.stale_keys.set(file.is_refused)


class _Front:
    def __init__(self, orders: front.Orders, listeners: list[socket.socket]) -> None:
        self._orders = orders
        self._listeners = listeners
        """Held here too, so that callers wait while the process is started again."""
        self._writer: asyncio.StreamWriter | None = None
        self._is_stopping = False

    def send(self, config: Config) -> None:
        self._orders.config = config
        if self._writer is not None:
            self._writer.write(f"{self._orders.model_dump_json()}\n".encode())

    def stop(self) -> None:
        self._is_stopping = True
        if self._writer is not None:
            self._writer.write_eof()
            self._close_listeners()

    async def keep_running(self, gateway: Gateway) -> None:
        while not self._is_stopping:
            status = await self._run(gateway)
            if not self._is_stopping:
                log.error("a process has exited with the status %d, and is replaced", status)
                gateway.metrics.restarts.inc()
                await asyncio.sleep(_PAUSE_SECONDS)
        self._close_listeners()

    async def _run(self, gateway: Gateway) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", front.__name__),
                stdin=theirs.fileno(),
                pass_fds=[self._orders.memory, *self._orders.listeners],
                # Or Ctrl-C would end it at once.
                start_new_session=True,
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=front.LINE_BYTES)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            self._writer = writer
            if self._is_stopping:
                self.stop()
            else:
                self.send(self._orders.config)
            while (line := await reader.readline()).endswith(b"\n"):
                gateway.note(line[:-1].decode())
        self._writer = None
        return await process.wait()

    def _close_listeners(self) -> None:
        for listener in self._listeners:
            listener.close()
