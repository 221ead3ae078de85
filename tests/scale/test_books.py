"""What the placement keeps up to date in small steps is what a walk of all chunks would find."""

import random
from collections import Counter

import pytest

from kvtier.core.chunks import ChunkInfo
from kvtier.policy.admission.rules import Rank
from kvtier.policy.eviction import lru
from kvtier.policy.eviction.base import Use
from kvtier.policy.eviction.factory import make_policy
from kvtier.policy.index import make_tier_states
from kvtier.policy.placement import PlacementIndex
from kvtier.policy.shares import Allowance, Shares

NAMESPACES = [b"a1", b"a2", b"b1"]


def footprint(size_bytes):
    return size_bytes + 7


def grow(placement, rng, now):
    """A new chunk, under any that is there or else at a root."""
    parent = rng.choice([None, *placement.index])
    namespace = parent.info.namespace if parent else rng.choice(NAMESPACES)
    above, start = (parent.info.key, parent.info.start + 1) if parent else (namespace, 0)
    info = ChunkInfo(rng.randbytes(32), above, namespace, start, 1, rng.choice([10, 20]))
    return placement.index.insert(info, now)


def restarted(policy, rng):
    (tier,) = make_tier_states([("host", 2**20)])
    placement = PlacementIndex([tier], make_policy(policy, [tier]))
    placement.recover([grow(placement, rng, now) for now in range(200)], tier, footprint)
    return placement, tier


def candidates(account):
    asked = []
    account.victim(2000.0, asked.append)
    return set(asked)


@pytest.mark.parametrize("policy", ["lru", "learned"])
def test_accounts_that_open_late_have_all_bytes_and_leaves(policy):
    rng = random.Random(0)
    placement, tier = restarted(policy, rng)
    for now in range(200, 600):
        chunk = grow(placement, rng, now)
        placement.add(chunk, tier, footprint(chunk.info.size_bytes))
        # From the middle of a prefix too, as damage takes them.
        chunk = rng.choice([*filter(tier.holds, placement.index)])
        placement.remove(chunk, tier, footprint(chunk.info.size_bytes))

    def tenant_of(chunk):
        return chunk.info.namespace[:1]

    shares = Shares(tier, placement.policy, tenant_of, lambda _: Allowance(Rank.PAID, {}))
    shares.open(placement.namespace_bytes[tier])
    held, sizes = [*filter(tier.holds, placement.index)], Counter()
    for chunk in held:
        sizes[tenant_of(chunk)] += footprint(chunk.info.size_bytes)
    assert {tenant: one.used_bytes for tenant, one in shares.accounts.items()} == sizes
    for tenant, account in shares.accounts.items():
        assert candidates(account) == {
            c for c in held if tier.is_leaf(c) and tenant_of(c) == tenant
        }
    for chunk in held:
        placement.remove(chunk, tier, footprint(chunk.info.size_bytes))
    assert not placement.namespace_bytes[tier]


def test_lru_names_the_oldest_leaf_while_it_tidies_in_steps(monkeypatch):
    monkeypatch.setattr(lru, "_TIDIED_AT_ONCE", 4)
    rng = random.Random(0)
    placement, tier = restarted("lru", rng)
    heaps, steps_while_tidying = placement.policy._heaps[tier], 0
    for now in range(200, 1500):
        chunk = grow(placement, rng, now)
        placement.add(chunk, tier, 1)
        placement.use([chunk], Use(now, is_save=True, tokens=1))
        placement.remove(rng.choice([*filter(tier.is_leaf, placement.index)]), tier, 1)
        if heaps.old:
            steps_while_tidying += 1
            oldest = min(filter(tier.is_leaf, placement.index), key=lru._rank)
            assert lru._rank(placement.policy.victim(tier, now, bool)) == lru._rank(oldest)
        assert len(heaps.new) + len(heaps.old) < 3 * tier.chunks
    assert steps_while_tidying > 20
