"""Drives a policy as the daemon does, with restores and saves."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter, is_not

from kvtier.core.chunks import ChunkInfo
from kvtier.planning.inputs.trace import TraceRequest
from kvtier.policy.eviction.base import Use
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.placement import PlacementIndex

NAMESPACE = b"trace"

_likeness = attrgetter("state", "tiers", "info.tokens")


class Replay:
    """Each block is a chunk, and takes `block_bytes` even if it is short."""

    def __init__(
        self,
        placement: PlacementIndex,
        block_tokens: int,
        block_bytes: int,
        namespace: bytes = NAMESPACE,
    ) -> None:
        self.placement = placement
        self._namespace = namespace
        self.block_tokens = block_tokens
        self._block_bytes = block_bytes
        self._keys: list[bytes] = []

    def known(self, request: TraceRequest) -> list[Chunk]:
        """The leading chunks that are in the index."""
        keys = self._keys
        needed = max(request.blocks, default=0) + 1
        keys += [self._namespace + block.to_bytes(8) for block in range(len(keys), needed)]
        chain = []
        for chunk in map(self.placement.index.get, map(keys.__getitem__, request.blocks)):
            if chunk is None:
                break
            chain.append(chunk)
        return chain

    def restore(self, request: TraceRequest, chain: Sequence[Chunk], session: bytes) -> None:
        use = Use(request.at, False, request.input_tokens, session, self.block_tokens)
        self.placement.use(chain, use)

    def save(self, request: TraceRequest, chain: list[Chunk], session: bytes, now: float) -> None:
        self.note_save(request, self.extend(request, chain, now), session, now)

    def extend(self, request: TraceRequest, chain: list[Chunk], now: float) -> list[Chunk]:
        """Extend `chain`, which `known` has just given, to all of the request's chunks."""
        size, namespace = self.block_tokens, self._namespace
        if keys := list(map(self._keys.__getitem__, request.blocks[len(chain) :])):
            last_tokens = min(size, request.input_tokens - (len(request.blocks) - 1) * size) or 1
            for run, tokens in ((keys[:-1], size), (keys[-1:], last_tokens)):
                if run:
                    parent, start = chain[-1].info.key if chain else namespace, len(chain) * size
                    first = ChunkInfo(run[0], parent, namespace, start, tokens, self._block_bytes)
                    chain += self.placement.index.insert_chain(run, first, now)
        return chain

    def note_save(
        self, request: TraceRequest, chain: Sequence[Chunk], session: bytes, now: float
    ) -> None:
        use = Use(
            now,
            True,
            request.input_tokens,
            session,
            self.block_tokens,
            request.output_tokens,
            request.stop,
            request.expected_return_seconds,
            request.priority,
            has_reply=request.has_reply,
        )
        self.placement.use(chain, use)

    def admit_all(self, chunks: Sequence[Chunk], tier: TierState, now: float) -> int:
        """`admit` consecutive chunks that the tier lacks, until one fails. Returns how many came.

        The policy is asked once for each run of chunks that it can't tell apart.
        """
        placement, policy = self.placement, self.placement.policy
        placed = 0
        for _, alike in groupby(chunks, _likeness):
            run = list(alike)
            size_bytes = run[0].info.size_bytes
            while run:
                free_blocks = (tier.capacity_bytes - tier.used_bytes) // size_bytes
                if not free_blocks:
                    parent = run[0].parent
                    victim = policy.victim(tier, now, partial(is_not, parent))
                    if victim is None or not policy.displaces(run[0], victim, tier, now):
                        return placed
                    leaving = tier.run_to(victim, len(run), parent)
                    placement.remove_run(leaving, tier, victim.info.size_bytes)
                    continue
                coming, run = run[:free_blocks], run[free_blocks:]
                placement.add_run(coming, tier, size_bytes)
                placed += len(coming)
        return placed

    def admit(
        self,
        chunk: Chunk,
        tier: TierState,
        now: float,
        rescue: Callable[[Chunk, float], None] | None = None,
    ) -> bool:
        """Put the chunk on the tier, if there is room or the policy makes some.

        `rescue` is given for the host tier, which all moves pass through. It may write a victim
        down. There, a newcomer must outbid the victim only if one of the two would be lost.
        """
        placement, size_bytes, parent = self.placement, chunk.info.size_bytes, chunk.parent
        while tier.used_bytes + size_bytes > tier.capacity_bytes:
            victim = placement.policy.victim(tier, now, lambda leaf: leaf is not parent)
            if victim is None:
                return False
            if rescue:
                rescue(victim, now)
            is_free = rescue and (victim.tiers != tier.bit or chunk.tiers)
            if not (is_free or placement.policy.displaces(chunk, victim, tier, now)):
                return False
            placement.remove(victim, tier, victim.info.size_bytes)
        placement.add(chunk, tier, size_bytes)
        return True
