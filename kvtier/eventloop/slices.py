"""Work on the whole store, in slices between which the loop serves calls."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from kvtier.history import records
from kvtier.history.database import Database
from kvtier.policy.index import Chunk, PrefixIndex
from kvtier.wire.v1.records_pb2 import SessionRecord

_Item = TypeVar("_Item")

SLICE_SECONDS = 0.004
# A call takes several turns of the loop, and threads that need the interpreter between them.
# A bare yield would give it one turn, and them no time at all.
_REST_SECONDS = 0.001


async def in_slices(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """The time that the caller spends on an item counts. Anything may change between two."""
    rest_at = time.monotonic() + SLICE_SECONDS
    for item in items:
        yield item
        if time.monotonic() >= rest_at:
            await asyncio.sleep(_REST_SECONDS)
            rest_at = time.monotonic() + SLICE_SECONDS


async def record_pages(database: Database, size: int) -> AsyncIterator[list[SessionRecord]]:
    """All sessions' records, read on a thread."""
    rows = (row for _, row in records.scan_records(database))
    while page := await asyncio.to_thread(lambda: list(islice(rows, size))):
        yield page


async def tails_first(
    index: PrefixIndex, is_wanted: Callable[[Chunk], bool]
) -> AsyncIterator[Chunk]:
    """The chunks that are stored and wanted, still so when each is given, before their parents."""
    # Keys end to end, by start and length. The garbage collector would visit each item of a list.
    levels: defaultdict[tuple[int, int], bytearray] = defaultdict(bytearray)
    async for chunk in in_slices(index):
        if is_wanted(chunk):
            levels[chunk.info.start, len(chunk.info.key)] += chunk.info.key
    keys = (
        bytes(packed[at : at + length])
        for (_, length), packed in sorted(levels.items(), reverse=True)
        for at in range(0, len(packed), length)
    )

    def chain_by_chain() -> Iterator[Chunk | None]:
        # A chain that goes in one stretch leaves no state behind in which it is half gone.
        for node in map(index.get, keys):
            while node is not None and node.tiers and is_wanted(node):
                yield node
                node = node.parent if node.parent and not node.parent.children else None
            # Most keys went with a tail, and passing over them takes time too.
            yield None

    async for found in in_slices(chain_by_chain()):
        if found is not None:
            yield found
