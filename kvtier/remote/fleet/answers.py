"""What this node answers to the others' questions, apart from reads."""

import contextlib

from kvtier.core.errors import Error, SessionNotFound
from kvtier.history import records
from kvtier.history.database import Damaged
from kvtier.policy.index import Chunk
from kvtier.remote.fleet import handover
from kvtier.remote.fleet.estimates import estimate_here
from kvtier.remote.fleet.fleet import Fleet
from kvtier.remote.fleet.peers import ASK_SECONDS
from kvtier.remote.fleet.protocol import KEY_BYTES
from kvtier.transfer.lifecycle import Store
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Answer, FindQuestion, Question


def held(store: Store, key: bytes) -> Chunk | None:
    """Only what is in this node's own tiers, or a fetch could go round in a circle."""
    chunk = store.chains.stored(key)
    return chunk if chunk is not None and chunk.tiers & store.mover.local_tiers else None


async def answer(fleet: Fleet, question: Question) -> Answer:
    try:
        return await _answer(fleet, question)
    except SessionNotFound:
        return Answer(refusal="the session has been deleted")
    except Error as error:
        return Answer(refusal=f"the other node failed with {type(error).__name__}")


async def _answer(fleet: Fleet, question: Question) -> Answer:
    store, deadline = fleet.store, Deadline.after(0.75 * ASK_SECONDS)
    match question.WhichOneof("kind"):
        case "find":
            return await _find(store, question.find)
        case "estimate":
            name = question.estimate
            return Answer(estimate=await estimate_here(store, name.tenant, name.id))
        case "take":
            return await handover.take(fleet, question.take)
        case "dropped":
            if session := await store.sessions.get(question.dropped.tenant, question.dropped.id):
                store.deleting(session)
                store.sessions.hint(session)
        case "deleted":
            if session := await store.sessions.get(question.deleted.tenant, question.deleted.id):
                await fleet.refresh(session, deadline)
        case "moved":
            fleet.homes.leave(await store.sessions.load(question.moved.tenant, question.moved.id))
        case "invalidated":
            await fleet.sync_epochs(deadline)
        case _:
            return Answer(refusal="the other node does not know this question; upgrade it")
    return Answer()


async def _find(store: Store, find: FindQuestion) -> Answer:
    result = Answer()
    with contextlib.suppress(Damaged):
        if find.HasField("session"):
            session = await store.sessions.load(find.session.tenant, find.session.id)
            chain = session.chains.get(find.namespace)
            if chain is not None and held(store, chain.tail):
                result.chain.CopyFrom(records.encode_chains({find.namespace: chain})[0])
    keys = find.keys
    result.found = bytes(
        held(store, keys[at : at + KEY_BYTES]) is not None for at in range(0, len(keys), KEY_BYTES)
    )
    return result
