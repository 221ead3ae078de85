"""All sessions: durable in the database, with the recent ones also in memory."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from kvtier.core.errors import Damaged, SessionNotFound, Unavailable
from kvtier.core.presence import Presence, presence_key
from kvtier.core.prompt import Prompt
from kvtier.eventloop.key_watch import KeyWatch
from kvtier.eventloop.slices import in_slices
from kvtier.eventloop.tasks import shielded
from kvtier.history import delta, records, stamps
from kvtier.history.database import Change, Delete, Put
from kvtier.history.database.journal import Journal
from kvtier.history.delete_order import DeleteOrder
from kvtier.history.expiry import Expiry, Name
from kvtier.history.quota.limits import HistoryQuota
from kvtier.history.replaced import ReplacedHistories
from kvtier.history.session import (
    Chain,
    Edit,
    History,
    Session,
    is_unsent,
    new_lineage,
    revise,
    session_digest,
)
from kvtier.history.session_cache import SessionCache
from kvtier.history.tombstones import Tombstones
from kvtier.history.unsent import UnsentQueue
from kvtier.wire.v1.records_pb2 import DeletionRecord, ReplicaRecord, SessionRecord, StampsRecord

# A head from further ahead must not bar its id from new turns for good.
_MAX_SKEW_SECONDS = 900.0


class SessionObserver(Protocol):
    def rewriting(self, session: Session, kept_tokens: int) -> None:
        """The history is about to lose all but its first `kept_tokens` tokens."""

    def deleting(self, session: Session) -> None: ...

    def erased(self, tenant: str, chains: dict[bytes, Chain] | None, prompt: Prompt | None) -> None:
        """A damaged or evicted session is gone. These are what could be read of it.

        No `prompt` says that a sound copy will take its place, and use its KV.
        """


class Accepted(NamedTuple):
    """A save's view of its session, at the moment that it was durable."""

    session: Session
    version: int
    prompt: Prompt
    lineage: int


