"""The cache as its callers see it: what spans several tiers."""

import asyncio
import contextlib
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from kvtier.cache.backends.backend import Backend
from kvtier.cache.backends.write_back import WriteBack
from kvtier.cache.base import ChunkSource
from kvtier.cache.gpu import GpuPool
from kvtier.cache.loader import ChunkLoader
from kvtier.cache.losses import Losses
from kvtier.cache.pool import HostPool, Pool
from kvtier.cache.prefetch import Prefetcher
from kvtier.cache.tenants.quotas import TierQuotas
from kvtier.cache.uses import UseLog
from kvtier.cache.walks import tails_first
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Unavailable
from kvtier.core.namespace import Namespace
from kvtier.eventloop.slices import in_slices
from kvtier.memory.pages import PageRef
from kvtier.policy.costs.model import Costs
from kvtier.policy.eviction.base import Use
from kvtier.policy.index import Chunk
from kvtier.policy.placement import PlacementIndex

_SOON_SECONDS = 0.2


class CacheManager:
    def __init__(
        self,
        placement: PlacementIndex,
        costs: Costs,
        counters: Counter[str],
        host: HostPool,
        gpus: Sequence[GpuPool],
        writers: Sequence[WriteBack],
        sources: Sequence[ChunkSource],
        loader: ChunkLoader,
        quotas: TierQuotas,
    ) -> None:
        """`sources` are all tiers but the host tier, and `writers` those that are written to."""
        self.placement = placement
        self.index = placement.index
        self.costs = costs
        self.counters = counters
        self.host = host
        self.gpus = {gpu.tier.handle.uuid: gpu for gpu in gpus}
        self.writers = writers
        self.loader = loader
        self.quotas = quotas
        self.pools: list[Pool] = [*gpus, host]
        self.backends = [writer.backend for writer in writers]
        self.tiers: list[Pool | Backend] = [*self.pools, *self.backends]
        """Fastest first, without the peers."""
        self.local_tiers = sum(tier.state.bit for tier in quotas.tiers)
        """The bits of the tiers that only this daemon changes."""
        self.local_backends = [one for one in self.backends if not one.is_shared]
        self.prefetcher = Prefetcher(host, loader)
        self.uses = UseLog(self.backends)
        self.sources = sources
        self.losses = Losses()
        placement.on_loss = self.losses.record

    def local(self, key: bytes) -> Chunk | None:
        """The chunk, if one of this daemon's own tiers holds it."""
        chunk = self.index.get(key)
        return chunk if chunk is not None and chunk.tiers & self.local_tiers else None

    def bind(self, namespace: Namespace) -> None:
        """Tell the cost model whose model a namespace holds. Its tenant counts as active."""
        self.quotas.note_activity(namespace.tenant)
        self.costs.bind(namespace.key, namespace.spec, tenant=namespace.tenant)

    def use(self, chain: Sequence[Chunk], use: Use) -> None:
        self.placement.use(chain, use)
        self.uses.note(chain)

    def note_queues(self) -> None:
        """Tell the cost model what waits for each tier."""
        for source in self.sources:
            self.costs.observe_queue(source.state.name, *source.queued_bytes)

    def commit(self, run: Sequence[Chunk], pages: PageRef, gpu: GpuPool | None) -> None:
        """A worker has filled the pages, in `gpu` or else on the host, with new chunks."""
        local = self.local_tiers
        places = [at for at, chunk in enumerate(run) if not chunk.tiers & local]
        if len(places) < len(run):  # The first writer wins.
            for at in places:
                with pages.select([at]) as own:
                    self.commit((run[at],), own, gpu)
            return
        (gpu or self.host).publish(run, pages)
        self.counters["saved_bytes"] += run[0].info.size_bytes * len(run)
        # At once, so that they can later leave the GPU without a wait.
        for chunk in run if gpu is not None else ():
            self.loader.demote(chunk)
        for backend in self.backends:
            backend.queue.offer_run(run)

    def catch_up(self, chain: Iterable[Chunk]) -> None:
        """Send the shared tiers what they lack of a saved chain, as after a restart."""
        for backend in self.backends:
            for chunk in chain if backend.is_shared else ():
                if chunk.tiers and not chunk.tiers & backend.state.bit:
                    backend.queue.offer(chunk)

    def drop(self, chunk: Chunk) -> None:
        """Take the chunk out of this daemon's tiers. A shared tier expires its own."""
        for pool in self.pools:
            pool.remove(chunk)
        for source in self.sources:
            source.drop(chunk)

    async def drop_where(self, is_due: Callable[[Chunk], bool], cause: str = "erased") -> int:
        dropped = 0
        async for chunk in tails_first(self.index, is_due):
            with self.placement.losing_to(cause):
                self.drop(chunk)
            dropped += 1
        return dropped

    def erase(self, infos: Sequence[ChunkInfo]) -> None:
        """Take chunks that the index lacks out of every tier."""
        self.losses.forget(info.key for info in infos)
        for backend in self.backends:
            backend.erase(infos)

    def erase_run(self, run: Sequence[Chunk], *, is_outgrown: bool = False) -> None:
        """Take chunks out of every tier. They are in the same ones, and have no other children.

        What `is_outgrown` does no harm if a restart finds it, so a drive deletes it as if evicted.
        """
        self.placement.policy.erasing(run)
        infos, tiers = [chunk.info for chunk in reversed(run)], run[0].tiers
        with self.placement.losing_to("erased"):
            for pool in self.pools:
                pool.remove_run(run)
            for backend in self.backends:
                if tiers & backend.state.bit:
                    is_cheap = is_outgrown and not backend.is_shared
                    (backend.remove_run if is_cheap else backend.erase_run)(run)
            for chunk in reversed(run) if run[0].tiers else ():
                self.drop(chunk)
        # Last, since a write that is under way has only now become a delete.
        for backend in self.backends:
            if not tiers & backend.state.bit and (backend.is_shared or not is_outgrown):
                backend.erase(infos)

    def log_erased(self) -> None:
        """Make what was erased durable, ahead of any history that is saved later."""
        for backend in self.backends:
            backend.deletes.log.write()

    async def finish_deletes(self) -> None:
        for backend in self.backends:
            await backend.finish_deletes()

    async def deletes_soon(self) -> bool:
        """Wait a little for the local tiers' deletes. Says whether they are done."""
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_SOON_SECONDS):
                for backend in self.local_backends:
                    await backend.deletes.finish()
                return True
        return False

    async def finish_deferred_deletes(self) -> None:
        for backend in self.local_backends:
            await backend.deletes.finish_deferred()

    async def flush_local(self) -> None:
        """Have the disk take what is queued, and what else it has room for."""
        for writer in self.writers:
            if not writer.backend.is_shared:
                with writer.flushing():
                    await self._offer_pooled(writer.backend)
                await writer.flush()
        await self.uses.write()

    async def flush_shared(self) -> None:
        await asyncio.gather(*(one.flush() for one in self.writers if one.backend.is_shared))

    async def _offer_pooled(self, backend: Backend) -> None:
        """Queue what is only in memory, the latest used and heads first."""
        index, queue, state = self.index, backend.queue, backend.state
        lacking: list[tuple[bool, float, int, bytes]] = []
        for at, pool in enumerate(self.pools):
            earlier = sum(other.state.bit for other in self.pools[:at])
            async for key in in_slices(pool.tier.keys()):
                chunk = index.get(key)
                if chunk is not None and not chunk.tiers & (state.bit | earlier):
                    # Those that are queued anyway come first.
                    rank = not queue.is_pending(chunk), -chunk.used_at, chunk.info.start, key
                    heapq.heappush(lacking, rank)
        room_bytes = state.capacity_bytes - state.used_bytes
        async for *_, key in in_slices(heapq.heappop(lacking) for _ in range(len(lacking))):
            if (chunk := index.get(key)) is not None and chunk.tiers:
                room_bytes -= backend.tier.footprint(chunk.info.size_bytes)
                if room_bytes < 0:
                    return
                queue.offer(chunk)
