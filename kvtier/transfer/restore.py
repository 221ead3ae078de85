"""A restore: match the prompt, pin what is in memory, and read the rest ahead of the worker."""

import asyncio
import contextlib
import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.cache.base import MIN_READ_AHEAD_CHUNKS
from kvtier.cache.gpu import GpuPool
from kvtier.cache.loader import Load
from kvtier.cache.pool import Pool
from kvtier.core.chunks import Run
from kvtier.core.errors import Conflict, Damaged, InvalidArgument
from kvtier.core.limits import MAX_TOKENS
from kvtier.core.namespace import Namespace
from kvtier.core.spec import bytes_past
from kvtier.history import HistorySync, Namespaces, Need
from kvtier.history.session import SentPrompt
from kvtier.memory.pages import Nodes, PageRef
from kvtier.memory.pool import runs_within
from kvtier.policy.costs.restore import RestoreEstimate
from kvtier.policy.index import Chunk
from kvtier.transfer import matching
from kvtier.transfer.base import ChunkLocator, ExpectedRead, Piece, PieceQueue, Target, chunks_of
from kvtier.transfer.forecast import Split, forecast, split
from kvtier.transfer.grants import Grant
from kvtier.transfer.leases import WINDOW_SLOTS, Connection, Lease, Leases, Lessee, Window
from kvtier.transfer.observer import TransferObserver
from kvtier.transfer.outcomes import ReadMeter, RestoreObserver, RestoreStats, misses
from kvtier.transfer.tails import is_matched_by_marks, used_chain
from kvtier.transfer.uses import UseRecorder
from kvtier.wire.deadline import Deadline

# A read can't be called back, so a split that ends leaves a slow tier only this much to do in vain.
_SPLIT_AHEAD_SECONDS = 0.1


class RestoreRange(NamedTuple):
    start: int
    limit: int
    can_prefill: bool


