"""Tells other nodes of a change. The bucket carries it to all of them anyway, but later."""

import asyncio
import contextlib
from dataclasses import dataclass

from kvtier.core.errors import Unavailable
from kvtier.history.session import Session, session_key
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.members import Members
from kvtier.remote.peers.client import ASK_SECONDS, PeerClient
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Question, SessionName


@dataclass
class Notices:
    directory: Directory
    members: Members
    peers: PeerClient

    async def moved(self, session: Session) -> None:
        if session.history.version:
            question = Question(moved=SessionName(tenant=session.tenant, id=session.id))
            await self._tell_holders(session.key, question, Deadline.after(ASK_SECONDS))

    async def dropped(self, session: Session, deadline: Deadline) -> None:
        question = Question(dropped=SessionName(tenant=session.tenant, id=session.id))
        await self._tell_holders(session.key, question, deadline)

    async def deleted(self, tenant: str, session_id: str, stamp: float, deadline: Deadline) -> None:
        question = Question(deleted=SessionName(tenant=tenant, id=session_id), deleted_at=stamp)
        await self._tell_holders(session_key(tenant, session_id), question, deadline, is_last=True)

    async def edited(self, session: Session) -> None:
        """So that they erase the KV of the tokens that it has lost."""
        question = Question(deleted=SessionName(tenant=session.tenant, id=session.id))
        await self._tell_holders(session.key, question, Deadline.after(ASK_SECONDS))

    async def invalidated(self, deadline: Deadline) -> None:
        others = await self.members.others(0.0)
        await self.peers.ask_all(others, Question(invalidated=True), deadline)

    async def _tell_holders(
        self, key: bytes, question: Question, deadline: Deadline, *, is_last: bool = False
    ) -> None:
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout_at(deadline.at):
                holders, _ = await self.directory.holders(key)
                if is_last and holders:
                    await self.directory.forget(key)
                await self.peers.ask_all(await self.members.some(holders), question, deadline)
