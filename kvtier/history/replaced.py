"""Histories that a save has replaced, kept for a while so that an admin can recover them."""

import asyncio
import contextlib
import struct
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvtier.core.errors import Damaged, SessionNotFound
from kvtier.eventloop.slices import in_slices
from kvtier.history import delta, records
from kvtier.history.database import Change, Delete, PutOwned, Snapshot, digest_of
from kvtier.history.database.journal import Journal
from kvtier.history.quota.limits import HistoryQuota
from kvtier.history.session import History, Session, session_key
from kvtier.wire.v1.replaced_pb2 import ReplacedRecord

_ROW_OVERHEAD_BYTES = 96
_TOTALS = struct.Struct("<QQd?")
_OFFSET = struct.Struct(">Q")
_ROWS_AT_ONCE = 8
_EXPIRED_AT_ONCE = 64


class ReplacedVersion(NamedTuple):
    version: int
    replaced_at: float
    expires_at: float
    tokens: int
    kept_tokens: int
    """How many leading tokens its successor kept."""
    tokenizer: str


class _Totals(NamedTuple):
    """A row's key ends in an offset: the size of all rows that its session has had before it."""

    first: int = 0
    end: int = 0
    oldest_at: float = 0.0
    needs_metadata: bool = False
    """Whether the newest row leaves its metadata to the session's history."""


_NONE = _Totals()


def _tenant(key: bytes) -> str:
    return key.partition(b"\0")[0].decode()


def _rows(snapshot: Snapshot, key: bytes) -> Iterator[tuple[int, ReplacedRecord | None]]:
    """The session's rows by offset, oldest first. None is a damaged one."""
    first = digest = digest_of(key)
    while rows := snapshot.owned_rows("replaced", first, _ROWS_AT_ONCE):
        for row_key, row in rows:
            if not row_key.startswith(digest):
                return
            (offset,) = _OFFSET.unpack_from(row_key, len(digest))
            yield offset, ReplacedRecord.FromString(row.value) if row else None
        first = rows[-1][0] + b"\0"


