"""Ties snapshots to the sessions that keep them, and erases those that none does."""

from collections.abc import Iterable, Sequence

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.limits import MAX_CHUNKS
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.core.snapshots import is_bare_snapshot_key, is_snapshot_key, snapshot_key
from kvtier.history.session import Chain, Session, SnapshotRef
from kvtier.policy.index import Chunk
from kvtier.policy.snapshots import payback_tokens, thin
from kvtier.transfer.base import Target
from kvtier.transfer.keys import chunk_info, common_tokens, exact_key, known_keys, prompt_keys
from kvtier.transfer.session_refs import SessionRefs
from kvtier.transfer.snapshots import bare_snapshots
from kvtier.transfer.tails import end_of

# Thinning spares those that are shared, so it alone does not bound a session's record.
_MAX_SNAPSHOTS = 64


class SessionSnapshots:
    """What `SessionChunks` does, in the namespaces of recurrent state."""

    def __init__(self, cache: CacheManager, refs: SessionRefs) -> None:
        self._cache = cache
        self._index = cache.index
        self._refs = refs

    def add_bare(self, target: Target, snapshot: Chunk, *, is_turn: bool) -> None:
        position = end_of(snapshot)
        for one in self._stored(target.namespace, prompt_keys(target, 0, position), 0, position):
            (self._refs.add_passed if is_turn else self._refs.add_bare)(one.key)
        for chunk in () if is_turn else bare_snapshots(self._index, target, 0, position):
            self._refs.add_bare(chunk.info.key)

    def add(self, target: Target, session: Session, snapshot: Chunk) -> bool:
        """Note that a save has stored it. Says whether the session changed."""
        namespace, position = target.namespace, end_of(snapshot)
        if common_tokens(target) < position:  # An edit came first.
            self.erase_unowned(snapshot)
            return False
        chain = session.chains.get(namespace.key, Chain())
        # The session shares those of others that it has gone through, and its delete counts too.
        keys = known_keys(namespace, session, position)
        passed = self._stored(namespace, keys, chain.tokens, position)
        own = SnapshotRef(position, snapshot.info.key)
        # Its save says that it is stored, even if it is of an earlier turn.
        self._merge(namespace, session, [*passed, own], spared=[position])
        return session.chains[namespace.key] != chain

    def adopt(self, namespace: Namespace, session: Session, chain: Chain) -> None:
        """Take those of another daemon's snapshots that fit the session's history."""
        tokens = min(len(session.history.prompt), MAX_CHUNKS * namespace.spec.chunk_tokens)
        fitting = [
            one
            for one in chain.snapshots[-_MAX_SNAPSHOTS:]
            if 0 < one.position <= tokens
            and one.key == snapshot_key(exact_key(namespace, session, one.position))
        ]
        self._merge(namespace, session, fitting)

    def trim(self, namespace: Namespace, session: Session, kept_tokens: int) -> None:
        """Erase the session's snapshots beyond `kept_tokens`, except what others share."""
        own = session.chains[namespace.key].snapshots
        self._keep(namespace, session, [one for one in own if one.position <= kept_tokens])
        self.erase_along(Target(namespace, session.history.prompt, session), kept_tokens)

    def erase_along(self, target: Target, kept_tokens: int) -> None:
        """Erase those that no list has: a bare turn's, or a session's latest after a crash."""
        namespace, size = target.namespace, target.namespace.spec.chunk_tokens
        end = min(len(target.prompt), MAX_CHUNKS * size)
        for chunk in list(bare_snapshots(self._index, target, kept_tokens, end)):
            self.erase_unowned(chunk)
        keys = prompt_keys(target, common_tokens(target), end)
        for one in reversed(self._stored(namespace, keys, kept_tokens, end)):
            # The chunk that ends there is in the index while some later snapshot hangs below it.
            if self._index.get(keys[one.position // size - 1]) is None:
                self._refs.remove_passed(one.key)
            self._erase(namespace, [one])

    def abandon(self, namespace: Namespace, chain: Chain | None, prompt: Prompt | None) -> None:
        """As `SessionChunks._abandon`."""
        own = chain.snapshots if chain else ()
        for one in own:
            self._refs.remove(one.key)
        if prompt is None:
            return
        self._erase(namespace, own)
        self.erase_along(Target(namespace, prompt, None), 0)
        self._cache.log_erased()

    def erase_unowned(self, chunk: Chunk) -> None:
        if chunk.tiers and chunk.info.key not in self._refs:
            self._cache.erase_run([chunk])

    def is_orphan(self, chunk: Chunk, namespace: Namespace) -> bool:
        """Whether only a session could find it, and a crash has lost that session's note of it."""
        key, _, _, _, tokens, _ = chunk.info
        is_listed = is_snapshot_key(key) and not is_bare_snapshot_key(key)
        return tokens < namespace.spec.chunk_tokens and is_listed and key not in self._refs

    def _stored(
        self, namespace: Namespace, keys: list[bytes], start: int, end: int
    ) -> list[SnapshotRef]:
        """Those at the ends of these whole chunks, past `start` and up to `end`."""
        size = namespace.spec.chunk_tokens
        found = self._index.stored_among(map(snapshot_key, keys[start // size : end // size]))
        return [SnapshotRef(chunk.info.start + size, chunk.info.key) for chunk in found]

    def _merge(
        self,
        namespace: Namespace,
        session: Session,
        new: Iterable[SnapshotRef],
        spared: Iterable[int] = (),
    ) -> None:
        own = session.chains.get(namespace.key, Chain()).snapshots
        keys = dict([*own, *new])
        shared = {at for at, key in keys.items() if self._refs.holders(key) > ((at, key) in own)}
        payback = payback_tokens(self._cache.costs, namespace.key, namespace.size_bytes(1))
        kept = thin(sorted(keys), payback, shared.union(spared))[-_MAX_SNAPSHOTS:]
        self._keep(namespace, session, [SnapshotRef(at, keys.pop(at)) for at in kept])
        self._erase(namespace, {*map(SnapshotRef._make, keys.items())} - {*own})

    def _keep(self, namespace: Namespace, session: Session, kept: Sequence[SnapshotRef]) -> None:
        before = set(session.chains.get(namespace.key, Chain()).snapshots)
        session.chains[namespace.key] = Chain(kept[-1].position if kept else 0, snapshots=(*kept,))
        for one in set(kept) - before:
            self._refs.add(one.key)
        for one in (leaving := before - set(kept)):
            self._refs.remove(one.key)
        self._erase(namespace, leaving)

    def _erase(self, namespace: Namespace, snapshots: Iterable[SnapshotRef]) -> None:
        absent: list[ChunkInfo] = []
        for position, key in snapshots:
            if key in self._refs:
                continue
            if (chunk := self._index.stored(key)) is not None:
                self._cache.erase_run([chunk])
            else:
                at, last = divmod(position - 1, namespace.spec.chunk_tokens)
                absent.append(chunk_info(namespace, key, namespace.key, at, last + 1))
        if absent:
            self._cache.erase(absent)
