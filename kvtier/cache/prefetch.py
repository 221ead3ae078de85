"""Moves toward faster tiers that nobody waits for. When there are too many, one is skipped."""

import asyncio
from collections.abc import Coroutine, Iterator
from typing import Any

from kvtier.cache.gpu import GpuPool
from kvtier.cache.manager import CacheManager
from kvtier.policy.index import Chunk
from kvtier.wire.deadline import Deadline

_MAX_MOVES = 64
_MOVE_SECONDS = 60.0


class Moves:
    def __init__(self, mover: CacheManager) -> None:
        self._mover = mover
        self._tasks: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def __iter__(self) -> Iterator[asyncio.Task[None]]:
        return iter(self._tasks)

    def promote(self, chunks: list[Chunk], pool: GpuPool) -> None:
        self._start(self._mover.promote(pool, chunks, Deadline.after(_MOVE_SECONDS)))

    def prefetch(self, chunks: list[Chunk], pool: GpuPool | None) -> None:
        self._start(self._fetch(chunks, pool))

    async def _fetch(self, chunks: list[Chunk], pool: GpuPool | None) -> None:
        mover, deadline = self._mover, Deadline.after(_MOVE_SECONDS)
        if mover.host_keeps:
            # A guess about one conversation does not get the whole tier.
            room_bytes = mover.host.tier.capacity_bytes // 2
            fitting = room_bytes // mover.host.tier.footprint(chunks[0].info.size_bytes)
            await mover.bring(
                [c for c in chunks[:fitting] if not (pool and pool.state.holds(c))], deadline
            )
        if pool is not None:
            await mover.promote(pool, chunks, deadline)

    def _start(self, move: Coroutine[Any, Any, None]) -> None:
        if len(self._tasks) >= _MAX_MOVES:
            move.close()
            return
        task = asyncio.create_task(move)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
