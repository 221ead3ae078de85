"""Matches a prompt against snapshots: anyone's at whole chunks, and a session's own anywhere."""

from collections.abc import Iterator

from kvtier.core.chunks import ChunkInfo
from kvtier.core.page_keys import StatePages
from kvtier.core.snapshots import snapshot_key
from kvtier.history.session import Chain
from kvtier.policy.index import PrefixIndex
from kvtier.transfer.base import Piece, Target
from kvtier.transfer.keys import chunk_info, common_tokens, prompt_keys


def snapshot_info(target: Target, keys: list[bytes], position: int) -> ChunkInfo:
    """`keys` are those of the prompt's whole chunks, at least of all before `position`."""
    namespace, prompt, _ = target
    at, size = (position - 1) // namespace.spec.chunk_tokens, namespace.spec.chunk_tokens
    parent = keys[at - 1] if at else namespace.key
    is_known = position % size == 0 and at < len(keys)
    key = keys[at] if is_known else prompt.key(parent, at * size, position)
    return chunk_info(namespace, snapshot_key(key), parent, at, position - at * size)


def candidates(target: Target, start: int, end: int) -> Iterator[ChunkInfo]:
    """The snapshots past `start` and up to `end` that the prompt could use, latest first."""
    namespace, prompt, session = target
    if isinstance(prompt, StatePages):
        return reversed(prompt.infos)
    size, end, common = namespace.spec.chunk_tokens, min(end, len(prompt)), common_tokens(target)
    keys = prompt_keys(target, common, end)
    own = session.chains.get(namespace.key, Chain()).snapshots if session else ()
    positions = {one.position for one in own if start < one.position <= min(end, common)}
    positions.update(range(start - start % size + size, end + 1, size))
    return (snapshot_info(target, keys, position) for position in sorted(positions, reverse=True))


def match_snapshot(index: PrefixIndex, target: Target, start: int, end: int) -> list[Piece]:
    """The latest that is stored, if any, as a piece that stands for all tokens from `start` on."""
    for info in candidates(target, start, end):
        if (chunk := index.stored(info.key)) is not None:
            return [Piece((chunk,), start, info.start + info.tokens)]
    return []
