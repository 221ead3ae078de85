"""Which snapshots of recurrent state to seek elsewhere. Only the latest that exists is of use."""

from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from kvtier.core.chunks import ChunkInfo
from kvtier.core.page_keys import StatePages
from kvtier.history.session import Chain
from kvtier.transfer import Target
from kvtier.transfer.keys import prompt_keys
from kvtier.transfer.snapshots import bare_snapshot_info, candidates


class Sought(NamedTuple):
    """Snapshots that would lengthen a hit. Both lists have the latest first."""

    own: list[ChunkInfo]
    """The session has saved them."""
    guessed: list[ChunkInfo]
    """Anyone may have, since they are at whole chunks."""
    held: int
    """The position of the latest that is at hand, or else the start."""
    is_own_held: bool


def sought_snapshots(
    target: Target, start: int, end: int, is_at_hand: Callable[[bytes], object]
) -> Sought:
    session, infos = target.session, list(candidates(target, start, end))
    chain = session.chains.get(target.namespace.key, Chain()) if session else Chain()
    keys = {one.key for one in chain.snapshots}
    later = list(takewhile(lambda info: not is_at_hand(info.key), infos))
    held = infos[len(later) : len(later) + 1]
    return Sought(
        [info for info in later if info.key in keys],
        [info for info in later if info.key not in keys],
        max((info.start + info.tokens for info in held), default=start),
        any(info.key in keys for info in held),
    )


def handed_snapshot(target: Target, held: int, end: int) -> list[ChunkInfo]:
    """A bare prefix's in mid-chunk, for a request that ends just there, as a decoder's does."""
    if end <= held or not end % target.namespace.spec.chunk_tokens:
        return []
    if isinstance(target.prompt, StatePages):
        return []
    return [bare_snapshot_info(target, prompt_keys(target, 0, end), end)]


def held_chain(chain: Chain, is_held: Callable[[bytes], object]) -> Chain | None:
    """What a node can tell others of a session's chain, given the keys that it holds."""
    if snapshots := tuple(one for one in chain.snapshots if is_held(one.key)):
        return Chain(snapshots[-1].position, snapshots=snapshots)
    return chain if chain.tail and is_held(chain.tail) else None
