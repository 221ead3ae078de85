"""The host tier: one memfd arena, shared with local workers."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from kvtier.core.chunks import Run
from kvtier.memory.arena import Arena
from kvtier.memory.pages import PAGE_BYTES
from kvtier.tiers.base import Buffers
from kvtier.tiers.buffers import gather, scatter, window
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

    def fill(self, runs: Sequence[Run], source: Buffers) -> None:
        at = 0
        for view in self.arena.views(runs):
            at += len(gather(window(source, at, at + len(view)), view))

    def drain(self, runs: Sequence[Run], into: Buffers) -> None:
        at = 0
        for view in self.arena.views(runs):
            scatter(view, window(into, at, at + len(view)))
            at += len(view)
