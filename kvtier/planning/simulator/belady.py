"""The bound for one tier: evict the block whose next use is furthest off."""

import heapq
from collections.abc import Sequence

from kvtier.planning.inputs.trace import TraceRequest


def belady_hits(requests: Sequence[TraceRequest], capacity_blocks: int) -> list[int]:
    """How many leading blocks each request finds.

    A block is next used no later than its descendants, so with ties going to the deepest, the
    block that leaves is always a leaf. A heap entry is a run of blocks with one next use.
    """
    never = len(requests)
    upcoming: dict[int, int] = {}
    runs_by_request = []
    for at in reversed(range(never)):
        blocks = requests[at].blocks
        nexts = [upcoming.get(block, never) for block in blocks]
        stops = [i for i in range(1, len(nexts) + 1) if i == len(nexts) or nexts[i] != nexts[i - 1]]
        firsts = [0, *stops]
        runs = zip(firsts, stops, strict=False)
        runs_by_request.append([(-nexts[first], -stop, first, at) for first, stop in runs])
        upcoming.update(dict.fromkeys(blocks, at))
    resident: set[int] = set()
    heap: list[tuple[int, int, int, int]] = []
    hits = []
    for request in requests:
        hits.append(len(resident.intersection(request.blocks)))
        resident.update(request.blocks)
        for run in runs_by_request.pop():
            heapq.heappush(heap, run)
        # Entries whose next use has passed lie below every entry that still stands.
        while (excess := len(resident) - capacity_blocks) > 0:
            next_use, negative_stop, first, owner = heapq.heappop(heap)
            keep = max(first, -negative_stop - excess)
            resident.difference_update(requests[owner].blocks[keep:-negative_stop])
            if keep > first:
                heapq.heappush(heap, (next_use, -keep, first, owner))
    return hits
