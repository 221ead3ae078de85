"""The store's parts, and what spans them all. Everything runs on the daemon's one loop."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from kvtier.cache.calibration import Calibration
from kvtier.cache.manager import CacheManager
from kvtier.cache.prefetch import Moves
from kvtier.core.errors import Overloaded, SessionNotFound
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.eventloop.slices import tails_first
from kvtier.history.database import Damaged
from kvtier.history.journal import Journal
from kvtier.history.namespaces import Namespaces
from kvtier.history.session import Chain, Session, session_key
from kvtier.history.sessions import Sessions
from kvtier.history.sync import Elsewhere, Need
from kvtier.policy.index import Chunk
from kvtier.policy.learned.policy import LearnedPolicy
from kvtier.transfer.leases import Lease, Leases
from kvtier.transfer.matching import Chains, Target, ancestry
from kvtier.transfer.outcomes import Observer
from kvtier.transfer.trace import Trace
from kvtier.wire.deadline import Deadline


class Store:
    def __init__(
        self, journal: Journal, namespaces: Namespaces, mover: CacheManager, history_bytes: int
    ) -> None:
        self.journal = journal
        self.namespaces = namespaces
        self.mover = mover
        self.chains = Chains(mover, namespaces)
        self.sessions = Sessions(journal, history_bytes, self)
        self.elsewhere = Elsewhere(self.sessions)
        self.leases = Leases(cap_bytes=mover.host.tier.capacity_bytes // 4)
        self.calibration = Calibration(journal, mover)
        self.fallbacks: deque[str] = deque(maxlen=16)
        """Why workers' GPU copies take a slower path, as they have lately reported."""
        self.observer = Observer()
        self.policy_name = ""
        self.gpu_notes: list[str] = []
        """Why some GPUs have no pool."""
        self.trace: Trace | None = None
        self.moves = Moves(mover)

    async def recover(self) -> None:
        """Take up what an earlier run left. Raises `Damaged`."""
        self.calibration.recover()
        used = self.mover.recover(self.namespaces.holds_live_kv)
        placement = self.mover.placement
        for record in self.sessions.recover():
            used.update(chain.namespace for chain in record.chains)
            for chain in record.chains:
                if chain.tail:
                    self.chains.anchors.add(chain.tail)
                tail = placement.index.get(chain.tail) if record.priority else None
                if tail is not None and isinstance(placement.policy, LearnedPolicy):
                    key = session_key(record.tenant, record.id)
                    placement.policy.prioritise(ancestry(tail), key, record.priority)
        await self.namespaces.keep_only(used)
        for key in used:
            if (namespace := self.namespaces.get(key)) is not None:
                self.mover.bind(namespace)

    async def find(
        self, tenant: str, session_id: str, deadline: Deadline, need: Need = Need.LATEST
    ) -> Session:
        session = await self.elsewhere.session(tenant, session_id, need, deadline)
        if session.history.version:
            await self.elsewhere.confirm(session, deadline)
        if not session.history.version:
            raise SessionNotFound(f"no history is stored for session {session_id!r}")
        return session

    def may_serve(self, namespace: Namespace) -> bool:
        return self.namespaces.is_live(namespace) and self.elsewhere.may_serve_kv

    def note_fallback(self, reason: str) -> None:
        if reason not in self.fallbacks:
            self.fallbacks.append(reason)

    async def drop(self, tenant: str, session_id: str, deadline: Deadline) -> bool:
        """Forget the session's KV, except what others share. Says whether the session exists."""
        session = await self.elsewhere.session(tenant, session_id, Need.LATEST, deadline)
        if not session.history.version:
            return False
        await self.survey(session, deadline)
        self.deleting(session)
        self.sessions.changed(session)
        await self.mover.finish_deletes()
        await self.elsewhere.dropped(session, deadline)
        return True

    async def delete(self, tenant: str, session_id: str, deadline: Deadline) -> bool:
        # A full quota may leave no room for the latest history, and a delete is the remedy.
        with contextlib.suppress(Damaged, Overloaded):
            session = await self.elsewhere.session(tenant, session_id, Need.LATEST, deadline)
            await self.survey(session, deadline)
        existed = await self.sessions.delete(tenant, session_id, None)
        await self.mover.finish_deletes()
        await self.elsewhere.wait_for_delete(tenant, session_id, deadline)
        return existed

    async def expire(self, tenant: str, session_id: str, used_before: float) -> bool:
        """Delete the session if no daemon has used it since then, as far as can be known."""
        elsewhere = self.elsewhere
        try:
            with contextlib.suppress(Damaged):
                session = await elsewhere.session(
                    tenant, session_id, Need.LATEST, Deadline.after(60)
                )
                if not session.history.version:
                    await elsewhere.expire_branches(session, used_before)
        except Overloaded:
            # It has grown elsewhere. An error here would keep all later sessions from expiring.
            return False
        if elsewhere.is_cut_off:
            return False
        return await self.sessions.delete(tenant, session_id, used_before)

    def targets(self, session: Session) -> list[Target]:
        """The session's history in each live namespace that it has saved KV in."""
        found = (self.namespaces.get(key) for key in session.chains)
        live = (
            namespace for namespace in found if namespace and self.namespaces.is_live(namespace)
        )
        return [Target(namespace, session.history.prompt, session) for namespace in live]

    async def survey(self, session: Session, deadline: Deadline) -> None:
        """Bring the index up to date on which of the session's chunks are kept elsewhere."""
        for target in self.targets(session):
            await self.elsewhere.survey(target, deadline)

    def rewriting(self, session: Session, kept_tokens: int) -> None:
        self.chains.rewriting(session, kept_tokens)
        self.sessions.hint(session)

    def deleting(self, session: Session) -> None:
        self._void(lambda lease: lease.target.session is session)
        self.chains.rewriting(session, 0)

    def erased(self, tenant: str, chains: dict[bytes, Chain] | None, prompt: Prompt | None) -> None:
        for namespace in self.namespaces.of_tenant(tenant):
            if chains is None or namespace.key in chains:
                self.chains.abandon(namespace, chains[namespace.key] if chains else None, prompt)

    async def invalidate(self, model: str) -> int:
        """Retire the model's epoch. Returns how many chunks that cost."""
        await self.namespaces.retire(model)
        return await self.purge_retired()

    async def purge_retired(self) -> int:
        self._void(lambda lease: not self.namespaces.is_live(lease.target.namespace))
        retired = self.namespaces.retired()
        return await self.let_go_where(lambda chunk: chunk.info.namespace in retired)

    async def let_go_where(self, is_doomed: Callable[[Chunk], bool]) -> int:
        forgotten = 0
        async for chunk in tails_first(self.mover.placement.index, is_doomed):
            self.mover.let_go(chunk)
            forgotten += 1
        return forgotten

    async def flush(self) -> None:
        """What is local comes first, since a shutdown may cut this short."""
        await self.sessions.write_hints()
        for backing in self.mover.backings:
            if not backing.is_shared:
                await self.mover.offer_pooled(backing)
                await backing.flush()
        await self.calibration.write()
        if self.trace is not None:
            await self.trace.write()
        await self.mover.uses.write()
        shared = (backing.flush() for backing in self.mover.backings if backing.is_shared)
        outcomes = await asyncio.gather(self.elsewhere.flush(), *shared, return_exceptions=True)
        await self.sessions.write_hints()
        for error in filter(None, outcomes):
            raise error

    def _void(self, is_affected: Callable[[Lease], bool]) -> None:
        for lease in self.leases:
            if is_affected(lease):
                lease.void()
