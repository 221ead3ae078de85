"""Other nodes as a source of chunks. The tier holds what they have just said that they have."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kvtier.cache.base import PEER, ChunkRead, ReadGroup, default_read_ahead_chunks
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.placement import PlacementIndex
from kvtier.remote.peers.client import PeerClient
from kvtier.tiers.base import Buffers
from kvtier.wire.v1.nodes_pb2 import MemberRecord

# Long enough to carry a lookup's answer to the restore that follows.
_ASSUMED_SECONDS = 30.0
_MAX_ASSUMED = 2**18


@dataclass(eq=False)
class _Search:
    """What one search found: for each chunk, head first, the nodes to try in turn."""

    nodes: dict[Chunk, list[MemberRecord]]
    used_at: float = field(default_factory=time.monotonic)
    settling: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(eq=False)
class PeerSource:
    state: TierState
    placement: PlacementIndex
    counters: Counter[str]
    peers: PeerClient
    fall_back: Callable[[Sequence[Chunk]], Awaitable[None]]
    """Looks elsewhere for chunks that no node will give after all."""

    def __post_init__(self) -> None:
        self.served_reads = 0
        """How many chunks other nodes are reading from this one."""
        self._search_of: dict[Chunk, _Search] = {}
        self._searches: set[_Search] = set()
        self._reads: dict[asyncio.Task[list[bool]], int] = {}

    @property
    def is_quiescent(self) -> bool:
        return not self._reads and not self.served_reads

    @property
    def is_full(self) -> bool:
        return len(self._search_of) >= _MAX_ASSUMED

    @property
    def queued_bytes(self) -> tuple[int, int]:
        return sum(self._reads.values()), 0

    def assume_present(self, nodes: Mapping[Chunk, list[MemberRecord]]) -> None:
        search = _Search(dict(nodes))
        self._searches.add(search)
        for chunk in nodes:
            if (earlier := self._search_of.get(chunk)) is not None:
                del earlier.nodes[chunk]
            else:
                self.placement.add(chunk, self.state, 0)
            self._search_of[chunk] = search

    def renew(self, chain: Iterable[Chunk]) -> None:
        if self._search_of:
            for search in {self._search_of[chunk] for chunk in chain if chunk in self._search_of}:
                search.used_at = time.monotonic()

    def drop(self, chunk: Chunk) -> None:
        if (search := self._search_of.pop(chunk, None)) is not None:
            del search.nodes[chunk]
            self.placement.remove(chunk, self.state, 0)

    def age(self) -> None:
        cutoff = time.monotonic() - _ASSUMED_SECONDS
        for search in [one for one in self._searches if one.used_at < cutoff or not one.nodes]:
            self._searches.remove(search)
            for chunk in reversed(list(search.nodes)):
                self.drop(chunk)

    def read_ahead_chunks(self, size_bytes: int) -> int:
        return default_read_ahead_chunks(size_bytes)

    def start_reads(self, reads: Sequence[ChunkRead]) -> list[ReadGroup]:
        groups = []
        for at, (chunk, into) in enumerate(reads):
            task = asyncio.create_task(self._read(chunk, into))
            self._reads[task] = chunk.info.size_bytes
            task.add_done_callback(self._reads.pop)
            groups.append(ReadGroup((at,), task))
        return groups

    async def _read(self, chunk: Chunk, into: Buffers) -> list[bool]:
        counters = self.counters
        while (search := self._search_of.get(chunk)) is not None and search.nodes[chunk]:
            search.used_at, member = time.monotonic(), search.nodes[chunk][0]
            answer = await self.peers.read(member, chunk.info, into)
            if answer is not None and not answer.refusal:
                counters["fetched_bytes"] += chunk.info.size_bytes
                return [True]
            counters[f"failed_reads.{PEER}"] += 1
            # A refusal is about this chunk. A node that fails is of no use for the rest either.
            for nodes in search.nodes.values() if answer is None else [search.nodes.get(chunk, [])]:
                nodes[:] = [other for other in nodes if other is not member]
        if search is not None:
            await self._settle(search)
        return [False]

    async def _settle(self, search: _Search) -> None:
        """The fall-back comes first, since a restore ends at a chunk that is in no tier."""
        async with search.settling:
            orphans = [chunk for chunk, nodes in search.nodes.items() if not nodes]
            await self.fall_back([chunk for chunk in orphans if chunk.tiers == self.state.bit])
            for chunk in reversed(orphans):
                if chunk in search.nodes:
                    self.drop(chunk)
