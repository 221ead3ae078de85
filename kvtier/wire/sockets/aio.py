"""An accepted socket on an event loop. While it is idle, it costs no thread."""

import asyncio
import contextlib
import select
import socket
from collections.abc import Callable
from concurrent.futures import Executor

from kvtier._sockets import TlsContext, TlsSession
from kvtier.wire.sockets.base import IoVector, Socket

# A thread leaves a socket that is idle this long, so stalled callers can't take them all.
_WAIT_SECONDS = 0.005
_TURN_SECONDS = 0.05
# Less is moved on the loop, where it costs less than the way to a thread and back.
_INLINE_BYTES = 128 * 2**10
_MESSAGES_BYTES = 16 * 2**10


class AsyncSocket(Socket):
    """Bound its waits with `asyncio.timeout`."""

    def __init__(self, raw: socket.socket, threads: Executor | None) -> None:
        super().__init__(raw)
        self._threads = threads

    async def start_tls(self, context: TlsContext) -> None:
        self.tls = TlsSession(context)
        while events := self.tls.handshake(self.raw.fileno()):
            await self._wait_for(events)

    async def send(self, data: bytes | memoryview) -> None:
        while data and (data := data[self.send_now(data) :]):
            await self._ready(False)

    async def receive(self, size_bytes: int) -> bytes:
        data = bytearray()
        while len(data) < size_bytes:
            data += await self.receive_some(size_bytes - len(data))
        return bytes(data)

    async def receive_some(self, limit_bytes: int) -> bytes:
        while not (data := self.receive_now(limit_bytes)):
            await self._ready(True)
        return data

    async def receive_until_closed(self, on_data: Callable[[bytes], None]) -> None:
        """For a stream of small messages, which then cost no switch of tasks. Raises no error."""
        loop, fd, ended = asyncio.get_running_loop(), self.raw.fileno(), asyncio.Event()

        def read() -> None:
            while True:
                try:
                    data = self.receive_now(_MESSAGES_BYTES)
                except OSError:
                    return ended.set()
                if data:
                    on_data(data)
                if not self.has_buffered:
                    return None

        read()
        loop.add_reader(fd, read)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(fd)

    async def transfer(
        self,
        vector: IoVector,
        on_progress: Callable[[int], None] = lambda _: None,
        inline_bytes: int = _INLINE_BYTES,
    ) -> None:
        """If cancelled, it still ends only when no thread touches the memory."""
        left_bytes = vector.left_bytes
        while True:
            if left_bytes <= inline_bytes:
                moved_bytes = self.pump(vector, 0, _TURN_SECONDS)
            else:
                moved_bytes = await self._pump_on_thread(vector)
            left_bytes -= moved_bytes
            on_progress(moved_bytes)
            if vector.is_done:
                return
            await self._ready(vector.is_receive)

    async def _pump_on_thread(self, vector: IoVector) -> int:
        work = asyncio.get_running_loop().run_in_executor(
            self._threads, self.pump, vector, _WAIT_SECONDS, _TURN_SECONDS
        )
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            self.shut_down()
            while not work.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([work])
            work.exception()
            raise

    async def _ready(self, to_read: bool) -> None:
        if to_read and self.has_buffered:
            await asyncio.sleep(0)
        elif to_read:
            await self._wait_for(select.POLLIN)
        else:
            await self._wait_for(self.layer.send_events if self.layer else select.POLLOUT)

    async def _wait_for(self, events: int) -> None:
        to_read = events == select.POLLIN
        loop, fd, event = asyncio.get_running_loop(), self.raw.fileno(), asyncio.Event()
        (loop.add_reader if to_read else loop.add_writer)(fd, event.set)
        try:
            await event.wait()
        finally:
            (loop.remove_reader if to_read else loop.remove_writer)(fd)
