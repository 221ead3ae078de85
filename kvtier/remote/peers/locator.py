"""Finds chunks on the other nodes, and then in the bucket."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from kvtier.core.errors import Error
from kvtier.core.prompt import Prompt
from kvtier.history import Namespaces, Session
from kvtier.policy.index import Chunk
from kvtier.remote.fleet.announcer import Announcer
from kvtier.remote.fleet.handoffs import BareHandoffs
from kvtier.remote.fleet.homes import HomeSessions
from kvtier.remote.fleet.notices import Notices
from kvtier.remote.histories.outbox import Outbox
from kvtier.remote.peers.client import ASK_SECONDS
from kvtier.remote.peers.early_fetch import EarlyFetcher
from kvtier.remote.peers.finder import PeerFinder
from kvtier.remote.peers.source import PeerSource
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.locator import BucketLocator
from kvtier.transfer import ChunkLocator, Target
from kvtier.transfer.base import ExpectedRead
from kvtier.wire.deadline import Deadline


@dataclass
class FleetLocator(ChunkLocator):
    is_shared = True

    bucket: BucketLocator
    calls: BucketCalls
    namespaces: Namespaces
    finder: PeerFinder
    early: EarlyFetcher
    source: PeerSource
    announcer: Announcer
    homes: HomeSessions
    notices: Notices
    outbox: Outbox
    handoffs: BareHandoffs

    @property
    def may_serve_kv(self) -> bool:
        return self.bucket.may_serve_kv

    def expect(self, read: ExpectedRead) -> None:
        self.early.start(read)

    async def discover(self, target: Target, start: int, end: int, deadline: Deadline) -> None:
        if self.bucket.may_search(target):
            await self.finder.discover(target, start, end, target.session in self.homes, deadline)
        await self.bucket.discover(target, start, end, deadline)

    async def survey(self, target: Target, deadline: Deadline) -> None:
        await self.bucket.survey(target, deadline)

    async def survey_tails(self, target: Target, deadline: Deadline) -> None:
        await self.bucket.survey_tails(target, deadline)

    def used(self, target: Target, chain: Sequence[Chunk], *, is_save: bool) -> None:
        self.source.renew(chain)
        self.announcer.used(target, chain, is_save=is_save)

    def handed_off(self, tenant: str, prompt: Prompt) -> None:
        self.handoffs.announce(tenant, prompt)

    def claimed(self, session: Session, prompt: Prompt, tokens: int) -> None:
        self.handoffs.claim(session, prompt, tokens)

    async def dropped(self, session: Session, deadline: Deadline) -> None:
        await self.notices.dropped(session, deadline)
        if not self.calls.problem:
            version, wait_deadline = session.history.version, deadline.within(ASK_SECONDS)
            with contextlib.suppress(Error):
                await self.outbox.wait_for_history(session, version, wait_deadline, retries=False)

    async def sync_epochs(self, deadline: Deadline) -> bool:
        has_news = not all(record.is_shared for record in self.namespaces.epoch_records())
        is_shared = await self.bucket.sync_epochs(deadline)
        if has_news and is_shared:
            await self.notices.invalidated(deadline)
        return is_shared

    async def collect(self) -> None:
        await self.bucket.collect()
