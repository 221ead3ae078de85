"""A save: commit the history, then reserve, let the worker copy and commit, a window at a time."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import filterfalse
from operator import attrgetter
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.cache.backends.write_queue import Demand
from kvtier.cache.gpu import GpuPool
from kvtier.core.errors import InvalidArgument, SessionNotFound, Unavailable
from kvtier.core.limits import MAX_CHUNKS, check_count
from kvtier.core.namespace import Namespace
from kvtier.core.snapshots import weights_of
from kvtier.eventloop.slices import Pacer
from kvtier.history import HistorySync, Namespaces
from kvtier.history.session import Edit
from kvtier.memory.pages import PageRef
from kvtier.policy.index import Chunk, ancestry, runs_of
from kvtier.transfer.bare_prefixes import BarePrefixes
from kvtier.transfer.base import SLICE_CHUNKS, ChunkLocator, Piece, PieceQueue, Target, chunks_of
from kvtier.transfer.grants import Grant
from kvtier.transfer.handoffs import Handoffs
from kvtier.transfer.keys import check_chunk_count
from kvtier.transfer.leases import WINDOW_SLOTS, Connection, Lease, Leases, Lessee, Window
from kvtier.transfer.matching import match, plan_save
from kvtier.transfer.observer import TransferObserver
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.transfer.uses import UseRecorder
from kvtier.wire.deadline import Deadline

# A window is encoded in one piece. A layer-wise save gets a whole one, as only that overlaps.
_PLAIN_WINDOW_SLOTS = 512
_tiers = attrgetter("tiers")


class SaveRange(NamedTuple):
    """What a save has: the KV of the tokens `start..end`."""

    start: int
    end: int
    is_interim: bool
    """Its request will save again, which must not pass for a conversation that returns."""
    is_handoff: bool = False
    bare_tokens: int = 0
    """A prefiller has saved so many with no session."""


class SavePlan(NamedTuple):
    steps: Iterable[list[Chunk]]
    """The chain, head first. Each step is in the index once it is given."""
    on_planned: Callable[[list[Chunk]], None]
    on_stored: Callable[[Chunk, int], None] = lambda tail, tokens: None
    """Is told the last chunk that is stored, and how far its tokens count."""
    prefix: Chunk | None = None
    """The last chunk of the attention KV that a snapshot needs, and so must not evict."""


class SaveOutcome(NamedTuple):
    version: int
    lineage: int
    window: Window = Window([], last=True)


@dataclass
class Saves:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    chunks: SessionChunks
    locator: ChunkLocator
    leases: Leases
    uses: UseRecorder
    notes: TransferObserver
    handoffs: Handoffs = field(default_factory=Handoffs)

    async def save(
        self,
        namespace: Namespace,
        session_id: str | None,
        edit: Edit,
        kv: SaveRange,
        worker: Lessee,
        deadline: Deadline,
        state: Namespace | None = None,
    ) -> SaveOutcome:
        """`state` is where the turn's snapshots will follow. One commit then serves both."""
        if kv.end > len(edit.prompt):
            raise InvalidArgument(f"kv holds {kv.end} tokens, but tokens has {len(edit.prompt)}")
        check_chunk_count(namespace, kv.end)
        if kv.bare_tokens:
            check_count("bare_tokens", kv.bare_tokens, 0, len(edit.prompt))
        keys = []
        if has_kv := kv.end > 0 and self.namespaces.is_live(namespace):
            self.leases.connection_for(worker.lease)
            for one in filter(None, (namespace, state)):
                await self.namespaces.register(one)
                keys.append(one.key)
        if session_id is None:
            prompt, version, lineage = await edit.prompt.resolve(None), 0, 0
            target = Target(namespace, prompt, None)
            if kv.is_handoff:
                self.locator.handed_off(namespace.tenant, prompt)
        else:
            try:
                session, version, prompt, lineage = await self.sync.save(
                    namespace.tenant, session_id, edit, keys, deadline
                )
            except SessionNotFound:
                # The delete did not know this turn's prompt, which a prefiller may have saved.
                prompt = await edit.prompt.resolve(None)
                self.chunks.erase_turns(namespace.tenant, prompt)
                if kv.bare_tokens:
                    session = await self.sync.sessions.load(namespace.tenant, session_id)
                    self.locator.claimed(session, prompt, kv.bare_tokens)
                raise
            if kv.bare_tokens:
                self.locator.claimed(session, prompt, kv.bare_tokens)
            target = Target(namespace, prompt, session)
            has_kv = has_kv and session.history.version > 0
            if kv.is_handoff and self.sync.is_fleet:
                self.sync.send_soon(session)
        self.cache.counters["saves"] += not edit.keeps_history
        note_stored = self.notes.saving(target, kv.end if has_kv else 0)
        if not has_kv or not self.namespaces.is_live(namespace):
            return SaveOutcome(version, lineage)
        connection, gpu = self.leases.route(worker)
        if namespace.is_state:  # The chunks above a snapshot get no bytes.
            kv = kv._replace(start=kv.end - 1 - (kv.end - 1) % namespace.spec.chunk_tokens)

        first_new: Chunk | None = None

        def on_planned(chain: list[Chunk]) -> None:
            nonlocal first_new
            first_new = None if target.session else next(filterfalse(_tiers, chain), None)
            is_traced = not kv.is_interim and not namespace.is_state
            self.uses.saved(
                target, chain, edit.hints, is_interim=kv.is_interim, is_traced=is_traced
            )

        def on_stored(tail: Chunk, tokens: int) -> None:
            note_stored(tail.info.key, tokens)
            if target.session is None:
                is_turn = kv.is_interim or kv.is_handoff or edit.hints.stop is not None
                self.chunks.add_bare(target, tail, is_turn=is_turn)
                BarePrefixes(self.cache, self.chunks.refs).stored(target, ancestry(tail), first_new)
            elif self.chunks.extend(target, target.session, tail, tokens):
                self.sync.sessions.changed(target.session)
            self.handoffs.stored(namespace, tokens)
            if gpu is not None:
                self.cache.prefetcher.promote([tail] if namespace.is_state else ancestry(tail), gpu)

        prefix = self._attention_tail(target) if namespace.is_state else None
        plan = SavePlan(plan_save(self.cache.index, target, kv.end), on_planned, on_stored, prefix)
        lease = SaveLease(connection, self.cache, target, plan, kv, worker, gpu)
        return SaveOutcome(version, lineage, await self.leases.open(worker.lease, lease, deadline))

    def _attention_tail(self, state: Target) -> Chunk | None:
        """Of all the prompt, since the save's later snapshots need what follows this one."""
        weights = weights_of(state.namespace.spec), state.namespace.epoch
        for other in self.namespaces.of_tenant(state.namespace.tenant):
            if other.is_state or (weights_of(other.spec), other.epoch) != weights:
                continue
            end = min(len(state.prompt), MAX_CHUNKS * other.spec.chunk_tokens)
            attention = state._replace(namespace=other)
            if pieces := match(self.cache.index, attention, 0, end, past_gaps=False):
                return pieces[-1].chunks[-1]
        return None


