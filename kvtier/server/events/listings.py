"""The chunks that engines have described, and which follower has yet to hear of which.

A chunk is listed only under a listed parent, and leaves the listing when it leaves the index. So a
deleted prompt's tokens go with its KV. Past the limit, leaves go in the order of their last use.
"""

import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvtier.core.errors import InvalidArgument
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.policy.index import Chunk
from kvtier.wire.v1.events_pb2 import ListedChunk

MAX_FOLLOWERS_PER_TENANT = 256
_IDLE_SECONDS = 30.0
# A follower that is further behind starts over.
_MAX_PENDING = 2**16
# A short chunk takes about this much memory all the same.
_MIN_CHARGED_TOKENS = 64
# An engine hashes the tokens of one response under its scheduler's GIL.
_CHANGES_PER_RESPONSE = 256
_IDS_BYTES_PER_RESPONSE = 8192 * TOKEN_BYTES


@dataclass(eq=False)
class Follower:
    tenant: str
    namespace: bytes
    backlog: list[bytes]
    """The keys that were listed when it came, with the first at the end."""
    number: int = field(default_factory=lambda: secrets.randbits(63) + 1)
    pending: OrderedDict[bytes, tuple["Listing | None", bool]] = field(default_factory=OrderedDict)
    """By key, with whether the follower needs the chunk's ids."""
    listings: set["Listing"] = field(default_factory=set)
    seen_at: float = 0.0


@dataclass(eq=False, slots=True)
class _Entry:
    chunk: Chunk
    parent: "_Entry | None"
    place: ListedChunk.Place
    ids: bytes = b""
    """Empty unless it is shared."""
    describers: tuple[int, ...] = ()
    """The followers that hear of it even so."""
    children: int = 0


@dataclass(eq=False)
class Listing:
    namespace: Namespace
    entries: dict[bytes, _Entry] = field(default_factory=dict)
    """Parents first."""
    leaves: OrderedDict[bytes, _Entry] = field(default_factory=OrderedDict)
    """The next to go is the first."""
    readers: set[Follower] = field(default_factory=set)
    """They hear of every shared chunk."""
    followers: set[Follower] = field(default_factory=set)
    """The readers, and those that have described a chunk."""
    tokens: int = 0