class Sessions:
    """A history in memory is always one that is durable: it changes after its commit.

    Chains and times of use are hints. They change in memory first, and `write_hints` follows.
    """

    def __init__(
        self,
        journal: Journal,
        quota: HistoryQuota,
        unsent: UnsentQueue,
        observer: SessionObserver,
        replaced_ttl_seconds: float,
        presence: Presence | None = None,
        ahead_seconds: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self.ahead_seconds = ahead_seconds
        """How far the clock that all daemons on the bucket share is ahead of this machine's."""
        self.journal = journal
        self.database = journal.database
        self.quota = quota
        self.unsent = unsent
        self._cache = SessionCache()
        self.replaced = ReplacedHistories(journal, quota, self._cache.lock, replaced_ttl_seconds)
        self.count = 0
        self.run = secrets.randbits(63) + 1
        """Names this process in the bucket."""
        self.tombstones = Tombstones(journal)
        self.delete_order = DeleteOrder()
        self.kv_expiry = Expiry()
        self.settled = KeyWatch()
        """The digests of the sessions that are found to be as new here as in the bucket."""
        self.on_deleted: list[Callable[[Session], None]] = []
        """Each is told of a delete, here or elsewhere, even of a session that did not exist."""
        self._observer = observer
        self._presence = presence
        self._hinted: set[Session] = set()
        self._evicting: set[Session] = set()

    def now(self) -> float:
        """All of a session's times are on that clock, since daemons compare them."""
        return time.time() + self.ahead_seconds()

    def recover(self) -> Iterator[SessionRecord]:
        """Count what is stored, giving each session's record."""
        database, bucket = self.database, self.unsent.bucket
        for _, row in database.scan("deletions"):
            if row is None:
                raise Damaged("a value in deletions fails its checksum")
            deletion = DeletionRecord.FromString(row)
            self.unsent.add_deletion(deletion, deletion.deleted_at)
        for record in records.first_records(database):
            self._count_in(record.tenant, record.id)
            self.quota.charge(record.tenant, record.size_bytes)
            if bucket and (
                record.replica.bucket != bucket or is_unsent(record.version, record.replica)
            ):
                name = record.tenant, record.id
                self.unsent.add(session_digest(*name), name, record.used_at)
            if record.kv_ttl_seconds and any(chain.tokens for chain in record.chains):
                self.kv_expiry.set(
                    (record.tenant, record.id), record.used_at, record.kv_ttl_seconds
                )
            yield record

    def _count_in(self, tenant: str, session_id: str) -> None:
        self.count += 1
        if self._presence is not None:
            self._presence.add([presence_key(tenant, session_id)])

    async def load(self, tenant: str, session_id: str) -> Session:
        """The one object for this session, whether or not it exists. Raises `Damaged`."""
        session = self._cache.get(tenant, session_id)
        if session is None or session in self._evicting:
            async with self.locked(tenant, session_id) as session:
                pass
        session.loads += 1
        return session

    async def get(self, tenant: str, session_id: str) -> Session | None:
        session = await self.load(tenant, session_id)
        return session if session.history.version else None

    async def deleted_at(self, tenant: str, session_id: str) -> float:
        """The latest time at which it may have been deleted, or 0 if it surely never was."""
        digest = session_digest(tenant, session_id)
        return await asyncio.to_thread(self.tombstones.read, digest) or self.tombstones.horizon

    def touch(self, session: Session) -> None:
        """Note a use of the session."""
        session.used_at = self._time_of_use(session)
        self._hinted.add(session)
        self._cache.renew(session)
        self.kv_expiry.set((session.tenant, session.id), session.used_at, session.kv_ttl_seconds)
        if session.used_at - session.replica.used_at > self.unsent.resend_seconds:
            self.changed(session)

    def _time_of_use(self, session: Session) -> float:
        """A use comes after each delete that it has seen, or a repeat of that would erase it."""
        now = self.now()
        if now > session.deleted_at or not self._is_shared(session):
            return now
        return math.nextafter(session.deleted_at, math.inf)

    def hint(self, session: Session) -> None:
        """Have the session's record written again soon."""
        self._hinted.add(session)

    def changed(self, session: Session) -> None:
        """`hint`, for a change that other daemons can use too."""
        self.hint(session)
        self.unsent.add(session.digest, (session.tenant, session.id), self.now())

    def save(
        self, tenant: str, session_id: str, edit: Edit, namespaces: Sequence[bytes]
    ) -> Awaitable[Accepted]:
        """Apply the edit durably.

        The session also records `namespaces`, before any KV is stored there, so that a delete
        finds that KV whatever happens.
        """
        # A caller that gives up must not part the commit from the change in memory.
        return shielded(self._save(tenant, session_id, edit, namespaces))

    def delete(self, tenant: str, session_id: str, used_before: float | None) -> Awaitable[bool]:
        """Delete the session, unless used since `used_before`. Says whether it did."""
        return shielded(self._delete(tenant, session_id, used_before))

    async def adopt(self, session: Session, history: History, replica: ReplicaRecord) -> None:
        """Take a history that was settled with the bucket. The caller holds the lock."""
        session.used_at = max(session.used_at, replica.used_at)
        await self._commit(session, history, replica, is_save=False)
        session.replica = replica
        if session.is_unsent:
            self.changed(session)

    async def note_delete(self, session: Session, deleted_at: float) -> None:
        """An earlier session of this name was deleted elsewhere. The caller holds the lock."""
        if changes := self.tombstones.move(session.digest, session.deleted_at, deleted_at):
            await self.journal.commit(changes)
            session.deleted_at = deleted_at
            for listener in self.on_deleted:
                listener(session)

    async def remove(
        self, session: Session, deleted_at: float, deletion: DeletionRecord | None = None
    ) -> None:
        """Delete it here, and with a `deletion` in the bucket too. The caller holds the lock."""
        exists = session.history.version > 0
        if exists or deletion is not None or deleted_at > session.deleted_at:
            await self._erase(session, session.size_bytes(session.history), deleted_at, deletion)
        if exists:
            self._observer.deleting(session)
            self._clear(session)

    def is_held(self, key: bytes, name: Name) -> bool:
        """Whether it has what the bucket can't keep: replaced histories, or a timer for its KV."""
        return self.replaced.holds(key) or name in self.kv_expiry

    async def evict(self, session: Session) -> None:
        """Leave the history to the bucket, which has it. The caller holds the lock."""
        self._evicting.add(session)
        try:
            await self._erase(session, session.size_bytes(session.history), 0.0, None)
        finally:
            self._evicting.remove(session)
        self._observer.erased(session.tenant, session.chains, None)
        self._clear(session)

    def _clear(self, session: Session) -> None:
        session.history, session.chains, session.lineage = History(), {}, new_lineage()
        session.replica, session.priority, session.kv_ttl_seconds = ReplicaRecord(), 0.0, 0.0
        session.chunk_keys.clear()
        self.kv_expiry.set((session.tenant, session.id), 0.0, 0.0)
        self._cache.release(session)

    async def discard_if_damaged(self, tenant: str, session_id: str) -> None:
        """Remove the local copy alone."""
        async with self._cache.lock(session_digest(tenant, session_id)):
            try:
                await self._load(tenant, session_id)
            except Damaged:
                await self._erase_damaged(tenant, session_id, everywhere=False)

    async def clear_deletions(self, arrived: Sequence[DeletionRecord]) -> None:
        for deletion in arrived:
            key = deletion.digest
            async with self._cache.lock(key):
                if self.unsent.deletions.get(key) is deletion:
                    await self.journal.commit([Delete("deletions", key, key)])
                    del self.unsent.deletions[key]
                    self.settled.note([key])

    @property
    def has_hints(self) -> bool:
        """Whether some record lags behind its session."""
        return bool(self._hinted)

    async def write_hints(self) -> None:
        commits: dict[Session, asyncio.Future[None]] = {}
        async for session in in_slices(list(self._hinted)):
            # A locked session may have a commit under way, which this must not undo.
            if session in self._hinted and not self._cache.is_locked(session.digest):
                self._hinted.remove(session)
                if session.history.version:
                    changes = records.changes(session, session.history, session.replica)
                    commits[session] = self.journal.commit(changes)
        try:
            await asyncio.gather(*commits.values())
        except Unavailable:
            self._hinted.update(commits)
            raise

    @contextlib.asynccontextmanager
    async def locked(self, tenant: str, session_id: str) -> AsyncIterator[Session]:
        async with self._cache.lock(session_digest(tenant, session_id)):
            yield await self._load(tenant, session_id)

    async def _save(
        self, tenant: str, session_id: str, edit: Edit, namespaces: Sequence[bytes]
    ) -> Accepted:
        if edit.began_at is None:
            began_at = edit.arrived_at or self.now()
        else:
            began_at = edit.began_at + self.ahead_seconds()
        known = self._cache.get(tenant, session_id)
        async with self._cache.lock(known.digest if known else session_digest(tenant, session_id)):
            try:
                session = known or await self._load(tenant, session_id)
                if edit.began_at is not None and began_at < self._last_delete_at(session):
                    raise SessionNotFound(
                        f"session {session_id!r} was deleted during this turn, which is not saved"
                    )
            except Damaged:
                if not edit.replace or edit.if_version is not None:
                    raise
                edit.prompt.check(None)
                await self._erase_damaged(tenant, session_id)
                session = await self._load(tenant, session_id)
            prompt = await edit.prompt.resolve(session)
            new = revise(session, prompt, edit)
            session.priority = edit.hints.priority or session.priority
            session.kv_ttl_seconds = edit.hints.kv_ttl_seconds or session.kv_ttl_seconds
            is_new_namespace = any(one not in session.chains for one in namespaces)
            began_at = max(began_at, math.nextafter(session.deleted_at, math.inf))
            if not session.history.version:
                session.created_at = began_at
            needs_commit = new is not session.history or is_new_namespace
            if self._is_shared(session):
                asked = stamps.stamps_of(edit, new, began_at)
                await self._save_shared(session, new, asked, namespaces, needs_commit)
            elif needs_commit:
                session.used_at = self._time_of_use(session)
                await self._commit(session, new, session.replica, namespaces, is_save=True)
            self.touch(session)
            return Accepted(session, new.version, prompt, session.lineage)

    def _last_delete_at(self, session: Session) -> float:
        stamp = session.deleted_at
        return stamp and self.delete_order.placed(session.digest, stamp).at

    def _is_shared(self, session: Session) -> bool:
        return bool(self.unsent.bucket or session.replica.etag)

    async def _save_shared(
        self,
        session: Session,
        new: History,
        asked: StampsRecord,
        namespaces: Sequence[bytes],
        needs_commit: bool,
    ) -> None:
        if needs_commit or not stamps.covers(session.replica.unsent, asked):
            session.used_at = self._time_of_use(session)
            stored = ReplicaRecord()
            stored.CopyFrom(session.replica)
            self._stamp(stored, asked)
            await self._commit(session, new, stored, namespaces, is_save=True)
        # An upload may have ended during the commit, and given the session another replica.
        self._stamp(session.replica, asked)
        self.changed(session)
        # After a delete, versions start again, and this one has not lost.
        lost = session.lost_versions
        session.lost_versions = tuple(one for one in lost if new.version not in one)

    def _stamp(self, replica: ReplicaRecord, asked: StampsRecord) -> None:
        if asked.saved_at:
            replica.bucket = replica.bucket or self.unsent.bucket
            stamps.advance(replica.unsent, asked)
            if self.run not in replica.runs:
                replica.runs.append(self.run)

    async def _commit(
        self,
        session: Session,
        new: History,
        replica: ReplicaRecord,
        namespaces: Sequence[bytes] = (),
        *,
        is_save: bool,
    ) -> None:
        old = session.history
        growth_bytes = session.size_bytes(new) - session.size_bytes(old)
        if growth_bytes > 0:
            self.quota.check(session.tenant, growth_bytes, is_save=is_save)
        kept = delta.kept_tokens(old, new)
        is_replaced = kept < len(old.prompt)
        with self.replaced.keeping(session, new, is_replaced, is_save=is_save) as kept_rows:
            if is_replaced:
                # Before the commit too, so that no crash finds the KV without the tokens.
                self._observer.rewriting(session, kept)
                self.hint(session)
            changes = records.changes(session, new, replica, namespaces)
            if session.is_evicted:
                changes.append(records.mark_evicted(session.digest, False))
            self.quota.charge(session.tenant, growth_bytes)
            try:
                await self.journal.commit(changes + kept_rows, is_save=is_save)
            except Unavailable:
                self.quota.charge(session.tenant, -growth_bytes)
                raise
        if not old.version:
            self._count_in(session.tenant, session.id)
        for namespace in namespaces:
            session.chains.setdefault(namespace, Chain())
        if is_replaced:
            self._observer.rewriting(session, kept)
            self.hint(session)
            session.lineage = new_lineage()
        if session.has_attached_media:
            session.has_attached_media = records.has_same_attachments(old, new)
        session.history, session.is_evicted = new, False
        self._cache.keep(session)

    async def _delete(self, tenant: str, session_id: str, used_before: float | None) -> bool:
        async with self._cache.lock(session_digest(tenant, session_id)):
            try:
                session = await self._load(tenant, session_id)
            except Damaged:
                await self._erase_damaged(tenant, session_id)
                return True
            exists = session.history.version > 0
            if used_before is not None and (not exists or session.used_at >= used_before):
                return False
            # Even if it does not exist, its first turn may be running, a backup may hold it, and
            # the bucket may have branches of it or a head that can't be read.
            deleted_at = used_before or self._after_all_of(session)
            if deleted_at > (now := self.now()):
                self.delete_order.place_now(session.digest, deleted_at, now)
            await self.remove(session, deleted_at, self._deletion(session, deleted_at, used_before))
            return exists

    def _after_all_of(self, session: Session) -> float:
        """A delete comes after each save that it has seen, though that one's clock was ahead."""
        now, replica = self.now(), session.replica
        if not self._is_shared(session):
            return now
        saved_at = max(replica.used_at, replica.stamps.saved_at, replica.unsent.saved_at)
        seen_at = max(saved_at, session.created_at if session.history.version else 0.0)
        return max(now, min(math.nextafter(seen_at, math.inf), now + _MAX_SKEW_SECONDS))

    def _deletion(
        self, session: Session, deleted_at: float, used_before: float | None = None
    ) -> DeletionRecord | None:
        if not self._is_shared(session):
            return None
        return DeletionRecord(
            digest=session.digest,
            life=session.replica.life,
            deleted_at=deleted_at,
            is_expiry=used_before is not None,
        )

    async def _erase_damaged(self, tenant: str, session_id: str, everywhere: bool = True) -> None:
        session = Session(tenant, session_id)
        database, prompt = self.database, None
        record = await asyncio.to_thread(records.salvage_record, database, session.key)
        deleted_at, deletion = 0.0, None
        if everywhere:
            prompt = await asyncio.to_thread(records.salvage_prompt, database, session.key)
            session.deleted_at = await asyncio.to_thread(self.tombstones.read, session.digest)
            deleted_at = self.now()
            deletion = self._deletion(session, deleted_at)
        await self._erase(session, record.size_bytes if record else 0, deleted_at, deletion)
        self.kv_expiry.set((tenant, session_id), 0.0, 0.0)
        chains = records.decode_chains(record.chains) if record else None
        self._observer.erased(tenant, chains, prompt)

    async def _erase(
        self, session: Session, size_bytes: int, deleted_at: float, deletion: DeletionRecord | None
    ) -> None:
        changes: list[Change] = records.deletion(session.key)
        changes += self.tombstones.move(session.digest, session.deleted_at, deleted_at)
        changes.append(records.mark_evicted(session.digest, not deleted_at))
        if deletion is not None:
            changes.append(Put("deletions", session.digest, deletion.SerializeToString()))
        await self.journal.commit(changes)
        self.replaced.erased(session.key)
        session.is_evicted = not deleted_at
        session.deleted_at = max(session.deleted_at, deleted_at)
        for listener in self.on_deleted if deleted_at else ():
            listener(session)
        self.count -= size_bytes > 0
        # A damaged session may never have been added, so it stays.
        if self._presence is not None and session.history.version:
            self._presence.remove([presence_key(session.tenant, session.id)])
        self.quota.charge(session.tenant, -size_bytes)
        if deletion is not None:
            self.unsent.add_deletion(deletion, self.now())

    async def _load(self, tenant: str, session_id: str) -> Session:
        session = self._cache.get(tenant, session_id)
        if session is None:
            session = await asyncio.to_thread(self._read, tenant, session_id)
            if self.unsent.bucket and session.replica.bucket != self.unsent.bucket:
                session.replica = ReplicaRecord()
            self._cache.add(session)
        return session

    def _read(self, tenant: str, session_id: str) -> Session:
        session = records.read_session(self.database, tenant, session_id)
        session.deleted_at = self.tombstones.read(session.digest)
        if not session.history.version:
            session.is_evicted = records.is_evicted(self.database, session.digest)
        return session
