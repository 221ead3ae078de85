"""Moves toward faster tiers that nobody waits for. When there are too many, one is skipped."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from kvtier.cache.gpu import GpuPool
from kvtier.cache.loader import ChunkLoader
from kvtier.cache.pool import HostPool
from kvtier.memory.pages import Nodes
from kvtier.policy.index import Chunk
from kvtier.wire.deadline import Deadline

_MAX_MOVES = 64
_MOVE_SECONDS = 60.0


class Prefetcher:
    def __init__(self, host: HostPool, loader: ChunkLoader) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._host = host
        self._loader = loader

    def promote(self, chunks: list[Chunk], gpu: GpuPool) -> None:
        self._start(gpu.promote(chunks, Deadline.after(_MOVE_SECONDS)))

    def prefetch(self, chunks: list[Chunk], gpu: GpuPool | None, nodes: Nodes) -> None:
        self._start(self._fetch(chunks, gpu, nodes))

    async def _fetch(self, chunks: list[Chunk], gpu: GpuPool | None, nodes: Nodes) -> None:
        tier, deadline = self._host.tier, Deadline.after(_MOVE_SECONDS)
        if self._host.keeps_chunks:
            # A guess about one conversation does not get the whole tier.
            fitting = tier.capacity_bytes // 2 // tier.footprint(chunks[0].info.size_bytes)
            await self._loader.bring(
                [c for c in chunks[:fitting] if not (gpu and gpu.state.holds(c))], deadline, nodes
            )
        if gpu is not None:
            await gpu.promote(chunks, deadline)

    def _start(self, move: Coroutine[Any, Any, None]) -> None:
        if len(self.tasks) >= _MAX_MOVES:
            move.close()
            return
        task = asyncio.create_task(move)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
