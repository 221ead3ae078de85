"""Holds the daemon's books against each other: index, tiers, pages, leases, policy and quotas."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from operator import attrgetter

from kvtier.cache import Backend, CacheManager
from kvtier.cache.backends.write_queue import ChunkState
from kvtier.cache.pool import Pool
from kvtier.eventloop.slices import in_batches
from kvtier.memory.pages import whole_pages
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.shares import MayLeave
from kvtier.tiers.base import TierError
from kvtier.transfer import Leases
from kvtier.transfer.base import chunks_of

# The books agree only at one instant, and the loop serves no call while it reads them all.
_AUDIT_CHUNKS = 4096


@dataclass
class Findings:
    total_sessions: int = 0
    total_chunks: int = 0
    """What there was to read when the check began. The next three have been read."""
    sessions: int = 0
    chunks: int = 0
    read_bytes: int = 0
    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The checks that could not be made, each with its reason."""


async def check_accounts(cache: CacheManager, leases: Leases, findings: Findings) -> None:
    """A large cache has only its totals checked, a slice at a time."""
    findings.problems += [*_check_leases(leases), *_check_totals(cache, leases)]
    if len(cache.index) > _AUDIT_CHUNKS:
        findings.skipped.append(f"the index's links, since it has over {_AUDIT_CHUNKS} chunks")
        await _recount(cache, findings)
        return
    findings.problems += _audit(cache, leases)
    for backend in cache.local_backends:
        name = f"the {backend.state.name} tier"
        if (strays := await _count_strays(cache, backend)) is None:
            findings.skipped.append(f"stray chunks, since {name} fails or has much to delete")
        elif strays:
            findings.problems.append(f"{strays} chunks take room in {name}, but are in no index")


async def _count_strays(cache: CacheManager, backend: Backend) -> int | None:
    """The chunks in the tier that are neither indexed, nor being written or deleted."""
    if backend.deletes.deferred_bytes:
        return None
    try:
        keys = await backend.in_order(lambda: [info.key for info, _ in backend.tier.scan()])
    except TierError:
        return None
    chunks = (cache.index.get(key) for key in keys if key not in backend.deletes)
    known = ChunkState.STORED, ChunkState.WRITING
    return sum(not (chunk and backend.queue.state(chunk) in known) for chunk in chunks)


def _check_totals(cache: CacheManager, leases: Leases) -> Iterator[str]:
    for state in cache.placement.tiers:
        if state.used_bytes > state.capacity_bytes and state.bit & cache.local_tiers:
            yield f"the {state.name} tier is over its capacity"
    for pool in cache.pools:
        tier = pool.tier
        if len(tier.stored) != pool.state.chunks:
            yield f"the {tier.name} tier has pages for chunks that it does not hold"
        stray_bytes = tier.capacity_bytes - tier.allocator.free_bytes - pool.state.used_bytes
        if stray_bytes < 0:
            yield f"{-stray_bytes} bytes of {tier.name} pages are free, but hold chunks"
        elif stray_bytes and _is_at_rest(cache, leases):
            yield f"{stray_bytes} bytes of {tier.name} pages have no owner"


def _is_at_rest(cache: CacheManager, leases: Leases) -> bool:
    is_moving = cache.prefetcher.tasks or any(pool.batch_lock.locked() for pool in cache.pools)
    is_held = any(leases) or cache.host.tier.stalled_bytes
    return not is_held and not is_moving and cache.loader.is_quiescent


async def _recount(cache: CacheManager, findings: Findings) -> None:
    placement = cache.placement
    changes = placement.changes
    kinds: Counter[tuple[int, int]] = Counter()
    async for chunks in in_batches(placement.index):
        kinds.update(map(attrgetter("tiers", "info.size_bytes"), chunks))
    if placement.changes != changes:
        findings.skipped.append("the counts of chunks, since some came or went meanwhile")
        return
    for one in cache.tiers:
        held = [(size, count) for (tiers, size), count in kinds.items() if tiers & one.state.bit]
        size_bytes = sum(one.tier.footprint(size) * count for size, count in held)
        findings.problems += _check_count(one.state, sum(count for _, count in held), size_bytes)


def _check_count(state: TierState, chunks: int, size_bytes: int) -> Iterator[str]:
    if (chunks, size_bytes) != (state.chunks, state.used_bytes):
        yield (
            f"the {state.name} tier counts {state.chunks} chunks in {state.used_bytes} bytes, "
            f"but holds {chunks} in {size_bytes}"
        )


