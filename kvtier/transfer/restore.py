"""A restore's lease: chunks are held in memory, and read ahead while the worker copies."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from kvtier.cache.gpu import GpuPool
from kvtier.cache.manager import READERS, CacheManager, Load
from kvtier.transfer.leases import WINDOW_SLOTS, Connection, Grant, Lease, Window
from kvtier.transfer.matching import Piece, Target
from kvtier.transfer.outcomes import Tally
from kvtier.wire.deadline import Deadline

# Enough reads under way to keep a disk busy, and few enough that other restores get a turn.
_READ_AHEAD_CHUNKS = 16 * READERS
_READ_AHEAD_BYTES = 16 * 2**20
# A read can't be called back, so a split that ends leaves a slow tier only this much to do in vain.
_SPLIT_AHEAD_SECONDS = 0.1


class _Fetch(NamedTuple):
    grant: Grant
    source: asyncio.Task[str | None] | str
    """A read that gives the name of its tier, or the name of the tier that the pages are in."""

    @property
    def is_ready(self) -> bool:
        return isinstance(self.source, str) or self.source.done()

    @property
    def tier(self) -> str | None:
        return self.source if isinstance(self.source, str) else self.source.result()


class _Meter:
    """Times a restore as its worker feels it, copies included, for the cost model."""

    def __init__(self, mover: CacheManager) -> None:
        mover.note_queues()
        self._costs = mover.costs
        self._tiers = [state.name for state in mover.placement.tiers]
        self._queued_seconds = {tier: mover.costs.queue_seconds(tier) for tier in self._tiers}
        self._began_at = self._last_at = time.monotonic()
        self._bytes: Counter[str] = Counter()

    def copied(self, window: Sequence[Grant]) -> None:
        for grant in window:
            self._bytes[grant.tier] += grant.piece.chunk.info.size_bytes
            self._last_at = time.monotonic()

    def finish(self) -> None:
        """The slowest tier gets the time that the others do not explain, if that is most of it."""
        if not self._bytes:
            return
        *faster, slowest = sorted(self._bytes, key=self._tiers.index)
        seconds = self._last_at - self._began_at
        others = sum(self._bytes[tier] / self._costs.link(tier).bytes_per_second for tier in faster)
        if (explained := others + self._queued_seconds[slowest]) < seconds / 2:
            self._costs.observe_read(slowest, self._bytes[slowest], seconds - explained)
        self._bytes.clear()


class RestoreLease(Lease):
    """Hands the pieces over in the order given."""

    def __init__(
        self,
        connection: Connection,
        mover: CacheManager,
        target: Target,
        pieces: Sequence[Piece],
        gpu: GpuPool | None,
        tally: Tally,
        *,
        can_prefill: bool,
        is_timed: bool,
    ) -> None:
        super().__init__(connection, target)
        self._mover = mover
        self._gpu = gpu
        self._tally = tally
        self._can_prefill = can_prefill
        self._meter = _Meter(mover) if is_timed else None
        self._pending = deque(pieces)
        self._ahead: deque[_Fetch] = deque()
        self._reads = 0
        self._voided: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    async def advance(self, deadline: Deadline) -> Window:
        self._release_window()
        # A worker that can compute should hear of the plan before it waits for anything.
        may_wait = not self._can_prefill or self.window_number > 1
        self._read_ahead()
        self._fill_window()
        while may_wait and not self.window and (self._ahead or self._pending):
            if await self._wait(deadline):
                self._fill_window()
                self._read_ahead()
            else:
                self.void()
        self._tally.progressed()
        return Window(self.window, last=not self._ahead and not self._pending)

    def void(self) -> None:
        self._pending.clear()
        while self._ahead:
            self._ahead.pop().grant.release()
        if not self._voided.done():
            self._voided.set_result(None)

    def close(self) -> None:
        super().close()
        is_outrun = self._can_prefill and not self._voided.done()
        self._tally.close("recomputed" if is_outrun else "unread")
        self.void()
        if self._meter is not None:
            self._meter.finish()

    def _release_window(self) -> None:
        if self._meter is not None:
            self._meter.copied(self.window)
            if self.window:
                self._tally.progressed()
        super()._release_window()

    async def _wait(self, deadline: Deadline) -> bool:
        """Wait for one step toward the next piece. False means that it is time to give up."""
        if not self._ahead:
            return self._next_piece() is None or await self._wait_for_pages(deadline)
        source = self._ahead[0].source
        if isinstance(source, str):
            return True
        either = [source, self._voided]
        await asyncio.wait(either, timeout=deadline.left_seconds, return_when="FIRST_COMPLETED")
        return source.done()

    def _fill_window(self) -> None:
        while self._ahead and len(self.window) < WINDOW_SLOTS:
            fetch, grant = self._ahead[0], self._ahead[0].grant
            is_wanted = grant.piece.end > self.computed
            if is_wanted and not fetch.is_ready:
                return
            self._ahead.popleft()
            if is_wanted and (tier := fetch.tier):
                grant.tier = tier
                self.window.append(grant)
                self._mover.counters[f"hit_tokens.{tier}"] += grant.piece.end - grant.piece.first
                self._tally.loaded(grant.piece, tier)
            else:
                if is_wanted:
                    self._tally.unread(grant.piece)
                grant.release()
                if not self._can_prefill:
                    self.void()

    def _next_piece(self) -> Piece | None:
        """The next piece that is still wanted and stored. Any may have left since the match."""
        while self._pending:
            piece = self._pending[0]
            if piece.chunk.tiers and piece.end > self.computed:
                return piece
            if self._can_prefill:
                self._pending.popleft()
            else:
                self._pending.clear()
        return None

    def _read_ahead(self) -> None:
        while (piece := self._next_piece()) and len(self._ahead) < WINDOW_SLOTS:
            if self._join_gpu(piece):
                continue
            size_bytes = piece.chunk.info.size_bytes
            enough = min(_READ_AHEAD_CHUNKS, max(READERS, self._ahead_bytes(piece) // size_bytes))
            if self._reads >= enough or (grant := self.connection.claim(piece)) is None:
                return
            if not self._join(grant):
                grant.pages = self._mover.host.take(piece.chunk)
                if not self._start(grant):
                    return

    def _ahead_bytes(self, piece: Piece) -> int:
        if not self._can_prefill or (state := self._mover.placement.fastest(piece.chunk)) is None:
            return _READ_AHEAD_BYTES
        link = self._mover.costs.link(state.name)
        seconds = _SPLIT_AHEAD_SECONDS + link.latency_seconds
        return min(_READ_AHEAD_BYTES, int(seconds * link.bytes_per_second))

    async def _wait_for_pages(self, deadline: Deadline) -> bool:
        piece = self._pending[0]
        if not (grant := await self.connection.wait_to_claim(piece, deadline)):
            return False
        if self._pending and self._join(grant):
            return True
        try:
            grant.pages = await self._mover.host.reserve(piece.chunk, deadline)
        finally:
            is_started = self._start(grant)
        return is_started

    def _join_gpu(self, piece: Piece) -> bool:
        gpu = self._gpu
        if gpu is None or not gpu.state.holds(piece.chunk):
            return False
        if (grant := self.connection.claim_gpu(piece, gpu)) is None:
            return False
        grant.pages = gpu.hold(piece.chunk)
        self._ahead.append(_Fetch(grant, gpu.state.name))
        self._pending.popleft()
        return True

    def _join(self, grant: Grant) -> bool:
        """Share the chunk's pages, if it is in the host tier or on its way there."""
        chunk, host = grant.piece.chunk, self._mover.host
        if (pages := host.hold(chunk)) is not None:
            grant.pages = pages
            self._ahead.append(_Fetch(grant, host.state.name))
        elif (load := self._mover.loading(chunk)) is not None:
            self._follow(grant, load)
        else:
            return False
        self._pending.popleft()
        return True

    def _start(self, grant: Grant) -> bool:
        """Read the chunk into the pages that the grant has got, if it has got any."""
        if grant.pages is None or not self._pending:
            grant.release()
            return False
        with grant.pages as reserved:
            if not self._join(grant):
                self._follow(grant, self._mover.load(grant.piece.chunk, reserved))
                self._pending.popleft()
        return True

    def _follow(self, grant: Grant, load: Load) -> None:
        grant.pages = load.pages.share()
        self._ahead.append(_Fetch(grant, load.source))
        self._reads += 1
        load.source.add_done_callback(self._on_read)

    def _on_read(self, _: object) -> None:
        self._reads -= 1
        # With nothing ahead, `advance` may be waiting to start the next piece itself.
        if self._ahead:
            self._read_ahead()
