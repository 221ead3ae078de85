"""A save's lease: reserve, let the worker copy, commit; a window at a time."""

import contextlib
from collections import deque
from collections.abc import Callable

from kvtier.cache.gpu import GpuPool
from kvtier.cache.manager import CacheManager
from kvtier.core.errors import Unavailable
from kvtier.policy.index import Chunk
from kvtier.transfer.leases import WINDOW_SLOTS, Connection, Grant, Lease, Window
from kvtier.transfer.matching import Piece, Target
from kvtier.wire.deadline import Deadline


class SaveLease(Lease):
    def __init__(
        self,
        connection: Connection,
        mover: CacheManager,
        target: Target,
        chain: list[Chunk],
        kv_tokens: int,
        gpu: GpuPool | None,
        on_stored: Callable[[Chunk, int], None],
        *,
        kv_start: int,
        is_layerwise: bool,
    ) -> None:
        """`on_stored` is told the last chunk that is stored, and how far its tokens count."""
        super().__init__(connection, target)
        self._mover = mover
        self._gpu = gpu
        self._is_layerwise = is_layerwise
        self._chain = chain
        self._kv_tokens = kv_tokens
        self._on_stored = on_stored
        self._missing = deque(
            chunk
            for chunk in chain
            if not chunk.tiers & mover.local_tiers
            and kv_start <= chunk.info.start <= kv_tokens - chunk.info.tokens
        )
        mover.placement.pin(chain[-1])

    @property
    def tail(self) -> Chunk | None:
        """The chunk that it holds in the placement."""
        return self._chain[-1] if self._chain else None

    async def advance(self, deadline: Deadline) -> Window:
        if self.connection.is_remote and not all(grant.is_filled for grant in self.window):
            raise Unavailable("not all bytes of the window have arrived, so none of it is stored")
        if self._chain:
            for grant in self.window:
                if grant.pages is not None:
                    self._mover.commit(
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
        if not self._mover.host_keeps:
            with contextlib.suppress(Unavailable):
                await self._mover.backings[0].write_through([c for c in self._chain if c.tiers])
        gap = next((chunk for chunk in self._chain if not chunk.tiers), None)
        stored = gap.info.start if gap else self._end(self._chain[-1]) if self._chain else 0
        return Window([], last=True, stored_tokens=stored)

    def void(self) -> None:
        chain, self._chain = self._chain, []
        self._missing.clear()
        if chain:
            self._mover.placement.unpin(chain[-1])

    def close(self) -> None:
        super().close()
        unstored = sum(chunk.info.tokens for chunk in self._missing if not chunk.tiers)
        self._mover.counters["unstored_tokens"] += unstored
        tail = next((chunk for chunk in reversed(self._chain) if chunk.tiers), None)
        self._mover.catch_up(self._chain)
        self.void()
        if tail is not None:
            self._on_stored(tail, self._end(tail))

    def _end(self, chunk: Chunk) -> int:
        return min(self._kv_tokens, chunk.info.start + chunk.info.tokens)

    def _next_piece(self) -> Piece | None:
        while self._missing and self._missing[0].tiers & self._mover.local_tiers:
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
            grant.pages = await self._mover.host.reserve(piece.chunk, deadline)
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
            grant.pages = self._mover.host.take(piece.chunk)
            if not self._accept(grant):
                return

    def _accept(self, grant: Grant) -> bool:
        if grant.pages is None or not self._missing:
            grant.release()
            return False
        self._missing.popleft()
        self.window.append(grant)
        return True
