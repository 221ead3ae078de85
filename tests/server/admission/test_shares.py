"""How a tier is divided when quotas do not add up, and quotas in a bucket."""

import numpy as np
import pytest

from kvtier.core.chunks import ChunkInfo
from kvtier.policy.admission.rules import Rank
from kvtier.policy.eviction.lru import LruPolicy
from kvtier.policy.index import make_tier_states
from kvtier.policy.placement import PlacementIndex
from kvtier.policy.shares import Allowance, Shares
from kvtier.tiers.bucket import Listed
from kvtier.tiers.s3 import objects
from kvtier.tiers.s3.census import Census
from kvtier.tiers.s3.eviction import LOT, Rules


def info(tenant, number):
    namespace = tenant.encode().ljust(32)
    return ChunkInfo(f"{number}{tenant}".encode().ljust(32), namespace, namespace, 0, 1, 1)


def tenant_of(namespace):
    return namespace.decode().strip()


@pytest.mark.parametrize(
    ("quotas", "expected"),
    [
        ({"a": (Rank.PAID, 30), "b": (Rank.PREMIUM, None), "c": (Rank.FREE, None)}, [30, 35, 35]),
        ({"a": (Rank.PAID, 60), "b": (Rank.FREE, 60), "c": (Rank.FREE, 20)}, [60, 30, 10]),
        ({"a": (Rank.PAID, 100), "b": (Rank.PAID, 100), "c": (Rank.PREMIUM, 20)}, [40, 40, 20]),
    ],
)
def test_tenants_that_all_flood_end_at_their_shares(quotas, expected):
    (tier,) = make_tier_states([("host", 100)])
    placement = PlacementIndex([tier], LruPolicy([tier]))

    def allowance(tenant):
        rank, size_bytes = quotas[tenant]
        return Allowance(rank, {"host": size_bytes} if size_bytes else {})

    shares = Shares(tier, placement.policy, lambda it: tenant_of(it.info.namespace), allowance)
    placement.shares = {tier: shares}
    # The last floods alone at the end, so that plain LRU would leave nothing of the others.
    for now, tenant in enumerate([*quotas] * 200 + ["c"] * 300):
        chunk = placement.index.insert(info(tenant, now), now)
        if tier.used_bytes == tier.capacity_bytes:
            placement.remove(placement.victim(chunk, tier, now, lambda leaf: True), tier, 1)
        placement.add(chunk, tier, 1)
    assert [shares.accounts[tenant].used_bytes for tenant in quotas] == expected


def test_a_collection_takes_a_tenants_excess_before_anyone_elses_kv():
    chunks = [info(name, n) for name in ("old", "eve-1", "eve-2") for n in range(4)]
    names = [objects.name(objects.place(chunk)) for chunk in chunks]
    listing = [Listed(name, 10, at, "") for at, name in enumerate(names)]

    def quota_of(namespace):
        return ("eve", 50) if tenant_of(namespace).startswith("eve") else None

    def kept(listing, quota_of=None):
        census = Census(sorted(listing), b"", None, len(chunks))
        leaving = census.leaving(Rules(90, 0, (), quota_of, 60), np.empty(0, LOT), ())
        return census.holds([chunk.key for chunk in chunks], ~leaving).tolist()

    assert kept(listing) == [False] * 3 + [True] * 9
    assert kept(listing, quota_of) == [True] * 4 + [False] * 3 + [True] * 5
    assert not any(kept([], quota_of))
