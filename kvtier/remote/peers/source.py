"""Other nodes as a source of chunks. The tier holds what they have just said that they have."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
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
_UNCLAIMED_SECONDS = 2.0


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
        self._claims: dict[Chunk, asyncio.Future[bool]] = {}
        """Of the chunks that are read on a guess. Each says whether a request has matched it."""
        self.unclaimed_bytes = 0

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

    def assume_unclaimed(self, chunks: Sequence[Chunk], member: MemberRecord) -> None:
        """Their reads end only when `renew` names them. Failing that they fail, and it drops them.

        So a wrong guess, such as of a deleted session, leaves nothing in this node's tiers.
        """
        loop, nodes = asyncio.get_running_loop(), {chunk: [member] for chunk in chunks}
        self.assume_present(nodes)
        for chunk in chunks:
            self._claims[chunk] = loop.create_future()
            self.unclaimed_bytes += chunk.info.size_bytes
        guesses = [(chunk, self._claims[chunk], self._search_of[chunk]) for chunk in chunks]

        def give_up() -> None:
            for chunk, claim, search in reversed(guesses):
                if not claim.done():
                    self._decide(chunk, is_claimed=False)
                    if chunk in search.nodes:
                        self.drop(chunk)

        loop.call_later(_UNCLAIMED_SECONDS, give_up)

    def is_unclaimed(self, chunk: Chunk) -> bool:
        return chunk in self._claims

    def _decide(self, chunk: Chunk, *, is_claimed: bool) -> None:
        if (claim := self._claims.pop(chunk, None)) is not None:
            self.unclaimed_bytes -= chunk.info.size_bytes
            claim.set_result(is_claimed)

    def renew(self, chain: Sequence[Chunk]) -> None:
        for chunk in chain if self._claims else ():
            self._decide(chunk, is_claimed=True)
        if self._search_of:
            for search in {self._search_of[chunk] for chunk in chain if chunk in self._search_of}:
                search.used_at = time.monotonic()

    def drop(self, chunk: Chunk) -> None:
        self._decide(chunk, is_claimed=False)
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
        counters, claim = self.counters, self._claims.get(chunk)
        while (search := self._search_of.get(chunk)) is not None and search.nodes[chunk]:
            search.used_at, member = time.monotonic(), search.nodes[chunk][0]
            answer = await self.peers.read(member, chunk.info, into)
            is_filled = answer is not None and not answer.refusal
            counters["fetched_bytes"] += is_filled * chunk.info.size_bytes
            if claim is not None and not await asyncio.shield(claim):
                return [False]
            if is_filled:
                return [True]
            if self._search_of.get(chunk) is not search:
                continue  # A later search has found other nodes, or this one again.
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
