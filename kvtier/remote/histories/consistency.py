"""When a local copy of a history is checked against the bucket, and who waits for that."""

import contextlib
import math
import time
from dataclasses import dataclass
from typing import Protocol

from kvtier.core.errors import Damaged, Error, Unavailable
from kvtier.history import Need, Session
from kvtier.history.session import session_digest
from kvtier.remote.histories.delete_log import DeleteLog
from kvtier.remote.histories.outbox import Outbox
from kvtier.remote.histories.replicator import HistoryReplicator
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.epochs import EpochSync
from kvtier.remote.s3.state import BucketState
from kvtier.wire.deadline import Deadline

_DELETE_SECONDS = 5.0


@dataclass
class Puller:
    """Takes in what other daemons have done: deletes and epochs first, and then histories."""

    calls: BucketCalls
    state: BucketState
    histories: HistoryReplicator
    delete_log: DeleteLog
    epochs: EpochSync

    async def pull(self, session: Session) -> None:
        await self.delete_log.join()
        if not self.epochs.is_current:
            # With damaged epochs the bucket's KV stays unused, but its histories are sound.
            with contextlib.suppress(Damaged):
                await self.epochs.sync()
        await self.histories.pull(session.tenant, session.id)

    async def require(self, session: Session, deadline: Deadline) -> None:
        await self.calls.need(self.pull(session), deadline)

    async def refresh(self, session: Session, deadline: Deadline) -> None:
        """`pull`, if the bucket answers soon. Never fails."""
        with contextlib.suppress(Error):
            await self.calls.try_for(self.pull(session), deadline)

    async def catch_up(self) -> None:
        await self.delete_log.sync()
        await self.epochs.sync()
        await self.delete_log.recheck()
        await self.state.write()

    def may_have_missed_delete(self, session: Session) -> bool:
        """A use of such a copy would bring back a session that has expired elsewhere."""
        if self.delete_log.is_current or not session.history.version:
            return False
        return self.histories.unconfirmed_seconds(session) == math.inf

    async def confirm(self, session: Session, deadline: Deadline) -> None:
        """Raises `Unavailable` if its delete elsewhere may have gone unheard for too long."""
        unread_seconds = self.state.seconds_since(self.state.record.deletes_read_at)
        unconfirmed_seconds = self.histories.unconfirmed_seconds(session)
        if min(unread_seconds, unconfirmed_seconds) <= self.state.grace_seconds:
            return
        if self.calls.problem:
            raise Unavailable(
                f"S3 has been out of reach for longer than s3_grace, so another daemon may have "
                f"deleted session {session.id!r}: {self.calls.problem}"
            )
        await self.require(session, deadline)


class Consistency(Protocol):
    @property
    def is_fleet(self) -> bool: ...

    async def check(self, session: Session, need: Need, deadline: Deadline) -> None:
        """Bring the session as far up to date as the need calls for."""

    async def send_delete(self, session: Session, need: Need, deadline: Deadline) -> None:
        """A session can't be checked while its delete is queued. This may wait for that."""

    async def wait_for_history(self, session: Session, version: int, deadline: Deadline) -> None:
        """As in `HistorySync`."""

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        """As in `HistorySync`."""


@dataclass
class EventualConsistency:
    """For sessions that seldom move: a local copy serves at once, and is checked behind that."""

    is_fleet = False

    calls: BucketCalls
    puller: Puller
    outbox: Outbox
    poll_seconds: float

    async def check(self, session: Session, need: Need, deadline: Deadline) -> None:
        puller, exists = self.puller, session.history.version > 0
        if need is Need.REQUIRED and not puller.delete_log.is_current:
            need = Need.LATEST
        if need is Need.IF_ANY and puller.may_have_missed_delete(session):
            need = Need.LATEST
        if exists and need is not Need.LATEST:
            is_due = time.monotonic() - session.checked_at > self.poll_seconds
            if is_due and not self.calls.problem and need is not Need.TO_SAVE:
                session.checked_at = time.monotonic()
                with contextlib.suppress(Unavailable):
                    self.calls.start(puller.pull(session))
        elif exists or need in (Need.IF_ANY, Need.TO_SAVE):
            await puller.refresh(session, deadline)
        else:
            await puller.require(session, deadline)

    async def send_delete(self, session: Session, need: Need, deadline: Deadline) -> None:
        pass

    async def wait_for_history(self, session: Session, version: int, deadline: Deadline) -> None:
        await self.outbox.wait_for_history(session, version, deadline, retries=True)

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        if not self.calls.problem:
            key, wait_deadline = (
                session_digest(tenant, session_id),
                deadline.within(_DELETE_SECONDS),
            )
            await self.outbox.wait_for_delete(key, wait_deadline, retries=True)
