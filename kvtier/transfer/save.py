"""A save: commit the history, then reserve, let the worker copy and commit, a window at a time."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.cache.backends.write_queue import Demand
from kvtier.cache.gpu import GpuPool
from kvtier.core.errors import InvalidArgument, Unavailable
from kvtier.core.namespace import Namespace
from kvtier.history import HistorySync, Namespaces
from kvtier.history.session import Edit
from kvtier.policy.index import Chunk, ancestry
from kvtier.transfer.base import Piece, Target
from kvtier.transfer.keys import check_chunk_count
from kvtier.transfer.leases import WINDOW_SLOTS, Connection, Grant, Lease, Leases, Lessee, Window
from kvtier.transfer.matching import plan_save
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.transfer.uses import UseRecorder
from kvtier.wire.deadline import Deadline


class SaveRange(NamedTuple):
    """What a save has: the KV of the tokens `start..end`."""

    start: int
    end: int
    is_interim: bool
    """Its request will save again, which must not pass for a conversation that returns."""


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
    leases: Leases
    uses: UseRecorder

    async def save(
        self,
        namespace: Namespace,
        session_id: str | None,
        edit: Edit,
        kv: SaveRange,
        worker: Lessee,
        deadline: Deadline,
    ) -> SaveOutcome:
        if kv.end > len(edit.prompt):
            raise InvalidArgument(f"kv holds {kv.end} tokens, but tokens has {len(edit.prompt)}")
        check_chunk_count(namespace, kv.end)
        if has_kv := kv.end > 0 and self.namespaces.is_live(namespace):
            self.leases.connection_for(worker.lease)
            await self.namespaces.register(namespace)
        if session_id is None:
            target, version, lineage = Target(namespace, edit.prompt.resolve(None), None), 0, 0
        else:
            session, version, prompt, lineage = await self.sync.save(
                namespace.tenant, session_id, edit, namespace.key if has_kv else None, deadline
            )
            target = Target(namespace, prompt, session)
            has_kv = has_kv and session.history.version > 0
        self.cache.counters["saves"] += 1
        if not has_kv or not self.namespaces.is_live(namespace):
            return SaveOutcome(version, lineage)
        connection, gpu = self.leases.route(worker)
        if not (chain := plan_save(self.cache.index, target, kv.end)):
            return SaveOutcome(version, lineage)

        def on_stored(tail: Chunk, tokens: int) -> None:
            if self.chunks.extend(target, tail, tokens) and target.session is not None:
                self.sync.sessions.changed(target.session)
            if gpu is not None:
                self.cache.prefetcher.promote(ancestry(tail), gpu)

        lease = SaveLease(
            connection, self.cache, target, chain, kv, gpu, on_stored, worker.is_layerwise
        )
        is_interim = kv.is_interim
        self.uses.saved(target, chain, edit.hints, is_interim=is_interim, is_traced=not is_interim)
        return SaveOutcome(version, lineage, await self.leases.open(worker.lease, lease, deadline))


class SaveLease(Lease):
    def __init__(
        self,
        connection: Connection,
        cache: CacheManager,
        target: Target,
        chain: list[Chunk],
        kv: SaveRange,
        gpu: GpuPool | None = None,
        on_stored: Callable[[Chunk, int], None] = lambda tail, tokens: None,
        is_layerwise: bool = False,
    ) -> None:
        """`on_stored` is told the last chunk that is stored, and how far its tokens count."""
        super().__init__(connection, target)
        self._cache = cache
        self._gpu = gpu
        self._is_layerwise = is_layerwise
        self._chain = chain
        self._kv_tokens = kv.end
        self._on_stored = on_stored
        self._missing = deque(
            chunk
            for chunk in chain
            if not chunk.tiers & cache.local_tiers
            and kv.start <= chunk.info.start <= kv.end - chunk.info.tokens
        )
        cache.placement.pin(chain[-1])

    @property
    def tail(self) -> Chunk | None:
        """The chunk that it pins in the index."""
        return self._chain[-1] if self._chain else None

    async def advance(self, deadline: Deadline) -> Window:
        if self.connection.is_remote and not all(grant.is_filled for grant in self.window):
            raise Unavailable("not all bytes of the window have arrived, so none of it is stored")
        if self._chain:
            for grant in self.window:
                if grant.pages is not None:
                    self._cache.commit(
                        grant.piece.chunk, grant.pages, self._gpu if grant.on_gpu else None
                    )
        self._release_window()
        self._take_gpu_pages()
        if self._is_layerwise and self.window_number == 1 and (self.window or self._next_piece()):
            self._take_more(self.connection.cap_bytes // 2)
            return Window(self.window, last=False)
        if self.window or await self._wait_for_first(deadline):
            self._take_more(self.connection.cap_bytes)
            return Window(self.window, last=False)
        if not self._cache.host.keeps_chunks:
            with contextlib.suppress(Unavailable):
                stored_chunks = [chunk for chunk in self._chain if chunk.tiers]
                await self._cache.writers[0].write_through(stored_chunks, Demand.BUDGET)
        gap = next((chunk for chunk in self._chain if not chunk.tiers), None)
        stored = gap.info.start if gap else self._end(self._chain[-1]) if self._chain else 0
        return Window([], last=True, stored_tokens=stored)

    def void(self) -> None:
        chain, self._chain = self._chain, []
        self._missing.clear()
        if chain:
            self._cache.placement.unpin(chain[-1])

    def close(self) -> None:
        super().close()
        unstored = sum(chunk.info.tokens for chunk in self._missing if not chunk.tiers)
        self._cache.counters["unstored_tokens"] += unstored
        tail = next((chunk for chunk in reversed(self._chain) if chunk.tiers), None)
        self._cache.catch_up(self._chain)
        self.void()
        if tail is not None:
            self._on_stored(tail, self._end(tail))

    def _end(self, chunk: Chunk) -> int:
        return min(self._kv_tokens, chunk.info.start + chunk.info.tokens)

    def _next_piece(self) -> Piece | None:
        while self._missing and self._missing[0].tiers & self._cache.local_tiers:
            self._missing.popleft()
        if not self._missing:
            return None
        info = self._missing[0].info
        return Piece(self._missing[0], info.start, info.start + info.tokens)

    async def _wait_for_first(self, deadline: Deadline) -> bool:
        piece = self._next_piece()
        if piece is None or not (grant := await self.connection.wait_to_claim(piece, deadline)):
            return False
        try:
            grant.pages = await self._cache.host.reserve(piece.chunk, deadline)
        finally:
            is_granted = self._accept(grant)
        return is_granted

    def _take_gpu_pages(self) -> None:
        while self._gpu and len(self.window) < WINDOW_SLOTS and (piece := self._next_piece()):
            if (grant := self.connection.claim_gpu(piece, self._gpu)) is None:
                return
            grant.pages = self._gpu.take(piece.chunk)
            if not self._accept(grant):
                return

    def _take_more(self, cap_bytes: int) -> None:
        while len(self.window) < WINDOW_SLOTS and (piece := self._next_piece()):
            fits = self.connection.held_bytes + piece.chunk.info.size_bytes <= cap_bytes
            if not fits or (grant := self.connection.claim(piece)) is None:
                return
            grant.pages = self._cache.host.take(piece.chunk)
            if not self._accept(grant):
                return

    def _accept(self, grant: Grant) -> bool:
        if grant.pages is None or not self._missing:
            grant.release()
            return False
        self._missing.popleft()
        self.window.append(grant)
        return True
