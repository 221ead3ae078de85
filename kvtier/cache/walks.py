"""A walk over the whole index in which chunks can be removed."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator

from kvtier.eventloop.slices import in_slices
from kvtier.policy.index import Chunk, PrefixIndex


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
