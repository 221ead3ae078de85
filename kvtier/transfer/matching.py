"""Matches a prompt against the index: whole chunks, a session's own, and then tails."""

import time
from bisect import insort
from collections.abc import Iterator
from operator import attrgetter

from kvtier.core.chunks import ChunkInfo
from kvtier.core.namespace import Namespace
from kvtier.history.session import Chain, Session
from kvtier.policy.index import Chunk, PrefixIndex, runs_of
from kvtier.transfer.base import SLICE_CHUNKS, Piece, Target
from kvtier.transfer.keys import (
    check_chunk_count,
    chunk_info,
    common_tokens,
    exact_key,
    extend_keys,
    known_keys,
    prompt_keys,
    proven_chain,
    whole_chunks,
)
from kvtier.transfer.snapshots import bare_snapshot_info, match_snapshot, snapshot_info
from kvtier.transfer.tails import block_infos, has_tails, match_tail, plan_tail, tail_at


def match(
    index: PrefixIndex, target: Target, start: int, end: int, *, past_gaps: bool
) -> list[Piece]:
    """What is stored of the tokens `start..end`, in order."""
    namespace, _, session = target
    size, block = namespace.spec.chunk_tokens, namespace.spec.block_tokens
    check_chunk_count(namespace, end)
    if namespace.is_state:
        return match_snapshot(index, target, start, end)
    end -= end % block
    common = common_tokens(target)
    keys = prompt_keys(target, common, end + -end % size)
    low, high = start // size, -(-end // size) if start < end else 0
    pieces = [
        Piece(run, max(start, run[0].info.start), min(end, run[-1].info.start + size))
        for run in runs_of(index.stored_among(keys[low:high]))
    ]
    if session is not None:
        # Where the prompt leaves the history, and where the session's KV ends.
        saved = session.chains.get(namespace.key, Chain()).tokens
        for at in {common // size, (saved - 1) // size}:
            first = max(start, at * size)
            if low <= at < high and common > first and not index.stored_among(keys[at : at + 1]):
                chunk, reach = _own_chunk(index, namespace, session, at)
                reach = min(reach, common - common % block, end, (at + 1) * size)
                if chunk is not None and reach > first:
                    insort(pieces, Piece((chunk,), first, reach), key=attrgetter("first"))
    if has_tails(namespace):
        edges = [start, *(edge for piece in pieces for edge in (piece.first, piece.end)), end]
        gaps = [gap for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1]]
        for first, until in gaps if past_gaps else gaps[:1]:
            # Where a session's own chunk has matched, no other is likely to reach further.
            if first == start or not first % size:
                pieces += match_tail(index, tail_at(target, keys, first), first, until)
        pieces.sort(key=attrgetter("first"))
    return pieces if past_gaps else leading(pieces, start)


def leading(pieces: list[Piece], start: int) -> list[Piece]:
    """Those that follow `start` without a gap."""
    for at, piece in enumerate(pieces):
        if piece.first != start:
            return pieces[:at]
        start = piece.end
    return pieces


def stored_prefix(index: PrefixIndex, target: Target) -> list[Piece]:
    return match(index, target, 0, len(target.prompt), past_gaps=False)


def plan_save(index: PrefixIndex, target: Target, kv_tokens: int) -> Iterator[list[Chunk]]:
    """Enters the chunks that would hold the first `kv_tokens` tokens into the index, in steps.

    The caller pins the last of each step at once. What follows the whole chunks is one short chunk
    for a session, and tail blocks for a bare prefix.
    """
    namespace, _, session = target
    size, now, parent = namespace.spec.chunk_tokens, time.time(), namespace.key
    kv_tokens -= kv_tokens % namespace.spec.block_tokens
    whole_tokens = kv_tokens - namespace.is_state
    if namespace.is_state and session and kv_tokens % size and common_tokens(target) < kv_tokens:
        return
    keys: list[bytes] = []
    for at in range(0, whole_tokens // size, SLICE_CHUNKS):
        end = min(whole_tokens, (at + SLICE_CHUNKS) * size)
        extend_keys(keys, target, common_tokens(target), end)
        step = keys[at:]
        yield index.insert_chain(step, chunk_info(namespace, step[0], parent, at, size), now)
        parent = step[-1]
    if namespace.is_state:
        describe = snapshot_info if session else bare_snapshot_info
        yield [index.insert(describe(target, keys, kv_tokens), now)]
    elif session is None:
        yield from plan_tail(index, namespace, tail_at(target, keys, kv_tokens), kv_tokens)
    elif kv_tokens % size and common_tokens(target) >= kv_tokens:
        own, reach = _own_chunk(index, namespace, session, len(keys))
        if own is not None and reach >= kv_tokens:
            yield [own]
        elif saved_tokens(index, namespace, session) < kv_tokens:
            key = exact_key(namespace, session, kv_tokens)
            info = chunk_info(namespace, key, parent, len(keys), kv_tokens % size)
            yield [index.insert(info, now)]


def enter(index: PrefixIndex, target: Target, info: ChunkInfo) -> Chunk:
    """Index a chunk of the target, after its ancestors. The caller puts it in a tier at once."""
    now = time.time()
    if info.parent != info.namespace and index.get(info.parent) is None:
        within = info.start % target.namespace.spec.chunk_tokens
        ancestors = whole_chunks(target, info.start - within)
        if within:
            tail = tail_at(target, [one.key for one in ancestors], info.start)
            ancestors += block_infos(target.namespace, tail, tail.blocks_before(info.start))
        for ancestor in ancestors:
            index.insert(ancestor, now)
    return index.insert(info, now)


def saved_tokens(index: PrefixIndex, namespace: Namespace, session: Session) -> int:
    """Where the session's KV ends, or 0 if its last chunk is gone."""
    chain = proven_chain(namespace, session)
    return chain.tokens if index.stored(chain.tail) else 0


def _own_chunk(
    index: PrefixIndex, namespace: Namespace, session: Session, at: int
) -> tuple[Chunk | None, int]:
    """The session's chunk number `at`, and the position up to which it fits the history."""
    size = namespace.spec.chunk_tokens
    keys = known_keys(namespace, session, (at + 1) * size)
    if at < len(keys) and (chunk := index.stored(keys[at])):
        return chunk, (at + 1) * size
    chain = session.chains.get(namespace.key, Chain())
    if (chain.tokens - 1) // size == at and proven_chain(namespace, session).tokens:
        return index.stored(chain.tail), chain.tokens
    return None, 0
