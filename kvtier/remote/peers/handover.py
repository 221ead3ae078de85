"""One session's KV, from a node that is draining to the one that `locate` now names first."""

import asyncio
import time
from dataclasses import dataclass

from kvtier.cache import CacheManager
from kvtier.history import HistorySync, Namespaces
from kvtier.policy.eviction.base import Use
from kvtier.policy.index import Chunk, ancestry
from kvtier.remote.fleet.announcer import Announcer
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.members import Members
from kvtier.remote.fleet.ranking import Ranker
from kvtier.remote.peers.client import PeerClient
from kvtier.remote.peers.finder import PeerFinder
from kvtier.remote.peers.source import PeerSource
from kvtier.transfer.base import Target, chunks_of, targets
from kvtier.transfer.matching import stored_prefix
from kvtier.transfer.reach import stored_snapshots
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Answer, MemberRecord, Question, TakeQuestion

_TAKE_SECONDS = 120.0
_CANDIDATES = 2
# The next turn starts from one of a session's last two. The others go to S3.
_SNAPSHOTS = 2
# A session used this lately may push out others. An older one gets only room that is free.
_ACTIVE_SECONDS = 600.0


@dataclass
class Handover:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    directory: Directory
    members: Members
    peers: PeerClient
    ranker: Ranker
    finder: PeerFinder
    source: PeerSource
    announcer: Announcer

    async def give(self, take: TakeQuestion, held_tokens: int, deadline: Deadline) -> Answer:
        take.giver = self.members.id
        ranked = await self.ranker.rank((), take.session.tenant, take.session.id, deadline)
        if not self.members.is_draining:
            return Answer(refusal="the drain was cancelled")
        if any(one.tokens >= held_tokens for one in ranked):
            return Answer()
        answer = Answer(refusal=self.directory.note or "no other node is in service")
        for one in ranked[:_CANDIDATES]:
            asked = self.peers.ask(one.member, Question(take=take), _TAKE_SECONDS)
            await asyncio.wait([asked], timeout=deadline.left_seconds)
            if not asked.done():
                return Answer(refusal="time ran out")
            answer = asked.result() or Answer(refusal="the other node did not answer")
            if not answer.refusal:
                break
        return answer

    async def take(self, question: TakeQuestion) -> Answer:
        deadline = Deadline.after(0.9 * _TAKE_SECONDS)
        if self.members.is_draining:
            return Answer(refusal="the other node is draining too")
        session = await self.sync.find(question.session.tenant, question.session.id, deadline)
        givers, answer = await self.members.some([question.giver]), Answer()
        for target in targets(self.namespaces, session):
            is_active = question.idle_seconds < _ACTIVE_SECONDS
            part = await self._take(target, givers, is_active, deadline)
            answer.size_bytes += part.size_bytes
            answer.refusal = answer.refusal or part.refusal
        await self.announcer.wait(session.key, deadline)
        return answer

    async def _take(
        self, target: Target, givers: list[MemberRecord], is_active: bool, deadline: Deadline
    ) -> Answer:
        cache, tokens, session = self.cache, len(target.prompt), target.session
        assert session is not None
        if not givers or not await self.finder.discover_at(target, givers[0], deadline):
            return Answer(refusal="the other node can't reach this one")
        if target.namespace.is_state:
            taken = stored_snapshots(cache.index, target)[-_SNAPSHOTS:]
            chains = list(map(ancestry, taken))
        else:
            chains = [taken := chunks_of(stored_prefix(cache.index, target))]
        remote = (chunk for chunk in taken if not chunk.tiers & cache.local_tiers)
        wanted = list(filter(self.source.state.holds, remote))
        size_bytes = sum(chunk.info.size_bytes for chunk in wanted)
        tiers = (one.state for one in cache.tiers if one.state.name in ("host", "disk"))
        room_bytes = max(one.capacity_bytes - (0 if is_active else one.used_bytes) for one in tiers)
        if not cache.host.keeps_chunks or size_bytes > room_bytes:
            return Answer(refusal="the other node has no room")
        if is_active:
            cache.bind(target.namespace)
            use = Use(
                now=time.time(),
                is_save=False,
                tokens=tokens,
                session=session.key,
                chunk_tokens=target.namespace.spec.chunk_tokens,
                priority=session.priority or 1.0,
            )
            for chain in chains:
                cache.placement.use(chain, use)
        await self._bring(wanted, deadline)
        for chain in chains:
            self.announcer.used(target, chain)
        if not all(chunk.tiers & cache.local_tiers for chunk in wanted):
            return Answer(refusal="the other node could not fetch or keep all of it")
        return Answer(size_bytes=size_bytes)

    async def _bring(self, chunks: list[Chunk], deadline: Deadline) -> None:
        """A slice at a time, since the host tier may be the smaller one, and is in use."""
        if not chunks:
            return
        cache = self.cache
        count = max(1, cache.host.tier.capacity_bytes // 8 // chunks[0].info.size_bytes)
        for at in range(0, len(chunks), count):
            await cache.loader.bring(part := chunks[at : at + count], deadline)
            # With the giver's copy forgotten, they wait for the disk before they leave memory.
            for chunk in part:
                if chunk.tiers & cache.local_tiers:
                    self.source.drop(chunk)
