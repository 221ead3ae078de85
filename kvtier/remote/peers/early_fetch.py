"""Uses the time that S3 takes to give a session which is new to this node.

The node that last had the session says what its history is. That is only a guess, so nothing rests
on it: a part of the history counts if the bucket's head names its hash, and a chunk counts once a
request has matched it.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field
from itertools import compress, islice

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Error
from kvtier.core.snapshots import snapshot_key
from kvtier.history import Namespaces, Session, Sessions
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.members import Members
from kvtier.remote.histories.heads import join_parts
from kvtier.remote.histories.replicator import HistoryReplicator
from kvtier.remote.peers.client import PeerClient
from kvtier.remote.peers.finder import PeerFinder, Recalled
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
    finder: PeerFinder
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
                    await self._use(read, session, member, answer, is_only_holder=len(holders) == 1)

    async def _use(
        self,
        read: ExpectedRead,
        session: Session,
        member: MemberRecord,
        answer: Answer,
        *,
        is_only_holder: bool,
    ) -> None:
        prompt, _ = join_parts(answer.parts)
        target = Target(read.namespace, prompt, None)
        held = list(compress(whole_chunks(target, len(prompt)), answer.found))
        is_state = read.namespace.is_state
        if is_only_holder and not session.history.version:
            keys = {snapshot_key(one.key) if is_state else one.key for one in held}
            self.finder.recall(session, read.namespace, Recalled(member, keys, answer.chain))
        # Which snapshot will be loaded is not known until all parts of the model are matched.
        if held and read.start < read.limit and not is_state:
            known = prompt if read.sent is None else await read.sent.resolve(None)
            read = read._replace(limit=min(read.limit, prompt.common(known)))
            await self.namespaces.register(read.namespace)
            self._read_chunks(read, target, member, held)
        await self.histories.offer(session, answer.parts)

    def _read_chunks(
        self, read: ExpectedRead, target: Target, member: MemberRecord, held: list[ChunkInfo]
    ) -> None:
        cache = self.cache
        if not self.bucket.may_search(target) or not cache.host.keeps_chunks:
            return
        cache.bind(read.namespace)
        infos = self._first_chunks(read, held)
        chunks = [enter(cache.index, target, info) for info in infos]
        self.source.assume_unclaimed(chunks, member)
        for chunk in chunks:
            if (pages := cache.host.take(chunk, read.nodes)) is None:
                return
            with pages:
                cache.loader.load(chunk, pages)

    def _first_chunks(self, read: ExpectedRead, held: list[ChunkInfo]) -> list[ChunkInfo]:
        """Those that the restore would read first, as far as there is room."""
        cache, chunk_bytes = self.cache, held[0].size_bytes
        room_bytes = _HOST_TIER_SHARE * cache.host.tier.capacity_bytes - self.source.unclaimed_bytes
        count = min(self.source.read_ahead_chunks(chunk_bytes), int(room_bytes // chunk_bytes))
        wanted = (info for info in held if read.start < info.start + info.tokens <= read.limit)
        return list(islice((info for info in wanted if not cache.index.stored(info.key)), count))
