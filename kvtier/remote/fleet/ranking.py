"""Ranks nodes for a session. Its holders give their own estimates; all others would fetch."""

import asyncio
import contextlib
import heapq
from typing import NamedTuple

import xxhash

from kvtier.core.errors import Unavailable
from kvtier.history.session import session_key
from kvtier.remote.fleet.estimates import Outlook, estimate_here, estimate_in_s3
from kvtier.remote.fleet.fleet import Fleet
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import MemberRecord, Question, SessionName

_MAX_NODES = 16


class Ranked(NamedTuple):
    member: MemberRecord
    seconds: float
    tokens: int


async def rank(fleet: Fleet, tenant: str, session_id: str, deadline: Deadline) -> list[Ranked]:
    """Nodes that are draining are left out, and those that have just failed come last."""
    store, members, key = fleet.store, fleet.members, session_key(tenant, session_id)
    holders: list[str] = []
    asked: list[MemberRecord] = []
    with contextlib.suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(deadline.left_seconds / 2):
            holders, _ = await fleet.directory.holders(key)
            asked = await members.some(holders)
            await members.others()
    question = Question(estimate=SessionName(tenant=tenant, id=session_id))
    patience = deadline.within(deadline.left_seconds / 2)
    answers = await fleet.peers.ask_all(asked, question, patience)
    estimates = {node: one.estimate for node, one in answers.items() if one.HasField("estimate")}
    if (here := await estimate_here(store, tenant, session_id)) is not None:
        estimates[members.id] = here
    latest = None
    if not holders or holders[0] not in estimates:
        latest = await estimate_in_s3(store, tenant, session_id, deadline)
    outlook = Outlook(store.mover.costs, estimates, [latest] if latest else [], has_s3=True)

    def promise(member: MemberRecord) -> tuple[bool, int, int]:
        """Equals go by a hash, so that sessions spread evenly and every router agrees."""
        node = member.node.id
        lot = xxhash.xxh3_64_intdigest(key, seed=int(node, 16))
        return fleet.peers.is_suspect(node), -outlook.tokens(node), lot

    everyone = [members.describe(), *members.known]
    serving = (member for member in everyone if not member.node.is_draining)
    ranked = [
        Ranked(member, outlook.seconds(member.node.id), outlook.tokens(member.node.id))
        for member in heapq.nsmallest(_MAX_NODES, serving, key=promise)
    ]
    return sorted(ranked, key=lambda one: (fleet.peers.is_suspect(one.member.node.id), one.seconds))
