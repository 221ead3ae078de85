"""Plans the restore of a model with recurrent state: a hit ends where every part has its KV."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.eventloop.slices import Pacer
from kvtier.policy.index import Chunk
from kvtier.policy.snapshots import PROMPT_MARGIN_TOKENS, payback_tokens, wanted_positions
from kvtier.transfer.base import SLICE_CHUNKS, Piece, Target
from kvtier.transfer.keys import check_chunk_count, common_tokens, extend_keys
from kvtier.transfer.restore import Restores
from kvtier.wire.deadline import Deadline

# A match may hash the whole prompt, and a request may list a thousand parts.
_CHUNKS_PER_TURN = 1024


class HybridPlan(NamedTuple):
    stored: int
    """The position of the snapshot to load, or else the start."""
    load_seconds: float
    recompute_seconds: float
    """Both until all of the prompt is ready."""
    snapshot_at: list[int]
    snapshots: list[Chunk]
    """Those at `stored`."""


@dataclass
class HybridPlanner:
    cache: CacheManager
    restores: Restores

    async def plan(
        self, parts: Sequence[Target], start: int, limit: int, has_session: bool, deadline: Deadline
    ) -> HybridPlan:
        """The parts have one prompt, and the first has state."""
        first, pacer = parts[0], Pacer(_CHUNKS_PER_TURN)
        self.cache.bind(first.namespace)
        reach = limit = max(start, min(limit, len(first.prompt)))
        check_chunk_count(first.namespace, limit)

        async def match(part: Target, start: int, end: int) -> list[Piece]:
            await pacer.did(end // part.namespace.spec.chunk_tokens)
            return await self.restores.match(part, start, end, False, deadline)

        attended, pieces = [], list[Piece]()
        for part in (part for part in parts if not part.namespace.is_state):
            block = part.namespace.spec.block_tokens
            pieces += (found := await match(part, start - start % block, reach))
            attended.append(found[-1].end if found else start - start % block)
            # An engine that pauses in mid-block keeps that block in the snapshot.
            reach = min(reach, attended[-1] + block - 1)
        states = [part for part in parts if part.namespace.is_state]
        snapshots = await _common_snapshot(match, states, start, reach)
        self.restores.count_lookup(first, snapshots[:1], start, limit)
        stored = snapshots[0].end if snapshots else start
        self.cache.counters["no_snapshot_tokens"] += max(min(attended, default=0) - stored, 0)
        costs, key, end, now = self.cache.costs, first.namespace.key, len(first.prompt), time.time()
        load_seconds = self._load_seconds(pieces, snapshots, stored)
        branch = self._branch(first, min(attended, default=0), limit)
        return HybridPlan(
            stored,
            load_seconds + costs.prefill_seconds(key, stored, end, now),
            costs.prefill_seconds(key, start, end, now),
            self._wanted(first, stored, branch, limit, has_session),
            [piece.chunks[0] for piece in snapshots],
        )

    def read_ahead(self, plan: HybridPlan) -> None:
        """A snapshot is one large read. It need not wait for those of the attention KV."""
        memory = [self.cache.host.state, *(gpu.state for gpu in self.cache.gpus.values())]
        if slow := [one for one in plan.snapshots if not any(it.holds(one) for it in memory)]:
            self.cache.prefetcher.prefetch(slow, None, ())

    def _load_seconds(self, pieces: list[Piece], snapshots: list[Piece], stored: int) -> float:
        by_tier: Counter[str] = Counter()
        for piece in [*pieces, *snapshots]:
            if piece.first < stored and (tier := self.cache.placement.fastest(piece.chunks[0])):
                share = (min(piece.end, stored) - piece.first) / (piece.end - piece.first)
                by_tier[tier.name] += round(piece.size_bytes * share)
        self.cache.note_queues()
        return sum(self.cache.costs.load_seconds(*load) for load in by_tier.items())

    def _branch(self, target: Target, attended: int, limit: int) -> int:
        """Where the prompt leaves other conversations, or else its own session's history."""
        size, common = target.namespace.spec.chunk_tokens, common_tokens(target)
        # Attention's chunks tell it after a restart too, when those above snapshots are forgotten.
        shared = max(self._known_chunks(target, common, limit), attended // size) * size
        if shared > common or target.session is None:
            return shared
        return common if common < len(target.session.history.prompt) else 0

    def _known_chunks(self, target: Target, common: int, end: int) -> int:
        """How many leading chunks are in the index. It hashes little of what follows them."""
        step, keys, known = SLICE_CHUNKS * target.namespace.spec.chunk_tokens, list[bytes](), 0
        for first in range(0, end, step):
            extend_keys(keys, target, common, min(end, first + step))
            known += len(list(takewhile(self.cache.index.get, keys[known:])))
            if known < len(keys):
                break
        return known

    def _wanted(
        self, target: Target, hit: int, branch: int, limit: int, has_session: bool
    ) -> list[int]:
        namespace, costs = target.namespace, self.cache.costs
        size = namespace.spec.chunk_tokens
        payback = payback_tokens(costs, namespace.key, namespace.size_bytes(1))
        end = min(limit, len(target.prompt) - PROMPT_MARGIN_TOKENS)
        # Other daemons can't guess where in a chunk a bare prefix has its snapshot.
        end -= end % size if not has_session and self.restores.locator.is_shared else 0
        # A prior is no reason to go without a snapshot.
        if end - hit < payback and costs.is_measured(namespace.key):
            return []
        return wanted_positions(hit, branch, end, payback, size)


async def _common_snapshot(
    match: Callable[[Target, int, int], Awaitable[list[Piece]]],
    states: Sequence[Target],
    start: int,
    end: int,
) -> list[Piece]:
    """One for each of them, all at the latest position that they share. Or none."""
    found: list[Piece] = []
    while len(found) < len(states):
        latest = await match(states[len(found)], start, end)
        if not latest:
            return []
        found = [] if found and latest[0].end < end else found + latest
        end = latest[0].end
    return found
