"""The host tier: one memfd arena, shared with local workers, with a part on each NUMA node."""

import asyncio
import logging
import os
from collections import Counter, deque
from collections.abc import Callable
from functools import cached_property

from kvtier.core.units import format_size
from kvtier.memory.arena import SEGMENT_BYTES, Arena, HugePages, refusal
from kvtier.memory.kernel_files import MACHINE, KernelFiles
from kvtier.memory.numa.backing import PartBacker
from kvtier.memory.numa.nodes import HUGE_PAGE_BYTES, allowed_nodes, policy_nodes, read_nodes
from kvtier.memory.numa.parts import choose_nodes, nearest_parts, split
from kvtier.memory.pages import PAGE_BYTES, PageRef
from kvtier.tiers.pooled import PooledTier

log = logging.getLogger(__name__)

FIRST_BYTES = 2 * 2**30
"""Of each part, what is backed before the daemon serves. `grow` backs the rest."""
_RETRY_SECONDS = 10.0


class HostTier(PooledTier):
    name = "host"

    def __init__(
        self,
        size_bytes: int,
        on_release: Callable[[], None] = lambda: None,
        huge_pages: HugePages = "auto",
        files: KernelFiles = MACHINE,
    ) -> None:
        """May raise `StartupError`."""
        size_bytes -= size_bytes % PAGE_BYTES
        self._arena = arena = Arena.reserve(max(size_bytes, PAGE_BYTES), huge_pages, files)
        nodes, policy, cpus = read_nodes(files), policy_nodes(), os.sched_getaffinity(0)
        chosen = choose_nodes(allowed_nodes(files), policy, cpus)
        unit_bytes = SEGMENT_BYTES if size_bytes > FIRST_BYTES else HUGE_PAGE_BYTES
        parts = split(size_bytes, chosen, unit_bytes, arena.is_hugetlb)
        super().__init__(size_bytes, on_release)
        self.nearest = nearest_parts(nodes, parts)
        """For each of the machine's nodes, the node whose part serves its workers."""
        self.may_set_policy = policy is not None
        self.is_whole = asyncio.Event()
        self._on_release = on_release
        near = {node.number: node.cpus & cpus for node in nodes}
        sets_policy = self.may_set_policy and len(nodes) > 1
        self.backers = [
            PartBacker(
                arena, part, near.get(part.node) or cpus, huge_pages, files, sets_policy=sets_policy
            )
            for part in parts
        ]
        self.unready_bytes = Counter[int]()
        """By node: the pages that can't be granted yet."""
        self._unready = {backer: self._withhold(backer) for backer in self.backers}
        for backer in self.backers:
            self._release_below(backer, FIRST_BYTES)
            backer.start(FIRST_BYTES)
        if not self.unready_bytes.total():
            self.is_whole.set()

    @cached_property
    def arena(self) -> Arena:
        """The first use waits for the start of each part, and may raise `StartupError`.

        The kernel takes a second to clear that, in which a starting daemon builds its index.
        """
        try:
            for backer in self.backers:
                backer.finish()
        except OSError as error:
            raise refusal(self.capacity_bytes, error) from error
        return self._arena

    @property
    def is_growing(self) -> bool:
        """Whether more pages are about to come free, with no eviction."""
        return any(one.unbacked and not one.failure for one in self.backers)

    @property
    def note(self) -> str:
        """Why it has stopped growing, if it has."""
        failure = next((one.failure for one in self.backers if one.failure), "")
        missing = format_size(self.unready_bytes.total())
        return failure and f"{missing} of host_memory can't be had yet: {failure}"

    async def grow(self) -> None:
        """A job of the daemon's, which starts after the first use of `arena`."""
        if not self.is_whole.is_set():
            await asyncio.gather(*map(self._grow, self.backers))
            self.is_whole.set()
            log.info("the host tier has all of its %s", format_size(self.capacity_bytes))
        await asyncio.Future()

    async def _grow(self, backer: PartBacker) -> None:
        part = backer.part
        while backer.unbacked:
            had_failed = bool(backer.failure)
            await backer.back_more()
            next_at = backer.unbacked[0].offset_bytes - part.offset if backer.unbacked else None
            self._release_below(backer, part.size_bytes if next_at is None else next_at)
            if backer.failure:
                if not had_failed:
                    log.warning("%s", self.note)
                self._on_release()  # Those who wait for growth must evict instead.
                await asyncio.sleep(_RETRY_SECONDS)

    def _withhold(self, backer: PartBacker) -> deque[PageRef]:
        """Allocate each of the part's segments, so that nobody else gets them."""
        taken = [self.allocator.allocate(run.size_bytes) for run in backer.unbacked]
        self.unready_bytes[backer.part.node] = backer.part.size_bytes
        return deque(filter(None, taken))

    def _release_below(self, backer: PartBacker, backed_bytes: int) -> None:
        """The last backed segment is kept back too, since a worker pins ahead of its copies."""
        (node, _, size_bytes), unready = backer.part, self._unready[backer]
        keep_bytes = size_bytes - backed_bytes + SEGMENT_BYTES if backed_bytes < size_bytes else 0
        while self.unready_bytes[node] > keep_bytes:
            with unready.popleft() as pages:
                self.unready_bytes[node] -= sum(size for _, size in pages.runs)
