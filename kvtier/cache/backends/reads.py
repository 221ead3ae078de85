"""The reads of one tier that are under way. Writes give way to them, and deletes wait for them."""

import asyncio
import time
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor

from kvtier.core.chunks import ChunkInfo
from kvtier.tiers.base import Buffers, Tier

# A restore pauses between its windows, so reads count as over only after a moment.
_PAUSE_SECONDS = 0.03


class Reads:
    def __init__(self, tier: Tier, threads: int) -> None:
        self._tier = tier
        self._threads = ThreadPoolExecutor(threads, f"kvtier-{tier.name}-read")
        self._running: dict[asyncio.Future[None], ChunkInfo] = {}
        self._ended_at = 0.0

    def __len__(self) -> int:
        return len(self._running)

    @property
    def size_bytes(self) -> int:
        return sum(info.size_bytes for info in self._running.values())

    @property
    def over_at(self) -> float:
        return float("inf") if self._running else self._ended_at + _PAUSE_SECONDS

    def start(self, info: ChunkInfo, into: Buffers) -> asyncio.Future[None]:
        """The caller awaits the read, and then calls `end`."""
        loop = asyncio.get_running_loop()
        reading = loop.run_in_executor(self._threads, self._tier.read, info, into)
        self._running[reading] = info
        return reading

    def end(self, reading: asyncio.Future[None]) -> None:
        del self._running[reading]
        self._ended_at = time.monotonic()

    async def wait_for(self, keys: Container[bytes]) -> None:
        if running := [read for read, info in self._running.items() if info.key in keys]:
            await asyncio.wait(running)

    def close(self) -> None:
        self._threads.shutdown()
