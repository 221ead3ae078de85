"""Walks over all sessions in the bucket, those of which no daemon has a copy too."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from kvtier.core.errors import Damaged, Error
from kvtier.history import Session
from kvtier.history.expiry import Name
from kvtier.history.sync import Inventory
from kvtier.remote.histories.heads import SESSIONS, Heads, is_branch_name
from kvtier.remote.s3.calls import BucketCalls
from kvtier.tiers.bucket.sealed import TooNew
from kvtier.tiers.bucket.sweep import Slice, Sweep
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import HeadRecord

Found = TypeVar("Found")

_AT_ONCE = 32
_LISTED_AT_ONCE = 1000


class BucketInventory(Inventory):
    def __init__(
        self, calls: BucketCalls, heads: Heads, writer: int, ttl_seconds: float | None
    ) -> None:
        self._calls = calls
        self._heads = heads
        self._writer = writer
        self._ttl_seconds = ttl_seconds or 0.0
        # Daemons with another lifetime look for other sessions.
        self._sweep = Sweep(heads.bucket, f"idle-{self._ttl_seconds:g}", SESSIONS, writer)
        self._slice: Slice | None = None
        """What is left of the one that it has taken."""

    async def peek(self, tenant: str, session_id: str, deadline: Deadline) -> HeadRecord | None:
        with contextlib.suppress(Error):
            reading = self._calls.run(self._heads.read, tenant, session_id)
            head, _ = await self._calls.try_for(reading, deadline) or (None, "")
            return head if head and not head.deleted else None
        return None

    async def count_branches(self, session: Session, deadline: Deadline) -> int:
        listing = self._calls.run(self._heads.branch_names, session.tenant, session.id)
        return len(await self._calls.try_for(listing, deadline) or ())

    async def expire_branches(self, session: Session, used_before: float) -> None:
        await self._calls.run(self._heads.remove_branches, session.digest, used_before)

    async def histories(
        self, after: str
    ) -> AsyncIterator[tuple[str, StoredHistory | Damaged | None]]:
        async for pair in self._walk(self._heads.backup, after):
            yield pair

    async def names(
        self, tenant: str, prefix: str, after: str, user: str = ""
    ) -> AsyncIterator[tuple[str, str | None]]:
        async for name, owner in self._walk(lambda name: self._heads.owner(name, user), after):
            if isinstance(owner, tuple) and owner[0] == tenant and owner[1].startswith(prefix):
                yield name, owner[1]
            else:
                yield name, None

    async def idle_sessions(
        self, used_before: float, period_seconds: float
    ) -> AsyncIterator[tuple[Name, float]]:
        run, list_old = self._calls.run, self._heads.written_before
        self._slice = self._slice or await run(self._sweep.take, period_seconds)
        while part := self._slice:
            names, after = await run(list_old, used_before, part, _LISTED_AT_ONCE)
            async for _, found in self._read(self._last_use, names):
                if isinstance(found, tuple):
                    yield found
            self._slice = part._replace(after=after) if after else None

    def _last_use(self, name: str) -> tuple[Name, float] | None:
        """A session that another daemon wrote gets the longer of the two daemons' lifetimes."""
        try:
            if is_branch_name(name):
                return self._last_use_of_branch(name)
            head, _ = self._heads.read_object(name)
        except TooNew:
            return None
        if head is None or head.deleted:
            return None
        ttl_seconds = self._ttl_seconds if head.writer == self._writer else head.history_ttl_seconds
        used_at = head.changed_at + max(0.0, ttl_seconds - self._ttl_seconds)
        return ((head.tenant, head.id), used_at) if ttl_seconds else None

    def _last_use_of_branch(self, name: str) -> tuple[Name, float] | None:
        """Only one that has outlived its session counts. The others go with theirs."""
        if (branch := self._heads.backup(name)) is None:
            return None
        head, _ = self._heads.read(branch.tenant, branch.id)
        return None if head and not head.deleted else ((branch.tenant, branch.id), branch.used_at)

    async def _walk(
        self, read: Callable[[str], Found], after: str
    ) -> AsyncIterator[tuple[str, Found | Damaged]]:
        while names := await self._calls.run(self._heads.names, after, 8 * _AT_ONCE):
            async for pair in self._read(read, names):
                yield pair
            after = names[-1]

    async def _read(
        self, read: Callable[[str], Found], names: list[str]
    ) -> AsyncIterator[tuple[str, Found | Damaged]]:
        async def attempt(name: str) -> Found | Damaged:
            try:
                return await self._calls.run(read, name)
            except Damaged as error:
                return error

        for at in range(0, len(names), _AT_ONCE):
            batch = names[at : at + _AT_ONCE]
            for pair in zip(batch, await asyncio.gather(*map(attempt, batch)), strict=True):
                yield pair
