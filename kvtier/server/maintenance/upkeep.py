"""The store's periodic work: lifetimes, time-outs, and writing hints down."""

import asyncio
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any, NamedTuple

from kvtier.cache.gpu import GpuPool
from kvtier.cache.manager import CacheManager
from kvtier.eventloop.periodic import every
from kvtier.eventloop.slices import in_slices
from kvtier.policy.factory import idle_seconds
from kvtier.policy.threshold import ThresholdPolicy
from kvtier.server.maintenance.retention import Retention
from kvtier.transfer.lifecycle import Store

_HINTS_SECONDS = 0.25
_USES_SECONDS = 30.0
_CALIBRATION_SECONDS = 60.0
_TOMBSTONES_SECONDS = 600.0


class Lifetimes(NamedTuple):
    """How long KV and histories may lie idle, and be served unchecked. None is for ever."""

    kv_seconds: float | None
    history_seconds: float | None
    grace_seconds: float | None = None


def upkeep(store: Store, lifetimes: Lifetimes) -> list[Coroutine[Any, Any, None]]:
    """Everything that runs beside the calls, for as long as the store is open."""
    work = [backing.run() for backing in store.mover.backings] + store.elsewhere.work()
    is_busy = partial(_is_busy, store)
    work.append(every(_HINTS_SECONDS, store.sessions.write_hints, is_busy))
    work.append(every(_USES_SECONDS, store.mover.uses.write))
    work.append(every(_CALIBRATION_SECONDS, store.calibration.write))
    work.append(every(_TOMBSTONES_SECONDS, store.sessions.tombstones.prune))
    work.append(every(_HINTS_SECONDS, partial(_tend, store), is_busy))
    if store.trace is not None:
        work.append(every(1.0, store.trace.write))
    if isinstance(policy := store.mover.placement.policy, ThresholdPolicy):
        work.append(every(1.0, partial(_expire_by_rule, store, policy)))
    if (ttl_seconds := lifetimes.kv_seconds) is not None:
        period_seconds = min(max(ttl_seconds / 10, 0.05), 300.0)
        work.append(every(period_seconds, partial(expire_kv, store, ttl_seconds)))
    if lifetimes.history_seconds is not None:
        work += Retention(store, lifetimes.history_seconds).work()
    return work


def _is_busy(store: Store) -> bool:
    mover = store.mover
    has_queue = any(any(backing.queued_bytes) for backing in mover.backings)
    return bool(has_queue or mover.gpus or store.sessions.kv_expiry or any(store.leases))


async def _tend(store: Store) -> None:
    store.mover.note_queues()
    for gpu in store.mover.gpus.values():
        await _vacate(store.mover, gpu)
    while name := store.sessions.kv_expiry.pop_due(time.time()):
        if session := await store.sessions.get(*name):
            store.deleting(session)
            store.sessions.changed(session)
        await asyncio.sleep(0)


async def _vacate(mover: CacheManager, gpu: GpuPool) -> None:
    """Take out of a GPU, tails first, the chunks whose idle time-outs have passed."""
    now, placement = time.time(), mover.placement
    async for key in in_slices(gpu.tier.stored):
        chunk = placement.index.get(key)
        while chunk is not None and gpu.state.is_leaf(chunk) and gpu.is_idle(chunk):
            seconds = idle_seconds(placement.policy, chunk)
            if seconds is None or now - chunk.used_at < seconds:
                break
            # A guess is no reason to lose the last copy.
            if chunk.tiers == gpu.state.bit:
                mover.demote(chunk)
                break
            gpu.remove(chunk)
            chunk = chunk.parent


async def _expire_by_rule(store: Store, policy: ThresholdPolicy) -> None:
    now = time.time()
    expired = await store.let_go_where(lambda chunk: policy.expires_at(chunk) < now)
    store.mover.counters["expired_chunks"] += expired


async def expire_kv(store: Store, ttl_seconds: float) -> None:
    cutoff = time.time() - ttl_seconds
    expired = await store.let_go_where(lambda chunk: chunk.used_at < cutoff)
    store.mover.counters["expired_chunks"] += expired
