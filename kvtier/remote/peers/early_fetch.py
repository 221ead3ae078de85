"""Uses the time that S3 takes to give a session which is new to this node.

The node that last had the session says what its history is. That is only a guess, so nothing rests
on it: a part of the history counts if the bucket's head names its hash, and a chunk counts once a
request has matched it. The usual search for chunks follows in any case.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Error
from kvtier.history import Namespaces, Session, Sessions
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.members import Members
from kvtier.remote.histories.heads import join_parts
from kvtier.remote.histories.replicator import HistoryReplicator
from kvtier.remote.peers.client import PeerClient
from kvtier.remote.peers.source import PeerSource
from kvtier.remote.s3.locator import BucketLocator
from kvtier.transfer import Target
from kvtier.transfer.base import ExpectedRead
from kvtier.transfer.keys import whole_chunks
from kvtier.transfer.matching import enter
from kvtier.wire.v1.nodes_pb2 import Answer, FindQuestion, MemberRecord, Question, SessionName

_MAX_TASKS = 256
# Chunks that no request has matched yet belong to no connection, so they have a limit of their own.
_HOST_TIER_SHARE = 1 / 4


@dataclass
class EarlyFetcher:
    sessions: Sessions
    namespaces: Namespaces
    cache: CacheManager
    histories: HistoryReplicator
    bucket: BucketLocator
    directory: Directory
    members: Members
    peers: PeerClient
    source: PeerSource
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def start(self, read: ExpectedRead) -> None:
        if not self.directory.note and len(self._tasks) < _MAX_TASKS:
            self._tasks.add(task := asyncio.create_task(self._fetch(read)))
            task.add_done_callback(self._tasks.discard)

    async def _fetch(self, read: ExpectedRead) -> None:
        with contextlib.suppress(Error):
            session = await self.sessions.load(read.namespace.tenant, read.session_id)
            if session.history.version:
                return
            holders, _ = await self.directory.holders(session.key)
            for member in (await self.members.some(holders))[:1]:
                name = SessionName(tenant=session.tenant, id=session.id)
                recall = FindQuestion(session=name, namespace=read.namespace.key)
                answer = await self.peers.ask(member, Question(recall=recall))
                if answer is not None and answer.parts:
                    await self._use(read, session, member, answer)

    async def _use(
        self, read: ExpectedRead, session: Session, member: MemberRecord, answer: Answer
    ) -> None:
        if read.start < read.limit and any(answer.found):
            prompt, _ = join_parts(answer.parts)
            known = prompt.common(await read.sent.resolve(None)) if read.sent else len(prompt)
            await self.namespaces.register(read.namespace)
            read = read._replace(limit=min(read.limit, known))
            self._read_chunks(read, Target(read.namespace, prompt, None), member, answer.found)
        await self.histories.offer(session, answer.parts)

    def _read_chunks(
        self, read: ExpectedRead, target: Target, member: MemberRecord, found: bytes
    ) -> None:
        cache = self.cache
        if not self.bucket.may_search(target) or not cache.host.keeps_chunks:
            return
        cache.bind(read.namespace)
        infos = self._first_chunks(target, read.start, read.limit, found)
        chunks = [enter(cache.index, target, info) for info in infos]
        self.source.assume_unclaimed(chunks, member)
        for chunk in chunks:
            if (pages := cache.host.take(chunk, read.nodes)) is None:
                return
            with pages:
                cache.loader.load(chunk, pages)

    def _first_chunks(self, target: Target, start: int, end: int, found: bytes) -> list[ChunkInfo]:
        """The whole ones that the restore would read first, as far as there is room."""
        cache, size = self.cache, target.namespace.spec.chunk_tokens
        chunk_bytes = target.namespace.size_bytes(size)
        room_bytes = _HOST_TIER_SHARE * cache.host.tier.capacity_bytes - self.source.unclaimed_bytes
        count = min(self.source.read_ahead_chunks(chunk_bytes), room_bytes // chunk_bytes)
        infos: list[ChunkInfo] = []
        wholes = whole_chunks(target, end - end % size)
        for info, is_there in list(zip(wholes, found, strict=False))[start // size :]:
            if not cache.index.stored(info.key):
                if not is_there or len(infos) >= count:
                    break
                infos.append(info)
        return infos
