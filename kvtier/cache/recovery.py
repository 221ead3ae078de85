"""Indexes the KV that an earlier run left."""

from collections.abc import Callable, Sequence
from functools import partial

from kvtier.cache.backends.backend import Backend
from kvtier.core.chunks import ChunkInfo
from kvtier.policy.placement import PlacementIndex


def recover(
    placement: PlacementIndex, backends: Sequence[Backend], is_live: Callable[[bytes], bool]
) -> set[bytes]:
    """Gives the live namespaces that have KV. What is retired is deleted."""
    namespaces = set()

    def is_kept(backend: Backend, head: ChunkInfo) -> bool:
        if not is_live(head.namespace):
            backend.discard(head)
            return False
        namespaces.add(head.namespace)
        return True

    for backend in backends:
        stored = backend.tier.scan()
        if deletes := backend.deletes:
            stored = [one for one in stored if one[0].key not in deletes]
        found = placement.index.load(stored, partial(is_kept, backend))
        placement.recover(found, backend.state, backend.tier.footprint)
        for other in backends:
            other.resume(found)
    return namespaces
