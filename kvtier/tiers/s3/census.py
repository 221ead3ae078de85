"""All of the chunks in a bucket, as arrays, and the order in which they leave.

The order depends only on what is in the bucket. Daemons that collect at the same time therefore
pick the same chunks, and together remove no more than one of them would.
"""

import struct
from collections.abc import Callable, Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from kvtier.tiers.bucket import Listed
from kvtier.tiers.s3 import objects
from kvtier.tiers.s3.uses import USE, Uses

_ROW = np.dtype(
    [
        ("namespace", "V32"),
        ("start", ">u4"),
        ("id", "<u8"),
        ("rest_of_key", "V24"),
        ("parent_id", "<u8"),
        ("size_bytes", "<i8"),
        ("modified_at", "<f8"),
    ]
)
Mask = NDArray[np.bool_]
QuotaOf = Callable[[bytes], tuple[str, int] | None]
"""Gives the tenant of a namespace and its quota in bytes, if it has one."""


def _positions(
    ordered: NDArray[np.uint64], ids: NDArray[np.uint64]
) -> tuple[Mask, NDArray[np.intp]]:
    """Which of `ids` are in `ordered`, and where those are."""
    found = np.isin(ids, ordered)
    return found, np.searchsorted(ordered, ids[found])


class Census:
    def __init__(self, listing: Iterable[Listed], uses: Uses) -> None:
        """Objects with other names are not kvtier's. They are neither counted nor removed."""
        packed = bytearray()
        for item in listing:
            if place := objects.parse_name(item.key):
                packed += place + struct.pack("<qd", item.size_bytes, item.modified_at)
        rows = np.frombuffer(packed, _ROW)
        self._rows = rows = rows[np.argsort(rows["id"], kind="stable")]
        self._noted, at = _positions(uses["id"], rows["id"])
        self._used_at = rows["modified_at"].copy()
        self._used_at[self._noted] = uses["used_at"][at]
        self._credit_parents()

    def _credit_parents(self) -> None:
        """The use of a chunk is a use of those before it, so no head leaves before its tail."""
        has_parent, parents = _positions(self._rows["id"], self._rows["parent_id"])
        children = np.flatnonzero(has_parent)
        starts = self._rows["start"][children].astype(np.int64)
        order = np.argsort(-starts)
        for level in np.split(order, np.flatnonzero(np.diff(starts[order])) + 1):
            np.maximum.at(self._used_at, parents[level], self._used_at[children[level]])

    def leaving(
        self,
        room_bytes: int,
        expired_at: float,
        retired: Collection[bytes],
        undeleted: Iterable[bytes],
        quota_of: QuotaOf | None = None,
    ) -> Mask:
        rows = self._rows
        leaving = self._used_at < expired_at
        leaving |= np.isin(rows["namespace"], np.frombuffer(b"".join(retired), "V32"))
        leaving |= np.isin(rows["id"], np.frombuffer(b"".join(key[:8] for key in undeleted), "<u8"))
        best_first = np.lexsort((rows["start"], -self._used_at))
        # Tenants over their quotas lose their excess first, so that it pushes nobody else out.
        tenants = self._by_tenant(best_first, quota_of) if quota_of else []
        for some, size_bytes in (*tenants, (best_first, room_bytes)):
            held_bytes = np.cumsum(np.where(leaving[some], 0, rows["size_bytes"][some]))
            leaving[some[held_bytes > size_bytes]] = True
        return leaving

    def _by_tenant(
        self, order: NDArray[np.intp], quota_of: QuotaOf
    ) -> list[tuple[NDArray[np.intp], int]]:
        """The rows of each tenant that has a quota, in that order, with the quota."""
        keys, key_at = np.unique(self._rows["namespace"][order], return_inverse=True)
        quotas = [quota_of(key.tobytes()) for key in keys]
        numbers = {quota: number for number, quota in enumerate(dict.fromkeys(quotas))}
        owners = np.array([numbers[quota] for quota in quotas], np.intp)[key_at]
        groups = np.split(order[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners)))
        return [(groups[number], quota[1]) for quota, number in numbers.items() if quota]

    def places(self, chosen: Mask) -> Iterable[bytes]:
        """Tails first, so that a collection that is cut short strands none."""
        at = np.flatnonzero(chosen)
        for row in at[np.argsort(self._rows["start"][at])[::-1]]:
            yield self._rows[row : row + 1].tobytes()[: objects.PLACE_BYTES]

    def size_bytes(self, chosen: Mask) -> int:
        return int(self._rows["size_bytes"][chosen].sum())

    def holds(self, keys: Iterable[bytes], chosen: Mask) -> list[bool]:
        ids = np.frombuffer(b"".join(key[:8] for key in keys), "<u8")
        return list(np.isin(ids, self._rows["id"][chosen]))

    def uses(self, chosen: Mask) -> Uses:
        chosen = chosen & self._noted
        uses = np.empty(int(chosen.sum()), USE)
        uses["id"], uses["used_at"] = self._rows["id"][chosen], self._used_at[chosen]
        return uses
