"""Keeps one session's history in step with the bucket, whose conditional writes decide."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary, WeakValueDictionary

from kvtier.core.errors import Damaged, Unavailable
from kvtier.history import Namespaces, Sessions, records, stamps
from kvtier.history.delete_order import PlacedDelete
from kvtier.history.session import History, Session, is_unsent, session_digest, session_key
from kvtier.remote.histories.heads import Heads, backup_of
from kvtier.remote.histories.resolve import (
    Resolution,
    after_delete,
    after_write,
    has_same_history,
    metadata_hash,
    saved_at,
)
from kvtier.remote.s3.calls import BucketCalls
from kvtier.tiers.bucket import PreconditionFailed
from kvtier.tiers.bucket.sealed import DamagedObject
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.records_pb2 import (
    DeletionRecord,
    HeadRecord,
    PartRecord,
    ReplicaRecord,
    SessionRecord,
    StampsRecord,
)

log = logging.getLogger(__name__)

_ROUNDS = 8
_VERSION_STEP = 2**20
_REMEMBERED_LOSSES = 32


def _carry(old: ReplicaRecord, new: ReplicaRecord, unsent: StampsRecord) -> None:
    """These saves stay queued, on top of another head."""
    if unsent.saved_at:
        new.unsent.CopyFrom(unsent)
        new.runs.extend(old.runs)


@dataclass(eq=False)
class HistoryReplicator:
    """A session's exchanges with the bucket take turns, and never hold up its saves."""

    sessions: Sessions
    namespaces: Namespaces
    chunks: SessionChunks
    counters: Counter[str]
    calls: BucketCalls
    writer: int
    ttl_seconds: float | None
    is_fleet: bool = field(kw_only=True)

    def __post_init__(self) -> None:
        self.heads = Heads(self.calls.bucket)
        self._turns: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._confirmed_at: WeakKeyDictionary[Session, float] = WeakKeyDictionary()
        """When the last pull that succeeded began."""
        self._offered: dict[Session, Sequence[bytes]] = {}

    def unconfirmed_seconds(self, session: Session) -> float:
        """For how long another daemon may have deleted it unnoticed, but for the log of deletes."""
        is_new = not session.replica.life
        age_seconds = self.sessions.now() - session.created_at if is_new else math.inf
        return min(age_seconds, time.monotonic() - self._confirmed_at.get(session, -math.inf))

    async def pull(self, tenant: str, session_id: str) -> Session:
        """Take in what other daemons have written. The session may not exist afterwards."""
        asked_at = time.monotonic()
        async with self._turn(session_digest(tenant, session_id)):
            session = await self.sessions.load(tenant, session_id)
            # The ranks of one model ask together, and one answer serves all who were waiting.
            if self._confirmed_at.get(session, asked_at) <= asked_at:
                began_at, now = time.monotonic(), self.sessions.now()
                is_deleting = session.digest in self.sessions.unsent.deletions
                await self._pull(session)
                if not is_deleting and session.digest not in self.sessions.unsent.deletions:
                    self.sessions.delete_order.note_read(session.digest, now)
                self._confirmed_at[session] = began_at
            return session

    async def offer(self, session: Session, parts: Sequence[bytes]) -> None:
        """Spare the pull that is under way the reads of these parts. Ends when that does."""
        self._offered[session] = parts
        try:
            async with self._turn(session.digest):
                pass
        finally:
            self._offered.pop(session, None)

    async def push(self, tenant: str, session_id: str) -> None:
        """Have the bucket hold the session as it is now, or else settle the difference."""
        async with self._turn(session_digest(tenant, session_id)):
            session = await self.sessions.load(tenant, session_id)
            for _ in range(_ROUNDS):
                if not session.history.version or session.digest in self.sessions.unsent.deletions:
                    return None
                try:
                    return await self._push(session)
                except PreconditionFailed:
                    before = session.history
                    await self._pull(session)
                    if session.history is not before and not session.is_unsent:
                        return None
            raise Unavailable(f"other daemons keep writing session {session_id!r}")

    async def is_deleted(self, session: Session, version: int, deadline: Deadline) -> bool:
        """Here, one that was deleted, made anew and then evicted looks just the same."""
        if session.history.version or not session.deleted_at:
            return False
        reading = self.calls.run(self.heads.read, session.tenant, session.id)
        head, _ = await self.calls.need(reading, deadline)
        return not head or head.deleted or head.writer != self.writer or head.version < version

    async def records(self, digests: Collection[bytes]) -> list[SessionRecord]:
        """The local rows among these, once any exchange that may be making one has ended."""
        if not digests:
            return []
        for turn in list(filter(None, map(self._turns.get, digests))):
            async with turn:
                pass
        rows = (records.record_of(self.sessions.database, digest) for digest in digests)
        return await asyncio.to_thread(lambda: [row for row in rows if row])

    async def mend(self, tenant: str, session_id: str) -> bool:
        """Discard a damaged local copy if the bucket has all of it. Says whether it did."""
        database, key = self.sessions.database, session_key(tenant, session_id)
        record = await asyncio.to_thread(records.read_record, database, key)
        if record is None or is_unsent(record.version, record.replica):
            return False
        head, _ = await self.calls.run(self.heads.read, tenant, session_id)
        if head is None:
            return False
        if not head.deleted:
            await self.calls.run(self.heads.history, head)
        log.warning("the history of session %r is damaged here; taking it from S3", session_id)
        await self.sessions.discard_if_damaged(tenant, session_id)
        return True

    async def write_tombstone(self, deletion: DeletionRecord) -> None:
        """Leave a tombstone in the session's place, and remove the rest of it."""
        async with self._turn(deletion.digest):
            await self.calls.run(self._write_tombstone, deletion)

    async def evict(self, tenant: str, session_id: str) -> bool:
        """Remove the local copy, if the bucket gives all of it back. Says whether it did."""
        async with self._turn(session_digest(tenant, session_id)):
            session = await self.sessions.load(tenant, session_id)
            history, before = session.history, (session.used_at, session.loads)
            is_held = self.sessions.is_held(session.key, (tenant, session_id))
            if not history.version or session.is_unsent or is_held:
                return False
            try:
                head, _ = await self.calls.run(self.heads.read, tenant, session_id)
                is_live = head is not None and not head.deleted
                theirs = await self.calls.run(self.heads.history, head) if is_live else History()
            except Damaged:
                theirs = History()
                del session.replica.parts[:]  # So they are all uploaded again.
            # With the version, since a number must not come to mean another history here.
            if theirs != history:
                self.sessions.changed(session)
                return False
            async with self.sessions.locked(tenant, session_id):
                if session.history is not history or (session.used_at, session.loads) != before:
                    return False
                await self.sessions.evict(session)
            self._confirmed_at.pop(session, None)
            self.sessions.settled.note([session.digest])
            return True

    def _is_ours(self, head: HeadRecord, session: Session) -> bool:
        runs = (0, self.sessions.run, *session.replica.runs)
        return head.writer == self.writer and head.run in runs

    def _version_step(self) -> int:
        return _VERSION_STEP + secrets.randbelow(256 * _VERSION_STEP) if self.is_fleet else 1

    def _turn(self, digest: bytes) -> asyncio.Lock:
        return self._turns.setdefault(digest, asyncio.Lock())

    async def _push(self, session: Session) -> None:
        history, base = session.history, session.replica
        head = HeadRecord(
            tenant=session.tenant,
            id=session.id,
            life=base.life or secrets.randbits(63) + 1,
            writer=self.writer,
            run=self.sessions.run,
            version=history.version,
            tokenizer=history.tokenizer,
            created_at=session.created_at,
            changed_at=session.used_at,
            chains=records.encode_chains(session.chains),
            namespaces=self.namespaces.records(session.chains),
            priority=session.priority,
            kv_ttl_seconds=session.kv_ttl_seconds,
            tokens=len(history.prompt),
            stamps=base.stamps,
            deleted_at=session.deleted_at,
            history_ttl_seconds=self.ttl_seconds,
        )
        sent = stamps.since(base.unsent, StampsRecord())
        stamps.advance(head.stamps, sent)
        etag = await self.calls.run(self.heads.write, head, history, base.etag, base.parts)
        # A delete meanwhile has given the session a new replica, and will replace this head.
        if session.replica is base:
            session.replica = self._replica(head, etag, history, history.version)
            _carry(base, session.replica, stamps.since(base.unsent, sent))
            self.sessions.hint(session)
            self.sessions.settled.note([session.digest])

    def _replica(self, head: HeadRecord, etag: str, held: History, version: int) -> ReplicaRecord:
        """`version` is the local one that the head stands for, or 0 if it stands for none."""
        return ReplicaRecord(
            bucket=self.calls.bucket.identity,
            etag=etag,
            life=0 if head.deleted else head.life,
            version=version,
            tokenizer=held.tokenizer,
            tokens=len(held.prompt),
            metadata_hash=metadata_hash(held),
            used_at=head.changed_at,
            parts=[PartRecord(sha256=part.sha256, name=part.name) for part in head.parts],
            stamps=head.stamps,
        )

    async def _pull(self, session: Session) -> None:
        session.checked_at = time.monotonic()
        damage, damaged_etag = None, ""
        for _ in range(_ROUNDS):
            base = session.replica
            try:
                head, etag = await self.calls.run(self.heads.read, session.tenant, session.id)
            except DamagedObject as error:
                return self._start_over(session, error.etag, error)
            if etag == base.etag or session.digest in self.sessions.unsent.deletions:
                return None
            if head is None or etag == damaged_etag:
                return self._start_over(session, etag, damage if head else None)
            try:
                if await self._reconcile(session, head, etag):
                    return None
            except Damaged as error:
                # Its parts also vanish when the head is replaced. Only the same head twice tells.
                damage, damaged_etag = error, etag
        raise Unavailable(f"session {session.id!r} keeps changing")

    def _start_over(self, session: Session, etag: str, damage: Damaged | None) -> None:
        """The bucket has nothing sound. What this daemon has takes its place."""
        if damage is not None and not session.history.version:
            raise damage
        if damage is not None:
            log.warning("%s; writing it anew", damage)
        base = session.replica
        session.replica = ReplicaRecord(bucket=self.calls.bucket.identity, etag=etag)
        _carry(base, session.replica, base.unsent)
        self.sessions.changed(session)

    async def _reconcile(self, session: Session, head: HeadRecord, etag: str) -> bool:
        """False if the session changed here meanwhile, so that all must be weighed again."""
        namespaces = await self.namespaces.adopt(session.tenant, head.namespaces)
        known_at = max(session.deleted_at, session.created_at if session.history.version else 0.0)
        if head.deleted_at > known_at and head.life != session.replica.life:
            # It has been deleted and made anew since this daemon last looked.
            if session.is_unsent and session.replica.life:
                await self.calls.run(self.heads.remove_parts, session.digest, session.replica.life)
            missed = HeadRecord(deleted=True, changed_at=head.deleted_at)
            if not await self._settle(session, missed, ""):
                return False
        base = session.replica
        is_renumbered = head.version > session.history.version and not session.is_unsent
        if not head.deleted and has_same_history(session, head) and not is_renumbered:
            base.etag, base.used_at = etag, head.changed_at
            base.stamps.CopyFrom(head.stamps)
            for ours, its in zip(base.parts, head.parts, strict=True):
                ours.name = its.name
        elif not await self._settle(session, head, etag):
            return False
        if session.history.version and not head.deleted:
            if head.changed_at >= session.used_at or not session.is_unsent:
                session.priority = head.priority or session.priority
                session.kv_ttl_seconds = head.kv_ttl_seconds or session.kv_ttl_seconds
            session.used_at = max(session.used_at, head.changed_at)
            for key, chain in records.decode_chains(head.chains).items():
                if key in namespaces:
                    self.chunks.adopt(namespaces[key], session, chain)
            self.sessions.hint(session)
        return True

    async def _settle(self, session: Session, head: HeadRecord, etag: str) -> bool:
        """Decide between the session and a head that it does not build on. As `_reconcile`."""
        theirs = History()
        if not head.deleted:
            theirs = await self.calls.run(self.heads.history, head, self._offered.get(session, ()))
        ours, unsent = session.history, stamps.since(session.replica.unsent, StampsRecord())
        placed = self._place(session, head)
        resolution = (
            after_delete(session, head, placed)
            if head.deleted
            else after_write(
                session, head, theirs, self._is_ours(head, session), self._version_step()
            )
        )
        if resolution.is_branch:
            loser = replace(session, history=ours)
            if head.deleted:
                loser.history = stamps.sent_after(ours, unsent, placed.doubtful_from)
                # A tombstone removes the branches that are not named after its stamp.
                loser.used_at = max(session.used_at, head.changed_at + 0.001)
            branch = records.to_backup(loser, is_branch=True)
            await self.calls.run(self.heads.keep_branch, branch)
        is_removed = ours.version and not resolution.history.version
        if is_removed and etag and (session.is_unsent or session.lost_versions):
            # What this daemon has uploaded may have arrived after the delete had looked.
            try:
                etag = await self.calls.run(
                    self.heads.write_tombstone,
                    session.digest,
                    head,
                    etag,
                    head.changed_at,
                    head.is_expiry,
                )
            except PreconditionFailed:
                return False
        async with self.sessions.locked(session.tenant, session.id):
            is_saved_since = session.history is not ours or session.replica.unsent != unsent
            if is_saved_since or session.digest in self.sessions.unsent.deletions:
                return False
            version = resolution.history.version if resolution.is_sent else 0
            replica = self._replica(head, etag, theirs, version)
            if not resolution.is_sent:
                _carry(session.replica, replica, unsent)
            await self._apply(session, head, resolution, replica)
        return True

    def _place(self, session: Session, head: HeadRecord) -> PlacedDelete:
        """What has been saved since a delete was first heard of is stamped after it."""
        order, stamp = self.sessions.delete_order, head.changed_at
        if not head.deleted or stamp <= session.deleted_at:
            return PlacedDelete(stamp, stamp, stamp)
        order.place_found(session.digest, stamp, self.sessions.now(), head.is_awaited)
        return order.placed(session.digest, stamp)

    async def _apply(
        self, session: Session, head: HeadRecord, resolution: Resolution, replica: ReplicaRecord
    ) -> None:
        version = session.history.version
        lost = range(min(session.replica.version + 1, version), version + 1)
        if resolution.is_branch or (session.is_unsent and not resolution.history.version):
            session.lost_versions = (lost, *session.lost_versions)[:_REMEMBERED_LOSSES]
        if resolution.history.version:
            created_at = session.created_at if version else self.sessions.now()
            session.created_at = min(created_at, head.created_at or created_at)
            # Its next head tells the daemons that still hold the deleted one to erase that.
            deleted_at = head.changed_at if head.deleted else head.deleted_at
            if deleted_at < session.created_at:
                await self.sessions.note_delete(session, deleted_at)
            await self.sessions.adopt(session, resolution.history, replica)
        else:
            await self.sessions.remove(session, head.changed_at)
            session.replica = replica
        self.sessions.settled.note([session.digest])
        if resolution.is_branch:
            self.counters["history_conflicts"] += 1
            log.warning(
                "another daemon wrote or deleted session %r first; the history saved here is kept "
                "as a branch, which `kvtier-admin export` includes",
                session.id,
            )

    def _write_tombstone(self, deletion: DeletionRecord) -> None:
        for _ in range(_ROUNDS):
            try:
                head, etag = self.heads.read_digest(deletion.digest)
            except DamagedObject as error:
                head, etag = None, error.etag
            deleted_at, is_expiry = deletion.deleted_at, deletion.is_expiry
            # An earlier attempt may have got through, and what was saved on top of that is later.
            last_delete_at = head and (head.changed_at if head.deleted else head.deleted_at)
            is_awaited = (
                self.sessions.delete_order.is_awaited(deletion.digest)
                and (last_delete_at or 0.0) < deleted_at
                and not (is_expiry or self.calls.problem)
            )
            if head and head.deleted:
                deleted_at = max(deleted_at, head.changed_at)
                is_expiry = is_expiry and head.is_expiry
            elif head and head.changed_at > deleted_at and not is_awaited:
                if head.life != deletion.life and head.created_at > deleted_at:
                    # Made anew, perhaps on the tombstone of an attempt that got no further.
                    self.heads.remove_parts(deletion.digest, deletion.life)
                    self.heads.remove_branches(deletion.digest, deleted_at)
                    return
                if is_expiry:
                    return
                if saved_at(head) > deleted_at:
                    # Saved elsewhere after this delete, which was still on its way.
                    kept = stamps.sent_after(self.heads.history(head), head.stamps, deleted_at)
                    self.heads.keep_branch(backup_of(head, kept, is_branch=True))
            with contextlib.suppress(PreconditionFailed):
                self.heads.write_tombstone(
                    deletion.digest, head, etag, deleted_at, is_expiry, is_awaited
                )
                return
        raise Unavailable("other daemons keep writing a session that is being deleted")
