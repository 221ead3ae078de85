"""Matches prompts to chunks, and ties chunks to the sessions that they belong to."""

import time
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from kvtier.cache.manager import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import InvalidArgument
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.history.namespaces import Namespaces
from kvtier.history.session import Chain, Session
from kvtier.policy.index import Chunk
from kvtier.transfer.session_refs import SessionRefs

MAX_CHUNKS = 2**16


class Piece(NamedTuple):
    """The tokens `first..end` of a prompt, whose KV a chunk holds."""

    chunk: Chunk
    first: int
    end: int


class Target(NamedTuple):
    """A prompt in a namespace, with the session whose own chunks it may use."""

    namespace: Namespace
    prompt: Prompt
    session: Session | None


def check_chunk_count(namespace: Namespace, tokens: int) -> None:
    if tokens > MAX_CHUNKS * namespace.spec.chunk_tokens:
        raise InvalidArgument(
            f"{tokens} tokens make more than {MAX_CHUNKS} chunks, which is the limit; "
            "raise chunk_tokens"
        )


def ancestry(chunk: Chunk) -> list[Chunk]:
    """The chain that ends in this chunk, head first."""
    chain = [chunk]
    while (parent := chain[-1].parent) is not None:
        chain.append(parent)
    chain.reverse()
    return chain


