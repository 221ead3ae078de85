"""The fleet as the store's `Elsewhere`: the bucket, and before it the other nodes."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from kvtier.core.errors import Error, Unavailable
from kvtier.eventloop.periodic import every
from kvtier.history.session import Session, session_key
from kvtier.policy.index import Chunk
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.finder import Finder
from kvtier.remote.fleet.hints import Hints
from kvtier.remote.fleet.homes import Homes
from kvtier.remote.fleet.members import Members
from kvtier.remote.fleet.peers import ASK_SECONDS, Peers
from kvtier.remote.fleet.secret import agree_on_secret
from kvtier.remote.fleet.source import PeerSource
from kvtier.remote.s3.chunks import SharedBacking
from kvtier.remote.s3.following import Following
from kvtier.server.maintenance.upkeep import Lifetimes
from kvtier.transfer.lifecycle import Store
from kvtier.transfer.matching import Target
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Question, SessionName

# Removing the secret from the bucket gives the whole fleet a new one within this time.
_SECRET_SECONDS = 60.0
_PROBES = 64
# How much longer a save waits, so that its old node has heard before the next turn comes.
_MOVE_SECONDS = 0.5


class Fleet(Following):
    """The bucket carries deletes and invalidations to every node. A call only makes it sooner."""

    def __init__(
        self,
        store: Store,
        backing: SharedBacking,
        lifetimes: Lifetimes,
        poll_seconds: float,
        directory: Directory,
        timeout_seconds: float,
        context: ssl.SSLContext,
    ) -> None:
        super().__init__(store, backing, lifetimes, poll_seconds)
        self.store = store
        self.directory = directory
        self.members = Members(directory, f"{self._writer:016x}", timeout_seconds)
        self.hints = Hints(store, directory)
        self.peers = Peers(lambda: directory.secret, context)
        self.source = PeerSource(store.mover, self.peers, self._find_in_bucket)
        self.finder = Finder(store, directory, self.members, self.peers, self.source, self.refresh)
        self.homes = Homes(self._tell_of_move)
        self.members.on_forgotten = self._on_forgotten
        self._secret_due_at = 0.0

    async def start(self, deadline: Deadline) -> None:
        await self.directory.check(deadline.within(ASK_SECONDS))
        await super().start(deadline)
        if not self._calls.is_down:
            with contextlib.suppress(Unavailable):
                await self._calls.need(self._read_secret(), deadline)

    def work(self) -> list[Coroutine[Any, Any, None]]:
        ours = (self.members.run(), self.hints.run(), self.hints.run_rebuilds())
        return [*super().work(), *ours, every(1.0, self._tend)]

    def _on_forgotten(self) -> None:
        self.homes.clear()
        self.hints.rebuild()

    async def _tend(self) -> None:
        if self.directory.note:
            self.homes.clear()
        self.source.age()
        self.peers.tidy()
        if time.monotonic() >= self._secret_due_at:
            self._secret_due_at = time.monotonic() + _SECRET_SECONDS
            self._calls.start(self._read_secret())

    async def _read_secret(self) -> None:
        try:
            self.directory.secret = await self._calls.run(agree_on_secret, self._calls.bucket)
        except Error as error:
            if self.directory.secret is None:
                self.directory.note = f"the fleet's secret has yet to be read: {error}"
                self._secret_due_at = 0.0
            raise
        self._secret_due_at = time.monotonic() + _SECRET_SECONDS

    async def refresh(self, session: Session, deadline: Deadline) -> None:
        """Take in what other nodes have written of the session, if the bucket answers soon."""
        with contextlib.suppress(Error):
            await self._calls.try_for(self._pull(session.tenant, session.id), deadline)

    async def _check_before_save(self, session: Session, deadline: Deadline) -> None:
        before = session.history
        await super()._check_before_save(session, deadline)
        if session.history is not before:
            self.homes.leave(session)
        if not self.directory.note:
            self.homes.claim(session)

    async def _tell_of_move(self, session: Session) -> None:
        if session.history.version:
            question = Question(moved=SessionName(tenant=session.tenant, id=session.id))
            await self._tell_holders(session.key, question, Deadline.after(ASK_SECONDS))

    async def discover(self, target: Target, start: int, end: int, deadline: Deadline) -> None:
        if self._epochs.is_current and self.store.namespaces.is_live(target.namespace):
            is_home = target.session in self.homes and not self.directory.note
            await self.finder.discover(target, start, end, is_home, deadline)
        await super().discover(target, start, end, deadline)

    async def _find_in_bucket(self, chunks: Sequence[Chunk]) -> None:
        backing = self._backing
        unknown = [chunk for chunk in chunks if chunk.tiers == self.source.state.bit]
        for at in range(0, len(unknown), _PROBES):
            batch = unknown[at : at + _PROBES]
            finding = self._find([chunk.info for chunk in batch])
            with backing.watching_deletes() as deleted:
                found = await self._calls.try_for(finding, Deadline.after(ASK_SECONDS))
            for chunk, is_there in zip(batch, found or (), strict=False):
                # One that is on no tier by now has been dropped meanwhile.
                is_gone = chunk.info.key in deleted or backing.is_doomed(chunk.info.key)
                if is_there and chunk.tiers and not is_gone:
                    backing.believe(chunk)

    def used(self, target: Target, chain: Sequence[Chunk]) -> None:
        self.source.renew(chain)
        self.hints.used(target, chain)

    async def wait_for_history(self, session: Session, version: int, deadline: Deadline) -> None:
        await super().wait_for_history(session, version, deadline)
        await self.hints.wait(session.key, deadline)
        await self.homes.wait(session, deadline.within(_MOVE_SECONDS))

    async def dropped(self, session: Session, deadline: Deadline) -> None:
        name = SessionName(tenant=session.tenant, id=session.id)
        await self._tell_holders(session.key, Question(dropped=name), deadline)
        if not self._calls.trouble:
            with contextlib.suppress(Error):
                await super().wait_for_history(
                    session, session.history.version, deadline.within(ASK_SECONDS)
                )

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        await super().wait_for_delete(tenant, session_id, deadline)
        question = Question(deleted=SessionName(tenant=tenant, id=session_id))
        await self._tell_holders(session_key(tenant, session_id), question, deadline)

    async def _tell_holders(self, key: bytes, question: Question, deadline: Deadline) -> None:
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout_at(deadline.at):
                holders, _ = await self.directory.holders(key)
                if question.HasField("deleted") and holders:
                    await self.directory.forget(key)
                await self.peers.ask_all(await self.members.some(holders), question, deadline)

    async def sync_epochs(self, deadline: Deadline) -> bool:
        has_news = not all(record.is_shared for record in self.store.namespaces.epoch_records())
        is_shared = await super().sync_epochs(deadline)
        if has_news and is_shared:
            others = await self.members.others(0.0)
            await self.peers.ask_all(others, Question(invalidated=True), deadline)
        return is_shared

    def close(self) -> None:
        self.peers.close()
        super().close()