class SaveLease(Lease):
    is_save = True

    def __init__(
        self,
        connection: Connection,
        cache: CacheManager,
        target: Target,
        plan: SavePlan,
        kv: SaveRange,
        worker: Lessee,
        gpu: GpuPool | None = None,
    ) -> None:
        super().__init__(connection, target)
        self._cache = cache
        self._plan = plan
        self._kv = kv
        self._worker = worker
        self._gpu = gpu
        self._chain: list[Chunk] = []
        self._missing = PieceQueue()
        self._is_void = False
        self._pacer = Pacer(2 * SLICE_CHUNKS)

    @property
    def tail(self) -> Chunk | None:
        return self._chain[-1] if self._chain else None

    @property
    def has_more(self) -> bool:
        """Whether chunks are missing beyond the window."""
        return self._next_piece() is not None

    async def advance(self, deadline: Deadline) -> Window:
        if self.window_number == 1:
            await self._enter_chain()
        elif not self.is_filled:
            raise Unavailable("not all bytes of the window have arrived, so none of it is stored")
        await self._commit()
        self._take_gpu_pages()
        is_first = self.window_number == 1
        if self._worker.is_layerwise and is_first and (self.window or self._next_piece()):
            await self._take_more(self.connection.cap_bytes // 2)
            return Window(self.window, last=False)
        await self._take_more(self.connection.cap_bytes)
        if not self.window and await self._wait_for_first(deadline):
            await self._take_more(self.connection.cap_bytes)
        if self.window:
            return Window(self.window, last=False)
        if not self._cache.host.keeps_chunks:
            with contextlib.suppress(Unavailable):
                stored_chunks = [chunk for chunk in self._chain if chunk.tiers]
                await self._cache.writers[0].write_through(stored_chunks, Demand.BUDGET)
        return Window([], last=True, stored_tokens=self._stored_tokens())

    def void(self) -> None:
        chain, self._chain, self._is_void = self._chain, [], True
        self._missing.clear()
        if chain:
            self._cache.placement.unpin(chain[-1])

    def close(self) -> None:
        super().close()
        unstored = sum(chunk.info.tokens for chunk in chunks_of(self._missing) if not chunk.tiers)
        self._cache.counters["unstored_tokens"] += unstored
        tail = next(filter(_tiers, reversed(self._chain)), None)
        self._cache.catch_up(self._chain)
        self.void()
        if tail is not None:
            self._plan.on_stored(tail, self._end(tail))

    @property
    def _slots(self) -> int:
        return sum(len(grant.piece.chunks) for grant in self.window)

    def _stored_tokens(self) -> int:
        if self.target.namespace.is_state:
            return self._kv.end if self._chain and self._chain[-1].tiers else 0
        gap = next(filterfalse(_tiers, self._chain), None)
        return gap.info.start if gap else self._end(self._chain[-1]) if self._chain else 0

    def _end(self, chunk: Chunk) -> int:
        return min(self._kv.end, chunk.info.start + chunk.info.tokens)

    async def _enter_chain(self) -> None:
        placement, local, (start, end, *_) = (
            self._cache.placement,
            self._cache.local_tiers,
            self._kv,
        )
        for step in self._plan.steps:
            placement.pin(step[-1])
            if self._chain:
                placement.unpin(self._chain[-1])
            self._chain += step
            lacking = [chunk for chunk in step if not chunk.tiers & local]
            first, last = step[0].info, step[-1].info
            if first.start < start or last.start + last.tokens > end:
                lacking = [c for c in lacking if start <= c.info.start <= end - c.info.tokens]
            self._missing += map(Piece.whole, runs_of(lacking))
            # Hashing makes this the dearest part.
            await self._pacer.did(2 * len(step))
            if self._is_void:
                return
        if self._chain:
            self._plan.on_planned(self._chain)

    async def _commit(self) -> None:
        self._forget_copies()
        self.window = self.window[::-1]
        while self.window:
            grant = self.window.pop()
            if grant.pages is not None and not self._is_void:
                gpu = self._gpu if grant.on_gpu else None
                self._cache.commit(grant.piece.chunks, grant.pages, gpu)
            grant.release()
            await self._pacer.did(len(grant.piece.chunks))

    def _next_piece(self) -> Piece | None:
        """Another save may have stored some chunks meanwhile."""
        while self._missing and self._missing[0].tiers & self._cache.local_tiers:
            self._missing.skip(1)
        return self._missing[0] if self._missing else None

    async def _wait_for_first(self, deadline: Deadline) -> bool:
        if (piece := self._next_piece()) is None:
            return False
        if not (grant := await self.connection.wait_to_claim(piece.head(1), self.tenant, deadline)):
            return False
        pages = None
        try:
            pages = await self._cache.host.reserve(
                piece.chunks[0], deadline, nodes=self._worker.nodes, prefix=self._plan.prefix
            )
        finally:
            is_granted = self._accept(grant, pages)
        return is_granted

    def _take_gpu_pages(self) -> None:
        room = WINDOW_SLOTS
        while self._gpu and room and (piece := self._next_piece()):
            if (
                grant := self.connection.claim_gpu(piece.head(room), self.tenant, self._gpu)
            ) is None:
                return
            if not self._accept(grant, self._gpu.take_run(grant.piece.chunks)):
                return
            room -= len(grant.piece.chunks)

    async def _take_more(self, cap_bytes: int) -> None:
        connection, host = self.connection, self._cache.host
        room = (WINDOW_SLOTS if self._worker.is_layerwise else _PLAIN_WINDOW_SLOTS) - self._slots
        while piece := self._next_piece():
            fitting = (cap_bytes - connection.held_bytes) // piece.chunks[0].info.size_bytes
            count = min(room, fitting)
            if count <= 0 or (grant := connection.claim(piece.head(count), self.tenant)) is None:
                return
            pages = host.take_run(grant.piece.chunks, self._worker.nodes, self._plan.prefix)
            if not self._accept(grant, pages):
                return
            room -= len(grant.piece.chunks)
            await self._pacer.did(len(grant.piece.chunks))

    def _accept(self, grant: Grant, pages: PageRef | None) -> bool:
        if not grant.hold(pages) or not self._missing:
            grant.release()
            return False
        self._missing.skip(len(grant.piece.chunks))
        self.window.append(grant)
        if pages is not None and not (grant.on_gpu or self.connection.is_remote):
            self._cache.host.tier.traffic.count("save", self._worker.nodes, pages)
        return True