class Listings:
    def __init__(self, limit_tokens: int, place_of: Callable[[Chunk], ListedChunk.Place]) -> None:
        self._limit_tokens = limit_tokens
        self._place_of = place_of
        self._listings: dict[bytes, Listing] = {}
        self._followers: OrderedDict[int, Follower] = OrderedDict()
        """The one that called last is the last."""
        self.tokens = 0

    def follower(self, number: int, tenant: str, namespace: Namespace, may_read: bool) -> Follower:
        """A new one, unless the caller's `tenant` has this one in this namespace."""
        followers, now = self._followers, time.monotonic()
        follower = followers.get(number)
        if follower is None or (follower.tenant, follower.namespace) != (tenant, namespace.key):
            own = [one for one in followers.values() if one.tenant == tenant]
            if len(own) >= MAX_FOLLOWERS_PER_TENANT:
                self._forget(own[0])
            follower = Follower(tenant, namespace.key, [])
            followers[follower.number] = follower
            if may_read:
                listing = self._join(follower, namespace)
                listing.readers.add(follower)
                follower.backlog = list(reversed(listing.entries))
        follower.seen_at = now
        followers.move_to_end(follower.number)
        while (oldest := next(iter(followers.values()))).seen_at < now - _IDLE_SECONDS:
            self._forget(oldest)
        return follower

    def _join(self, follower: Follower, namespace: Namespace) -> Listing:
        if (listing := self._listings.get(namespace.key)) is None:
            listing = self._listings[namespace.key] = Listing(namespace)
        listing.followers.add(follower)
        follower.listings.add(listing)
        return listing

    def _forget(self, follower: Follower) -> None:
        self._followers.pop(follower.number, None)
        follower.pending.clear()
        follower.backlog.clear()
        while follower.listings:
            listing = follower.listings.pop()
            listing.readers.discard(follower)
            listing.followers.discard(follower)
            self._close_if_unused(listing)

    def _close_if_unused(self, listing: Listing) -> None:
        if not (listing.entries or listing.followers):
            self._listings.pop(listing.namespace.key, None)

    def describe(
        self, follower: Follower, namespace: Namespace, key: bytes, ids: bytes, chunk: Chunk | None
    ) -> None:
        """`chunk` is what the index has under the key, which may be another tenant's."""
        if chunk is None or (info := chunk.info).namespace != namespace.key:
            follower.pending.setdefault(key, (None, False))
            return
        if ids and (
            len(ids) != info.tokens * TOKEN_BYTES
            or Prompt(ids).key(info.parent, 0, info.tokens) != key
        ):
            raise InvalidArgument("the ids of a described chunk don't yield its key")
        listing = self._join(follower, namespace)
        if (entry := listing.entries.get(key) or self._add(listing, chunk)) is not None:
            if not entry.children:
                listing.leaves.move_to_end(key)
            if ids and not entry.ids and (entry.parent is None or entry.parent.ids):
                entry.ids = ids
                for reader in listing.readers:
                    reader.pending[key] = listing, True
                    reader.pending.move_to_end(key)
            if not (entry.ids and follower in listing.readers):
                living = (one for one in entry.describers if one in self._followers)
                entry.describers = tuple({*living, follower.number})
        _queue(follower, listing, key)

    def _add(self, listing: Listing, chunk: Chunk) -> _Entry | None:
        info = chunk.info
        if (parent := listing.entries.get(info.parent)) is not None:
            parent.children += 1
            listing.leaves.pop(info.parent, None)
        elif info.parent != info.namespace:
            return None
        entry = _Entry(chunk, parent, self._place_of(chunk))
        listing.entries[info.key] = listing.leaves[info.key] = entry
        self._charge(listing, entry, 1)
        return entry

    def _charge(self, listing: Listing, entry: _Entry, sign: int) -> None:
        tokens = sign * max(entry.chunk.info.tokens, _MIN_CHARGED_TOKENS)
        listing.tokens += tokens
        self.tokens += tokens

    def trim(self) -> None:
        """Keep the limit, at the cost of the tenant that has listed the most."""
        while self.tokens > self._limit_tokens:
            tenants = Counter[str]()
            for listing in self._listings.values():
                tenants[listing.namespace.tenant] += listing.tokens
            largest = max(
                self._listings.values(), key=lambda it: (tenants[it.namespace.tenant], it.tokens)
            )
            while largest.leaves and self.tokens > self._limit_tokens:
                entry = next(iter(largest.leaves.values()))
                self._remove(largest, entry)
                if entry.parent is not None and not entry.parent.children:
                    largest.leaves.move_to_end(entry.chunk.info.parent, last=False)
        self._forget_laggards()

    def _forget_laggards(self) -> None:
        for follower in [it for it in self._followers.values() if len(it.pending) > _MAX_PENDING]:
            self._forget(follower)

    def _remove(self, listing: Listing, entry: _Entry) -> None:
        info = entry.chunk.info
        del listing.entries[info.key], listing.leaves[info.key]
        self._charge(listing, entry, -1)
        if (parent := entry.parent) is not None:
            parent.children -= 1
            if not parent.children:
                listing.leaves[info.parent] = parent
        self._tell(listing, entry)
        self._close_if_unused(listing)

    def _tell(self, listing: Listing, entry: _Entry) -> None:
        key = entry.chunk.info.key
        describers = filter(None, map(self._followers.get, entry.describers))
        for follower in (*(listing.readers if entry.ids else ()), *describers):
            _queue(follower, listing, key)

    def moved(self, run: Sequence[Chunk]) -> None:
        if (listing := self._listings.get(run[0].info.namespace)) is not None:
            for chunk in run:
                entry = listing.entries.get(chunk.info.key)
                if entry is not None and (place := self._place_of(chunk)) != entry.place:
                    entry.place = place
                    self._tell(listing, entry)

    def pruned(self, chunks: Sequence[Chunk]) -> None:
        if (listing := self._listings.get(chunks[0].info.namespace)) is not None:
            for chunk in chunks:
                if (entry := listing.entries.get(chunk.info.key)) is not None:
                    self._remove(listing, entry)

    def keep_only(self, is_live: Callable[[Namespace], bool]) -> None:
        """The followers of the others start over."""
        for listing in [one for one in self._listings.values() if not is_live(one.namespace)]:
            self.tokens -= listing.tokens
            del self._listings[listing.namespace.key]
            for follower in list(listing.followers):
                self._forget(follower)

    def take_changes(self, follower: Follower) -> list[ListedChunk]:
        """Each is the chunk's present state, however often it has moved."""
        changes, ids_bytes = [], 0
        for _ in range(_CHANGES_PER_RESPONSE):
            if follower.backlog:
                key, needs_ids = follower.backlog.pop(), True
                entry = self._listings[follower.namespace].entries.get(key)
                if entry is None or not entry.ids:
                    continue
            elif follower.pending:
                key, (listing, needs_ids) = follower.pending.popitem(last=False)
                entry = listing.entries.get(key) if listing else None
            else:
                break
            changes.append(_change(key, entry, needs_ids))
            ids_bytes += len(entry.ids) if entry and needs_ids else 0
            if ids_bytes >= _IDS_BYTES_PER_RESPONSE:
                break
        return changes


def _queue(follower: Follower, listing: Listing, key: bytes) -> None:
    _, needs_ids = follower.pending.get(key, (None, False))
    follower.pending[key] = listing, needs_ids


def _change(key: bytes, entry: _Entry | None, needs_ids: bool) -> ListedChunk:
    if entry is None:
        return ListedChunk(key=key)
    if not needs_ids:
        return ListedChunk(key=key, place=entry.place)
    parent = entry.chunk.info.parent if entry.parent else b""
    return ListedChunk(key=key, place=entry.place, ids=entry.ids, parent=parent)
