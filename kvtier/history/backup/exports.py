"""Histories out of the daemon, a page at a time, and the checks on one that comes in."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from kvtier.core.errors import Damaged, InvalidArgument
from kvtier.core.limits import (
    MAX_IMPORTED_VERSION,
    MAX_UNIX_TIME,
    check_count,
    check_metadata,
    check_name,
    check_number,
    check_tenant,
)
from kvtier.history import records
from kvtier.history.backup import origins
from kvtier.history.database import Database
from kvtier.history.session import Edit, SentPrompt, session_digest
from kvtier.history.sync import HistorySync
from kvtier.wire.messages import decode_media
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import SessionRecord

# Small beside the message limit, since one history at every limit may follow.
_PAGE_BYTES = 2**20
_PAGE_HISTORIES = 256
_BUCKET, _LOCAL = "bucket:", "local:"


@dataclass
class ExportPage:
    histories: list[StoredHistory] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    next_token: str = ""
    _size_bytes: int = 0
    _count: int = 0

    def add(self, found: StoredHistory | Damaged | None, token: str) -> bool:
        """Says whether the page is full. `token` leads to what follows `found`."""
        if isinstance(found, Damaged):
            self.problems.append(str(found))
        elif found is not None:
            self.histories.append(found)
            self._size_bytes += found.ByteSize()
        self._count += 1
        is_full = self._size_bytes >= _PAGE_BYTES or self._count == _PAGE_HISTORIES
        self.next_token = token if is_full else ""
        return is_full


async def export_page(sync: HistorySync, token: str, local_only: bool) -> ExportPage:
    """The bucket's histories, then this daemon's. Of two for one session, the first is current."""
    page = await _page(sync, token, local_only)
    await asyncio.to_thread(origins.backdate, sync.sessions.database, page.histories)
    return page


async def _page(sync: HistorySync, token: str, local_only: bool) -> ExportPage:
    if token.startswith(_LOCAL) or (not token and local_only):
        try:
            first = bytes.fromhex(token.removeprefix(_LOCAL))[:511]
        except ValueError:
            raise InvalidArgument("the page token is not one that an export gave") from None
        return await asyncio.to_thread(_local_page, sync.sessions.database, first)
    page = ExportPage()
    with sync.sessions.settled.watching() as settled:
        async for name, found in sync.inventory.histories(token.removeprefix(_BUCKET)):
            current = found
            if isinstance(found, StoredHistory):
                current = await _unless_outdated(sync, found, settled)
            if page.add(current, _BUCKET + name):
                return page
    page.next_token = _LOCAL
    return page


async def _unless_outdated(
    sync: HistorySync, stored: StoredHistory, settled: set[bytes]
) -> StoredHistory | None:
    """Where this daemon has changes queued, its copy is the history, and the bucket's a branch.

    The changes of the `settled` sessions may have left the queue since `stored` was read.
    """
    key = session_digest(stored.tenant, stored.id)
    if key in sync.sessions.unsent.deletions:
        return None
    if stored.is_branch:
        return stored
    with contextlib.suppress(Damaged):
        ours = await sync.sessions.load(stored.tenant, stored.id)
        if key in settled:
            return None
        if ours.is_unsent:
            stored.is_branch = True
            return None if ours.history.prompt.ids.startswith(stored.ids) else stored
    return stored


def _local_page(database: Database, first: bytes) -> ExportPage:
    page = ExportPage()
    for key, row in database.scan("sessions", first):
        found: StoredHistory | Damaged | None
        try:
            if row is None:
                raise records.damaged_record(key)
            record = SessionRecord.FromString(row)
            session = records.read_session(database, record.tenant, record.id)
            found = records.to_backup(session) if session.history.version else None
        except Damaged as error:
            found = error
        if page.add(found, _LOCAL + (key + b"\0").hex()):
            break
    return page


def check_stored(stored: StoredHistory) -> Edit:
    check_tenant(stored.tenant)
    check_name("session id", stored.id)
    check_count("version", stored.version, 0, MAX_IMPORTED_VERSION)
    check_name("branch_of", stored.branch_of, may_be_empty=True)
    check_number("created_at", stored.created_at, high=MAX_UNIX_TIME)
    check_number("used_at", stored.used_at, high=MAX_UNIX_TIME)
    prompt = SentPrompt(stored.ids, decode_media(stored.media))
    prompt.check(None)
    tokenizer = check_name("tokenizer", stored.tokenizer)
    return Edit(prompt, tokenizer, check_metadata(stored.metadata), least_version=stored.version)
