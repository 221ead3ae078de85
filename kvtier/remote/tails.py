"""Which tail blocks to seek elsewhere, once the search for whole chunks has ended."""

from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.transfer import Target
from kvtier.transfer.keys import common_tokens, prompt_keys, proven_chain
from kvtier.transfer.matching import match
from kvtier.transfer.tails import block_infos, has_tails, stub_info, tail_at


class SoughtTail(NamedTuple):
    blocks: list[ChunkInfo]
    """Those that would lengthen the hit, in order."""
    stubs: list[ChunkInfo]
    """Those that would follow the hit, for a prompt that extends a tail that ends in one."""
    first_key: bytes
    """Of the chunk's first tail block, whether that is at hand or not."""
    is_served_here: bool
    """This daemon's own tiers have some of that chunk, so the last turn may well have been here."""


def sought_tail(
    cache: CacheManager, target: Target, start: int, end: int, tiers: int = -1
) -> SoughtTail | None:
    """Past what the tiers with these bits hold. A session's own KV is sought by its chain."""
    namespace, _, session = target
    if not has_tails(namespace) or (session and proven_chain(namespace, session).tokens > start):
        return None
    size, reach, is_served_here = namespace.spec.chunk_tokens, start, False
    for piece in match(cache.index, target, start, end, past_gaps=False):
        if not piece.tiers & tiers and piece.chunks[0].info.tokens < size:
            break
        reach = piece.end
        is_served_here = bool(reach % size and piece.tiers & cache.local_tiers)
    if reach + namespace.spec.block_tokens > end:
        return None
    tail = tail_at(target, prompt_keys(target, common_tokens(target), reach), reach)
    held = tail.blocks_before(reach)
    blocks = block_infos(namespace, tail, tail.blocks_before(end + tail.step - 1))[held:]
    stubs = [stub_info(namespace, tail, at) for at, _ in tail.stubs(held) if at > reach]
    if not (blocks or stubs):
        return None
    return SoughtTail(blocks, stubs, (tail.keys(1) or [stubs[0].key])[0], is_served_here)
