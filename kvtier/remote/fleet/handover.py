"""One session's KV, from a node that is draining to the one that `locate` now names first."""

import asyncio
import time

from kvtier.policy.base import Use
from kvtier.policy.index import Chunk
from kvtier.remote.fleet.fleet import Fleet
from kvtier.remote.fleet.ranking import rank
from kvtier.transfer.matching import Target
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Answer, MemberRecord, Question, TakeQuestion

_TAKE_SECONDS = 120.0
_CANDIDATES = 2
# A session used this lately may push out others. An older one gets only room that is free.
_ACTIVE_SECONDS = 600.0


async def give(fleet: Fleet, take: TakeQuestion, held_tokens: int, deadline: Deadline) -> Answer:
    take.giver = fleet.members.id
    ranked = await rank(fleet, take.session.tenant, take.session.id, deadline)
    if not fleet.members.is_draining:
        return Answer(refusal="the drain was cancelled")
    if any(one.tokens >= held_tokens for one in ranked):
        return Answer()
    answer = Answer(refusal=fleet.directory.note or "no other node is in service")
    for one in ranked[:_CANDIDATES]:
        asked = fleet.peers.ask(one.member, Question(take=take), _TAKE_SECONDS)
        await asyncio.wait([asked], timeout=deadline.left_seconds)
        if not asked.done():
            return Answer(refusal="time ran out")
        answer = asked.result() or Answer(refusal="the other node did not answer")
        if not answer.refusal:
            break
    return answer


async def take(fleet: Fleet, question: TakeQuestion) -> Answer:
    store, deadline = fleet.store, Deadline.after(0.9 * _TAKE_SECONDS)
    if fleet.members.is_draining:
        return Answer(refusal="the other node is draining too")
    session = await store.find(question.session.tenant, question.session.id, deadline)
    givers, answer = await fleet.members.some([question.giver]), Answer()
    for target in store.targets(session):
        is_active = question.idle_seconds < _ACTIVE_SECONDS
        part = await _take(fleet, target, givers, is_active, deadline)
        answer.size_bytes += part.size_bytes
        answer.refusal = answer.refusal or part.refusal
    await fleet.hints.wait(session.key, deadline)
    return answer


async def _take(
    fleet: Fleet, target: Target, givers: list[MemberRecord], is_active: bool, deadline: Deadline
) -> Answer:
    mover, tokens, session = fleet.store.mover, len(target.prompt), target.session
    assert session is not None
    if not givers or not await fleet.finder.discover_at(target, givers[0], deadline):
        return Answer(refusal="the other node can't reach this one")
    chain = [piece.chunk for piece in fleet.store.chains.match(target, 0, tokens, past_gaps=False)]
    wanted = [c for c in chain if fleet.source.state.holds(c) and not c.tiers & mover.local_tiers]
    size_bytes = sum(chunk.info.size_bytes for chunk in wanted)
    tiers = (one.state for one in mover.holders if one.state.name in ("host", "disk"))
    room_bytes = max(one.capacity_bytes - (0 if is_active else one.used_bytes) for one in tiers)
    if not mover.host_keeps or size_bytes > room_bytes:
        return Answer(refusal="the other node has no room")
    if is_active:
        mover.bind(target.namespace)
        use = Use(
            now=time.time(),
            is_save=False,
            tokens=tokens,
            session=session.key,
            chunk_tokens=target.namespace.spec.chunk_tokens,
            priority=session.priority or 1.0,
        )
        mover.placement.use(chain, use)
    await _bring(fleet, wanted, deadline)
    fleet.hints.used(target, chain)
    if not all(chunk.tiers & mover.local_tiers for chunk in wanted):
        return Answer(refusal="the other node could not fetch or keep all of it")
    return Answer(size_bytes=size_bytes)


async def _bring(fleet: Fleet, chunks: list[Chunk], deadline: Deadline) -> None:
    """A slice at a time, since the host tier may be the smaller one, and is in use meanwhile."""
    if not chunks:
        return
    mover = fleet.store.mover
    count = max(1, mover.host.tier.capacity_bytes // 8 // chunks[0].info.size_bytes)
    for at in range(0, len(chunks), count):
        await mover.bring(part := chunks[at : at + count], deadline)
        # No longer counting on the giver makes them wait for the disk before they leave memory.
        for chunk in part:
            if chunk.tiers & mover.local_tiers:
                fleet.source.let_go(chunk)
