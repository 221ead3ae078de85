"""Sessions as a request sees them, on a daemon that has a bucket."""

import contextlib
from collections.abc import Sequence

from kvtier.core.errors import Conflict, Damaged, Overloaded, Unavailable
from kvtier.history import HistorySync, Need, Session, Sessions
from kvtier.history.session import Edit
from kvtier.history.sessions import Accepted
from kvtier.history.sync import Backlog, Inventory
from kvtier.remote.histories.consistency import Consistency, Puller
from kvtier.remote.histories.eviction import HistoryEvictor
from kvtier.remote.histories.outbox import Outbox
from kvtier.wire.deadline import Deadline

_RETRY_SECONDS = 5.0


def _may_undo(session: Session, edit: Edit) -> bool:
    """Whether the save has a point only if another daemon has changed the session."""
    sets_something = edit.replace or edit.metadata is not None
    is_settled = session.history.version > 0 and not session.is_unsent
    return sets_something and is_settled and len(edit.prompt) == len(session.history.prompt)


class BucketSync(HistorySync):
    def __init__(
        self,
        sessions: Sessions,
        inventory: Inventory,
        puller: Puller,
        outbox: Outbox,
        evictor: HistoryEvictor,
        consistency: Consistency,
    ) -> None:
        super().__init__(sessions, inventory, consistency.is_fleet)
        self.puller = puller
        self.outbox = outbox
        self.evictor = evictor
        self._calls = puller.calls
        self._consistency = consistency

    @property
    def is_cut_off(self) -> bool:
        return bool(self._calls.problem)

    def backlog(self) -> Backlog:
        note = self._calls.problem or self.outbox.note or self._calls.bucket.problem
        if not self.puller.state.may_serve_kv:
            note = f"s3_grace has passed, so no KV is served until S3 answers. {note}".strip()
        return Backlog(len(self.outbox), self.outbox.lag_seconds, note)

    async def session(
        self, tenant: str, session_id: str, need: Need, deadline: Deadline
    ) -> Session:
        try:
            session = await self.sessions.load(tenant, session_id)
        except Damaged:
            mending = self.puller.histories.mend(tenant, session_id)
            if not await self._calls.try_for(mending, deadline):
                raise
            session = await self.sessions.load(tenant, session_id)
        if session.digest in self.sessions.unsent.deletions:
            await self._consistency.send_delete(session, need, deadline)
        if session.digest not in self.sessions.unsent.deletions:
            try:
                await self._consistency.check(session, need, deadline)
            except Overloaded:
                if not await self.evictor.make_room(deadline):
                    raise
                await self._consistency.check(session, need, deadline)
        return session

    async def _confirm(self, session: Session, deadline: Deadline) -> None:
        await self.puller.confirm(session, deadline)

    async def save(
        self,
        tenant: str,
        session_id: str,
        edit: Edit,
        namespaces: Sequence[bytes],
        deadline: Deadline,
    ) -> Accepted:
        # Before the check, so that a delete which that does not find counts as later.
        edit = edit._replace(arrived_at=self.sessions.now())

        async def save(need: Need) -> Accepted:
            with contextlib.suppress(Damaged):
                # Kept, so that the save builds on what this learned.
                session = await self.session(tenant, session_id, need, deadline)
                if session.is_evicted:
                    await self._bring_back(session, deadline)
                if need is Need.TO_SAVE and not self.is_fleet and _may_undo(session, edit):
                    await self.session(tenant, session_id, Need.LATEST, deadline)
            return await self.sessions.save(tenant, session_id, edit, namespaces)

        async def attempt(need: Need) -> Accepted:
            try:
                return await save(need)
            except Overloaded:
                if not await self.evictor.make_room(deadline):
                    raise
            return await save(need)

        if edit.keeps_history:
            return await self.sessions.save(tenant, session_id, edit, namespaces)
        if edit.if_version is None:
            # It may diverge only from a stale copy.
            with contextlib.suppress(Conflict):
                return await attempt(Need.TO_SAVE)
        return await attempt(Need.LATEST)

    async def _bring_back(self, session: Session, deadline: Deadline) -> None:
        """A save on top of nothing would hide what this daemon has acknowledged."""
        if not (problem := self._calls.problem):
            try:
                return await self.puller.require(session, deadline)
            except Unavailable as error:
                problem = str(error)
        # As for a full quota, which is why it left. Engines then go on caching KV.
        raise Overloaded(
            f"the history of session {session.id!r} is only in S3, which fails: {problem}",
            retry_after=_RETRY_SECONDS,
        )

    def send_soon(self, session: Session) -> None:
        self.outbox.expedite(session.digest)

    async def wait_for_history(self, session: Session, version: int, deadline: Deadline) -> None:
        await self._consistency.wait_for_history(session, version, deadline)

    async def wait_for_delete(self, tenant: str, session_id: str, deadline: Deadline) -> None:
        await self._consistency.wait_for_delete(tenant, session_id, deadline)

    async def flush(self) -> None:
        await self.outbox.flush()
        await self.puller.catch_up()
