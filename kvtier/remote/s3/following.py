"""Histories that follow their sessions: a daemon's copy counts once the bucket has confirmed it."""

import asyncio
import contextlib

from kvtier.core.errors import Error, Unavailable
from kvtier.history.session import Session, session_digest
from kvtier.history.sync import Need
from kvtier.remote.s3.calls import COURTESY_SECONDS
from kvtier.remote.s3.sharing import Sharing
from kvtier.wire.deadline import Deadline

_BEFORE_SAVE_SECONDS = 3.0
_PAUSE_SECONDS = 10.0


class Following(Sharing):
    is_fleet = True
    _pause = Deadline(0.0)
    """Saves go unchecked until then, since a bucket that hangs takes a while to count as down."""

    async def _check(self, session: Session, need: Need, deadline: Deadline) -> None:
        if need is Need.TO_SAVE:
            await self._check_before_save(session, deadline)
        elif not session.history.version:
            await super()._check(session, need, deadline)
        elif need is not Need.IF_ANY:
            await self._revalidate(session, deadline)
        elif self._may_have_missed_delete(session):
            await super()._check(session, need, deadline)

    async def _check_before_save(self, session: Session, deadline: Deadline) -> None:
        """The conditional write keeps it safe anyway, but a stale copy could make it lose."""
        if self._calls.is_down or self._pause.left_seconds:
            return
        patience = Deadline.after(_BEFORE_SAVE_SECONDS)
        with contextlib.suppress(Error):
            await self._calls.need(
                self._pull(session.tenant, session.id), patience.within(deadline.left_seconds / 2)
            )
        if not patience.left_seconds:
            self._pause = Deadline.after(_PAUSE_SECONDS)

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        key, deletions = session_digest(tenant, session_id), self._sessions.deletions
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline.at):
                await self._outbox.send_now(key, lambda: key not in deletions, is_patient=False)
        if key in deletions:
            raise Unavailable(
                f"session {session_id!r} is deleted in this daemon, but other nodes still have it, "
                f"since that has not yet reached S3{self._outbox.note and ': ' + self._outbox.note}"
            )

    async def _revalidate(self, session: Session, deadline: Deadline) -> None:
        """A bucket that is slow is waited for. Only one that fails lets the local copy serve."""
        patience = deadline.within(COURTESY_SECONDS) if self._calls.is_down else deadline
        try:
            await self._calls.need(self._pull(session.tenant, session.id), patience)
        except Unavailable:
            if not self._calls.is_down:
                raise
            self._store.mover.counters["unchecked_histories"] += 1
