"""One device's share of the gpu tier, under the policy."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kvtier.cache.pool import Keeper, Pool
from kvtier.core.chunks import Run
from kvtier.memory.pages import PageRef
from kvtier.policy.index import TierState
from kvtier.tiers.base import Buffers, TierError
from kvtier.tiers.gpu import GpuTier

log = logging.getLogger(__name__)


class GpuPool(Pool):
    """Nothing has to pass through it, so a chunk gets in only over one that is worth less."""

    is_selective = True

    def __init__(self, tier: GpuTier, state: TierState, keeper: Keeper) -> None:
        super().__init__(tier, state, keeper)
        self.handle = tier.handle
        self.note = ""
        """Why the last copy failed, if it did."""
        self.copies = 0
        # One for each direction of the bus.
        self._threads = ThreadPoolExecutor(2, "kvtier-gpu")

    async def fill(self, pages: PageRef, host: PageRef, views: Buffers) -> bool:
        return await self._copy(self.tier.fill, pages, host, views)

    async def drain(self, pages: PageRef, host: PageRef, views: Buffers) -> bool:
        return await self._copy(self.tier.drain, pages, host, views)

    async def _copy(
        self,
        copy: Callable[[Sequence[Run], Buffers], None],
        pages: PageRef,
        host: PageRef,
        views: Buffers,
    ) -> bool:
        """Whether it worked. Both ends stay taken until the thread is done."""
        holds = pages.share(), host.share()

        def finish(_: object) -> None:
            self.copies -= 1
            for hold in holds:
                hold.release()

        copying = asyncio.get_running_loop().run_in_executor(self._threads, copy, pages.runs, views)
        self.copies += 1
        copying.add_done_callback(finish)
        try:
            await asyncio.shield(copying)
        except TierError as error:
            if not self.note:
                log.error("a copy on %s failed: %s", self.handle.uuid, error)
            self.note = str(error)
            return False
        self.note = ""
        return True

    def close(self) -> None:
        self._threads.shutdown()