def _audit(cache: CacheManager, leases: Leases) -> Iterator[str]:
    chunks = list(cache.index)
    yield from _check_index(cache, leases, chunks)
    for one in cache.tiers:
        held = [chunk for chunk in chunks if one.state.holds(chunk)]
        yield from _check_tier(cache, one.state, held, one.tier.footprint)
        if isinstance(one, Pool):
            yield from _check_pages(cache, leases, one, held)


def _check_index(cache: CacheManager, leases: Leases, chunks: Sequence[Chunk]) -> Iterator[str]:
    index = cache.index
    children = Counter(chunk.parent for chunk in chunks)
    children.update(lease.tail for lease in leases)
    for chunk in chunks:
        name, parent = f"chunk {chunk.info.key[:8].hex()}", chunk.parent
        if chunk.children != children[chunk]:
            yield f"{name} counts {chunk.children} children, but has {children[chunk]}"
        if not chunk.tiers and not chunk.children:
            yield f"{name} is in the index, but in no tier"
        if parent is not None and not parent.is_gap and index.get(chunk.info.parent) is not parent:
            yield f"the parent of {name} has left the index"


def _check_leases(leases: Leases) -> Iterator[str]:
    for connection in leases.connections.values():
        grants = [grant for lease in connection.leases.values() for grant in lease.window]
        granted = chunks_of(grant.piece for grant in grants)
        granted_bytes = sum(whole_pages(chunk.info.size_bytes) for chunk in granted)
        counted_bytes = connection.held_bytes + connection.gpu_bytes
        # A lease may also hold what it reads ahead.
        if counted_bytes < granted_bytes or (counted_bytes and not connection.leases):
            yield f"a worker is charged {counted_bytes} bytes, but its leases hold {granted_bytes}"
        if not all(one.pages and one.pages.chunks == len(one.piece.chunks) for one in grants):
            yield "a worker may copy to or from pages that its lease does not hold"


def _check_tier(
    cache: CacheManager, state: TierState, held: Sequence[Chunk], footprint: Callable[[int], int]
) -> Iterator[str]:
    placement, name = cache.placement, f"the {state.name} tier"
    tenant_bytes: Counter[str] = Counter()
    for chunk in held:
        tenant_bytes[placement.tenant_of(chunk)] += footprint(chunk.info.size_bytes)
    yield from _check_count(state, len(held), tenant_bytes.total())
    leaves = set(held) - {chunk.parent for chunk in held}
    if leaves != set(filter(state.is_leaf, held)):
        yield f"{name} is wrong about which of its chunks end a prefix"
    if leaves != _candidates(partial(placement.policy.victim, state)):
        yield f"the policy can't evict from {name} just the chunks that end a prefix"
    if (shares := placement.shares.get(state)) is not None:
        accounts = shares.accounts
        if tenant_bytes != Counter({tenant: one.used_bytes for tenant, one in accounts.items()}):
            yield f"{name} charges its tenants for other bytes than they have there"
        if leaves != set().union(*(_candidates(one.victim) for one in accounts.values())):
            yield f"the quotas can't evict from {name} just the chunks that end a prefix"


def _candidates(victim: Callable[[float, MayLeave], Chunk | None]) -> set[Chunk]:
    """All that a search for a victim considers, if none may leave."""
    asked: set[Chunk] = set()

    def may_leave(chunk: Chunk) -> bool:
        asked.add(chunk)
        return False

    victim(time.time(), may_leave)
    return asked


def _check_pages(
    cache: CacheManager, leases: Leases, pool: Pool, held: Sequence[Chunk]
) -> Iterator[str]:
    name, found = f"the {pool.tier.name} tier", dict[Chunk, list[tuple[int, int]]]()
    for chunk in held:
        if (pages := pool.pin(chunk)) is not None:
            with pages:
                found[chunk] = pages.runs
    if any(sum(size for _, size in found.get(one, ())) != one.info.size_bytes for one in held):
        yield f"the pages of {name} do not match the chunks that it holds"
    runs = sorted(run for some in found.values() for run in some)
    if any(start + size_bytes > after for (start, size_bytes), (after, _) in pairwise(runs)):
        yield f"two chunks in {name} have the same pages"
    if _is_at_rest(cache, leases) and not all(map(pool.is_idle, found)):
        yield f"pages of {name} are held, and can't be evicted, though no lease is open"
