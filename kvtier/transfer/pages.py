"""Saves and restores of pages that the caller keys. Each page is a chunk like any other.

A page is found by its key alone. The page before it becomes its parent when it is first stored, so
that tails leave before heads. Where that one is unknown, the page starts a chain of its own.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.limits import MAX_CHUNKS, MAX_TOKENS
from kvtier.core.namespace import Namespace
from kvtier.core.page_keys import PagePrompt
from kvtier.history import Namespaces
from kvtier.history.session import Hints
from kvtier.policy.index import Chunk, ancestry, keys_of, runs_of
from kvtier.transfer.base import ChunkLocator, Piece, Target
from kvtier.transfer.leases import Leases, Lessee, Window
from kvtier.transfer.outcomes import misses
from kvtier.transfer.restore import RestoreLease, Restores
from kvtier.transfer.save import SaveLease, SavePlan, SaveRange
from kvtier.transfer.uses import UseRecorder
from kvtier.wire.deadline import Deadline


class PageRun(NamedTuple):
    """Consecutive pages of a sequence, by their chunks' keys."""

    namespace: Namespace
    keys: Sequence[bytes]
    after: bytes


class PageLease(NamedTuple):
    """A lease on the leading `pages`, of which the first lies at the position `start`."""

    pages: int = 0
    start: int = 0
    window: Window = Window([], last=True)


def _follows(chunk: Chunk, parent: Chunk) -> bool:
    return chunk.parent is parent and chunk.info.start == parent.info.start + parent.info.tokens


def _lineage(chunk: Chunk) -> list[Chunk]:
    """Its ancestry, as far up as the positions fit. Racing searches can leave a seam."""
    chain, start = [chunk], chunk.info.start
    while (parent := chunk.parent) and (info := parent.info).tokens:  # A gap has none.
        if start != info.start + info.tokens:
            break
        chain.append(chunk := parent)
        start = info.start
    chain.reverse()
    return chain


def _max_pages(namespace: Namespace) -> int:
    return min(MAX_CHUNKS, MAX_TOKENS // namespace.spec.chunk_tokens)


def _target(namespace: Namespace, keys: Sequence[bytes]) -> Target:
    prompt = PagePrompt(keys=tuple(keys), page_tokens=namespace.spec.chunk_tokens)
    return Target(namespace, prompt, None)


@dataclass
class PageTransfers:
    namespaces: Namespaces
    cache: CacheManager
    locator: ChunkLocator
    leases: Leases
    uses: UseRecorder
    restores: Restores

    async def find(self, pages: PageRun, search_from: int, deadline: Deadline) -> list[bool]:
        await self._search(pages, search_from, deadline)
        is_live, size = self.restores.may_serve(pages.namespace), pages.namespace.spec.chunk_tokens
        found = [self.cache.index.stored(key) if is_live else None for key in pages.keys]
        pieces = [Piece((c,), at * size, (at + 1) * size) for at, c in enumerate(found) if c]
        self.restores.count_lookup(_target(pages.namespace, pages.keys), pieces, 0)
        return [chunk is not None for chunk in found]

    async def save(self, pages: PageRun, worker: Lessee, deadline: Deadline) -> PageLease:
        namespace, lease_id = pages.namespace, worker.lease
        if self.namespaces.is_live(namespace):
            self.leases.connection_for(lease_id)
            await self.namespaces.register(namespace)
        if not self.namespaces.is_live(namespace):
            return PageLease()
        connection, run = self.leases.connection_for(lease_id), self._enter(pages)
        chain, start = _lineage(run[-1]), run[0].info.start
        target = _target(namespace, keys_of(chain))
        # A request's pages come in several saves, and none says that it is the last.
        kv = SaveRange(start, start + len(run) * namespace.spec.chunk_tokens, is_interim=True)

        def on_planned(_: list[Chunk]) -> None:
            self.uses.saved(target, chain, Hints(), is_interim=True, is_traced=True)

        plan = SavePlan([run], on_planned)
        lease = SaveLease(connection, self.cache, target, plan, kv, worker)
        self.cache.counters["saves"] += 1
        return PageLease(len(run), start, await self.leases.open(lease_id, lease, deadline))

    async def restore(self, pages: PageRun, worker: Lessee, deadline: Deadline) -> PageLease:
        namespace, began_at = pages.namespace, time.monotonic()
        await self._search(pages, 0, deadline)
        connection, size = self.leases.connection_for(worker.lease), namespace.spec.chunk_tokens
        is_live, wanted = self.restores.may_serve(namespace), len(pages.keys)
        run: list[Chunk] = []
        for key in pages.keys if is_live else ():
            if (chunk := self.cache.index.stored(key)) is None:
                break
            if run and not _follows(chunk, run[-1]):
                # The caller asks for the rest again, and it is counted then.
                wanted = len(run)
                break
            run.append(chunk)
        chain = _lineage(run[-1]) if run else []
        target = _target(namespace, keys_of(chain))
        self.uses.loaded(target, chain)
        missed = misses(target, [], len(run) * size, wanted * size, is_live)
        stats = self.restores.count_restore(target, wanted * size, missed, began_at)
        pieces = list(map(Piece.whole, runs_of(run)))
        lease = RestoreLease(
            connection,
            self.cache,
            target,
            pieces,
            None,
            stats,
            can_prefill=False,
            is_timed=True,
            nodes=worker.nodes,
        )
        window = await self.leases.open(worker.lease, lease, deadline)
        return PageLease(len(run), pieces[0].first if pieces else 0, window)

    def _enter(self, pages: PageRun) -> list[Chunk]:
        """The leading pages that form a chain, entered into the index. Pin the last at once."""
        namespace, index, now = pages.namespace, self.cache.index, time.time()
        size, limit = namespace.spec.chunk_tokens, _max_pages(namespace)
        parent = index.stored(pages.after)
        run: list[Chunk] = []
        for key in pages.keys:
            if (chunk := index.get(key)) is None:
                start, above = 0, namespace.key
                if parent is not None and parent.info.start // size + 1 < limit:
                    start, above = parent.info.start + size, parent.info.key
                elif run:
                    break
                info = ChunkInfo(key, above, namespace.key, start, size, namespace.size_bytes(size))
                chunk = index.insert(info, now)
            elif run and not _follows(chunk, run[-1]):
                break
            run.append(parent := chunk)
        return run

    async def _search(self, pages: PageRun, first: int, deadline: Deadline) -> None:
        """Index what other places hold of the pages from `first` on, up to the first miss."""
        namespace, keys = pages.namespace, pages.keys
        self.cache.bind(namespace)
        stored, size = self.cache.index.stored, namespace.spec.chunk_tokens
        while self.locator.is_shared and first < len(keys):
            if stored(keys[first]) is None:
                before = stored(keys[first - 1] if first else pages.after)
                known = [chunk.info.key for chunk in ancestry(before)] if before else []
                if len(known) >= _max_pages(namespace):
                    known = []
                wanted = [*known, *keys[first:]][: _max_pages(namespace)]
                target = _target(namespace, wanted)
                await self.locator.discover(target, len(known) * size, len(wanted) * size, deadline)
                if stored(keys[first]) is None or first + len(wanted) - len(known) == len(keys):
                    return
            first += 1
