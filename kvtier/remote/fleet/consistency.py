"""Histories that follow their sessions: a node's copy counts once the bucket has confirmed it."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from kvtier.core.errors import Error, Unavailable
from kvtier.core.prompt import Prompt
from kvtier.history.session import Session, session_digest
from kvtier.history.sync import Need
from kvtier.remote.fleet.announcer import Announcer
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.homes import HomeSessions
from kvtier.remote.fleet.notices import Notices
from kvtier.remote.histories.consistency import Consistency, Puller
from kvtier.remote.histories.outbox import Outbox
from kvtier.remote.s3.calls import BEST_EFFORT_SECONDS, BucketCalls
from kvtier.threads.breaker import Breaker
from kvtier.wire.deadline import Deadline

_BEFORE_SAVE_SECONDS = 3.0
_PAUSE_SECONDS = 10.0
# How much longer a save waits, so that its old node has heard before the next turn comes.
_MOVE_SECONDS = 0.5


@dataclass
class FleetConsistency:
    """Every save and delete waits for the bucket, so none waits out an outage."""

    is_fleet = True

    calls: BucketCalls
    puller: Puller
    outbox: Outbox
    eventual: Consistency
    directory: Directory
    announcer: Announcer
    homes: HomeSessions
    notices: Notices
    counters: Counter[str]
    _breaker: Breaker = field(default_factory=lambda: Breaker(1, _PAUSE_SECONDS))
    """Of the checks before saves, since a bucket that hangs takes a while to count as down."""
    _before_save: WeakKeyDictionary[Session, Prompt] = field(default_factory=WeakKeyDictionary)

    async def check(self, session: Session, need: Need, deadline: Deadline) -> None:
        if need is Need.TO_SAVE:
            before = session.history
            await self._check_before_save(session, deadline)
            if session.history is not before:
                self.homes.leave(session)
            if not self.directory.note:
                self.homes.claim(session)
            self._before_save[session] = session.history.prompt
        elif session.history.version and need is not Need.IF_ANY:
            await self._revalidate(session, deadline)
        elif not session.history.version or self.puller.may_have_missed_delete(session):
            await self.eventual.check(session, need, deadline)

    async def send_delete(self, session: Session, need: Need, deadline: Deadline) -> None:
        """Another node may have repeated the delete, and made the session anew."""
        if need is Need.IF_ANY:
            return
        wait_deadline = deadline.within(min(_BEFORE_SAVE_SECONDS, deadline.left_seconds / 2))
        if not self.calls.is_down:
            await self.outbox.wait_for_delete(session.digest, wait_deadline, retries=False)
        if (
            need is not Need.TO_SAVE
            and session.digest in self.puller.histories.sessions.unsent.deletions
        ):
            self.counters["unchecked_histories"] += 1

    async def _check_before_save(self, session: Session, deadline: Deadline) -> None:
        """The conditional write keeps it safe anyway, but a stale copy could make it lose."""
        if self.calls.is_down or self._breaker.wait_seconds:
            return
        wait_deadline = Deadline.after(_BEFORE_SAVE_SECONDS)
        with contextlib.suppress(Error):
            await self.puller.require(session, wait_deadline.within(deadline.left_seconds / 2))
        if not wait_deadline.left_seconds:
            self._breaker.failed("the bucket did not answer in time")

    async def _revalidate(self, session: Session, deadline: Deadline) -> None:
        """A bucket that is slow is waited for. Only one that fails lets the local copy serve."""
        wait_deadline = deadline.within(BEST_EFFORT_SECONDS) if self.calls.is_down else deadline
        try:
            await self.puller.require(session, wait_deadline)
        except Unavailable:
            if not self.calls.is_down:
                raise
            self.counters["unchecked_histories"] += 1

    async def wait_for_history(self, session: Session, version: int, deadline: Deadline) -> None:
        await self.outbox.wait_for_history(session, version, deadline, retries=False)
        before = self._before_save.pop(session, None)
        if before is not None and before.common(session.history.prompt) < len(before):
            with contextlib.suppress(Unavailable):
                self.calls.start(self.notices.edited(session))
        await self.announcer.wait(session.key, deadline)
        await self.homes.wait(session, deadline.within(_MOVE_SECONDS))

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        key, outbox = session_digest(tenant, session_id), self.outbox
        if not await outbox.wait_for_delete(key, deadline, retries=False):
            raise Unavailable(
                f"session {session_id!r} is deleted in this daemon, but other nodes still have it, "
                f"since that has not yet reached S3{outbox.note and ': ' + outbox.note}"
            )
        stamp = await self.puller.histories.sessions.deleted_at(tenant, session_id)
        await self.notices.deleted(tenant, session_id, stamp, deadline)
