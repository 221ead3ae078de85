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
from kvtier.memory.numa.traffic import NodeTraffic
from kvtier.memory.pages import PAGE_BYTES, Nodes, PageRef
from kvtier.tiers.pooled import PooledTier

log = logging.getLogger(__name__)

FIRST_BYTES = 2 * 2**30
"""Of each part, what is backed before the daemon serves. `grow` backs the rest."""
_RETRY_SECONDS = 10.0
# Of the tier: what may lie free on other nodes before a chunk goes there.
_SLACK_SHARE = 1 / 32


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
        super().__init__(size_bytes, on_release, [(part.node, part.size_bytes) for part in parts])
        self._nearest = nearest_parts(nodes, parts) if len(parts) > 1 else {}
        self.traffic = NodeTraffic([node.number for node in nodes], parts)
        self.may_set_policy = policy is not None
        self._on_release = on_release
        near = {node.number: node.cpus & cpus for node in nodes}
        sets_policy = self.may_set_policy and len(nodes) > 1
        self.backers = [
            PartBacker(
                arena, part, near.get(part.node) or cpus, huge_pages, files, sets_policy=sets_policy
            )
            for part in parts
        ]
        self.stalled_bytes = 0
        """Of the pages that are kept for NIXL transfers which have outlived their leases."""
        self.unready_bytes = Counter[int]()
        """By node: the pages that can't be granted yet."""
        self._unready = {backer: self._withhold(backer) for backer in self.backers}
        for backer in self.backers:
            self._release_below(backer, FIRST_BYTES)
            backer.start(FIRST_BYTES)
        self.is_whole = not self.unready_bytes.total()
        """Whether all of the arena may be touched."""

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

    def allocate(self, size_bytes: int, nodes: Nodes, count: int) -> PageRef | None:
        return self.allocator.allocate(size_bytes, self._homes(nodes), count)

    def bytes_to_evict(self, wanted_bytes: int, nodes: Nodes) -> int:
        """Also for want of room on the nodes, until the slack lies free on the others.

        The policy knows nothing of nodes. So without the slack, a full tier would put each chunk
        wherever the last one left, and without the bound one busy node could empty the others.
        """
        if not self.is_whole and any(one.unbacked and not one.failure for one in self.backers):
            return 0  # More pages are about to come.
        lacking_bytes = wanted_bytes - self.allocator.free_bytes
        if not (homes := self._homes(nodes)):
            return lacking_bytes
        free_bytes = self.allocator.free_bytes_by_node
        lacking_there_bytes = sum(
            max(wanted_bytes * homes.count(home) // len(homes) - free_bytes[home], 0)
            for home in set(homes)
        )
        slack_bytes = int(self.capacity_bytes * _SLACK_SHARE)
        return max(lacking_bytes, min(lacking_there_bytes, lacking_bytes + slack_bytes))

    def _homes(self, nodes: Nodes) -> list[int]:
        """The nodes whose parts serve these. None with a single part, or for an unknown node."""
        homes = [self._nearest[node] for node in nodes if node in self._nearest]
        return homes if len(homes) == len(nodes) else []

    @property
    def note(self) -> str:
        """Why it has stopped growing, if it has."""
        failure = next((one.failure for one in self.backers if one.failure), "")
        missing = format_size(self.unready_bytes.total())
        return failure and f"{missing} of host_memory can't be had yet: {failure}"

    async def grow(self) -> None:
        """A job of the daemon's, which starts after the first use of `arena`."""
        if not self.is_whole:
            await asyncio.gather(*map(self._grow, self.backers))
            self.is_whole = True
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
        node = backer.part.node
        taken = [self.allocator.allocate(run.size_bytes, [node]) for run in backer.unbacked]
        self.unready_bytes[node] = backer.part.size_bytes
        return deque(filter(None, taken))

    def _release_below(self, backer: PartBacker, backed_bytes: int) -> None:
        """The last backed segment is kept back too, since a worker pins ahead of its copies."""
        (node, _, size_bytes), unready = backer.part, self._unready[backer]
        keep_bytes = size_bytes - backed_bytes + SEGMENT_BYTES if backed_bytes < size_bytes else 0
        while self.unready_bytes[node] > keep_bytes:
            with unready.popleft() as pages:
                self.unready_bytes[node] -= sum(size for _, size in pages.runs)
