"""Saves and restores of pages that the caller keys. Each page is a chunk like any other.

A page is found by its key alone. The page before it becomes its parent when it is first stored, so
that tails leave before heads. Where that one is unknown, the page starts a chain of its own.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from kvtier.core.chunks import ChunkInfo
from kvtier.core.limits import MAX_TOKENS
from kvtier.core.namespace import Namespace
from kvtier.core.page_keys import PagePrompt
from kvtier.history.session import Hints
from kvtier.policy.index import Chunk
from kvtier.transfer.leases import LeaseId, Window
from kvtier.transfer.matching import MAX_CHUNKS, Piece, Target, ancestry
from kvtier.transfer.outcomes import Tally, misses
from kvtier.transfer.restore import RestoreLease
from kvtier.transfer.save import SaveLease
from kvtier.transfer.transfers import Transfers
from kvtier.wire.deadline import Deadline


class Pages(NamedTuple):
    """Consecutive pages of a sequence, by their chunks' keys."""

    namespace: Namespace
    keys: Sequence[bytes]
    after: bytes


class Opened(NamedTuple):
    """A lease on the leading `pages`, of which the first lies at the position `start`."""

    pages: int = 0
    start: int = 0
    window: Window = Window([], last=True)


def _follows(chunk: Chunk, parent: Chunk) -> bool:
    return chunk.parent is parent and chunk.info.start == parent.info.start + parent.info.tokens


def _lineage(chunk: Chunk) -> list[Chunk]:
    """Its ancestry, as far up as the positions fit. Racing searches can leave a seam."""
    chain = ancestry(chunk)
    at = len(chain) - 1
    while at and _follows(chain[at], chain[at - 1]):
        at -= 1
    return chain[at:]


def _max_pages(namespace: Namespace) -> int:
    return min(MAX_CHUNKS, MAX_TOKENS // namespace.spec.chunk_tokens)


def _target(namespace: Namespace, keys: Sequence[bytes]) -> Target:
    prompt = PagePrompt(keys=tuple(keys), page_tokens=namespace.spec.chunk_tokens)
    return Target(namespace, prompt, None)


class PageTransfers(Transfers):
    async def find_pages(self, pages: Pages, search_from: int, deadline: Deadline) -> list[bool]:
        await self._search(pages, search_from, deadline)
        is_live, size = (
            self._store.may_serve(pages.namespace),
            pages.namespace.spec.chunk_tokens,
        )
        found = [self._store.chains.stored(key) if is_live else None for key in pages.keys]
        pieces = [Piece(c, at * size, (at + 1) * size) for at, c in enumerate(found) if c]
        self._count_lookup(_target(pages.namespace, pages.keys), pieces, 0)
        return [chunk is not None for chunk in found]

    async def save_pages(self, pages: Pages, lease_id: LeaseId, deadline: Deadline) -> Opened:
        store, namespace = self._store, pages.namespace
        if not store.namespaces.is_live(namespace):
            return Opened()
        store.leases.connection_for(lease_id)
        await store.namespaces.register(namespace)
        if not store.namespaces.is_live(namespace):
            return Opened()
        connection = store.leases.connection_for(lease_id)
        run = self._enter(pages)
        chain, start = _lineage(run[-1]), run[0].info.start
        target = _target(namespace, [chunk.info.key for chunk in chain])
        lease = SaveLease(
            connection,
            self._mover,
            target,
            run,
            start + len(run) * namespace.spec.chunk_tokens,
            None,
            lambda tail, _: None,
            kv_start=start,
            is_layerwise=False,
        )
        self._mover.counters["saves"] += 1
        # A request's pages come in several saves, and none says that it is the last.
        use = self._use(target, chain, Hints(), is_interim=True)
        if store.trace is not None:
            store.trace.record(chain, use)
        return Opened(len(run), start, await store.leases.open(lease_id, lease, deadline))

    async def restore_pages(self, pages: Pages, lease_id: LeaseId, deadline: Deadline) -> Opened:
        store, namespace, began_at = self._store, pages.namespace, time.monotonic()
        await self._search(pages, 0, deadline)
        connection, size = store.leases.connection_for(lease_id), namespace.spec.chunk_tokens
        is_live = store.may_serve(namespace)
        run: list[Chunk] = []
        wanted = len(pages.keys)
        for key in pages.keys if is_live else ():
            if (chunk := store.chains.stored(key)) is None:
                break
            if run and not _follows(chunk, run[-1]):
                # The caller asks for the rest again, and it is counted then.
                wanted = len(run)
                break
            run.append(chunk)
        counters, chain = self._mover.counters, _lineage(run[-1]) if run else []
        counters["restores"] += 1
        counters["requested_tokens"] += wanted * size
        target = _target(namespace, [chunk.info.key for chunk in chain])
        self._use(target, chain)
        missed = misses(target, [], len(run) * size, wanted * size, is_live)
        tally = Tally(counters, store.observer, target, wanted * size, missed, began_at)
        pieces = [Piece(chunk, chunk.info.start, chunk.info.start + size) for chunk in run]
        lease = RestoreLease(
            connection, self._mover, target, pieces, None, tally, can_prefill=False, is_timed=True
        )
        window = await store.leases.open(lease_id, lease, deadline)
        return Opened(len(run), pieces[0].first if pieces else 0, window)

    def _enter(self, pages: Pages) -> list[Chunk]:
        """The leading pages that form a chain, entered into the index. PageRef the last at once."""
        namespace, index, now = pages.namespace, self._mover.placement.index, time.time()
        size, limit = namespace.spec.chunk_tokens, _max_pages(namespace)
        # A restart keeps no chunk whose parent is gone, so only a stored page may be one.
        parent = self._store.chains.stored(pages.after)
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

    async def _search(self, pages: Pages, first: int, deadline: Deadline) -> None:
        """Index what other places hold of the pages from `first` on, up to the first miss."""
        store, namespace, keys = self._store, pages.namespace, pages.keys
        self._mover.bind(namespace)
        stored, size = store.chains.stored, namespace.spec.chunk_tokens
        while store.elsewhere.is_on and first < len(keys):
            if stored(keys[first]) is None:
                before = stored(keys[first - 1] if first else pages.after)
                known = [chunk.info.key for chunk in ancestry(before)] if before else []
                if len(known) >= _max_pages(namespace):
                    known = []
                wanted = [*known, *keys[first:]][: _max_pages(namespace)]
                target = _target(namespace, wanted)
                await store.elsewhere.discover(
                    target, len(known) * size, len(wanted) * size, deadline
                )
                if stored(keys[first]) is None or first + len(wanted) - len(known) == len(keys):
                    return
            first += 1
