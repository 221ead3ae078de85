"""Matches the chunk in which a prompt's whole chunks end: by tail blocks, or by a chunk's marks.

core/tails.py says how a tail is stored.
"""

import time
from collections.abc import Iterator
from itertools import takewhile

from kvtier.core.chunks import ChunkInfo
from kvtier.core.namespace import Namespace
from kvtier.core.tails import Tail
from kvtier.history.session import Chain
from kvtier.policy.index import Chunk, PrefixIndex, ancestry, runs_of
from kvtier.transfer.base import Piece, Target


def has_tails(namespace: Namespace) -> bool:
    spec = namespace.spec
    return spec.block_tokens < spec.chunk_tokens and not namespace.is_state


def tail_at(target: Target, keys: list[bytes], position: int) -> Tail:
    """Within the chunk of this position. `keys` are those of the whole chunks before it."""
    namespace, prompt, _ = target
    at, size = position // namespace.spec.chunk_tokens, namespace.spec.chunk_tokens
    return Tail(prompt, namespace.spec, keys[at - 1] if at else namespace.key, at * size)


def end_of(chunk: Chunk) -> int:
    return chunk.info.start + chunk.info.tokens


def block_infos(namespace: Namespace, tail: Tail, count: int) -> list[ChunkInfo]:
    keys, step = tail.keys(count), tail.step
    size_bytes = namespace.size_bytes(step)
    return [
        ChunkInfo(key, parent, namespace.key, tail.start + at * step, step, size_bytes)
        for at, (key, parent) in enumerate(zip(keys, [tail.key_after(0), *keys], strict=False))
    ]


def stub_info(namespace: Namespace, tail: Tail, end: int) -> ChunkInfo:
    count, tokens = divmod(end - tail.start, tail.step)
    key, parent = tail.stub_key(count, end), tail.key_after(count)
    return ChunkInfo(key, parent, namespace.key, end - tokens, tokens, namespace.size_bytes(tokens))


def plan_tail(
    index: PrefixIndex, namespace: Namespace, tail: Tail, end: int
) -> Iterator[list[Chunk]]:
    """As `plan_save`, for the tokens from the tail's start to `end`."""
    now = time.time()
    if keys := tail.keys(tail.blocks_before(end)):
        yield index.insert_chain(keys, block_infos(namespace, tail, 1)[0], now)
    if 0 < (end - tail.start) % tail.step < end:
        yield [index.insert(stub_info(namespace, tail, end), now)]


def match_tail(index: PrefixIndex, tail: Tail, start: int, end: int) -> list[Piece]:
    """What follows `start` without a gap, up to `end`."""
    skipped, wanted = tail.blocks_before(start), tail.blocks_before(end + tail.step - 1)
    # Most prompts go on with new tokens, and then one hash settles it.
    may_be_known = any(index.get(key) or key in index.marks for key in tail.keys(1)) or skipped
    keys = tail.keys(wanted) if may_be_known else []
    chunks = [*filter(None, takewhile(bool, map(index.stored, keys[skipped:])))]
    count = skipped + len(chunks)
    if tail.start + count * tail.step < end and (stub := _longest_stub(index, tail, count)):
        chunks += [stub] * (end_of(stub) > start)
    reach = min(end, end_of(chunks[-1])) if chunks else start
    if reach < end and keys and keys[0] in index.marks:
        count, key = index.marks.longest(keys)
        if (marked := min(end, tail.start + count * tail.step)) > reach and (it := index.get(key)):
            return [Piece((it,), start, marked)]
    return [
        Piece(run, max(start, run[0].info.start), min(end, end_of(run[-1])))
        for run in runs_of(chunks)
    ]


def _longest_stub(index: PrefixIndex, tail: Tail, count: int) -> Chunk | None:
    if (parent := index.get(tail.key_after(count))) is not None and not parent.children:
        return None
    return next(iter(index.stored_among(key for _, key in tail.stubs(count))), None)


def tails_along(
    index: PrefixIndex, target: Target, keys: list[bytes], start: int, end: int
) -> Iterator[list[Chunk]]:
    """For each chunk of the prompt, the tail blocks and then the stubs that reach past `start`.

    `keys` are those of the prompt's whole chunks. It looks no further than the chunk of `end`.
    """
    size = target.namespace.spec.chunk_tokens
    last = min(end // size, len(keys)) if has_tails(target.namespace) else -1
    for at in range(start // size, last + 1):
        parent = index.get(keys[at - 1]) if at else None
        forks = parent.children - any(map(index.get, keys[at : at + 1])) if parent else 1
        if not forks:
            continue
        tail = tail_at(target, keys, at * size)
        known = tail.keys(size) if any(map(index.get, tail.keys(1))) else []
        blocks = [*filter(None, takewhile(bool, map(index.get, known)))]
        places = [0] if parent and forks > bool(blocks) else []
        places += [n for n, block in enumerate(blocks, 1) if block.children > (n < len(blocks))]
        stubs = index.stored_among(key for place in places for _, key in tail.stubs(place))
        if found := [chunk for chunk in (*blocks, *stubs) if end_of(chunk) > start]:
            yield found


def used_chain(target: Target, pieces: list[Piece]) -> list[Chunk]:
    """The chain that a hit uses. A chunk that was matched by its marks is another prompt's."""
    if not pieces:
        return []
    chain = ancestry(pieces[-1].chunks[-1])
    return chain[:-1] if is_matched_by_marks(target, pieces[-1]) else chain


def is_matched_by_marks(target: Target, piece: Piece) -> bool:
    """Whether its last chunk goes on with tokens of neither the prompt nor its session."""
    namespace, prompt, session = target
    key, parent, _, start, tokens, _ = piece.chunks[-1].info
    if piece.end >= start + tokens or namespace.is_state:
        return False
    if session is not None and session.chains.get(namespace.key, Chain()).tail == key:
        return False
    own = [prompt, session.history.prompt] if session else [prompt]
    return all(one.key(parent, start, start + tokens) != key for one in own)
