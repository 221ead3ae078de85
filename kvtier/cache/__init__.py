"""Which chunk is in which tier: loading, eviction, write-back, prefetch and tenants' quotas.

The layers above call `CacheManager`, always on the daemon's loop. It knows chunks by key, and
nothing of sessions. Every move between tiers passes through host pages.

Bytes move on threads, so after any `await` a chunk may have left its tier. Pages stay as they are
for as long as a `PageRef` to them lives, and a thread that copies has one of its own.

`remote` adds the S3 tier as a `Backend`, and peers as a `ChunkSource`.
"""

from kvtier.cache.backends.backend import Backend
from kvtier.cache.base import PEER, ChunkRead, ChunkSource, ReadGroup, StateStore
from kvtier.cache.manager import CacheManager

__all__ = [
    "PEER",
    "Backend",
    "CacheManager",
    "ChunkRead",
    "ChunkSource",
    "ReadGroup",
    "StateStore",
]
