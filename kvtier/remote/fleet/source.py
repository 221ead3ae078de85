"""Other nodes as a source of chunks. The tier holds what they have just said that they have."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvtier.cache.manager import PEER, CacheManager
from kvtier.policy.index import Chunk
from kvtier.remote.fleet.peers import Peers
from kvtier.tiers.base import Buffers
from kvtier.wire.v1.nodes_pb2 import MemberRecord

# Long enough to carry a lookup's answer to the restore that follows.
_BELIEF_SECONDS = 30.0
_MAX_BELIEFS = 2**18


@dataclass(eq=False)
class _Offer:
    """What one search found: for each chunk, head first, the nodes to try in turn."""

    nodes: dict[Chunk, list[MemberRecord]]
    used_at: float = field(default_factory=time.monotonic)
    settling: asyncio.Lock = field(default_factory=asyncio.Lock)


class PeerSource:
    def __init__(
        self,
        mover: CacheManager,
        peers: Peers,
        fall_back: Callable[[Sequence[Chunk]], Awaitable[None]],
    ) -> None:
        """`fall_back` looks elsewhere for chunks that no node will give after all."""
        self.state = next(tier for tier in mover.placement.tiers if tier.name == PEER)
        self.lending = 0
        """How many chunks other nodes are reading from this one."""
        self._mover = mover
        self._peers = peers
        self._fall_back = fall_back
        self._offer_of: dict[Chunk, _Offer] = {}
        self._offers: set[_Offer] = set()
        self._reads: dict[asyncio.Task[bool], int] = {}
        mover.add_source(self)

    @property
    def is_still(self) -> bool:
        return not self._reads and not self.lending

    @property
    def is_full(self) -> bool:
        return len(self._offer_of) >= _MAX_BELIEFS

    @property
    def queued_bytes(self) -> tuple[int, int]:
        return sum(self._reads.values()), 0

    def believe(self, nodes: Mapping[Chunk, list[MemberRecord]]) -> None:
        offer = _Offer(dict(nodes))
        self._offers.add(offer)
        for chunk in nodes:
            if (earlier := self._offer_of.get(chunk)) is not None:
                del earlier.nodes[chunk]
            else:
                self._mover.placement.add(chunk, self.state, 0)
            self._offer_of[chunk] = offer

    def renew(self, chain: Iterable[Chunk]) -> None:
        if self._offer_of:
            for offer in {self._offer_of[chunk] for chunk in chain if chunk in self._offer_of}:
                offer.used_at = time.monotonic()

    def let_go(self, chunk: Chunk) -> None:
        if (offer := self._offer_of.pop(chunk, None)) is not None:
            del offer.nodes[chunk]
            self._mover.placement.remove(chunk, self.state, 0)
            self._mover.removed(chunk)

    def age(self) -> None:
        cutoff = time.monotonic() - _BELIEF_SECONDS
        for offer in [one for one in self._offers if one.used_at < cutoff or not one.nodes]:
            self._offers.remove(offer)
            for chunk in reversed(list(offer.nodes)):
                self.let_go(chunk)

    def read(self, chunk: Chunk, into: Buffers) -> asyncio.Task[bool]:
        task = asyncio.create_task(self._read(chunk, into))
        self._reads[task] = chunk.info.size_bytes
        task.add_done_callback(self._reads.pop)
        return task

    async def _read(self, chunk: Chunk, into: Buffers) -> bool:
        counters = self._mover.counters
        while (offer := self._offer_of.get(chunk)) is not None and offer.nodes[chunk]:
            offer.used_at, member = time.monotonic(), offer.nodes[chunk][0]
            answer = await self._peers.read(member, chunk.info, into)
            if answer is not None and not answer.refusal:
                counters["fetched_bytes"] += chunk.info.size_bytes
                return True
            counters[f"failed_reads.{PEER}"] += 1
            # A refusal is about this chunk. A node that fails is of no use for the rest either.
            for nodes in offer.nodes.values() if answer is None else [offer.nodes.get(chunk, [])]:
                nodes[:] = [other for other in nodes if other is not member]
        if offer is not None:
            await self._settle(offer)
        return False

    async def _settle(self, offer: _Offer) -> None:
        """The fall-back comes first, since a restore ends at a chunk that is on no tier."""
        async with offer.settling:
            orphans = [chunk for chunk, nodes in offer.nodes.items() if not nodes]
            await self._fall_back(orphans)
            for chunk in reversed(orphans):
                if chunk in offer.nodes:
                    self.let_go(chunk)
