"""Holds the daemon's books against each other: index, tiers, pages, leases, policy and quotas."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from kvtier.cache.pool import Pool
from kvtier.eventloop.slices import in_slices
from kvtier.memory.pages import whole_pages
from kvtier.policy.index import Chunk, TierState
from kvtier.policy.shares import MayLeave
from kvtier.transfer.lifecycle import Store
from kvtier.transfer.save import SaveLease

# The books agree only at one instant, and the loop serves no call while it reads them all.
_AUDIT_CHUNKS = 4096


@dataclass
class Findings:
    sessions: int = 0
    chunks: int = 0
    problems: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The checks that could not be made, each with its reason."""


async def check_accounts(store: Store, findings: Findings) -> None:
    """A large store has only its totals checked, a slice at a time."""
    findings.problems += [*_check_leases(store), *_check_totals(store)]
    if len(store.mover.placement.index) > _AUDIT_CHUNKS:
        findings.skipped.append(f"the index's links, since it has over {_AUDIT_CHUNKS} chunks")
        await _recount(store, findings)
        return
    findings.problems += _audit(store)
    for backing in (backing for backing in store.mover.backings if not backing.is_shared):
        name = f"the {backing.state.name} tier"
        if (strays := await backing.count_strays()) is None:
            findings.skipped.append(f"stray chunks, since {name} fails or has much to delete")
        elif strays:
            findings.problems.append(f"{strays} chunks take room in {name}, but are in no index")


def _check_totals(store: Store) -> Iterator[str]:
    mover = store.mover
    for state in mover.placement.tiers:
        if state.used_bytes > state.capacity_bytes and state.bit & mover.local_tiers:
            yield f"the {state.name} tier is over its capacity"
    for pool in mover.pools:
        tier = pool.tier
        if len(tier.stored) != pool.state.chunks:
            yield f"the {tier.name} tier has pages for chunks that it does not hold"
        stray_bytes = tier.capacity_bytes - tier.allocator.free_bytes - pool.state.used_bytes
        if stray_bytes < 0:
            yield f"{-stray_bytes} bytes of {tier.name} pages are free, but hold chunks"
        elif stray_bytes and _is_at_rest(store):
            yield f"{stray_bytes} bytes of {tier.name} pages have no owner"


def _is_at_rest(store: Store) -> bool:
    is_moving = store.moves or any(pool.gathering.locked() for pool in store.mover.pools)
    return not any(store.leases) and not is_moving and store.mover.is_still


async def _recount(store: Store, findings: Findings) -> None:
    placement = store.mover.placement
    changes = placement.changes
    kinds: Counter[tuple[int, int]] = Counter()
    async for chunk in in_slices(placement.index):
        kinds[chunk.tiers, chunk.info.size_bytes] += 1
    if placement.changes != changes:
        findings.skipped.append("the counts of chunks, since some came or went meanwhile")
        return
    for holder in store.mover.holders:
        held = [(size, count) for (tiers, size), count in kinds.items() if tiers & holder.state.bit]
        size_bytes = sum(holder.tier.footprint(size) * count for size, count in held)
        findings.problems += _check_count(holder.state, sum(count for _, count in held), size_bytes)


def _check_count(state: TierState, chunks: int, size_bytes: int) -> Iterator[str]:
    if (chunks, size_bytes) != (state.chunks, state.used_bytes):
        yield (
            f"the {state.name} tier counts {state.chunks} chunks in {state.used_bytes} bytes, "
            f"but holds {chunks} in {size_bytes}"
        )


def _audit(store: Store) -> Iterator[str]:
    chunks = list(store.mover.placement.index)
    yield from _check_index(store, chunks)
    for holder in store.mover.holders:
        held = [chunk for chunk in chunks if holder.state.holds(chunk)]
        yield from _check_tier(store, holder.state, held, holder.tier.footprint)
        if isinstance(holder, Pool):
            yield from _check_pages(store, holder, held)


def _check_index(store: Store, chunks: Sequence[Chunk]) -> Iterator[str]:
    index = store.mover.placement.index
    children = Counter(chunk.parent for chunk in chunks)
    children.update(lease.tail for lease in store.leases if isinstance(lease, SaveLease))
    for chunk in chunks:
        name, parent = f"chunk {chunk.info.key[:8].hex()}", chunk.parent
        if chunk.children != children[chunk]:
            yield f"{name} counts {chunk.children} children, but has {children[chunk]}"
        if not chunk.tiers and not chunk.children:
            yield f"{name} is in the index, but in no tier"
        if parent is not None and index.get(chunk.info.parent) is not parent:
            yield f"the parent of {name} has left the index"


def _check_leases(store: Store) -> Iterator[str]:
    for connection in store.leases.connections.values():
        grants = [grant for lease in connection.leases.values() for grant in lease.window]
        granted_bytes = sum(whole_pages(grant.piece.chunk.info.size_bytes) for grant in grants)
        counted_bytes = connection.held_bytes + connection.gpu_bytes
        # A lease may also hold what it reads ahead.
        if counted_bytes < granted_bytes or (counted_bytes and not connection.leases):
            yield f"a worker is charged {counted_bytes} bytes, but its leases hold {granted_bytes}"
        if not all(grant.pages and grant.pages.runs for grant in grants):
            yield "a worker may copy to or from pages that its lease does not hold"


def _check_tier(
    store: Store, state: TierState, held: Sequence[Chunk], footprint: Callable[[int], int]
) -> Iterator[str]:
    placement, name = store.mover.placement, f"the {state.name} tier"
    tenant_bytes: Counter[str] = Counter()
    for chunk in held:
        namespace = store.namespaces.get(chunk.info.namespace)
        tenant_bytes[namespace.tenant if namespace else ""] += footprint(chunk.info.size_bytes)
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


def _check_pages(store: Store, pool: Pool, held: Sequence[Chunk]) -> Iterator[str]:
    tier, name = pool.tier, f"the {pool.tier.name} tier"
    holds = [tier.stored.get(chunk.info.key) for chunk in held]
    if any(
        hold is None or sum(run.size_bytes for run in hold.runs) != chunk.info.size_bytes
        for chunk, hold in zip(held, holds, strict=True)
    ):
        yield f"the pages of {name} do not match the chunks that it holds"
    runs = sorted(run for hold in holds if hold for run in hold.runs)
    if any(start + size_bytes > after for (start, size_bytes), (after, _) in pairwise(runs)):
        yield f"two chunks in {name} have the same pages"
    if _is_at_rest(store) and not all(pool.is_idle(c) for c in held if c.info.key in tier.stored):
        yield f"pages of {name} are held, and can't be evicted, though no lease is open"
