"""A worker's saves and restores, from the call to the lease that moves the bytes."""

import contextlib
import time
from typing import NamedTuple

from kvtier.cache.gpu import GpuPool
from kvtier.core.errors import Conflict, InvalidArgument, Overloaded
from kvtier.core.namespace import Namespace
from kvtier.history.database import Damaged
from kvtier.history.session import Edit, Hints, SentPrompt, Session
from kvtier.history.sessions import Accepted
from kvtier.history.sync import Need
from kvtier.policy.base import Use
from kvtier.policy.index import Chunk
from kvtier.policy.plan import Plan
from kvtier.transfer.forecast import Split, forecast, split
from kvtier.transfer.leases import Connection, LeaseId, Window
from kvtier.transfer.lifecycle import Store
from kvtier.transfer.matching import Piece, Target, ancestry, check_chunk_count
from kvtier.transfer.outcomes import Tally, misses
from kvtier.transfer.restore import RestoreLease
from kvtier.transfer.save import SaveLease
from kvtier.wire.deadline import Deadline

_NOTHING = Window([], last=True)


class Worker(NamedTuple):
    """Who a lease is for."""

    lease: LeaseId
    gpu: str = ""
    """The UUID of the device that its KV is on."""
    has_pool: bool = False
    is_layerwise: bool = False


class Wish(NamedTuple):
    """What a restore asks for."""

    start: int
    limit: int
    can_prefill: bool


class Offer(NamedTuple):
    """What a save has: the KV of the tokens `start..end`."""

    start: int
    end: int
    is_interim: bool
    """Its request will save again, which must not pass for a conversation that returns."""


class SaveOutcome(NamedTuple):
    version: int
    lineage: int
    window: Window


def _may_undo(session: Session, edit: Edit) -> bool:
    """Whether the save has a point only if another daemon has changed the session."""
    sets_something = edit.replace or edit.metadata is not None
    is_settled = session.history.version > 0 and not session.is_unsent
    return sets_something and is_settled and len(edit.prompt) == len(session.history.prompt)


