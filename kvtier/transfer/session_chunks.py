"""Ties chunks to the sessions that end in them, and erases those that no session shares."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from itertools import takewhile
from operator import attrgetter

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.limits import MAX_CHUNKS
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.history import Namespaces
from kvtier.history.records import referenced_keys
from kvtier.history.session import Chain, Session, session_key
from kvtier.policy.eviction.learned.policy import LearnedPolicy
from kvtier.policy.index import Chunk, ancestry, runs_of
from kvtier.transfer.base import Target
from kvtier.transfer.keys import (
    common_tokens,
    exact_key,
    fits,
    history_keys,
    indexed_keys,
    known_keys,
    proven_chain,
    tail_info,
    whole_infos,
)
from kvtier.transfer.leases import Leases
from kvtier.transfer.matching import saved_tokens
from kvtier.transfer.session_refs import SessionRefs
from kvtier.transfer.session_snapshots import SessionSnapshots
from kvtier.transfer.tails import tails_along
from kvtier.wire.v1.records_pb2 import SessionRecord

_SWEPT_CHUNKS = 64
# What the disk has deleted by then needs no row in the log.
_SLICES_PER_WAIT = 4


class SessionChunks:
    """The sessions' `SessionObserver`."""

    def __init__(
        self, cache: CacheManager, namespaces: Namespaces, refs: SessionRefs, leases: Leases
    ) -> None:
        self.refs = refs
        self._cache = cache
        self._index = cache.index
        self._namespaces = namespaces
        self._leases = leases
        self._snapshots = SessionSnapshots(cache, refs)
        self._swept: dict[tuple[bytes, bytes], tuple[Prompt, int]] = {}
        """By session and namespace: a history, and the chunk from which on `sweeping` erased it."""
        self._with_turns: defaultdict[str, set[bytes]] = defaultdict(set)
        """By tenant, the namespaces in which bare turns have been saved since the start."""

    def recover(self, record: SessionRecord) -> None:
        policy = self._cache.placement.policy
        for key in referenced_keys(record):
            self.refs.add(key)
            tail = self._index.get(key) if record.priority else None
            if tail is not None and isinstance(policy, LearnedPolicy):
                session = session_key(record.tenant, record.id)
                policy.prioritise(ancestry(tail), session, record.priority)

    async def drop_orphans(self, namespaces: Iterable[Namespace]) -> None:
        """Once all sessions are recovered: drop the snapshots that no delete could find."""
        states = {namespace.key: namespace for namespace in namespaces if namespace.is_state}

        def is_orphan(chunk: Chunk) -> bool:
            namespace = states.get(chunk.info.namespace)
            return namespace is not None and self._snapshots.is_orphan(chunk, namespace)

        if states:
            await self._cache.drop_where(is_orphan)

    def adopt(self, namespace: Namespace, session: Session, chain: Chain) -> None:
        """Take another daemon's chain, if it fits the session's history and reaches further."""
        if namespace.is_state:
            self._snapshots.adopt(namespace, session, chain)
            return
        session.chains.setdefault(namespace.key, Chain())
        is_longer = chain.tokens > proven_chain(namespace, session).tokens
        if is_longer and fits(namespace, session, chain):
            self._advance(namespace, session, chain.tail, chain.tail_tokens, chain.tokens)

    def add_bare(self, target: Target, tail: Chunk, *, is_turn: bool) -> None:
        """Note that a save without a session has stored this chunk."""
        if is_turn:
            self._with_turns[target.namespace.tenant].add(target.namespace.key)
        if target.namespace.is_state:
            self._snapshots.add_bare(target, tail, is_turn=is_turn)
        elif not is_turn:
            self.refs.add_bare(tail.info.key)

    def extend(self, target: Target, session: Session, tail: Chunk, tokens: int) -> bool:
        """Note that a save has stored KV up to `tokens`. Says whether the session changed."""
        namespace = target.namespace
        if namespace.is_state:
            return self._snapshots.add(target, session, tail)
        if common_tokens(target) >= tokens > saved_tokens(self._index, namespace, session):
            self._advance(namespace, session, tail.info.key, tail.info.tokens, tokens)
            return True
        # A longer save or an edit came first.
        self._erase_unowned(namespace, session, tail)
        return False

    def _void_leases(self, session: Session) -> None:
        """A void save never comes to `extend`, so what only it knows of is erased here."""
        for lease in self._leases:
            if lease.target.session is session:
                tail = lease.tail
                lease.void()
                if tail is not None:
                    self._erase_unowned(lease.target.namespace, session, tail)

    def _erase_unowned(self, namespace: Namespace, session: Session, tail: Chunk) -> None:
        """Erase what a save has added beside the session's history."""
        if namespace.is_state:
            self._snapshots.erase_unowned(tail)
            return
        ours = set(history_keys(namespace, session, tail.info.start + namespace.spec.chunk_tokens))
        self._erase(chunk.info for chunk in reversed(ancestry(tail)) if chunk.info.key not in ours)

    def rewriting(self, session: Session, kept_tokens: int) -> None:
        """Erase the session's KV beyond `kept_tokens`, except what others share."""
        # Edits are frequent, so they pass over the namespaces that need no look.
        others = map(self._namespaces.get, self._with_turns.get(session.tenant, ()))
        self._forget(session, kept_tokens, filter(None, others))

    def _forget(self, session: Session, kept_tokens: int, others: Iterable[Namespace]) -> None:
        """A prefiller may have another namespace than the decoder that knows the session."""
        for other in others:
            if other.key not in session.chains:
                self._erase_turns(other, session.history.prompt, kept_tokens)
        for key in list(session.chains):
            if (namespace := self._namespaces.get(key)) is None:
                chain = session.chains.pop(key)
                for held in (chain.tail, *(one.key for one in chain.snapshots)):
                    self.refs.remove(held)
            elif namespace.is_state:
                self._snapshots.trim(namespace, session, kept_tokens)
            else:
                self._trim(namespace, session, kept_tokens, self._unswept(namespace, session))
        session.chunk_keys.clear()
        self._cache.log_erased()

    def deleting(self, session: Session) -> None:
        """The same for all of it, and its saves and restores end."""
        self._void_leases(session)
        self._forget(session, 0, self._namespaces.of_tenant(session.tenant))

    def erase_turns(self, tenant: str, prompt: Prompt, kept_tokens: int = 0) -> None:
        """Erase the prompt's KV beyond `kept_tokens`, where no history here leads to it."""
        for namespace in self._namespaces.of_tenant(tenant):
            self._erase_turns(namespace, prompt, kept_tokens)
        self._cache.log_erased()

    def _erase_turns(self, namespace: Namespace, prompt: Prompt, kept_tokens: int) -> None:
        target = Target(namespace, prompt, None)
        if not any(namespace.key in it for it in self._cache.placement.namespace_bytes.values()):
            return
        if namespace.is_state:
            self._snapshots.erase_along(target, kept_tokens)
            return
        keys = indexed_keys(self._index, namespace, prompt)
        self._erase_tails(target, keys, kept_tokens, len(prompt))
        first = kept_tokens // namespace.spec.chunk_tokens
        self._erase(reversed(whole_infos(namespace, keys, first)))

    def _erase_tails(self, target: Target, keys: list[bytes], start: int, end: int) -> None:
        for chunks in list(tails_along(self._index, target, keys, start, end)):
            self._erase(chunk.info for chunk in reversed(chunks))

    @contextlib.asynccontextmanager
    async def sweeping(
        self, session: Session, on_change: Callable[[], None]
    ) -> AsyncIterator[None]:
        """Erase a long session's KV in slices, which leaves little for a `deleting` inside."""
        prompt, names = session.history.prompt, list[tuple[bytes, bytes]]()
        keeps_up = True
        try:
            for namespace in list(filter(None, map(self._namespaces.get, session.chains))):
                if namespace.is_state:
                    continue
                size, end = namespace.spec.chunk_tokens, MAX_CHUNKS
                top = min(len(prompt) // size, MAX_CHUNKS) - _SWEPT_CHUNKS
                for first in range(top, 0, -_SWEPT_CHUNKS):
                    if session.history.prompt is not prompt:
                        break
                    self._void_leases(session)
                    self._trim(namespace, session, first * size, end)
                    on_change()
                    names.append((session.key, namespace.key))
                    self._swept[names[-1]], end = (prompt, first), first
                    await asyncio.sleep(0)
                    if len(names) % _SLICES_PER_WAIT == 0 or first <= _SWEPT_CHUNKS:
                        keeps_up = keeps_up and await self._cache.deletes_soon()
                        self._cache.log_erased()
            yield
        finally:
            for name in names:
                self._swept.pop(name, None)

    def _unswept(self, namespace: Namespace, session: Session) -> int:
        """The number of the chunk from which on nothing is left to erase."""
        prompt, first = self._swept.get((session.key, namespace.key), (None, MAX_CHUNKS))
        if prompt is not session.history.prompt:
            return MAX_CHUNKS
        # Another session may have shared some, or a save may have stored them again.
        left = self._index.stored_among(history_keys(namespace, session, len(prompt), first))
        return left[-1].info.start // namespace.spec.chunk_tokens + 1 if left else first

    def erased(self, tenant: str, chains: dict[bytes, Chain] | None, prompt: Prompt | None) -> None:
        for namespace in self._namespaces.of_tenant(tenant):
            if chains is None or namespace.key in chains:
                abandon = self._snapshots.abandon if namespace.is_state else self._abandon
                abandon(namespace, chains[namespace.key] if chains else None, prompt)

    async def purge_retired(self) -> int:
        """Drop the KV of the epochs that have ended. Returns how many chunks that cost."""
        self._leases.void_where(lambda target: not self._namespaces.is_live(target.namespace))
        retired = self._namespaces.retired()
        for keys in self._with_turns.values():
            keys -= keys & retired
        return await self._cache.drop_where(lambda chunk: chunk.info.namespace in retired)

    def _abandon(self, namespace: Namespace, chain: Chain | None, prompt: Prompt | None) -> None:
        """Erase a damaged session's KV, as far as its chain or its tokens still lead to it.

        Without a prompt the KV stays, for a sound copy of the session.
        """
        index, tail = self._index, chain.tail if chain else b""
        last = index.get(tail) or index.get(self.refs.nearest(tail))
        self.refs.remove(tail)
        if prompt is None:
            return
        size, keys = namespace.spec.chunk_tokens, list[bytes]()
        prompt.extend_keys(keys, namespace.key, size, min(len(prompt), MAX_CHUNKS * size))
        found = [chunk.info for chunk in ancestry(last)] if last else []
        if chain and tail:
            found.append(tail_info(namespace, keys, chain))
        if chain is None:
            # A short last chunk may end at any token after the last whole one.
            at = next((at for at, key in enumerate(keys) if not index.get(key)), len(keys))
            parent, start = keys[at - 1] if at else namespace.key, at * size
            ends = range(start + 1, min(start + size, len(prompt) + 1))
            short = (index.stored(prompt.key(parent, start, end)) for end in ends)
            found = [chunk.info for chunk in short if chunk]
        self._erase_tails(Target(namespace, prompt, None), keys, 0, len(prompt))
        self._erase(reversed(found))
        self._erase(reversed(whole_infos(namespace, keys)))
        self._cache.log_erased()

    def _trim(self, namespace: Namespace, session: Session, kept_tokens: int, end: int) -> None:
        """Leaves alone the whole chunks from number `end` on."""
        size = namespace.spec.chunk_tokens
        kept_tokens -= kept_tokens % namespace.spec.block_tokens
        keys = known_keys(namespace, session, len(session.history.prompt))
        leaving = _infos_from(namespace, session, keys, kept_tokens // size, end)
        chain = proven_chain(namespace, session)
        at = (kept_tokens - 1) // size
        if not kept_tokens or not chain.tokens:
            self._end_in(namespace, session, b"", 0, 0)
        elif chain.tokens > kept_tokens and at == (chain.tokens - 1) // size:
            self._end_in(namespace, session, chain.tail, chain.tail_tokens, kept_tokens)
        elif chain.tokens > kept_tokens:
            self._end_in(namespace, session, keys[at], size, kept_tokens)
        target = Target(namespace, session.history.prompt, session)
        self._erase_tails(target, keys, kept_tokens, end * size)
        self._erase(reversed(leaving))

    def _advance(
        self, namespace: Namespace, session: Session, tail: bytes, tail_tokens: int, tokens: int
    ) -> None:
        """Move the chain's end, and erase the chunk that it ended in if that is superseded."""
        before = session.chains.get(namespace.key, Chain())
        self._end_in(namespace, session, tail, tail_tokens, tokens)
        at = (before.tokens - 1) // namespace.spec.chunk_tokens
        keys = known_keys(namespace, session, (at + 1) * namespace.spec.chunk_tokens)
        if before.tail and keys[at : at + 1] != [before.tail]:
            self._erase([tail_info(namespace, keys, before)])

    def _end_in(
        self, namespace: Namespace, session: Session, tail: bytes, tail_tokens: int, tokens: int
    ) -> None:
        self.refs.remove(session.chains.get(namespace.key, Chain()).tail)
        session.chains[namespace.key] = Chain()
        if tokens:
            self.refs.add(tail)
            proof = exact_key(namespace, session, tokens)
            session.chains[namespace.key] = Chain(tokens, tail, proof, tail_tokens)

    def _erase(self, tails_first: Iterable[ChunkInfo]) -> None:
        find, refs = self._index.get, self.refs
        unshared = [info for info in tails_first if info.key not in refs]
        chunks = list(map(find, map(attrgetter("key"), unshared)))
        if absent := [info for info, chunk in zip(unshared, chunks, strict=True) if not chunk]:
            self._cache.erase(absent)
        for run in reversed(runs_of(filter(None, reversed(chunks)))):
            if not run[0].tiers:  # They leave the index with their last child.
                self._cache.erase([chunk.info for chunk in reversed(run) if not chunk.children])
            elif not run[-1].children:
                alone = takewhile(lambda chunk: chunk.children == 1, reversed(run[:-1]))
                self._cache.erase_run(run[-1 - len(list(alone)) :])


def _infos_from(
    namespace: Namespace, session: Session, keys: list[bytes], first: int, end: int
) -> list[ChunkInfo]:
    """The whole chunks numbered `first..end`, and a short one from `first` on. Heads first."""
    infos = whole_infos(namespace, keys, first, end)
    chain = session.chains.get(namespace.key, Chain())
    at = (chain.tokens - 1) // namespace.spec.chunk_tokens
    if chain.tail and at >= first and keys[at : at + 1] != [chain.tail]:
        infos.insert(at + 1 - first, tail_info(namespace, keys, chain))
    return infos
