"""The order in which KV leaves a bucket. Pure."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LOT = np.dtype(
    [
        ("namespace", "V32"),
        ("start", "<u4"),
        ("size_bytes", "<i8"),
        ("used_at", "<f8"),
        ("range", "<i4"),
    ]
)
"""Bytes that leave together: a chunk that was listed, or a part of a range in the ledger."""
Lots = NDArray[np.void]
Mask = NDArray[np.bool_]
QuotaOf = Callable[[bytes], tuple[str, int] | None]
"""Gives the tenant of a namespace and its quota in bytes, if it has one."""


class Rules(NamedTuple):
    room_bytes: int
    """How much may stay."""
    expired_at: float
    retired: Collection[bytes]
    quota_of: QuotaOf | None
    period_seconds: float
    """How often a range is listed when nothing else calls for it."""


def leaving(lots: Lots, rules: Rules) -> Mask:
    """What is retired or expired, and then the least recently used, tails first."""
    gone: Mask = lots["used_at"] < rules.expired_at
    gone |= np.isin(lots["namespace"], np.frombuffer(b"".join(rules.retired), "V32"))
    best_first = np.lexsort((lots["start"], -lots["used_at"]))
    # Tenants over their quotas lose their excess first, so that it pushes nobody else out.
    tenants = _by_tenant(lots, best_first, rules.quota_of) if rules.quota_of else []
    for some, size_bytes in (*tenants, (best_first, rules.room_bytes)):
        held_bytes = np.cumsum(np.where(gone[some], 0, lots["size_bytes"][some]))
        gone[some[held_bytes > size_bytes]] = True
    return gone


def _by_tenant(
    lots: Lots, order: NDArray[np.intp], quota_of: QuotaOf
) -> list[tuple[NDArray[np.intp], int]]:
    """The lots of each tenant that has a quota, in that order, with the quota."""
    keys, key_at = np.unique(lots["namespace"][order], return_inverse=True)
    quotas = [quota_of(key.tobytes()) for key in keys]
    numbers = {quota: number for number, quota in enumerate(dict.fromkeys(quotas))}
    owners = np.array([numbers[quota] for quota in quotas], np.intp)[key_at]
    groups = np.split(order[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners)))
    return [(groups[number], quota[1]) for quota, number in numbers.items() if quota]
