"""The prefix tree's node, and loops over many of them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, final

from kvtier.core.chunks import ChunkInfo

RUN_CHUNKS: int
"""The longest run. The daemon does a run's bookkeeping in one piece, and serves calls between."""

@final
class Chunk:
    """A node of the prefix tree. It stays in the index while a tier holds it or a descendant."""

    info: ChunkInfo
    parent: Chunk | None
    used_at: float
    children: int
    tiers: int
    """The `TierState.bit` of each tier that holds it."""
    continued: int
    """The same for each tier that holds a child of it."""
    state: Any
    """The policy's own. It must not lead back to the chunk: no collector would free the two."""

    def __init__(self, info: ChunkInfo, parent: Chunk | None, used_at: float, /) -> None: ...
    @property
    def is_gap(self) -> bool:
        """Whether it only stands for a lost parent, of which just the key and the end are known."""

def keys_of(chunks: Iterable[Chunk], /) -> list[bytes]: ...
def runs_of(chunks: Iterable[Chunk], /) -> list[list[Chunk]]:
    """Cut into runs: chunks of one length and in the same tiers, each the parent of the next."""

def insert_below(
    shards: defaultdict[bytes, dict[bytes, Chunk]], first: Chunk, keys: list[bytes], now: float, /
) -> list[Chunk]:
    """The chain that follows `first`. A key that is new gets a chunk like the one before it."""
