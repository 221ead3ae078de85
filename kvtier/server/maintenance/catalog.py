"""Sessions as an operator sees them: their list, where their KV is, and moving it."""

import asyncio
import contextlib
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from kvtier.cache import Backend
from kvtier.cache.backends.write_queue import Demand
from kvtier.cache.gpu import GpuPool
from kvtier.cache.manager import CacheManager
from kvtier.cache.pool import Pool
from kvtier.core.errors import InvalidArgument, Overloaded, Unavailable
from kvtier.core.namespace import Namespace
from kvtier.core.units import format_size
from kvtier.history import HistorySync, Namespaces, records
from kvtier.history.session import Session, key_head
from kvtier.policy.explain import Explanation, explain
from kvtier.policy.index import Chunk, ancestry
from kvtier.transfer import SessionLifecycle
from kvtier.transfer.base import Piece, chunks_of, targets
from kvtier.transfer.matching import match, stored_prefix
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.records_pb2 import SessionRecord


class Filter(NamedTuple):
    tenant: str
    prefix: str
    model: str
    idle_seconds: float


class Placement(NamedTuple):
    """A session's KV in one namespace."""

    namespace: Namespace
    pieces: list[Piece]
    leading_tokens: int
    tokens_by_tier: Counter[str]


@dataclass
class Catalog:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    lifecycle: SessionLifecycle

    async def list_sessions(
        self, wanted: Filter, first: bytes, count: int
    ) -> tuple[list[SessionRecord], bytes]:
        """A page of sessions from the key `first` on, and the key at which the next starts."""
        # A full disk must not keep an operator from finding what to delete.
        with contextlib.suppress(Unavailable):
            await self.sync.sessions.write_hints()
        head = key_head(wanted.tenant, wanted.prefix)
        namespaces = self.namespaces.of_model(wanted.model)
        used_before = time.time() - wanted.idle_seconds

        def passes(record: SessionRecord) -> bool:
            return (
                record.id.startswith(wanted.prefix)
                and (not wanted.idle_seconds or record.used_at <= used_before)
                and (
                    not wanted.model
                    or any(chain.namespace in namespaces for chain in record.chains)
                )
            )

        def scan() -> tuple[list[SessionRecord], bytes]:
            page: list[SessionRecord] = []
            for key, record in records.scan_records(self.sync.sessions.database, max(first, head)):
                if not key.startswith(head):
                    break
                if passes(record):
                    if len(page) == count:
                        return page, key
                    page.append(record)
            return page, b""

        return await asyncio.to_thread(scan)

    def placements(self, session: Session) -> list[Placement]:
        found = []
        for target in targets(self.namespaces, session):
            pieces = match(self.cache.index, target, 0, len(target.prompt), past_gaps=True)
            leading = stored_prefix(self.cache.index, target)
            by_tier: Counter[str] = Counter()
            for (chunk, *_), first, end in pieces:
                for name in {tier.name for tier in self.cache.placement.tiers if tier.holds(chunk)}:
                    by_tier[name] += end - first
            if pieces:
                found.append(
                    Placement(target.namespace, pieces, leading[-1].end if leading else 0, by_tier)
                )
        return found

    def explanations(self, session: Session) -> list[tuple[Namespace, Explanation]]:
        cache, now = self.cache, time.time()
        cache.note_queues()
        found = []
        for target in targets(self.namespaces, session):
            namespace, tokens = target.namespace, len(target.prompt)
            pieces = match(self.cache.index, target, 0, tokens, past_gaps=True)
            chain = ancestry(pieces[-1].chunks[-1]) if pieces else []
            cache.bind(namespace)
            found.append(
                (
                    namespace,
                    explain(cache.placement, cache.costs, namespace.key, chain, tokens, now),
                )
            )
        return found

    async def move(self, session: Session, name: str, deadline: Deadline) -> None:
        """Put the session's KV in the tier, and take it out of the faster ones."""
        cache = self.cache
        tiers = [one for one in cache.tiers if cache.host.keeps_chunks or one is not cache.host]
        if not (named := [tier for tier in tiers if tier.state.name == name]):
            names = ", ".join(dict.fromkeys(tier.state.name for tier in tiers))
            raise InvalidArgument(
                f"tier {name!r} is not on in this daemon; it has {names or 'none'}"
            )
        await self.lifecycle.survey(session, deadline)
        for found in self.placements(session):
            chunks = chunks_of(found.pieces)
            # Among GPUs: the one that has most of it, and then the emptiest.
            target = max(
                named, key=lambda one: (sum(map(one.state.holds, chunks)), -one.state.used_bytes)
            )
            await self._put(target, chunks, deadline)
            for faster in tiers[: tiers.index(named[0])]:
                for chunk in reversed(chunks):
                    faster.remove(chunk)
                    if isinstance(faster, Backend):
                        faster.queue.cancel((chunk,))
        await cache.finish_deletes()
        await self.sync.sessions.write_hints()
        if not named[0].state.bit & cache.local_tiers:
            await self.sync.wait_for_history(session, session.history.version, deadline)

    async def _put(self, target: Pool | Backend, chunks: list[Chunk], deadline: Deadline) -> None:
        state = target.state
        size_bytes = sum(target.tier.footprint(chunk.info.size_bytes) for chunk in chunks)
        if size_bytes > state.capacity_bytes:
            raise Overloaded(
                f"the {state.name} tier has no room: the session's KV takes "
                f"{format_size(size_bytes)}, and the tier holds {format_size(state.capacity_bytes)}"
            )
        if isinstance(target, Backend):
            writer = self.cache.writers[self.cache.backends.index(target)]
            await writer.write_through(chunks, Demand.NOBODY)
        elif isinstance(target, GpuPool):
            await target.promote(chunks, deadline, insist=True)
        else:
            await self.cache.loader.bring(chunks, deadline)
        if missing := sum(bool(chunk.tiers) and not state.holds(chunk) for chunk in chunks):
            raise Overloaded(
                f"the {state.name} tier has no room for {missing} of the session's "
                f"{len(chunks)} chunks"
            )
