"""Sessions as an operator sees them: their list, where their KV is, and moving it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvtier.cache import Backend
from kvtier.cache.backends.write_queue import Demand
from kvtier.cache.gpu import GpuPool
from kvtier.cache.manager import CacheManager
from kvtier.cache.pool import Pool
from kvtier.core.errors import InvalidArgument, Overloaded, Unavailable
from kvtier.core.units import format_size
from kvtier.history import HistorySync, Namespaces, records
from kvtier.history.session import Chain, Session, key_head
from kvtier.policy.explain import Explanation, explain, hybrid_restore_seconds, snapshot_reason
from kvtier.policy.index import Chunk, ancestry
from kvtier.transfer import SessionLifecycle
from kvtier.transfer.base import Target, chunks_of, targets
from kvtier.transfer.matching import match
from kvtier.transfer.reach import Reach, by_model, position, reach, stored_snapshots
from kvtier.transfer.session_refs import SessionRefs
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.records_pb2 import SessionRecord


class Filter(NamedTuple):
    tenant: str
    prefix: str
    model: str
    idle_seconds: float
    user: str = ""


class SnapshotPlacement(NamedTuple):
    position: int
    size_bytes: int
    tiers: list[str]
    lacks_attention: bool
    reason: str = ""
    spared_seconds: float = 0.0


class Placement(NamedTuple):
    """A session's KV in one namespace."""

    target: Target
    chunks: list[Chunk]
    reach: Reach
    """Of all of its model's parts together."""
    tokens_by_tier: Counter[str]
    snapshots: list[SnapshotPlacement]


@dataclass
class Catalog:
    sync: HistorySync
    namespaces: Namespaces
    cache: CacheManager
    lifecycle: SessionLifecycle
    refs: SessionRefs

    async def list_sessions(
        self, wanted: Filter, first: bytes, count: int
    ) -> tuple[list[SessionRecord], bytes]:
        """A page of sessions from the key `first` on, and the key at which the next starts."""
        # A full disk must not keep an operator from finding what to delete.
        with contextlib.suppress(Unavailable):
            await self.sync.sessions.write_hints()
        head = key_head(wanted.tenant, wanted.prefix)
        namespaces = self.namespaces.of_model(wanted.model)
        used_before = self.sync.sessions.now() - wanted.idle_seconds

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
            database = self.sync.sessions.database
            for key, record in records.scan_records(database, max(first, head)):
                if not key.startswith(head):
                    break
                if passes(record) and (
                    not wanted.user or records.read_user(database, key) == wanted.user
                ):
                    if len(page) == count:
                        return page, key
                    page.append(record)
            return page, b""

        return await asyncio.to_thread(scan)

    def placements(self, session: Session) -> list[Placement]:
        """Those that have KV."""
        return [one for model in self._by_model(session) for one in model if one.chunks]

    def _by_model(self, session: Session) -> Iterator[list[Placement]]:
        for parts in by_model(targets(self.namespaces, session)):
            found = reach(self.cache.placement, parts)
            yield [
                (self._place_state if part.namespace.is_state else self._place)(part, found)
                for part in parts
            ]

    def _tiers_of(self, chunk: Chunk) -> list[str]:
        return [
            *dict.fromkeys(tier.name for tier in self.cache.placement.tiers if tier.holds(chunk))
        ]

    def _place(self, target: Target, found: Reach) -> Placement:
        pieces = match(self.cache.index, target, 0, len(target.prompt), past_gaps=True)
        by_tier: Counter[str] = Counter()
        for (chunk, *_), first, end in pieces:
            by_tier.update(dict.fromkeys(self._tiers_of(chunk), end - first))
        return Placement(target, chunks_of(pieces), found, by_tier, [])

    def _place_state(self, target: Target, found: Reach) -> Placement:
        chunks = stored_snapshots(self.cache.index, target)
        tiers: dict[int, list[str]] = {at: [] for at, _ in _own_chain(target).snapshots}
        tiers |= {position(chunk): self._tiers_of(chunk) for chunk in chunks}
        size_bytes = target.namespace.size_bytes(1)
        snapshots = [
            SnapshotPlacement(at, size_bytes, tiers[at], at > found.attended)
            for at in sorted(tiers)
        ]
        by_tier = Counter({name: one.position for one in snapshots for name in one.tiers})
        return Placement(target, chunks, found, by_tier, snapshots)

    def explanations(self, session: Session) -> Iterator[tuple[Placement, Explanation]]:
        cache, now, tokens = self.cache, time.time(), len(session.history.prompt)
        cache.note_queues()
        for model in self._by_model(session):
            for part in model:
                cache.bind(part.target.namespace)
            # The attention layers tell the model's size, which its state does not.
            timed = model[-1].target.namespace.key
            for part in model:
                namespace, chain = part.target.namespace, part.chunks
                if namespace.is_state:
                    chain = [one for one in chain if position(one) == part.reach.tokens] or chain[
                        -1:
                    ]
                elif chain:
                    chain = ancestry(chain[-1])
                found = explain(cache.placement, cache.costs, timed, chain, tokens, now)
                if part is not model[0]:
                    found = replace(found, restore_seconds={})
                elif namespace.is_state:
                    hit, sizes, _ = part.reach
                    seconds = hybrid_restore_seconds(
                        cache.placement, cache.costs, timed, sizes, hit, tokens, now
                    )
                    found = replace(found, restore_seconds=seconds)
                if namespace.is_state:
                    found = replace(found, tokens_by_tier=part.tokens_by_tier)
                    part = part._replace(snapshots=self._with_reasons(part, timed, now))
                yield part, found

    def _with_reasons(self, part: Placement, timed: bytes, now: float) -> list[SnapshotPlacement]:
        own = {key for _, key in _own_chain(part.target).snapshots}
        positions = [0, *map(position, part.chunks)]
        explained = {one.position: one for one in part.snapshots}
        for number, chunk in enumerate(part.chunks):
            before, at, *later = positions[number:]
            others = self.refs.holders(chunk.info.key) - (chunk.info.key in own)
            explained[at] = explained[at]._replace(
                reason=snapshot_reason(at, later, others),
                spared_seconds=self.cache.costs.prefill_seconds(timed, before, at, now),
            )
        return list(explained.values())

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
            chunks = found.chunks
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


def _own_chain(target: Target) -> Chain:
    return target.session.chains[target.namespace.key] if target.session else Chain()
