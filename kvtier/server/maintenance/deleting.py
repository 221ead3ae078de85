"""Deletes many sessions, a page at a time."""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.core.errors import Damaged, InvalidArgument
from kvtier.eventloop.slices import in_slices
from kvtier.history import HistorySync, Namespaces, records
from kvtier.history.database import Database
from kvtier.history.session import key_head, session_key
from kvtier.transfer import SessionLifecycle
from kvtier.transfer.lifecycle import DELETES_AT_ONCE
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.records_pb2 import SessionRecord

_PAGE_SESSIONS = 1024
_PAGE_SECONDS = 2.0
_LOCAL, _BUCKET = "local:", "bucket:"


class Selection(NamedTuple):
    tenant: str
    prefix: str
    """Empty for all of the tenant's sessions."""
    is_dry_run: bool
    user: str = ""
    """Empty for any."""


@dataclass
class DeletePage:
    ids: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    searched: int = 0
    next_token: str = ""


@dataclass
class BulkDeleter:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    lifecycle: SessionLifecycle

    async def delete_page(self, wanted: Selection, token: str, deadline: Deadline) -> DeletePage:
        """This daemon's sessions, and then those that only the bucket has."""
        # A page ends by the clock too, so that a slow bucket makes no call outlast its deadline.
        end = Deadline.after(min(_PAGE_SECONDS, deadline.left_seconds / 4))
        if token.startswith(_BUCKET):
            page = await self._bucket_page(wanted, token.removeprefix(_BUCKET), end, deadline)
        else:
            try:
                first = bytes.fromhex(token.removeprefix(_LOCAL))[:511]
            except ValueError:
                raise InvalidArgument("the page token is not one that a delete gave") from None
            page = await self._local_page(wanted, first, end, deadline)
        if page.next_token in ("", _BUCKET) and not wanted.is_dry_run:
            # Or the bucket would still name what is deleted here.
            await self.sync.flush()
        return page

    async def _local_page(
        self, wanted: Selection, first: bytes, end: Deadline, deadline: Deadline
    ) -> DeletePage:
        page = DeletePage()
        rows = await asyncio.to_thread(_local_ids, self.sync.sessions.database, wanted, first)
        for at in range(0, len(rows), DELETES_AT_ONCE):
            batch = rows[at : at + DELETES_AT_ONCE]
            page.problems += [str(records.damaged_record(key)) for key, one in batch if one is None]
            ids = [one for _, one in batch if one and one.startswith(wanted.prefix)]
            if not wanted.is_dry_run:
                await self._delete(wanted, ids, deadline)
            page.ids += ids
            page.next_token = _LOCAL + (batch[-1][0] + b"\0").hex()
            if not end.left_seconds:
                break
        if not rows and self.sync.has_bucket:
            page.next_token = _BUCKET
        return page

    async def _bucket_page(
        self, wanted: Selection, after: str, end: Deadline, deadline: Deadline
    ) -> DeletePage:
        page = DeletePage()
        async for cursor, session_id in self.sync.inventory.names(
            wanted.tenant, wanted.prefix, after, wanted.user
        ):
            # A session's head and branches come together, and stay on one page.
            if session_id not in page.ids[-1:]:
                if page.searched and (len(page.ids) == DELETES_AT_ONCE or not end.left_seconds):
                    page.next_token = _BUCKET + after
                    break
                page.ids += [] if session_id is None else [session_id]
            page.searched, after = page.searched + 1, cursor
        if wanted.is_dry_run:
            page.ids = [one for one in page.ids if not await self._is_known(wanted.tenant, one)]
        else:
            await self._delete(wanted, page.ids, deadline)
        return page

    async def _is_known(self, tenant: str, session_id: str) -> bool:
        """Whether an earlier page has named the session, or it is deleted already."""
        try:
            session = await self.sync.sessions.load(tenant, session_id)
        except Damaged:
            return True
        return session.history.version > 0 or session.digest in self.sync.sessions.unsent.deletions

    async def _delete(self, wanted: Selection, ids: list[str], deadline: Deadline) -> None:
        # A prefix selects what derives from its sessions too, but that may not name their user.
        end = partial(self.lifecycle.forget, history=True) if wanted.user else self.lifecycle.delete
        await asyncio.gather(*(end(wanted.tenant, one, deadline=deadline) for one in ids))

    async def count_chunks(self, tenant: str) -> int:
        keys = {namespace.key for namespace in self.namespaces.of_tenant(tenant)}
        count = 0
        async for chunk in in_slices(self.cache.index):
            count += bool(chunk.tiers) and chunk.info.namespace in keys
        return count


def _local_ids(
    database: Database, wanted: Selection, first: bytes
) -> list[tuple[bytes, str | None]]:
    """Keys, each with its id. That is empty for another user's, and None where damage hides it."""
    head = key_head(wanted.tenant, wanted.prefix)
    found: list[tuple[bytes, str | None]] = []
    for key, row in islice(database.scan("sessions", max(first, head)), _PAGE_SESSIONS):
        if not key.startswith(head):
            break
        in_key = key.partition(b"\0")[2].decode(errors="replace")
        session_id = in_key if row is None else SessionRecord.FromString(row).id
        try:
            if wanted.user and records.read_user(database, key) != wanted.user:
                found.append((key, ""))
            else:
                is_whole = session_key(wanted.tenant, session_id) == key
                found.append((key, session_id if is_whole else None))
        except Damaged:
            found.append((key, None))
    return found
