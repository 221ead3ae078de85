"""The host tier: one memfd arena, shared with local workers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from kvtier.memory.arena import Arena
from kvtier.memory.pages import PAGE_BYTES
from kvtier.tiers.pooled import PooledTier


class HostTier(PooledTier):
    name = "host"

    def __init__(self, size_bytes: int, on_release: Callable[[], None] = lambda: None) -> None:
        super().__init__(size_bytes, on_release)
        thread = ThreadPoolExecutor(1, "kvtier-arena")
        self._arena = thread.submit(Arena.create, max(self.capacity_bytes, PAGE_BYTES))
        thread.shutdown(wait=False)

    @cached_property
    def arena(self) -> Arena:
        """The first use waits for it, and may raise `StartupError`.

        The kernel takes seconds to clear it, in which a starting daemon builds its index.
        """
        return self._arena.result()
