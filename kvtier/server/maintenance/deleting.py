"""Deletes many sessions, a page at a time, and all of a tenant's KV."""

import asyncio
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import NamedTuple

from kvtier.core.errors import InvalidArgument
from kvtier.eventloop.slices import in_slices
from kvtier.history import records
from kvtier.history.database import Damaged, Database
from kvtier.history.session import key_head, session_key
from kvtier.transfer.lifecycle import Store
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.records_pb2 import SessionRecord

_PAGE_SESSIONS = 1024
_PAGE_SECONDS = 2.0
# They share a commit, and all let go of their KV in the turn of the loop that follows it.
_AT_ONCE = 32
_LOCAL, _BUCKET = "local:", "bucket:"


class Selection(NamedTuple):
    tenant: str
    prefix: str
    """Empty for all of the tenant's sessions."""
    is_dry_run: bool


@dataclass
class Page:
    ids: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    searched: int = 0
    next_token: str = ""


async def delete_page(store: Store, wanted: Selection, token: str, deadline: Deadline) -> Page:
    """This daemon's sessions, and then those that only the bucket has."""
    # A page ends by the clock too, so that no call outlasts its deadline on a slow bucket.
    end = Deadline.after(min(_PAGE_SECONDS, deadline.left_seconds / 4))
    if token.startswith(_BUCKET):
        page = await _bucket_page(store, wanted, token.removeprefix(_BUCKET), end, deadline)
    else:
        try:
            first = bytes.fromhex(token.removeprefix(_LOCAL))[:511]
        except ValueError:
            raise InvalidArgument("the page token is not one that a delete gave") from None
        page = await _local_page(store, wanted, first, end, deadline)
    if page.next_token in ("", _BUCKET) and not wanted.is_dry_run:
        # Or the bucket would still name what is deleted here.
        await store.elsewhere.flush()
    return page


async def _local_page(
    store: Store, wanted: Selection, first: bytes, end: Deadline, deadline: Deadline
) -> Page:
    page = Page()
    rows = await asyncio.to_thread(_local_ids, store.journal.database, wanted, first)
    for at in range(0, len(rows), _AT_ONCE):
        batch = rows[at : at + _AT_ONCE]
        page.problems += [str(records.damaged_record(key)) for key, one in batch if one is None]
        ids = [one for _, one in batch if one is not None and one.startswith(wanted.prefix)]
        if not wanted.is_dry_run:
            ids = list(compress(ids, await _delete(store, wanted.tenant, ids, deadline)))
        page.ids += ids
        page.next_token = _LOCAL + (batch[-1][0] + b"\0").hex()
        if not end.left_seconds:
            break
    if not rows and store.elsewhere.is_on:
        page.next_token = _BUCKET
    return page


def _local_ids(
    database: Database, wanted: Selection, first: bytes
) -> list[tuple[bytes, str | None]]:
    """Keys, each with its id. That is None if the record is damaged and the key has only a part."""
    head = key_head(wanted.tenant, wanted.prefix)
    found: list[tuple[bytes, str | None]] = []
    for key, row in islice(database.scan("sessions", max(first, head)), _PAGE_SESSIONS):
        if not key.startswith(head):
            break
        in_key = key.partition(b"\0")[2].decode(errors="replace")
        session_id = in_key if row is None else SessionRecord.FromString(row).id
        found.append((key, session_id if session_key(wanted.tenant, session_id) == key else None))
    return found


async def _bucket_page(
    store: Store, wanted: Selection, after: str, end: Deadline, deadline: Deadline
) -> Page:
    page = Page()
    async for cursor, session_id in store.elsewhere.names(wanted.tenant, wanted.prefix, after):
        # A session's head and branches come together, and stay on one page.
        if session_id not in page.ids[-1:]:
            if page.searched and (len(page.ids) == _AT_ONCE or not end.left_seconds):
                page.next_token = _BUCKET + after
                break
            page.ids += [] if session_id is None else [session_id]
        page.searched, after = page.searched + 1, cursor
    if wanted.is_dry_run:
        page.ids = [one for one in page.ids if not await _is_known(store, wanted.tenant, one)]
    else:
        await _delete(store, wanted.tenant, page.ids, deadline)
    return page


async def _is_known(store: Store, tenant: str, session_id: str) -> bool:
    """Whether an earlier page has named the session, or it is deleted already."""
    try:
        session = await store.sessions.load(tenant, session_id)
    except Damaged:
        return True
    return session.history.version > 0 or session.digest in store.sessions.deletions


async def _delete(store: Store, tenant: str, ids: list[str], deadline: Deadline) -> list[bool]:
    return await asyncio.gather(*(store.delete(tenant, one, deadline) for one in ids))


async def count_chunks(store: Store, tenant: str) -> int:
    keys = {namespace.key for namespace in store.namespaces.of_tenant(tenant)}
    count = 0
    async for chunk in in_slices(store.mover.placement.index):
        count += bool(chunk.tiers) and chunk.info.namespace in keys
    return count


async def drop_tenant(store: Store, tenant: str, deadline: Deadline) -> int:
    """Returns how many chunks that cost here. Other daemons follow when they see the new epoch."""
    await store.namespaces.retire_tenant(tenant)
    chunks = await store.purge_retired()
    is_shared = await store.elsewhere.sync_epochs(deadline)
    for backing in store.mover.backings:
        if not backing.is_shared:
            await backing.finish_discards()
    if not is_shared:
        await store.elsewhere.flush()
    await store.elsewhere.collect()
    return chunks
