"""The bucket as the store's `Elsewhere`."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Conflict, Error, Overloaded, Unavailable
from kvtier.eventloop.periodic import every
from kvtier.history.database import Damaged
from kvtier.history.expiry import Name
from kvtier.history.session import Session, session_digest
from kvtier.history.sync import Backlog, Elsewhere, Need
from kvtier.remote.s3.calls import Calls
from kvtier.remote.s3.chunks import SharedBacking
from kvtier.remote.s3.delete_log import DeleteLog
from kvtier.remote.s3.epochs import EpochSync
from kvtier.remote.s3.eviction import HistoryEvictor
from kvtier.remote.s3.histories import Histories
from kvtier.remote.s3.inventory import Inventory
from kvtier.remote.s3.migration import migrate_deletes
from kvtier.remote.s3.outbox import Outbox
from kvtier.remote.s3.state import State
from kvtier.server.maintenance.upkeep import Lifetimes
from kvtier.tiers.base import TierError
from kvtier.transfer.lifecycle import Store
from kvtier.transfer.matching import Target
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import HeadRecord

_COLLECT_SECONDS = 900.0
_MAX_PROBES = 64
_STATE_SECONDS = 10.0
_MAKE_ROOM_SECONDS = 5.0


class Sharing(Elsewhere):
    is_on = True

    def __init__(
        self, store: Store, backing: SharedBacking, lifetimes: Lifetimes, poll_seconds: float
    ) -> None:
        super().__init__(store.sessions)
        self._store = store
        self._backing = backing
        self._poll_seconds = poll_seconds
        self._calls = Calls(backing.s3.bucket)
        self._state = state = State(store.journal, backing.s3.bucket.identity)
        self._writer = state.record.writer
        database, ttl_seconds = store.journal.database, lifetimes.history_seconds
        self._histories = Histories(store, self._calls, self._writer, ttl_seconds)
        self._epochs = EpochSync(store, self._calls, state)
        self._delete_log = DeleteLog(database, self._calls, self._histories, state)
        self._outbox = Outbox(store.sessions, self._histories, self._delete_log)
        self._evictor = HistoryEvictor(database, store.sessions, self._histories)
        self._inventory = Inventory(self._calls, self._histories.heads, self._writer, ttl_seconds)
        self._unchecked_seconds = poll_seconds + (lifetimes.grace_seconds or math.inf)
        self._is_migrated = False
        self._making_room: asyncio.Task[None] | None = None
        self._no_room = Deadline(0.0)
        """Until then saves are refused at once, since no history could leave a moment ago."""
        self._collect_at = 0.0
        self._retired: set[bytes] = set()
        backing.ttl_seconds, backing.retired = lifetimes.kv_seconds, store.namespaces.retired
        store.sessions.share(backing.s3.bucket.identity, self._outbox.add, ttl_seconds)

    async def start(self, deadline: Deadline) -> None:
        await self._state.write()
        with contextlib.suppress(Unavailable):
            await self._calls.need(self._catch_up(), deadline)

    def work(self) -> list[Coroutine[Any, Any, None]]:
        return [
            self._outbox.run(),
            every(self._poll_seconds, self._delete_log.sync),
            every(self._poll_seconds, self._epochs.sync),
            every(_STATE_SECONDS, self._state.write),
            every(1.0, self._delete_log.recheck),
            every(1.0, self._evict),
            every(1.0, self._migrate),
            every(min(1.0, self._poll_seconds), self._collect_if_due),
        ]

    async def _catch_up(self) -> None:
        await self._delete_log.sync()
        await self._epochs.sync()
        await self._delete_log.recheck()
        await self._state.write()

    async def _migrate(self) -> None:
        if not self._is_migrated and not self._calls.trouble:
            await migrate_deletes(self._calls, self._histories.heads, self._delete_log)
            self._is_migrated = True

    @property
    def may_serve_kv(self) -> bool:
        return time.time() - self._state.record.epochs_read_at <= self._unchecked_seconds

    @property
    def is_cut_off(self) -> bool:
        return bool(self._calls.trouble)

    async def confirm(self, session: Session, deadline: Deadline) -> None:
        unread_seconds = time.time() - self._state.record.deletes_read_at
        unconfirmed_seconds = self._histories.unconfirmed_seconds(session)
        if min(unread_seconds, unconfirmed_seconds) <= self._unchecked_seconds:
            return
        if self._calls.trouble:
            raise Unavailable(
                f"S3 has been out of reach for longer than s3_grace, so another daemon may have "
                f"deleted session {session.id!r}: {self._calls.trouble}"
            )
        await self._calls.need(self._pull(session.tenant, session.id), deadline)

    async def _evict(self) -> None:
        if self._evictor.is_due and not self._calls.trouble:
            began_at = time.monotonic()
            evicted = await self._evictor.evict()
            self._store.mover.counters["evicted_histories"] += evicted
            # A scan that finds none to take is not worth repeating at once.
            await asyncio.sleep(0 if evicted else 20 * (time.monotonic() - began_at))

    async def make_room(self, deadline: Deadline) -> bool:
        if self._calls.trouble or not self._evictor.is_due or self._no_room.left_seconds:
            return False
        with contextlib.suppress(Unavailable):
            # It scans all sessions, so the saves that are refused together share one.
            if self._making_room is None or self._making_room.done():
                self._making_room = self._calls.start(self._send_and_evict())
            seconds = min(_MAKE_ROOM_SECONDS, deadline.left_seconds / 2)
            await asyncio.wait([self._making_room], timeout=seconds)
        return True

    async def _send_and_evict(self) -> None:
        await self._outbox.flush()
        await self._sessions.write_hints()
        began_at = time.monotonic()
        evicted = await self._evictor.evict()
        self._store.mover.counters["evicted_histories"] += evicted
        if not evicted and self._evictor.is_due:
            self._no_room = Deadline.after(4 * (time.monotonic() - began_at))

    async def session(
        self, tenant: str, session_id: str, need: Need, deadline: Deadline
    ) -> Session:
        try:
            session = await self._sessions.load(tenant, session_id)
        except Damaged:
            if not await self._calls.try_for(self._histories.mend(tenant, session_id), deadline):
                raise
            session = await self._sessions.load(tenant, session_id)
        if session.digest not in self._sessions.deletions:
            try:
                await self._check(session, need, deadline)
            except Overloaded:
                if not await self.make_room(deadline):
                    raise
                await self._check(session, need, deadline)
        return session

    async def _check(self, session: Session, need: Need, deadline: Deadline) -> None:
        tenant, session_id, exists = session.tenant, session.id, session.history.version > 0
        if need is Need.REQUIRED and not self._delete_log.is_current:
            need = Need.LATEST
        if need is Need.IF_ANY and self._may_have_missed_delete(session):
            need = Need.LATEST
        if exists and need is not Need.LATEST:
            is_due = time.monotonic() - session.checked_at > self._poll_seconds
            if is_due and not self._calls.trouble and need is not Need.TO_SAVE:
                session.checked_at = time.monotonic()
                with contextlib.suppress(Unavailable):
                    self._calls.start(self._pull(tenant, session_id))
        elif exists or need in (Need.IF_ANY, Need.TO_SAVE):
            with contextlib.suppress(Error):
                await self._calls.try_for(self._pull(tenant, session_id), deadline)
        else:
            await self._calls.need(self._pull(tenant, session_id), deadline)

    def _may_have_missed_delete(self, session: Session) -> bool:
        """A use of such a copy would bring back a session that has expired elsewhere."""
        if self._delete_log.is_current or not session.history.version:
            return False
        return self._histories.unconfirmed_seconds(session) == math.inf

    async def _pull(self, tenant: str, session_id: str) -> None:
        await self._delete_log.join()
        if not self._epochs.is_current:
            # With damaged epochs the bucket's KV stays unused, but its histories are sound.
            with contextlib.suppress(Damaged):
                await self._epochs.sync()
        await self._histories.pull(tenant, session_id)

    async def peek(self, tenant: str, session_id: str, deadline: Deadline) -> HeadRecord | None:
        with contextlib.suppress(Error):
            reading = self._calls.run(self._histories.heads.read, tenant, session_id)
            head, _ = await self._calls.try_for(reading, deadline) or (None, "")
            return head if head and not head.deleted else None
        return None

    async def discover(self, target: Target, start: int, end: int, deadline: Deadline) -> None:
        is_live = self._store.namespaces.is_live(target.namespace)
        if not is_live or not self._epochs.is_current or self._calls.trouble:
            return
        chains = self._store.chains
        # Past what a session is known to have, a hit is unlikely and not worth a wait.
        own = chains.own_chunks(target)
        wanted = [
            info
            for info in own or chains.whole_chunks(target, end)
            if start < info.start + info.tokens and info.start < end and not chains.stored(info.key)
        ]
        count = _MAX_PROBES if own else 1
        while wanted:
            found = await self._probe(target, wanted[:count], deadline)
            wanted = wanted[count:] if found[-1] else []
            count = min(_MAX_PROBES, 8 * count)

    async def survey(self, target: Target, deadline: Deadline) -> None:
        chains = self._store.chains
        described = chains.whole_chunks(target, len(target.prompt)) + chains.own_chunks(target)
        infos = list(dict.fromkeys(described))
        for at in range(0, len(infos) if self._epochs.is_current else 0, _MAX_PROBES):
            await self._probe(target, infos[at : at + _MAX_PROBES], deadline)

    async def _probe(
        self, target: Target, infos: list[ChunkInfo], deadline: Deadline
    ) -> list[bool]:
        store, backing = self._store, self._backing
        with backing.watching_deletes() as deleted:
            found = await self._calls.try_for(self._find(infos), deadline)
        if found is None or not store.namespaces.is_live(target.namespace):
            return [False] * len(infos)
        for info, is_there in zip(infos, found, strict=True):
            if info.key in deleted:
                continue
            if is_there and not backing.is_doomed(info.key):
                backing.believe(store.chains.enter(target, info))
            elif (chunk := store.chains.stored(info.key)) is not None:
                backing.let_go(chunk)
        if any(found):
            with contextlib.suppress(Unavailable):
                await store.namespaces.register(target.namespace)
        return found

    async def _find(self, infos: list[ChunkInfo]) -> list[bool]:
        return await self._calls.run(self._backing.s3.find, infos)

    async def sync_epochs(self, deadline: Deadline) -> bool:
        async def sync() -> bool:
            await self._epochs.sync()
            return True

        with contextlib.suppress(Error):
            return bool(await self._calls.try_for(sync(), deadline))
        return False

    async def wait_for_history(self, session: Session, version: int, deadline: Deadline) -> None:
        def is_settled() -> bool:
            return session.replica.version >= version or not session.is_unsent

        has_arrived = False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline.at):
                # In a fleet every save waits, so an outage must not hold each up to its timeout.
                has_arrived = await self._outbox.send_now(
                    session.digest, is_settled, is_patient=not self.is_fleet
                )
        if not has_arrived:
            raise Unavailable(
                f"the history of session {session.id!r} is durable in this daemon, but has not yet "
                f"reached S3{self._outbox.note and ': ' + self._outbox.note}"
            )
        is_deleted = not session.history.version and session.deleted_at > 0
        if is_deleted or any(version in lost for lost in session.lost_versions):
            raise Conflict(
                f"another daemon wrote or deleted session {session.id!r} first; a save that loses "
                "is kept as a branch in the bucket. Read the session again"
            )

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        key, deletions = session_digest(tenant, session_id), self._sessions.deletions
        if not self._calls.trouble:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline.within(5.0).at):
                    await self._outbox.send_now(key, lambda: key not in deletions, is_patient=True)

    async def flush(self) -> None:
        await self._outbox.flush()
        await self._catch_up()

    async def count_branches(self, session: Session, deadline: Deadline) -> int:
        names = self._histories.heads.branch_names
        listing = self._calls.run(names, session.tenant, session.id)
        return len(await self._calls.try_for(listing, deadline) or ())

    async def expire_branches(self, session: Session, used_before: float) -> None:
        await self._calls.run(self._histories.heads.remove_branches, session.digest, used_before)

    def histories(self, after: str) -> AsyncIterator[tuple[str, StoredHistory | Damaged | None]]:
        return self._inventory.histories(after)

    def names(
        self, tenant: str, prefix: str, after: str = ""
    ) -> AsyncIterator[tuple[str, str | None]]:
        return self._inventory.names(tenant, prefix, after)

    def idle_sessions(self, used_before: float) -> AsyncIterator[tuple[Name, float]]:
        return self._inventory.idle_sessions(used_before)

    def backlog(self) -> Backlog:
        note = self._calls.trouble or self._outbox.note or self._calls.bucket.trouble
        if not self.may_serve_kv:
            note = f"s3_grace has passed, so no KV is served until S3 answers. {note}".strip()
        return Backlog(len(self._outbox), self._outbox.lag_seconds, note)

    async def collect(self) -> None:
        try:
            await self._backing.collect()
        except TierError as error:
            raise Unavailable(f"KV could not be removed from S3: {error}") from None

    async def _collect_if_due(self) -> None:
        backing, began_at = self._backing, time.monotonic()
        await backing.age_beliefs()
        retired = backing.retired()
        is_due = (
            began_at >= self._collect_at or backing.s3.wants_collection or retired != self._retired
        )
        if not is_due or self._calls.trouble:
            return
        await self._store.mover.uses.write()
        await self.collect()
        self._retired = retired
        self._collect_at = began_at + min(_COLLECT_SECONDS, (backing.ttl_seconds or math.inf) / 4)
        # A listing is dear, so however full the bucket is, most of the time goes without one.
        await asyncio.sleep(4 * (time.monotonic() - began_at))

    def close(self) -> None:
        self._calls.close()