def _history_keys(namespace: Namespace, session: Session, end: int) -> list[bytes]:
    """The keys of the history's whole chunks before `end`."""
    keys = session.chunk_keys.setdefault(namespace.key, [])
    prompt, size = session.history.prompt, namespace.spec.chunk_tokens
    prompt.extend_keys(keys, namespace.key, size, min(end, len(prompt), MAX_CHUNKS * size))
    return keys[: end // size]


def _exact_key(namespace: Namespace, session: Session, end: int) -> bytes:
    """The key of the history's chunk that would end at `end`."""
    start = (end - 1) - (end - 1) % namespace.spec.chunk_tokens
    parent = _history_keys(namespace, session, start)[-1] if start else namespace.key
    return session.history.prompt.key(parent, start, end)


def _fits(namespace: Namespace, session: Session, chain: Chain) -> bool:
    is_within = 0 < chain.tokens <= len(session.history.prompt)
    return is_within and chain.proof == _exact_key(namespace, session, chain.tokens)


def _info(namespace: Namespace, key: bytes, parent: bytes, at: int, tokens: int) -> ChunkInfo:
    start = at * namespace.spec.chunk_tokens
    return ChunkInfo(key, parent, namespace.key, start, tokens, namespace.size_bytes(tokens))


def _whole_infos(namespace: Namespace, keys: list[bytes], first: int = 0) -> list[ChunkInfo]:
    size = namespace.spec.chunk_tokens
    pairs = enumerate(pairwise([namespace.key, *keys][first:]), first)
    return [_info(namespace, key, parent, at, size) for at, (parent, key) in pairs]


def _tail_info(namespace: Namespace, keys: list[bytes], chain: Chain) -> ChunkInfo:
    """The chunk that the chain ends in. `keys` are the history's."""
    at = max(chain.tokens - 1, 0) // namespace.spec.chunk_tokens
    parent = keys[at - 1] if 0 < at <= len(keys) else namespace.key
    return _info(namespace, chain.tail, parent, at, chain.tail_tokens)


class Chains:
    def __init__(self, mover: CacheManager, namespaces: Namespaces) -> None:
        self._mover = mover
        self._index = mover.placement.index
        self._namespaces = namespaces
        self.anchors = SessionRefs()
        mover.on_lost = self.anchors.lost

    def match(self, target: Target, start: int, end: int, *, past_gaps: bool) -> list[Piece]:
        """What is stored of the tokens `start..end`, in order."""
        namespace, prompt, session = target
        size, block = namespace.spec.chunk_tokens, namespace.spec.block_tokens
        check_chunk_count(namespace, end)
        end -= end % block
        common = prompt.common(session.history.prompt) if session else 0
        keys = self._keys(target, common, end + -end % size)
        pieces = []
        for at in range(start // size, -(-end // size) if start < end else 0):
            chunk = self.stored(keys[at]) if at < len(keys) else None
            first, wanted = max(start, at * size), min(end, (at + 1) * size)
            reach = wanted
            if chunk is None and session is not None and common > first:
                chunk, reach = self._own_chunk(namespace, session, at)
                reach = min(reach, common - common % block, wanted)
            if chunk is not None and reach > first:
                pieces.append(Piece(chunk, first, reach))
            if (chunk is None or reach < wanted) and not past_gaps:
                break
        return pieces

    def plan_save(self, target: Target, kv_tokens: int) -> list[Chunk]:
        """The chunks that would hold the first `kv_tokens` tokens, entered into the index.

        The caller holds the last one in the placement at once. Only a session gets a short chunk.
        """
        namespace, prompt, session = target
        size, now = namespace.spec.chunk_tokens, time.time()
        kv_tokens -= kv_tokens % namespace.spec.block_tokens
        common = prompt.common(session.history.prompt) if session else 0
        chain: list[Chunk] = []

        def enter(key: bytes, tokens: int) -> Chunk:
            parent = chain[-1].info.key if chain else namespace.key
            return self._index.insert(_info(namespace, key, parent, len(chain), tokens), now)

        for key in self._keys(target, common, kv_tokens):
            chain.append(self._index.get(key) or enter(key, size))
        if session is not None and kv_tokens % size and common >= kv_tokens:
            own, reach = self._own_chunk(namespace, session, len(chain))
            if own is not None and reach >= kv_tokens:
                chain.append(own)
            elif self._reach(namespace, session) < kv_tokens:
                chain.append(enter(_exact_key(namespace, session, kv_tokens), kv_tokens % size))
        return chain

    def whole_chunks(self, target: Target, end: int) -> list[ChunkInfo]:
        """The whole chunks that would hold the prompt up to `end`, stored or not."""
        namespace, prompt, session = target
        common = prompt.common(session.history.prompt) if session else 0
        end += -end % namespace.spec.chunk_tokens
        return _whole_infos(namespace, self._keys(target, common, end))

    def own_chunks(self, target: Target) -> list[ChunkInfo]:
        """The chunks that the session has saved and the prompt can use, stored or not."""
        namespace, prompt, session = target
        if session is None or not (chain := self._proven(namespace, session)).tokens:
            return []
        keys = _history_keys(namespace, session, chain.tokens - 1)
        tail = _tail_info(namespace, keys, chain)
        common = prompt.common(session.history.prompt)
        return [info for info in (*_whole_infos(namespace, keys), tail) if info.start < common]

    def enter(self, target: Target, info: ChunkInfo) -> Chunk:
        """Put one of those into the index, after its ancestors. The caller tiers it at once."""
        now = time.time()
        if info.start and self._index.get(info.parent) is None:
            for ancestor in self.whole_chunks(target, info.start):
                self._index.insert(ancestor, now)
        return self._index.insert(info, now)

    def adopt(self, namespace: Namespace, session: Session, chain: Chain) -> None:
        """Take another daemon's chain, if it fits the session's history and reaches further."""
        session.chains.setdefault(namespace.key, Chain())
        if (
            _fits(namespace, session, chain)
            and chain.tokens > self._proven(namespace, session).tokens
        ):
            self._advance(namespace, session, chain.tail, chain.tail_tokens, chain.tokens)

    def extend(self, target: Target, tail: Chunk, tokens: int) -> bool:
        """Note that a save has stored KV up to `tokens`. Says whether the session changed."""
        namespace, prompt, session = target
        if session is None:
            self.anchors.add_bare(tail.info.key)
            return False
        common = prompt.common(session.history.prompt)
        if common >= tokens and self._reach(namespace, session) < tokens:
            self._advance(namespace, session, tail.info.key, tail.info.tokens, tokens)
            return True
        # A longer save or an edit came first. What this one added beside them has no owner.
        ours = set(_history_keys(namespace, session, tokens + namespace.spec.chunk_tokens))
        self._shed(chunk.info for chunk in reversed(ancestry(tail)) if chunk.info.key not in ours)
        return False

    def rewriting(self, session: Session, kept_tokens: int) -> None:
        """Let go of the session's KV beyond `kept_tokens`, except what others share."""
        for key in list(session.chains):
            namespace = self._namespaces.get(key)
            if namespace is None:
                self.anchors.remove(session.chains.pop(key).tail)
            else:
                self._trim(namespace, session, kept_tokens)
        session.chunk_keys.clear()
        self._mover.log_deletes()

    def abandon(self, namespace: Namespace, chain: Chain | None, prompt: Prompt | None) -> None:
        """Let go of a damaged session's KV, as far as its chain or its tokens still lead to it.

        Without a prompt the KV stays, for a sound copy of the session.
        """
        tail = chain.tail if chain else b""
        last = self._index.get(tail) or self._index.get(self.anchors.nearest(tail))
        self.anchors.remove(tail)
        if prompt is None:
            return
        size, keys = namespace.spec.chunk_tokens, list[bytes]()
        prompt.extend_keys(keys, namespace.key, size, min(len(prompt), MAX_CHUNKS * size))
        found = [chunk.info for chunk in ancestry(last)] if last else []
        if chain and tail:
            found.append(_tail_info(namespace, keys, chain))
        if chain is None:
            # A short last chunk may end at any token after the last whole one.
            at = next((at for at, key in enumerate(keys) if not self._index.get(key)), len(keys))
            parent, start = keys[at - 1] if at else namespace.key, at * size
            ends = range(start + 1, min(start + size, len(prompt) + 1))
            found = [it.info for end in ends if (it := self.stored(prompt.key(parent, start, end)))]
        self._shed([*reversed(found), *reversed(_whole_infos(namespace, keys))])
        self._mover.log_deletes()

    def _trim(self, namespace: Namespace, session: Session, kept_tokens: int) -> None:
        size = namespace.spec.chunk_tokens
        kept_tokens -= kept_tokens % namespace.spec.block_tokens
        keys = _history_keys(namespace, session, len(session.history.prompt))
        leaving = self._infos_of(namespace, session, keys, kept_tokens // size)
        chain = self._proven(namespace, session)
        at = (kept_tokens - 1) // size
        if not kept_tokens or not chain.tokens:
            self._anchor(namespace, session, b"", 0, 0)
        elif chain.tokens > kept_tokens and at == (chain.tokens - 1) // size:
            self._anchor(namespace, session, chain.tail, chain.tail_tokens, kept_tokens)
        elif chain.tokens > kept_tokens:
            self._anchor(namespace, session, keys[at], size, kept_tokens)
        self._shed(reversed(leaving))

    def _infos_of(
        self, namespace: Namespace, session: Session, keys: list[bytes], first: int
    ) -> list[ChunkInfo]:
        """All chunks from number `first` on that may hold the session's KV, heads first."""
        infos = _whole_infos(namespace, keys, first)
        chain = session.chains.get(namespace.key, Chain())
        at = (chain.tokens - 1) // namespace.spec.chunk_tokens
        if chain.tail and at >= first and keys[at : at + 1] != [chain.tail]:
            infos.insert(at + 1 - first, _tail_info(namespace, keys, chain))
        return infos

    def _keys(self, target: Target, common: int, end: int) -> list[bytes]:
        namespace, prompt, session = target
        keys = _history_keys(namespace, session, min(common, end)) if session else []
        prompt.extend_keys(keys, namespace.key, namespace.spec.chunk_tokens, min(end, len(prompt)))
        return keys

    def stored(self, key: bytes) -> Chunk | None:
        chunk = self._index.get(key)
        return chunk if chunk is not None and chunk.tiers else None

    def _own_chunk(
        self, namespace: Namespace, session: Session, at: int
    ) -> tuple[Chunk | None, int]:
        """The session's chunk number `at`, and the position up to which it fits the history."""
        size = namespace.spec.chunk_tokens
        keys = _history_keys(namespace, session, (at + 1) * size)
        if at < len(keys) and (chunk := self.stored(keys[at])):
            return chunk, (at + 1) * size
        chain = session.chains.get(namespace.key, Chain())
        if (chain.tokens - 1) // size == at and self._proven(namespace, session).tokens:
            return self.stored(chain.tail), chain.tokens
        return None, 0

    def _proven(self, namespace: Namespace, session: Session) -> Chain:
        """The session's chain if it fits the history, or else an empty one."""
        chain = session.chains.get(namespace.key, Chain())
        return chain if _fits(namespace, session, chain) else Chain()

    def _reach(self, namespace: Namespace, session: Session) -> int:
        chain = self._proven(namespace, session)
        return chain.tokens if self.stored(chain.tail) else 0

    def _advance(
        self, namespace: Namespace, session: Session, tail: bytes, tail_tokens: int, tokens: int
    ) -> None:
        """Move the chain's end, and retire the chunk that it ended in if that is superseded."""
        before = session.chains.get(namespace.key, Chain())
        self._anchor(namespace, session, tail, tail_tokens, tokens)
        end = before.tokens + -before.tokens % namespace.spec.chunk_tokens
        if before.tail and (keys := _history_keys(namespace, session, end))[-1:] != [before.tail]:
            self._shed([_tail_info(namespace, keys, before)])

    def _anchor(
        self, namespace: Namespace, session: Session, tail: bytes, tail_tokens: int, tokens: int
    ) -> None:
        self.anchors.remove(session.chains.get(namespace.key, Chain()).tail)
        session.chains[namespace.key] = Chain()
        if tokens:
            self.anchors.add(tail)
            proof = _exact_key(namespace, session, tokens)
            session.chains[namespace.key] = Chain(tokens, tail, proof, tail_tokens)

    def _shed(self, tails_first: Iterable[ChunkInfo]) -> None:
        for info in tails_first:
            chunk = self._index.get(info.key)
            if info.key not in self.anchors and not (chunk and chunk.children):
                self._mover.forget(info)
