"""The daemon's end of NIXL, for trusted workers and for peers. wire/nixl describes the protocol.

The arena is registered a segment at a time, by the first transfer that touches it. So a start
takes no longer with NIXL, and only memory that has been backed is pinned.
"""

import asyncio
import contextlib
import logging
import math
import mmap
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from kvtier.core.errors import InvalidArgument
from kvtier.memory.arena import SEGMENT_BYTES
from kvtier.memory.pages import PageRef
from kvtier.tiers.host import HostTier
from kvtier.wire.nixl import frames
from kvtier.wire.nixl.agent import Agent, NixlError, address_of
from kvtier.wire.sockets.aio import AsyncSocket
from kvtier.wire.transports.bulk_frames import OK

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_Span = tuple[int, int]

_THREADS = 16
_MAX_TRANSFERS = 1024
# A thread watches a transfer this long. One that takes longer is looked at from time to time.
_WATCH_SECONDS, _LOOK_SECONDS = 0.1, 0.02
# NIXL reports a failure as soon as one part of a transfer has failed.
_AFTER_FAILURE_SECONDS = 2.0
_QUIET_SECONDS = 60.0


class Attachment:
    """One socket's way to the agent at its other end."""

    def __init__(self, copier: "NixlCopier") -> None:
        self._copier = copier
        self._remote: bytes | None = None

    @property
    def is_attached(self) -> bool:
        return self._remote is not None

    async def attach(self, message: bytes) -> bool:
        self.close()
        self._remote = await self._copier.attach(message)
        return self.is_attached

    async def serve(
        self,
        peer: AsyncSocket,
        runs: Iterable[_Span],
        pages: Sequence[PageRef],
        on_moved: Callable[[int], None],
        *,
        fills_pages: bool,
    ) -> None:
        """Move the arena's `runs`, which lie in `pages`. Raises `NixlError` or `Error`.

        `on_moved` is told each piece's size before the other end hears of it.
        """
        assert self._remote is not None
        left = deque(runs)
        left_bytes = sum(size for _, size in left)
        while left_bytes:
            address, size_bytes = frames.PIECE.unpack(await peer.receive(frames.PIECE.size))
            if not 0 < size_bytes <= left_bytes:
                raise InvalidArgument("a piece does not fit its copy")
            spans = _take(left, size_bytes)
            await self._copier.move(self._remote, address, spans, pages, fills_pages)
            left_bytes -= size_bytes
            on_moved(size_bytes)
            await peer.send(OK)

    def close(self) -> None:
        remote, self._remote = self._remote, None
        if remote is not None:
            self._copier.detach(remote)


async def decline(peer: AsyncSocket) -> None:
    """To close the socket with a piece unread would reset it, and could lose the answer."""
    await peer.send(frames.DECLINED)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(frames.PROBE_SECONDS):
            await peer.receive_until_closed(lambda _: None)


def _take(runs: deque[_Span], size_bytes: int) -> list[_Span]:
    """The first bytes, cut so that each span lies in one segment."""
    spans = []
    while size_bytes:
        offset, size = runs.popleft()
        taken = min(size, size_bytes, SEGMENT_BYTES - offset % SEGMENT_BYTES)
        if taken < size:
            runs.appendleft((offset + taken, size - taken))
        spans.append((offset, taken))
        size_bytes -= taken
    return spans