@dataclass
class Restores:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    locator: ChunkLocator
    leases: Leases
    uses: UseRecorder
    observer: RestoreObserver
    notes: TransferObserver

    async def target(
        self,
        namespace: Namespace,
        session_id: str | None,
        sent: SentPrompt | None,
        deadline: Deadline,
        wanted: RestoreRange | None = None,
        nodes: Nodes = (),
    ) -> Target:
        """What a read is about: the prompt that was sent, or else the session's history."""
        self.notes.reading(session_id)
        if session_id is not None and self.sync.is_fleet:
            # What a worker that can compute will load is not known before the split.
            loaded = wanted[:2] if wanted and not wanted.can_prefill else (0, 0)
            self.locator.expect(ExpectedRead(namespace, session_id, sent, *loaded, nodes))
        if sent is None:
            if session_id is None:
                raise InvalidArgument("a session id of None needs tokens")
            session = await self.sync.find(namespace.tenant, session_id, deadline, Need.REQUIRED)
            if session.history.tokenizer != namespace.tokenizer:
                raise Conflict(
                    f"session {session_id!r} has a history for the tokenizer "
                    f"{session.history.tokenizer!r}, not {namespace.tokenizer!r}"
                )
            return Target(namespace, session.history.prompt, session)
        own = None
        if session_id is not None:
            with contextlib.suppress(Damaged):
                own = await self.sync.session(namespace.tenant, session_id, Need.IF_ANY, deadline)
        own = own if own and own.history.version else None
        return Target(namespace, await sent.resolve(own), own)

    async def restore(
        self, target: Target, wanted: RestoreRange, worker: Lessee, deadline: Deadline
    ) -> tuple[Window, Split | None]:
        began_at, start, end = time.monotonic(), wanted.start, min(wanted.limit, len(target.prompt))
        pieces = await self.match(target, start, end, wanted.can_prefill, deadline)
        if target.namespace.is_state:
            pieces = [piece for piece in pieces if piece.end == wanted.limit]
            wanted = wanted._replace(can_prefill=False)
        connection, gpu = self.leases.route(worker)
        if target.session is not None and target.session.history.version:
            self.sync.sessions.touch(target.session)
        self.uses.loaded(target, used_chain(target, pieces))
        missed = misses(target, pieces, start, end, self.namespaces.is_live(target.namespace))
        stats = self.count_restore(target, max(0, end - start), missed, began_at)
        self.notes.restoring(missed)
        sharing = None
        if wanted.can_prefill:
            sharing, pieces = split(self.cache, target.namespace, pieces, start, end)
        # Reads that began before it would make their tier look faster than it is.
        is_joining = any(self.cache.loader.loading(piece.chunks[0]) for piece in pieces[:1])
        lease = RestoreLease(
            connection,
            self.cache,
            target,
            pieces,
            gpu,
            stats,
            can_prefill=wanted.can_prefill,
            is_timed=not (worker.is_layerwise or is_joining),
            nodes=worker.nodes,
        )
        return await self.leases.open(worker.lease, lease, deadline), sharing

    async def lookup(self, target: Target, deadline: Deadline) -> int:
        pieces = await self.match(target, 0, len(target.prompt), False, deadline)
        self.count_lookup(target, pieces, 0)
        return pieces[-1].end if pieces else 0

    async def plan(
        self, target: Target, start: int, deadline: Deadline
    ) -> tuple[RestoreEstimate, int]:
        """The plan, and how many leading tokens are stored or are the worker's own."""
        end = len(target.prompt)
        pieces = await self.match(target, start, end, True, deadline)
        self.count_lookup(target, pieces, start)
        stored = head[-1].end if (head := matching.leading(pieces, start)) else start
        return forecast(self.cache, target.namespace, pieces, start, end), stored

    async def prefetch(
        self, target: Target, limit: int, gpu: str, nodes: Nodes, deadline: Deadline
    ) -> int:
        """Start to bring the stored prefix into memory. Returns its length."""
        pieces = await self.match(target, 0, min(limit, len(target.prompt)), False, deadline)
        if chunks := chunks_of(pieces):
            self.uses.loaded(target, used_chain(target, pieces))
            self.cache.prefetcher.prefetch(chunks, self.cache.gpus.get(gpu), nodes)
        return pieces[-1].end if pieces else 0

    def may_serve(self, namespace: Namespace) -> bool:
        return self.namespaces.is_live(namespace) and self.locator.may_serve_kv

    def count_restore(
        self, target: Target, tokens: int, missed: Counter[str], began_at: float
    ) -> RestoreStats:
        counters = self.cache.counters
        counters["restores"] += 1
        counters["requested_tokens"] += tokens
        return RestoreStats(counters, self.observer, target, tokens, missed, began_at)

    def count_lookup(
        self, target: Target, pieces: list[Piece], start: int, limit: int = MAX_TOKENS
    ) -> None:
        """An engine that asks first restores only what is there, so its misses show here."""
        end, is_live = min(limit, len(target.prompt)), self.namespaces.is_live(target.namespace)
        found = misses(target, pieces, start, end, is_live)
        found["stored"] = end - start - found.total()
        for result, tokens in found.items():
            self.cache.counters[f"lookup_tokens.{result}"] += tokens

    async def match(
        self, target: Target, start: int, end: int, past_gaps: bool, deadline: Deadline
    ) -> list[Piece]:
        """What is stored of the tokens `start..end`, here or elsewhere."""
        namespace, tokens = target.namespace, len(target.prompt)
        if start > tokens:
            raise InvalidArgument(f"start is {start}, past the {tokens} tokens there are")
        if start % (block := namespace.spec.block_tokens):
            raise InvalidArgument(f"start is {start}, which is inside a block of {block} tokens")
        self.cache.bind(namespace)

        def match() -> list[Piece]:
            if not self.may_serve(namespace):
                return []
            return matching.match(self.cache.index, target, start, end, past_gaps=past_gaps)

        pieces = match()
        # What S3 is known to have, another node may have nearer.
        local = (piece for piece in pieces if piece.tiers & self.cache.local_tiers)
        if self.locator.is_shared and sum(piece.end - piece.first for piece in local) < end - start:
            await self.locator.discover(target, start, end, deadline)
            pieces = match()
        self.notes.matched(target, pieces, start, end)
        return pieces


