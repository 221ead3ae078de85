"""The records of all drives as the chains that they form."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from kvtier._disk import chunk_infos
from kvtier.core.chunks import ChunkInfo
from kvtier.tiers.disk.record import RECORD, Rows

_LISTED_ROWS = 1024


def _prefixes(keys: Rows) -> Rows:
    """A key's first 8 bytes stand for it, where a rare mistake costs only time."""
    return keys.getfield(np.dtype("<u8"))


def parents_first(parts: Sequence[Rows]) -> Iterator[tuple[ChunkInfo, float]]:
    """Each chunk after its parent, and right after it if they were written together.

    The prefix index is then built and walked in the order of its memory, which is much faster.
    """
    records = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=RECORD)
    written = np.argsort(records["serial"].astype(np.uint64), kind="stable")
    keys, parents = _prefixes(records["key"])[written], _prefixes(records["parent"])[written]
    is_head = np.ones(len(records), bool)
    is_head[1:] = parents[1:] != keys[:-1]
    head_starts = records["start"][written[is_head]][is_head.cumsum() - 1]
    order = written[np.argsort(head_starts, kind="stable")]
    blocks = (
        records.take(order[at : at + _LISTED_ROWS]) for at in range(0, len(order), _LISTED_ROWS)
    )
    return chain.from_iterable(zip(*chunk_infos(one, ChunkInfo), strict=True) for one in blocks)


def repeated_keys(parts: Sequence[Rows]) -> set[bytes]:
    """Keys that several drives may hold, as after a write that one of them seemed to fail."""
    prefixes = np.sort(np.concatenate([_prefixes(part["key"]) for part in parts]))
    if not len(repeated := prefixes[1:][prefixes[1:] == prefixes[:-1]]):
        return set()
    found = (part["key"][np.isin(_prefixes(part["key"]), repeated)].tolist() for part in parts)
    return set(chain.from_iterable(found))


def last_uses(parts: Sequence[Rows]) -> dict[bytes, float]:
    """By key, where the use of a chunk is also a use of those before it."""
    used_at: dict[bytes, float] = {}
    for chunk, own in reversed(list(parents_first(parts))):
        used_at[chunk.key] = latest = max(own, used_at.get(chunk.key, 0.0))
        used_at[chunk.parent] = max(latest, used_at.get(chunk.parent, 0.0))
    return used_at