class Transfers:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._mover = store.mover

    async def target(
        self,
        namespace: Namespace,
        session_id: str | None,
        sent: SentPrompt | None,
        deadline: Deadline,
    ) -> Target:
        """What a read is about: the prompt that was sent, or else the session's history."""
        store, tenant = self._store, namespace.tenant
        if sent is None:
            if session_id is None:
                raise InvalidArgument("a session id of None needs tokens")
            session = await store.find(tenant, session_id, deadline, Need.REQUIRED)
            if session.history.tokenizer != namespace.tokenizer:
                raise Conflict(
                    f"session {session_id!r} has a history for the tokenizer "
                    f"{session.history.tokenizer!r}, not {namespace.tokenizer!r}"
                )
            return Target(namespace, session.history.prompt, session)
        own = None
        if session_id is not None:
            with contextlib.suppress(Damaged):
                own = await store.elsewhere.session(tenant, session_id, Need.IF_ANY, deadline)
        own = own if own and own.history.version else None
        return Target(namespace, sent.resolve(own), own)

    async def save(
        self,
        namespace: Namespace,
        session_id: str | None,
        edit: Edit,
        offer: Offer,
        worker: Worker,
        deadline: Deadline,
    ) -> SaveOutcome:
        store, kv_tokens = self._store, offer.end
        if kv_tokens > len(edit.prompt):
            raise InvalidArgument(f"kv holds {kv_tokens} tokens, but tokens has {len(edit.prompt)}")
        check_chunk_count(namespace, kv_tokens)
        has_kv = kv_tokens > 0 and store.namespaces.is_live(namespace)
        if has_kv:
            store.leases.connection_for(worker.lease)
            await store.namespaces.register(namespace)
        if session_id is None:
            target, version, lineage = Target(namespace, edit.prompt.resolve(None), None), 0, 0
        else:
            session, version, prompt, lineage = await self._save_history(
                namespace.tenant, session_id, edit, namespace.key if has_kv else None, deadline
            )
            target = Target(namespace, prompt, session)
            has_kv = has_kv and session.history.version > 0
        self._mover.counters["saves"] += 1
        if not has_kv or not store.namespaces.is_live(namespace):
            return SaveOutcome(version, lineage, _NOTHING)
        connection, pool = self._connect(worker)
        if not (chain := store.chains.plan_save(target, kv_tokens)):
            return SaveOutcome(version, lineage, _NOTHING)

        def on_stored(tail: Chunk, tokens: int) -> None:
            if store.chains.extend(target, tail, tokens) and target.session is not None:
                store.sessions.changed(target.session)
            if pool is not None:
                store.moves.promote(ancestry(tail), pool)

        lease = SaveLease(
            connection,
            self._mover,
            target,
            chain,
            kv_tokens,
            pool,
            on_stored,
            kv_start=offer.start,
            is_layerwise=worker.is_layerwise,
        )
        use = self._use(target, chain, edit.hints, is_interim=offer.is_interim)
        if store.trace is not None and not offer.is_interim:
            store.trace.record(chain, use)
        return SaveOutcome(version, lineage, await store.leases.open(worker.lease, lease, deadline))

    async def _save_history(
        self, tenant: str, session_id: str, edit: Edit, namespace: bytes | None, deadline: Deadline
    ) -> Accepted:
        elsewhere = self._store.elsewhere

        async def save(need: Need) -> Accepted:
            with contextlib.suppress(Damaged):
                # Kept, so that the save builds on what this learned.
                session = await elsewhere.session(tenant, session_id, need, deadline)
                if need is Need.TO_SAVE and not elsewhere.is_fleet and _may_undo(session, edit):
                    await elsewhere.session(tenant, session_id, Need.LATEST, deadline)
            return await self._store.sessions.save(tenant, session_id, edit, namespace)

        async def attempt(need: Need) -> Accepted:
            try:
                return await save(need)
            except Overloaded:
                if not await elsewhere.make_room(deadline):
                    raise
            return await save(need)

        if edit.if_version is None:
            try:
                return await attempt(Need.TO_SAVE)
            except Conflict:
                # It may diverge only from a stale copy.
                if not elsewhere.is_on:
                    raise
        return await attempt(Need.LATEST)

    async def restore(
        self, target: Target, wish: Wish, worker: Worker, deadline: Deadline
    ) -> tuple[Window, Split | None]:
        store, began_at = self._store, time.monotonic()
        start, end = wish.start, min(wish.limit, len(target.prompt))
        pieces = await self._match(target, start, end, wish.can_prefill, deadline)
        connection, pool = self._connect(worker)
        self._mover.counters["restores"] += 1
        self._mover.counters["requested_tokens"] += max(0, end - start)
        if target.session is not None and target.session.history.version:
            self._store.sessions.touch(target.session)
        self._use(target, ancestry(pieces[-1].chunk) if pieces else [])
        missed = misses(target, pieces, start, end, store.namespaces.is_live(target.namespace))
        requested = max(0, end - start)
        tally = Tally(self._mover.counters, store.observer, target, requested, missed, began_at)
        sharing = None
        if wish.can_prefill:
            sharing, pieces = split(self._mover, target.namespace, pieces, start, end)
        lease = RestoreLease(
            connection,
            self._mover,
            target,
            pieces,
            pool,
            tally,
            can_prefill=wish.can_prefill,
            is_timed=not worker.is_layerwise,
        )
        return await self._store.leases.open(worker.lease, lease, deadline), sharing

    async def lookup(self, target: Target, deadline: Deadline) -> int:
        pieces = await self._match(target, 0, len(target.prompt), False, deadline)
        self._count_lookup(target, pieces, 0)
        return pieces[-1].end if pieces else 0

    async def plan(self, target: Target, start: int, deadline: Deadline) -> tuple[Plan, int]:
        """The plan, and how many leading tokens are stored or are the worker's own."""
        end = len(target.prompt)
        pieces = await self._match(target, start, end, True, deadline)
        self._count_lookup(target, pieces, start)
        stored = start
        for piece in pieces:
            stored = piece.end if piece.first == stored else stored
        return forecast(self._mover, target.namespace, pieces, start, end), stored

    async def prefetch(self, target: Target, gpu: str, deadline: Deadline) -> int:
        """Start to bring the stored prefix into memory. Returns its length."""
        pieces = await self._match(target, 0, len(target.prompt), False, deadline)
        if pieces:
            chunks = [piece.chunk for piece in pieces]
            self._use(target, chunks)
            self._store.moves.prefetch(chunks, self._mover.gpus.get(gpu))
        return pieces[-1].end if pieces else 0

    def _count_lookup(self, target: Target, pieces: list[Piece], start: int) -> None:
        """An engine that asks first restores only what is there, so its misses show here."""
        end, is_live = len(target.prompt), self._store.namespaces.is_live(target.namespace)
        found = misses(target, pieces, start, end, is_live)
        found["stored"] = end - start - found.total()
        for result, tokens in found.items():
            self._mover.counters[f"lookup_tokens.{result}"] += tokens

    def _connect(self, worker: Worker) -> tuple[Connection, GpuPool | None]:
        """The worker's connection, and the gpu pool that it can copy to and from."""
        connection = self._store.leases.connection_for(worker.lease)
        if connection.is_remote or not worker.gpu:
            return connection, None
        connection.uses_gpu = True
        return connection, self._mover.gpus.get(worker.gpu) if worker.has_pool else None

    async def _match(
        self, target: Target, start: int, end: int, past_gaps: bool, deadline: Deadline
    ) -> list[Piece]:
        store, namespace = self._store, target.namespace
        if start > len(target.prompt):
            raise InvalidArgument(
                f"start is {start}, past the {len(target.prompt)} tokens there are"
            )
        if start % (block := namespace.spec.block_tokens):
            raise InvalidArgument(f"start is {start}, which is inside a block of {block} tokens")
        self._mover.bind(namespace)

        def match() -> list[Piece]:
            if not store.may_serve(namespace):
                return []
            return store.chains.match(target, start, end, past_gaps=past_gaps)

        pieces = match()
        # What S3 is known to have, another node may have nearer.
        local = (piece for piece in pieces if piece.chunk.tiers & self._mover.local_tiers)
        if store.elsewhere.is_on and sum(piece.end - piece.first for piece in local) < end - start:
            await store.elsewhere.discover(target, start, end, deadline)
            pieces = match()
        return pieces

    def _use(
        self,
        target: Target,
        chain: list[Chunk],
        hints: Hints | None = None,
        *,
        is_interim: bool = False,
    ) -> Use:
        """Tell the policy. Only a save has `hints`."""
        namespace, prompt, session = target
        said = hints or Hints()
        use = Use(
            now=time.time(),
            is_save=hints is not None,
            tokens=len(prompt),
            session=session.key if session else None,
            chunk_tokens=namespace.spec.chunk_tokens,
            output_tokens=said.output_tokens,
            stop=said.stop,
            expected_return_seconds=said.expected_return_seconds,
            priority=said.priority or (session.priority if session else 0.0) or 1.0,
            is_interim=is_interim,
        )
        self._mover.bind(namespace)
        self._mover.placement.use(chain, use)
        self._mover.uses.note(chain)
        self._store.elsewhere.used(target, chain)
        return use
