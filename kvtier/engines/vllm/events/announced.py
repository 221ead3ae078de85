"""What routers have been told, so that they hear of each block once in each medium.

Chunks overlap where prompts part in mid-chunk, and where a longer chunk replaces a short one. Some
routers would take the first removal of such a block for its end, and others count its stores.
"""

from collections.abc import Hashable
from itertools import groupby
from typing import Any

from kvtier.client.connectors.events import Place
from kvtier.engines.vllm.events.blocks import BlockFormat, Blocks
from kvtier.engines.vllm.events.pacing import paced

HELD = (Place.MEMORY, Place.STORAGE)
# One dict of millions would stop the scheduler each time that it grew.
_SHARDS = 1021


class Announced:
    def __init__(self, block_format: BlockFormat) -> None:
        self._format = block_format
        self._counts: dict[Place, list[dict[Hashable, int]]] = {
            place: [{} for _ in range(_SHARDS)] for place in HELD
        }
        """How many chunks have each block."""

    def clear(self) -> None:
        for shards in self._counts.values():
            for counts in paced(filter(None, shards), 1):
                counts.clear()

    def move(self, blocks: Blocks, old: Place, new: Place) -> list[Any]:
        """The store comes first, so that no router misses the blocks in between."""
        events: list[Any] = []
        if new in HELD:
            first = 0
            for is_new, run in groupby(self._count(blocks, new, 1)):
                end = first + len(list(run))
                events += self._format.stored(blocks, first, end, new) if is_new else ()
                first = end
        if old in HELD:
            are_gone = self._count(blocks, old, -1)
            if gone := [it for it, is_gone in zip(blocks.hashes, are_gone, strict=True) if is_gone]:
                events += self._format.removed(gone[::-1], old)
        return events

    def repeat(self, blocks: Blocks, place: Place) -> list[Any]:
        """For a router that has missed the store. The removal keeps the others' counts at one."""
        removed = self._format.removed(blocks.hashes[::-1], place)
        return removed + self._format.stored(blocks, 0, len(blocks.hashes), place)

    def _count(self, blocks: Blocks, place: Place, step: int) -> list[bool]:
        """For each block, whether it has come or gone by this."""
        shards, changed = self._counts[place], []
        for name in blocks.hashes:
            counts = shards[hash(name) % _SHARDS]
            before = counts.get(name, 0)
            if before + step:
                counts[name] = before + step
            else:
                del counts[name]
            changed.append(not (before and before + step))
        return changed
