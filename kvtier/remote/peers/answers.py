"""What this node answers to the others' questions, apart from reads."""

import contextlib
from dataclasses import dataclass

from kvtier.cache import CacheManager
from kvtier.core.errors import Damaged, Error, SessionNotFound
from kvtier.core.snapshots import snapshot_key
from kvtier.history import Namespaces, Sessions, records
from kvtier.history.session import Chain, session_digest
from kvtier.remote.fleet.estimates import Estimator
from kvtier.remote.fleet.handoffs import BareHandoffs
from kvtier.remote.fleet.homes import HomeSessions
from kvtier.remote.histories.consistency import Puller
from kvtier.remote.histories.heads import cut_parts
from kvtier.remote.peers.client import ASK_SECONDS
from kvtier.remote.peers.handover import Handover
from kvtier.remote.peers.protocol import KEY_BYTES, MAX_MESSAGE_BYTES
from kvtier.remote.snapshots import held_chain
from kvtier.tiers.bucket.clock import MAX_SKEW_SECONDS
from kvtier.transfer import ChunkLocator
from kvtier.transfer.keys import history_keys
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Answer, FindQuestion, Question


@dataclass
class Responder:
    sessions: Sessions
    namespaces: Namespaces
    cache: CacheManager
    chunks: SessionChunks
    puller: Puller
    locator: ChunkLocator
    estimator: Estimator
    handover: Handover
    homes: HomeSessions
    handoffs: BareHandoffs

    async def answer(self, question: Question) -> Answer:
        try:
            return await self._answer(question)
        except SessionNotFound:
            return Answer(refusal="the session has been deleted")
        except Error as error:
            return Answer(refusal=f"the other node failed with {type(error).__name__}")

    async def _answer(self, question: Question) -> Answer:
        sessions, deadline = self.sessions, Deadline.after(0.75 * ASK_SECONDS)
        match question.WhichOneof("kind"):
            case "find":
                return await self._find(question.find)
            case "recall":
                return await self._recall(question.recall)
            case "estimate":
                name = question.estimate
                return Answer(estimate=await self.estimator.here(name.tenant, name.id))
            case "take":
                return await self.handover.take(question.take)
            case "dropped":
                if session := await sessions.get(question.dropped.tenant, question.dropped.id):
                    self.chunks.deleting(session)
                    sessions.hint(session)
            case "deleted":
                name, stamp = question.deleted, question.deleted_at
                if 0 < stamp < (now := sessions.now()) + MAX_SKEW_SECONDS:
                    digest = session_digest(name.tenant, name.id)
                    sessions.delete_order.place_now(digest, stamp, now)
                if session := await sessions.get(name.tenant, name.id):
                    await self.puller.refresh(session, deadline)
            case "follow":
                self.handoffs.follow(question.follow)
            case "moved":
                self.homes.leave(await sessions.load(question.moved.tenant, question.moved.id))
            case "invalidated":
                await self.locator.sync_epochs(deadline)
            case _:
                return Answer(refusal="the other node does not know this question; upgrade it")
        return Answer()

    async def _recall(self, recall: FindQuestion) -> Answer:
        session = await self.sessions.get(recall.session.tenant, recall.session.id)
        if session is None or session.size_bytes(session.history) > MAX_MESSAGE_BYTES // 2:
            return Answer()
        answer = await self._find(recall)
        answer.parts.extend(cut_parts(session.history))
        if recall.namespace in session.chains and (space := self.namespaces.get(recall.namespace)):
            keys = history_keys(space, session, len(session.history.prompt))
            keys = list(map(snapshot_key, keys)) if space.is_state else keys
            answer.found = bytes(self.cache.local(key) is not None for key in keys)
        return answer

    async def _find(self, find: FindQuestion) -> Answer:
        """Only what is in this node's own tiers, or a fetch could go round in a circle."""
        result, local, keys = Answer(), self.cache.local, find.keys
        with contextlib.suppress(Damaged):
            if find.HasField("session"):
                session = await self.sessions.load(find.session.tenant, find.session.id)
                if chain := held_chain(session.chains.get(find.namespace, Chain()), local):
                    result.chain.CopyFrom(records.encode_chains({find.namespace: chain})[0])
        starts = range(0, len(keys), KEY_BYTES)
        result.found = bytes(local(keys[at : at + KEY_BYTES]) is not None for at in starts)
        return result
