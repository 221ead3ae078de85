"""Saves and restores of pages that the caller keys. Each page is a chunk like any other.

A page is found by its key alone. The page before it becomes its parent when it is first stored, so
that tails leave before heads. Where that one is unknown, the page starts a chain of its own.

A page of recurrent state needs no other, so it has no parent. It lies where its page ends, by which
the policy knows the prefill that it saves.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.limits import MAX_CHUNKS, MAX_TOKENS
from kvtier.core.namespace import Namespace
from kvtier.core.page_keys import PagePrompt, StatePages
from kvtier.history import Namespaces
from kvtier.history.session import Hints
from kvtier.policy.index import Chunk, ancestry, keys_of, runs_of
from kvtier.transfer.base import ChunkLocator, Piece, Target
from kvtier.transfer.keys import chunk_info
from kvtier.transfer.leases import Leases, Lessee, Window
from kvtier.transfer.outcomes import misses
from kvtier.transfer.restore import RestoreLease, Restores
from kvtier.transfer.save import SaveLease, SavePlan, SaveRange
from kvtier.transfer.uses import UseRecorder
from kvtier.wire.deadline import Deadline

# Each place can cost a request to S3.
_SOUGHT_STATES = 256


class PageRun(NamedTuple):
    """Consecutive pages of a sequence, by their chunks' keys."""

    namespace: Namespace
    keys: Sequence[bytes]
    after: bytes
    pages_before: int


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


def _target_of(namespace: Namespace, chain: list[Chunk]) -> Target:
    if namespace.is_state:
        return Target(namespace, StatePages([chunk.info for chunk in chain]), None)
    return _target(namespace, keys_of(chain))


def _state_info(pages: PageRun, at: int) -> ChunkInfo:
    namespace = pages.namespace
    place = min(pages.pages_before + at, MAX_TOKENS // namespace.spec.chunk_tokens - 1)
    return chunk_info(namespace, pages.keys[at], namespace.key, place, namespace.spec.chunk_tokens)


def _lease_start(namespace: Namespace, run: list[Chunk]) -> int:
    """A window shows a snapshot at 0, wherever it lies."""
    return run[0].info.start if run and not namespace.is_state else 0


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
        if not pages.namespace.is_state:  # Most pages have no snapshot, which is no miss.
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
        target = _target_of(namespace, chain)
        # A request's pages come in several saves, and none says that it is the last.
        kv = SaveRange(start, start + len(run) * namespace.spec.chunk_tokens, is_interim=True)
        is_chain = not namespace.is_state

        def on_planned(_: list[Chunk]) -> None:
            self.uses.saved(target, chain, Hints(), is_interim=is_chain, is_traced=is_chain)

        plan = SavePlan([run], on_planned)
        lease = SaveLease(connection, self.cache, target, plan, kv, worker)
        self.cache.counters["saves"] += 1
        window = await self.leases.open(lease_id, lease, deadline)
        return PageLease(len(run), _lease_start(namespace, run), window)

    async def restore(self, pages: PageRun, worker: Lessee, deadline: Deadline) -> PageLease:
        namespace, began_at = pages.namespace, time.monotonic()
        if namespace.is_state:
            pages = pages._replace(keys=pages.keys[:1])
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
        target = _target_of(namespace, chain)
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
        return PageLease(len(run), _lease_start(namespace, run), window)

    def _enter(self, pages: PageRun) -> list[Chunk]:
        """The leading pages that form a chain, entered into the index. Pin the last at once."""
        namespace, index, now = pages.namespace, self.cache.index, time.time()
        if namespace.is_state:
            return [index.insert(_state_info(pages, 0), now)]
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
        if namespace.is_state:
            await self._search_states(pages, first, deadline)
            return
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

    async def _search_states(self, pages: PageRun, first: int, deadline: Deadline) -> None:
        """Index the latest snapshot that other places hold, if it is later than those here."""
        places = range(first, len(pages.keys))[-_SOUGHT_STATES:]
        if self.locator.is_shared and places:
            prompt = StatePages([_state_info(pages, at) for at in places])
            target = Target(pages.namespace, prompt, None)
            await self.locator.discover(target, 0, len(prompt), deadline)