class RestoreLease(Lease):
    """Hands the pieces over in the order given."""

    def __init__(
        self,
        connection: Connection,
        cache: CacheManager,
        target: Target,
        pieces: Sequence[Piece],
        gpu: GpuPool | None,
        stats: RestoreStats,
        *,
        can_prefill: bool,
        is_timed: bool,
        nodes: Nodes = (),
    ) -> None:
        super().__init__(connection, target)
        self._cache = cache
        self._gpu = gpu
        self._stats = stats
        self._can_prefill = can_prefill
        self._meter = ReadMeter(cache) if is_timed else None
        self._nodes = nodes
        self._pending = PieceQueue(pieces)
        self._ahead: deque[tuple[Grant, list[Load]]] = deque()
        """Each has its pages. They are pinned, or else each chunk has a load."""
        self._ahead_slots = self._reads = 0
        self._is_refill_due = False
        self._is_void = False
        self._changed = asyncio.Event()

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
        self._stats.progressed()
        return Window(self.window, last=not self._ahead and not self._pending)

    def void(self) -> None:
        self._pending.clear()
        while self._ahead:
            self._ahead.pop()[0].release()
        self._ahead_slots = 0
        self._is_void = True
        self._changed.set()

    def hidden_runs(self) -> list[Run]:
        hidden: list[Run] = []
        for grant in self.window:
            if grant.pages is not None and is_matched_by_marks(self.target, grant.piece):
                info, spec = grant.piece.chunks[-1].info, self.target.namespace.spec
                with grant.pages.select([grant.pages.chunks - 1]) as last:
                    runs = list(map(Run._make, last.runs))
                for low, high in bytes_past(spec, info.tokens, grant.piece.end - info.start):
                    hidden += runs_within(runs, low, high)
        return hidden

    def forget_timing(self) -> None:
        """The worker is held up by something other than its tiers and its copies."""
        self._meter = None

    def close(self) -> None:
        super().close()
        is_outrun = self._can_prefill and not self._is_void
        self._stats.close("recomputed" if is_outrun else "unread")
        self.void()
        if self._meter is not None:
            self._meter.finish()

    def _release_window(self) -> None:
        if self._meter is not None:
            self._meter.copied(self.window)
            if self.window:
                self._stats.progressed()
        super()._release_window()

    async def _wait(self, deadline: Deadline) -> bool:
        """Wait for one step toward the next piece. False means that it is time to give up."""
        if not self._ahead:
            return self._next_piece() is None or await self._wait_for_pages(deadline)
        load = next(iter(self._ahead[0][1]), None)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline.at):
                while load and not load.is_done and not self._is_void:
                    self._changed.clear()
                    await self._changed.wait()
        return load is None or load.is_done

    def _fill_window(self) -> None:
        """The window is empty, and all that is ahead fits into one."""
        while self._ahead:
            grant, loads = self._ahead[0]
            is_wanted, tier = grant.piece.end > self.computed, grant.tier
            count = len(grant.piece.chunks)
            if is_wanted and loads:
                tier, count = _leading_outcome(loads)
                if not count:
                    return
            if count < len(loads):
                grant = grant.split_off(count)
                del loads[:count]
            else:
                self._ahead.popleft()
            self._ahead_slots -= count
            if is_wanted and tier:
                grant.tier = tier
                self.window.append(grant)
                self._stats.loaded(grant.piece, tier)
                if grant.pages is not None and not (grant.on_gpu or self.connection.is_remote):
                    self._cache.host.tier.traffic.count("restore", self._nodes, grant.pages)
            else:
                if is_wanted:
                    self._stats.unread(grant.piece)
                grant.release()
                if not self._can_prefill:
                    self.void()

    def _next_piece(self) -> Piece | None:
        """The next piece that is still wanted and stored. Any may have left since the match."""
        while self._pending:
            piece = self._pending[0]
            if piece.tiers and piece.end > self.computed:
                return piece
            if self._can_prefill:
                self._pending.skip(1)
            else:
                self._pending.clear()
        return None

    def _read_ahead(self) -> None:
        max_reads: float = MIN_READ_AHEAD_CHUNKS
        tiers, host, gpu = 0, self._cache.host, self._gpu
        while (piece := self._next_piece()) and (room := WINDOW_SLOTS - self._ahead_slots):
            chunk = piece.chunks[0]
            is_on_gpu = gpu is not None and gpu.state.holds(chunk)
            if (
                gpu
                and is_on_gpu
                and (grant := self.connection.claim_gpu(piece.head(room), self.tenant, gpu))
            ):
                self._pin(grant, gpu)
            elif host.state.holds(chunk):
                if (grant := self.connection.claim(piece.head(room), self.tenant)) is None:
                    return
                self._pin(grant, host)
            else:
                if chunk.tiers != tiers:
                    tiers = chunk.tiers
                    max_reads = max(MIN_READ_AHEAD_CHUNKS, self._max_reads(chunk))
                count = min(room, math.ceil(max_reads) - self._reads)
                if count <= 0 or not self._read(piece.head(count)):
                    return

    def _read(self, piece: Piece) -> bool:
        """Start to load the piece's leading chunks, if that needs no wait."""
        loader, tiers = self._cache.loader, piece.tiers
        unasked = takewhile(lambda it: it.tiers == tiers and not loader.loading(it), piece.chunks)
        if (
            grant := self.connection.claim(piece.head(len(list(unasked)) or 1), self.tenant)
        ) is None:
            return False
        if not self._join(grant):
            if (pages := self._cache.host.take_run(grant.piece.chunks, self._nodes)) is None:
                grant.release()
                return False
            grant.hold(pages)
            self._put_ahead(grant, loader.load_run(grant.piece.chunks, pages))
        return True

    def _max_reads(self, chunk: Chunk) -> float:
        reads = self._cache.loader.read_ahead_chunks(chunk)
        if not self._can_prefill or (tier := self._cache.placement.fastest(chunk)) is None:
            return reads
        link = self._cache.costs.link(tier.name)
        ahead_bytes = (_SPLIT_AHEAD_SECONDS + link.latency_seconds) * link.bytes_per_second
        return min(reads, ahead_bytes // chunk.info.size_bytes)

    async def _wait_for_pages(self, deadline: Deadline) -> bool:
        piece, host = self._pending[0].head(1), self._cache.host
        if not (grant := await self.connection.wait_to_claim(piece, self.tenant, deadline)):
            return False
        if self._pending and self._join(grant):
            return True
        try:
            grant.pages = await host.reserve(piece.chunks[0], deadline, nodes=self._nodes)
        finally:
            is_started = self._start(grant)
        return is_started

    def _pin(self, grant: Grant, pool: Pool) -> None:
        """The pool holds at least the grant's first chunk."""
        grant.hold(pool.pin_run(grant.piece.chunks))
        grant.tier = pool.state.name
        self._put_ahead(grant, [])

    def _join(self, grant: Grant) -> bool:
        """Share one chunk's pages, if it is in the host tier or on its way there."""
        chunk, host = grant.piece.chunks[0], self._cache.host
        if host.state.holds(chunk):
            self._pin(grant, host)
        elif (load := self._cache.loader.loading(chunk)) is not None:
            self._follow(grant, load, load.pages.share())
        else:
            return False
        return True

    def _start(self, grant: Grant) -> bool:
        """Read the chunk into the pages that the grant has got, if it has got any."""
        if grant.pages is None or not self._pending:
            grant.release()
            return False
        with grant.pages as reserved:
            if not self._join(grant):
                load = self._cache.loader.load(grant.piece.chunks[0], reserved)
                self._follow(grant, load, reserved.share())
        return True

    def _follow(self, grant: Grant, load: Load, pages: PageRef) -> None:
        """`pages` is the grant's own reference to those of the load."""
        grant.pages = pages
        self._put_ahead(grant, [load])

    def _put_ahead(self, grant: Grant, loads: list[Load]) -> None:
        for load in loads:
            load.listeners.append(self._on_read)
        self._reads += len(loads)
        self._ahead.append((grant, loads))
        self._ahead_slots += len(grant.piece.chunks)
        self._pending.skip(len(grant.piece.chunks))

    def _on_read(self) -> None:
        self._reads -= 1
        # Reads end in groups, and one refill serves them all.
        if not self._is_refill_due:
            self._is_refill_due = True
            asyncio.get_running_loop().call_soon(self._refill)

    def _refill(self) -> None:
        self._is_refill_due = False
        self._changed.set()
        # With nothing ahead, `advance` may be waiting to start the next piece itself.
        if self._ahead:
            self._read_ahead()


def _leading_outcome(loads: Sequence[Load]) -> tuple[str, int]:
    """The tier that has served the first load, if any, and how many loads have ended just so."""
    tier = loads[0].tier
    return tier or "", len(list(takewhile(lambda load: load.is_done and load.tier == tier, loads)))