class ReplacedHistories:
    """Each row is a difference from the next, and the newest from the session's history.

    None leaves before its time to make room for another: a full quota refuses the replacement.
    """

    def __init__(
        self,
        journal: Journal,
        quota: HistoryQuota,
        lock: Callable[[bytes], asyncio.Lock],
        ttl_seconds: float,
    ) -> None:
        """`lock` gives a session's lock by its digest."""
        self.ttl_seconds = ttl_seconds
        self._journal = journal
        self._quota = quota
        self._lock = lock
        # By session key. They are packed, so that the garbage collector has nothing to visit.
        self._totals: dict[bytes, bytes] = {}
        self._always_kept: list[Session] = []
        for digest, row in journal.database.scan_owned("replaced_totals"):
            if row is not None:
                self._set(row.session_key, _Totals(*_TOTALS.unpack(row.value)))
            elif record := records.record_of(journal.database, digest):
                self._recount(session_key(record.tenant, record.id))

    def holds(self, key: bytes) -> bool:
        """Whether erasing this session would take replaced histories with it."""
        return key in self._totals

    @contextlib.contextmanager
    def always_keeping(self, session: Session) -> Iterator[None]:
        """Inside the block even an extension keeps the old history, so that it can be undone."""
        self._always_kept.append(session)
        try:
            yield
        finally:
            self._always_kept.remove(session)

    @contextlib.contextmanager
    def keeping(
        self, session: Session, new: History, is_replaced: bool, *, is_save: bool
    ) -> Iterator[list[Change]]:
        """Gives what must be committed with `new`, inside the block. The caller holds the lock."""
        key, old, before = session.key, session.history, self._get(session.key)
        loses_metadata = before.needs_metadata and old.metadata != new.metadata
        is_insisted = new is not old and old.version > 0 and session in self._always_kept
        if not self.ttl_seconds or not (is_replaced or loses_metadata or is_insisted):
            yield []
            return
        if is_save and is_replaced:
            self._quota.check_replacement(session.tenant)
        record = delta.encode(old, new)
        record.replaced_at, record.is_insisted = time.time(), is_insisted
        row = record.SerializeToString()
        after = _Totals(
            before.first,
            before.end + len(row) + _ROW_OVERHEAD_BYTES,
            before.oldest_at if self.holds(key) else record.replaced_at,
            not record.HasField("metadata"),
        )
        self._set(key, after)
        try:
            yield [
                PutOwned("replaced", key, row, _OFFSET.pack(before.end)),
                PutOwned("replaced_totals", key, _TOTALS.pack(*after)),
            ]
        except BaseException:
            self._set(key, before)
            raise

    def erased(self, key: bytes) -> None:
        """The session's `records.deletion` has been committed."""
        self._set(key, _Totals())

    async def versions(self, tenant: str, session_id: str) -> list[ReplacedVersion]:
        """The newest first."""

        def read() -> list[ReplacedVersion]:
            with self._journal.database.snapshot() as snapshot:
                return [one for _, one in self._listed(snapshot, session_key(tenant, session_id))]

        return (await asyncio.to_thread(read))[::-1]

    async def read(self, tenant: str, session_id: str, version: int) -> History:
        """Raises `SessionNotFound` or `Damaged`."""
        return await asyncio.to_thread(self._read, tenant, session_id, version)

    async def expire(self) -> None:
        cutoff = time.time() - self.ttl_seconds
        keys = in_slices(list(self._totals))
        due = [key async for key in keys if self._get(key).oldest_at <= cutoff]
        for at in range(0, len(due), _EXPIRED_AT_ONCE):
            batch = due[at : at + _EXPIRED_AT_ONCE]
            # A shutdown must not part a commit from the change in memory.
            await asyncio.shield(asyncio.gather(*(self._expire(key, cutoff) for key in batch)))

    def _get(self, key: bytes) -> _Totals:
        packed = self._totals.get(key)
        return _Totals(*_TOTALS.unpack(packed)) if packed else _NONE

    def _set(self, key: bytes, totals: _Totals) -> None:
        before = self._get(key)
        if growth_bytes := (totals.end - totals.first) - (before.end - before.first):
            self._quota.replaced.charge(_tenant(key), growth_bytes)
        if totals.end > totals.first:
            self._totals[key] = _TOTALS.pack(*totals)
        else:
            self._totals.pop(key, None)

    def _recount(self, key: bytes) -> None:
        with self._journal.database.snapshot() as snapshot:
            spans = [(at, at + (row.ByteSize() if row else 0)) for at, row in _rows(snapshot, key)]
        if spans:
            self._set(key, _Totals(spans[0][0], spans[-1][1] + _ROW_OVERHEAD_BYTES, 0.0, True))

    def _listed(self, snapshot: Snapshot, key: bytes) -> Iterator[tuple[int, ReplacedVersion]]:
        now = time.time()
        for offset, row in _rows(snapshot, key):
            if row is None or (row.kept_tokens == row.tokens and not row.is_insisted):
                continue
            if (expires_at := row.replaced_at + self.ttl_seconds) > now:
                sizes = row.tokens, row.kept_tokens
                yield (
                    offset,
                    ReplacedVersion(
                        row.version, row.replaced_at, expires_at, *sizes, row.tokenizer
                    ),
                )

    def _read(self, tenant: str, session_id: str, version: int) -> History:
        key, history = session_key(tenant, session_id), History()
        with self._journal.database.snapshot() as snapshot:
            found = [
                offset for offset, one in self._listed(snapshot, key) if one.version == version
            ]
            if not found:
                raise SessionNotFound(
                    f"no replaced history of version {version} is kept for session {session_id!r}"
                )
            # What is damaged on the way matters only if this version builds on it.
            with contextlib.suppress(Damaged):
                history = records.session_in(snapshot, tenant, session_id).history
            for offset in reversed([at for at, _ in _rows(snapshot, key) if at >= found[-1]]):
                with contextlib.suppress(Damaged):
                    row = snapshot.owned("replaced", digest_of(key), _OFFSET.pack(offset))
                    record = ReplacedRecord.FromString(row or b"")
                    history = delta.decode(record, history)
        if not delta.is_exact(record, history):
            raise Damaged(
                f"version {version} of session {session_id!r} builds on a later one that is damaged"
            )
        return history

    async def _expire(self, key: bytes, cutoff: float) -> None:
        digest = digest_of(key)
        async with self._lock(digest):
            if not self.holds(key):
                return
            before = self._get(key)
            first, oldest_at = await asyncio.to_thread(self._first_after, key, cutoff)
            after = before._replace(first=first, oldest_at=oldest_at) if oldest_at else _Totals()
            changes: list[Change] = [Delete("replaced_totals", digest, digest)]
            if oldest_at:
                changes = [PutOwned("replaced_totals", key, _TOTALS.pack(*after))]
            if gone_to := first if oldest_at else before.end:
                changes.append(Delete("replaced", digest, digest + _OFFSET.pack(gone_to - 1)))
            await self._journal.commit(changes)
            self._set(key, after)

    def _first_after(self, key: bytes, cutoff: float) -> tuple[int, float]:
        with self._journal.database.snapshot() as snapshot:
            rows = ((at, row.replaced_at) for at, row in _rows(snapshot, key) if row)
            return next(((at, time) for at, time in rows if time > cutoff), (0, 0.0))