class NixlCopier:
    def __init__(self, host: HostTier, counters: Counter[str]) -> None:
        self._host = host
        self._arena = host.arena.buffer
        self._base = address_of(self._arena)
        self._probed = memoryview(mmap.mmap(-1, mmap.PAGESIZE))
        self._counters = counters
        self._threads = ThreadPoolExecutor(_THREADS, "kvtier-nixl")
        self._transfers: set[asyncio.Task[None]] = set()
        self._left: list[list[PageRef]] = []
        """The pages of transfers that had not ended when the daemon began to stop."""
        self._warned_at = -math.inf
        self._lock = threading.Lock()
        """For the threads, while they register a segment, or add or remove a remote agent."""
        self._segments: set[int] = set()
        self._users: Counter[bytes] = Counter()
        """For each remote agent, its sockets and transfers."""
        self._counting = threading.Lock()
        """For those counts. The loop takes it too, so it is never held for long."""
        self._agent: Agent | None = None
        self._started = self._in_thread(self._start_agent)

    def _in_thread(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    def _start_agent(self) -> None:
        try:
            agent = Agent()
            agent.register(address_of(self._probed), len(self._probed))
        except NixlError as error:
            log.warning("KV moves over sockets, and not with NIXL: %s", error)
        else:
            self._agent = agent
            log.info("NIXL is ready")

    async def attach(self, message: bytes) -> bytes | None:
        """The remote agent's name, which the caller detaches. None if NIXL does not get through."""
        if not frames.ATTACH.size < len(message) <= frames.MAX_ATTACH_BYTES:
            raise InvalidArgument("NIXL's metadata is missing, or too long")
        await asyncio.shield(self._started)
        if self._agent is None or len(self._transfers) >= _MAX_TRANSFERS:
            return None
        (address,), added = frames.ATTACH.unpack_from(message), list[bytes]()
        probe = self._spawn(self._probe(message[frames.ATTACH.size :], address, added))

        def give_back(_: object) -> None:
            if added:
                self.detach(added[0])

        is_attached = False
        try:
            await asyncio.wait_for(asyncio.shield(probe), frames.PROBE_SECONDS)
            is_attached = True
        except (NixlError, TimeoutError) as error:
            self._note_failure(str(error) or "the other end does not answer")
        finally:
            if not is_attached:
                probe.add_done_callback(give_back)
        return added[0] if is_attached else None

    async def _probe(self, metadata: bytes, address: int, added: list[bytes]) -> None:
        def add() -> None:
            assert self._agent is not None
            with self._lock:
                added.append(self._agent.add_remote(metadata))
                with self._counting:
                    self._users[added[0]] += 1

        await self._in_thread(add)
        # The memory that may be locked is often too little for the arena, and this finds out.
        await self._in_thread(partial(self._register, [(0, 1)]))
        spans = [(address_of(self._probed), frames.PROBE_BYTES)]
        await self._transfer(lambda agent: agent.start(spans, added[0], address, is_read=True))

    def detach(self, remote: bytes) -> None:
        with self._counting:
            self._users[remote] -= 1
            is_unused = not self._users[remote]
        if is_unused and self._agent is not None:
            self._threads.submit(self._remove, self._agent, remote)

    def _remove(self, agent: Agent, remote: bytes) -> None:
        with self._lock:
            with self._counting:
                if self._users.get(remote) != 0:
                    return
                del self._users[remote]
            agent.remove_remote(remote)

    async def move(
        self,
        remote: bytes,
        address: int,
        spans: list[_Span],
        pages: Sequence[PageRef],
        fills_pages: bool,
    ) -> None:
        """If the caller is cancelled, the pages stay taken until the transfer has ended."""

        def start(agent: Agent) -> Any:
            self._register(spans)
            ours = [(self._base + offset, size) for offset, size in spans]
            return agent.start(ours, remote, address, is_read=fills_pages)

        transfer = self._spawn(self._transfer(start))
        try:
            await asyncio.shield(transfer)
        except BaseException:
            self._keep_for(transfer, remote, pages, _AFTER_FAILURE_SECONDS * fills_pages)
            raise

    def _keep_for(
        self, transfer: asyncio.Task[None], remote: bytes, pages: Sequence[PageRef], grace: float
    ) -> None:
        """Until it has ended, and for `grace` seconds more if it has failed."""
        held = [one.share() for one in pages]
        size_bytes = sum(size for one in held for _, size in one.runs)
        self._host.stalled_bytes += size_bytes
        with self._counting:
            self._users[remote] += 1

        def release() -> None:
            self._host.stalled_bytes -= size_bytes
            for one in held:
                one.release()
            self.detach(remote)

        def on_end(_: object) -> None:
            if transfer.cancelled():  # The daemon is stopping, and the transfer may go on.
                self._left.append(held)
            elif (error := transfer.exception()) is None:
                release()
            else:
                self._note_failure(str(error))
                transfer.get_loop().call_later(grace, release)

        transfer.add_done_callback(on_end)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._transfers.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._transfers.remove(task)
        if not task.cancelled():
            task.exception()  # Its caller may have gone.

    def _register(self, spans: Iterable[_Span]) -> None:
        for number in {offset // SEGMENT_BYTES for offset, _ in spans} - self._segments:
            with self._lock:
                if number not in self._segments and self._agent is not None:
                    offset = number * SEGMENT_BYTES
                    size_bytes = min(SEGMENT_BYTES, len(self._arena) - offset)
                    self._agent.register(self._base + offset, size_bytes)
                    self._segments.add(number)

    async def _transfer(self, start: Callable[[Agent], Any]) -> None:
        """It returns only once NIXL is done with the memory, however long that takes."""
        if (agent := self._agent) is None:
            raise NixlError("the daemon is stopping")

        def begin() -> tuple[Any, bool]:
            transfer, began_at = start(agent), time.monotonic()
            while not agent.has_ended(transfer):
                if (seconds := time.monotonic() - began_at) > _WATCH_SECONDS:
                    return transfer, False
                time.sleep(max(seconds / 16, 2e-5))
            return transfer, True

        transfer, has_ended = await self._in_thread(begin)
        while not has_ended:
            await asyncio.sleep(_LOOK_SECONDS)
            has_ended = await self._in_thread(partial(agent.has_ended, transfer))

    def _note_failure(self, reason: str) -> None:
        self._counters["nixl_failures"] += 1
        if time.monotonic() - self._warned_at >= _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("NIXL has failed for a worker or a peer: %s", reason)

    async def close(self) -> None:
        await self._started
        self._agent = None
        for task in self._transfers:
            task.cancel()
        if self._transfers:
            await asyncio.wait(self._transfers)
        self._threads.shutdown()
