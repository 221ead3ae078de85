"""Ranks nodes for a session. Its holders give their own estimates; all others would fetch."""

import asyncio
import contextlib
import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from kvtier.core.errors import Unavailable
from kvtier.history.session import session_key
from kvtier.policy.costs.model import Costs
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.estimates import Estimator, RestoreForecast, is_sound
from kvtier.remote.fleet.members import Members
from kvtier.remote.peers.client import PeerClient
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import MemberRecord, Question, SessionName

_MAX_NODES = 16


class Ranked(NamedTuple):
    member: MemberRecord
    seconds: float
    tokens: int


@dataclass
class Ranker:
    directory: Directory
    members: Members
    peers: PeerClient
    estimator: Estimator
    costs: Costs

    async def rank(
        self, own: Sequence[MemberRecord], tenant: str, session_id: str, deadline: Deadline
    ) -> list[Ranked]:
        """Among `own` and the others. None is draining, and those that just failed come last."""
        members, key = self.members, session_key(tenant, session_id)
        holders: list[str] = []
        asked: list[MemberRecord] = []
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(deadline.left_seconds / 2):
                holders, _ = await self.directory.holders(key)
                asked = await members.some(holders)
                await members.others()
        question = Question(estimate=SessionName(tenant=tenant, id=session_id))
        wait_deadline = deadline.within(deadline.left_seconds / 2)
        answers = await self.peers.ask_all(asked, question, wait_deadline)
        estimates = {
            node: one.estimate
            for node, one in answers.items()
            if one.HasField("estimate") and is_sound(one.estimate)
        }
        if (here := await self.estimator.here(tenant, session_id)) is not None:
            estimates[members.id] = here
        latest = None
        if not holders or holders[0] not in estimates:
            latest = await self.estimator.in_s3(tenant, session_id, deadline)
        forecast = RestoreForecast(self.costs, estimates, [latest] if latest else [], has_s3=True)

        def promise(member: MemberRecord) -> tuple[bool, int, int]:
            """Equals go by a hash, so that sessions spread evenly and every router agrees."""
            node = member.node.id
            lot = xxhash.xxh3_64_intdigest(key, seed=int(node, 16))
            return self.peers.is_suspect(node), -forecast.tokens(node), lot

        everyone = [*own, *members.known]
        serving = (member for member in everyone if not member.node.is_draining)
        ranked = [
            Ranked(member, forecast.seconds(member.node.id), forecast.tokens(member.node.id))
            for member in heapq.nsmallest(_MAX_NODES, serving, key=promise)
        ]
        return sorted(
            ranked, key=lambda one: (self.peers.is_suspect(one.member.node.id), one.seconds)
        )
