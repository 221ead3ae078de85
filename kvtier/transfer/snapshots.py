"""Matches a prompt against snapshots: those of other sessions at whole chunks, others anywhere."""

from collections.abc import Iterator
from itertools import islice

from kvtier.core.chunks import ChunkInfo
from kvtier.core.page_keys import StatePages
from kvtier.core.snapshots import bare_snapshot_key, snapshot_key
from kvtier.history.session import Chain
from kvtier.policy.index import Chunk, PrefixIndex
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


def bare_snapshot_info(target: Target, keys: list[bytes], position: int) -> ChunkInfo:
    """The same as a bare prefix stores it."""
    info = snapshot_info(target, keys, position)
    is_whole = info.tokens == target.namespace.spec.chunk_tokens
    return info if is_whole else info._replace(key=bare_snapshot_key(info.key))


def bare_snapshots(index: PrefixIndex, target: Target, start: int, end: int) -> Iterator[Chunk]:
    """The prompt's that are stored in mid-chunk, past `start` and up to `end`. Latest first."""
    namespace, prompt, _ = target
    if not index.snapshot_ends or isinstance(prompt, StatePages):
        return
    end = min(end, len(prompt))
    keys = prompt_keys(target, common_tokens(target), end)
    for parent in reversed([namespace.key, *keys][start // namespace.spec.chunk_tokens :]):
        for position in sorted(index.snapshot_ends.after(parent), reverse=True):
            if start < position <= end:
                yield from index.stored_among([bare_snapshot_info(target, keys, position).key])


def candidates(target: Target, start: int, end: int) -> Iterator[ChunkInfo]:
    """The snapshots past `start` and up to `end` that the prompt could use, latest first.

    It leaves out those of bare prefixes in mid-chunk, whose positions only the index can tell.
    """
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
    stored = (index.stored(info.key) for info in candidates(target, start, end))
    pieces = [_standing_for(chunk, start) for chunk in islice(filter(None, stored), 1)]
    for chunk in bare_snapshots(index, target, pieces[0].end if pieces else start, end):
        return [_standing_for(chunk, start)]
    return pieces


def _standing_for(snapshot: Chunk, start: int) -> Piece:
    return Piece((snapshot,), start, snapshot.info.start + snapshot.info.tokens)
