"""Matches a prompt against the index: whole chunks by key, and a session's own to the token."""

import time

from kvtier.core.chunks import ChunkInfo
from kvtier.core.namespace import Namespace
from kvtier.history.session import Chain, Session
from kvtier.policy.index import Chunk, PrefixIndex
from kvtier.transfer.base import Piece, Target
from kvtier.transfer.keys import (
    check_chunk_count,
    chunk_info,
    common_tokens,
    exact_key,
    history_keys,
    prompt_keys,
    proven_chain,
    whole_chunks,
)


def match(
    index: PrefixIndex, target: Target, start: int, end: int, *, past_gaps: bool
) -> list[Piece]:
    """What is stored of the tokens `start..end`, in order."""
    namespace, _, session = target
    size, block = namespace.spec.chunk_tokens, namespace.spec.block_tokens
    check_chunk_count(namespace, end)
    end -= end % block
    common = common_tokens(target)
    keys = prompt_keys(target, common, end + -end % size)
    pieces = []
    for at in range(start // size, -(-end // size) if start < end else 0):
        chunk = index.stored(keys[at]) if at < len(keys) else None
        first, wanted = max(start, at * size), min(end, (at + 1) * size)
        reach = wanted
        if chunk is None and session is not None and common > first:
            chunk, reach = _own_chunk(index, namespace, session, at)
            reach = min(reach, common - common % block, wanted)
        if chunk is not None and reach > first:
            pieces.append(Piece(chunk, first, reach))
        if (chunk is None or reach < wanted) and not past_gaps:
            break
    return pieces


def stored_prefix(index: PrefixIndex, target: Target) -> list[Piece]:
    return match(index, target, 0, len(target.prompt), past_gaps=False)


def plan_save(index: PrefixIndex, target: Target, kv_tokens: int) -> list[Chunk]:
    """The chunks that would hold the first `kv_tokens` tokens, entered into the index.

    The caller pins the last one at once. Only a session gets a short chunk.
    """
    namespace, _, session = target
    size, now, common = namespace.spec.chunk_tokens, time.time(), common_tokens(target)
    kv_tokens -= kv_tokens % namespace.spec.block_tokens
    chain: list[Chunk] = []

    def insert(key: bytes, tokens: int) -> Chunk:
        parent = chain[-1].info.key if chain else namespace.key
        return index.insert(chunk_info(namespace, key, parent, len(chain), tokens), now)

    for key in prompt_keys(target, common, kv_tokens):
        chain.append(index.get(key) or insert(key, size))
    if session is not None and kv_tokens % size and common >= kv_tokens:
        own, reach = _own_chunk(index, namespace, session, len(chain))
        if own is not None and reach >= kv_tokens:
            chain.append(own)
        elif saved_tokens(index, namespace, session) < kv_tokens:
            chain.append(insert(exact_key(namespace, session, kv_tokens), kv_tokens % size))
    return chain


def enter(index: PrefixIndex, target: Target, info: ChunkInfo) -> Chunk:
    """Index a chunk of the target, after its ancestors. The caller puts it in a tier at once."""
    now = time.time()
    if info.start and index.get(info.parent) is None:
        for ancestor in whole_chunks(target, info.start):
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
    keys = history_keys(namespace, session, (at + 1) * size)
    if at < len(keys) and (chunk := index.stored(keys[at])):
        return chunk, (at + 1) * size
    chain = session.chains.get(namespace.key, Chain())
    if (chain.tokens - 1) // size == at and proven_chain(namespace, session).tokens:
        return index.stored(chain.tail), chain.tokens
    return None, 0
