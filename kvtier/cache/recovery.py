"""Indexes the KV that an earlier run left."""

from collections.abc import Callable, Sequence

from kvtier.cache.backends.backend import Backend
from kvtier.policy.index import Chunk
from kvtier.policy.placement import PlacementIndex


def recover(
    placement: PlacementIndex, backends: Sequence[Backend], is_live: Callable[[bytes], bool]
) -> set[bytes]:
    """Gives the live namespaces that have KV. What is retired is deleted."""
    index, namespaces = placement.index, set()
    for backend in backends:
        found: list[Chunk] = []
        last, has_deletes = None, bool(backend.deletes)
        for info, used_at in backend.tier.scan():
            if has_deletes and info.key in backend.deletes:
                continue
            if last is None or last.info.key != info.parent:
                last = index.get(info.parent)
            if last is not None:
                found.append(last := index.insert_under(last, info, used_at))
            elif not info.start and is_live(info.namespace):
                found.append(last := index.insert(info, used_at))
                namespaces.add(info.namespace)
            elif not backend.is_shared and is_live(info.namespace):
                # A lost drive leaves a gap in every conversation, and must cost no more than that.
                found.append(last := index.insert_past_gap(info, used_at))
                namespaces.add(info.namespace)
            else:
                backend.discard(info)
        placement.recover(found, backend.state, backend.tier.footprint)
        for other in backends:
            other.resume(found)
    return namespaces
