"""The chunks of one range of names, as arrays."""

import math
import struct
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kvtier.tiers.bucket import Listed
from kvtier.tiers.s3 import objects
from kvtier.tiers.s3.eviction import LOT, Lots, Mask, Rules, leaving
from kvtier.tiers.s3.uses import USE, Uses
from kvtier.wire.v1.ledger_pb2 import RangeRecord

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
_MAX_PARTS = 32
"""Of a namespace's bytes in a range, for the ledger."""


def _ids(keys: Iterable[bytes]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(key[:8] for key in keys), "<u8")


class Census:
    """Rows are in the order of their names."""

    def __init__(
        self, listing: Iterable[Listed], first: bytes, end: bytes | None, most: int
    ) -> None:
        """Objects with other names are not kvtier's. They are neither counted nor removed."""
        self.rest: bytes | None = None
        """The first place that it had no room for."""
        packed = bytearray()
        for item in listing:
            if not (place := objects.parse_name(item.key)) or place < first:
                continue
            if end is not None and place >= end:
                break
            if len(packed) == most * _ROW.itemsize:
                self.rest = place
                break
            packed += place + struct.pack("<qd", item.size_bytes, item.modified_at)
        self._rows = rows = np.frombuffer(packed, _ROW)
        self._by_id = np.argsort(rows["id"], kind="stable")
        self._noted_at = np.full(len(rows), -math.inf)
        self._used_at = rows["modified_at"].copy()

    def __len__(self) -> int:
        return len(self._rows)

    def _find(self, ids: NDArray[np.uint64]) -> tuple[Mask, NDArray[np.intp]]:
        """Which of `ids` are here, and the rows of those."""
        found = np.isin(ids, self._rows["id"])
        return found, self._by_id[np.searchsorted(self._rows["id"], ids[found], sorter=self._by_id)]

    def note(self, uses: Uses) -> Uses:
        """Take in a note. Gives its uses of the chunks that are not here."""
        found, at = self._find(uses["id"])
        np.fmax.at(self._noted_at, at, uses["used_at"][found])
        self._used_at[at] = self._noted_at[at]
        return uses[~found]

    def _credit_parents(self) -> None:
        """The use of a chunk is a use of those before it, so no head leaves before its tail."""
        has_parent, parents = self._find(self._rows["parent_id"])
        children = np.flatnonzero(has_parent)
        starts = self._rows["start"][children].astype(np.int64)
        order = np.argsort(-starts)
        for level in np.split(order, np.flatnonzero(np.diff(starts[order])) + 1):
            np.maximum.at(self._used_at, parents[level], self._used_at[children[level]])

    def leaving(self, rules: Rules, elsewhere: Lots, undeleted: Iterable[bytes]) -> Mask:
        """Those of its chunks that would leave if the whole bucket were collected."""
        self._credit_parents()
        is_deleted = np.isin(self._rows["id"], _ids(undeleted))
        lots = np.zeros(len(self), LOT)
        for field in ("namespace", "start", "size_bytes"):
            lots[field] = self._rows[field]
        lots["used_at"] = self._used_at
        lots["size_bytes"][is_deleted] = 0
        # These lose a tie, or each range could leave it to the others to make room.
        return is_deleted | leaving(np.concatenate([elsewhere, lots]), rules)[len(elsewhere) :]

    def place(self, row: int) -> bytes:
        return self._rows[row : row + 1].tobytes()[: objects.PLACE_BYTES]

    def places(self, chosen: Mask) -> Iterable[bytes]:
        """Tails first, so that a collection that is cut short strands none."""
        at = np.flatnonzero(chosen)
        return map(self.place, at[np.argsort(self._rows["start"][at])[::-1]])

    def size_bytes(self, chosen: Mask) -> int:
        return int(self._rows["size_bytes"][chosen].sum())

    def holds(self, keys: Iterable[bytes], chosen: Mask) -> Mask:
        return np.isin(_ids(keys), self._rows["id"][chosen])

    def uses(self, chosen: Mask) -> Uses:
        chosen = chosen & (self._noted_at > -math.inf)
        uses = np.empty(int(chosen.sum()), USE)
        uses["id"], uses["used_at"] = self._rows["id"][chosen], self._used_at[chosen]
        return uses

    def summary(self, chosen: Mask, part_chunks: int) -> RangeRecord:
        """For the ledger, with a time of use for about every `part_chunks`."""
        rows, used_at = self._rows[chosen], np.clip(self._used_at[chosen], 0, 2**32 - 1)
        record = RangeRecord(listed_chunks=len(rows))
        keys, starts, counts = np.unique(rows["namespace"], return_index=True, return_counts=True)
        for key, start, count in zip(keys, starts, counts, strict=True):
            order = start + np.argsort(used_at[start : start + count])
            ends = np.cumsum(rows["size_bytes"][order])
            parts = min(_MAX_PARTS, -(-count // part_chunks))
            middles = order[np.searchsorted(ends, (np.arange(parts) + 0.5) * ends[-1] / parts)]
            times = np.ceil(used_at[middles]).astype(np.uint32).tolist()
            record.spans.add(namespace=key.tobytes(), listed_bytes=int(ends[-1]), used_at=times)
        return record
