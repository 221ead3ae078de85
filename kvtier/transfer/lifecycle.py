"""The ends of a session, and of a model's KV: drop, delete, expiry and invalidation."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvtier.cache import CacheManager
from kvtier.core.errors import Damaged, Overloaded
from kvtier.core.salts import is_derived, response_list_id, responses_in, shortened_id
from kvtier.history import HistorySync, Namespaces, Need, Session
from kvtier.history.session import session_digest
from kvtier.transfer.base import ChunkLocator, targets
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.wire.deadline import Deadline

DELETES_AT_ONCE = 32
"""They share a commit, and all erase their KV in the turn of the loop that follows it."""


@dataclass
class SessionLifecycle:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    chunks: SessionChunks
    locator: ChunkLocator
    may_shorten: bool
    """Whether the ladder can cut a conversation, so that its shortened copy may be on its way."""
    on_dropped: list[Callable[[Session], None]] = field(default_factory=list)

    async def survey(self, session: Session, deadline: Deadline) -> None:
        """Bring the index up to date on which of the session's chunks the bucket has."""
        for target in targets(self.namespaces, session):
            await self.locator.survey(target, deadline)

    async def _find_all(self, session: Session, deadline: Deadline) -> None:
        """`survey`, and also what the bucket has of its turns that were saved without its id."""
        for target in targets(self.namespaces, session):
            await asyncio.gather(
                self.locator.survey(target, deadline), self.locator.survey_tails(target, deadline)
            )

    def drop_kv(self, session: Session) -> None:
        """Erase the session's KV, except what others share."""
        self.chunks.deleting(session)
        self.sync.sessions.changed(session)
        for listener in self.on_dropped:
            listener(session)

    async def forget(
        self,
        tenant: str,
        session_id: str,
        history: bool,
        deadline: Deadline,
        *,
        keeps_responses: bool = False,
    ) -> bool:
        """`delete` or `drop` a session, with those that derive from it. Says if any existed."""
        end = self.delete if history else self.drop

        async def end_if_any(derived_id: str, need: Need) -> bool:
            with contextlib.suppress(Damaged, Overloaded):
                derived = await self.sync.session(tenant, derived_id, need, deadline)
                if not derived.history.version:
                    return False
            return await end(tenant, derived_id, deadline)

        if is_derived(session_id):
            return await end(tenant, session_id, deadline)
        ends, copy_id = [end(tenant, session_id, deadline)], shortened_id(session_id)
        if history and self.may_shorten:
            ends.append(end(tenant, copy_id, deadline))
        else:
            ends.append(end_if_any(copy_id, Need.IF_ANY))
        if history and not keeps_responses:
            # Only a fleet's deletes fail while the bucket does.
            need = Need.LATEST if self.sync.is_fleet else Need.IF_ANY
            ends.append(end_if_any(response_list_id(session_id), need))
        # Together, so that a wait for the bucket leaves none untouched. Errors come in order.
        tasks = [*map(asyncio.ensure_future, ends)]
        await asyncio.gather(*tasks, return_exceptions=True)
        return sum(task.result() for task in tasks) > 0

    async def drop(self, tenant: str, session_id: str, deadline: Deadline) -> bool:
        """`drop_kv`, in every tier and on every node. Says whether the session exists."""
        session = await self.sync.session(tenant, session_id, Need.LATEST, deadline)
        if not session.history.version:
            return False
        await self._find_all(session, deadline)
        async with self._sweeping(session):
            self.drop_kv(session)
        await self.cache.finish_deletes()
        await self.locator.dropped(session, deadline)
        return True

    async def delete(self, tenant: str, session_id: str, deadline: Deadline) -> bool:
        # A full quota may leave no room for the latest history, and a delete is the remedy.
        async with contextlib.AsyncExitStack() as stack:
            with contextlib.suppress(Damaged, Overloaded):
                session = await self.sync.session(tenant, session_id, Need.LATEST, deadline)
                await self._delete_listed(session, deadline)
                await self._find_all(session, deadline)
                await stack.enter_async_context(self._sweeping(session))
            existed = await self.sync.sessions.delete(tenant, session_id, None)
        with self.sync.sessions.delete_order.awaiting(session_digest(tenant, session_id)):
            await self.cache.finish_deletes()
            await self.sync.wait_for_delete(tenant, session_id, deadline)
        return existed

    async def _delete_listed(self, session: Session, deadline: Deadline) -> None:
        """Before their list, so that a delete that is cut short goes on when it is repeated."""

        async def delete(response_id: str) -> None:
            if not await self._is_deleted(session.tenant, response_id):
                await self.delete(session.tenant, response_id, deadline)

        done: set[str] = set()
        while ids := [*{*responses_in(session.id, session.history.metadata)} - done]:
            for at in range(0, len(ids), DELETES_AT_ONCE):
                await asyncio.gather(*map(delete, ids[at : at + DELETES_AT_ONCE]))
            done.update(ids)

    async def _is_deleted(self, tenant: str, session_id: str) -> bool:
        """As far as this daemon knows, without asking the bucket."""
        with contextlib.suppress(Damaged):
            known = await self.sync.sessions.load(tenant, session_id)
            return bool(known.deleted_at) and not known.history.version
        return False

    def _sweeping(self, session: Session) -> contextlib.AbstractAsyncContextManager[None]:
        return self.chunks.sweeping(session, partial(self.sync.sessions.changed, session))

    async def expire(self, tenant: str, session_id: str, used_before: float) -> bool:
        """Delete the session if no daemon has used it since then, as far as can be known."""
        sync = self.sync
        try:
            with contextlib.suppress(Damaged):
                session = await sync.session(tenant, session_id, Need.LATEST, Deadline.after(60))
                if not session.history.version:
                    await sync.inventory.expire_branches(session, used_before)
                if session.used_at < used_before and await self._lists_any(session):
                    return False
        except Overloaded:
            # It has grown elsewhere. An error here would keep all later sessions from expiring.
            return False
        return not sync.is_cut_off and await sync.sessions.delete(tenant, session_id, used_before)

    async def _lists_any(self, session: Session) -> bool:
        """A list lasts as long as any of its responses, or a delete would not find that."""
        for name in reversed(responses_in(session.id, session.history.metadata)):
            if await self._is_deleted(session.tenant, name):
                continue
            with contextlib.suppress(Damaged):
                one = await self.sync.session(session.tenant, name, Need.LATEST, Deadline.after(60))
                if one.history.version:
                    session.used_at = max(session.used_at, one.used_at)
                    self.sync.sessions.hint(session)
                    return True
        return False

    async def invalidate(self, model: str, deadline: Deadline) -> tuple[int, bool]:
        """Retire the model's epoch. Gives the chunks that it cost, and whether the bucket knows."""
        await self.namespaces.retire(model)
        return await self.chunks.purge_retired(), await self.locator.sync_epochs(deadline)

    async def drop_tenant(self, tenant: str, deadline: Deadline) -> int:
        """The same for a tenant, and its KV is gone from the disk and the bucket afterwards."""
        await self.namespaces.retire_tenant(tenant)
        chunks = await self.chunks.purge_retired()
        is_shared = await self.locator.sync_epochs(deadline)
        await self.cache.finish_deferred_deletes()
        if not is_shared:
            await self.sync.flush()
        await self.locator.collect()
        return chunks
