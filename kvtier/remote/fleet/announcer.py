"""Tells the directory, in batches, which sessions and prefixes this node holds.

A prefix is announced at a few of its chunks, and looked for at a few: both in the order of the
logarithm of its length, and chosen so that they meet.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice

from kvtier.cache import CacheManager
from kvtier.core.errors import Damaged, Unavailable
from kvtier.core.snapshots import is_bare_snapshot_key, is_snapshot_key, snapshot_key
from kvtier.core.spec import is_state
from kvtier.core.tails import tail_block_tokens
from kvtier.eventloop.slices import in_slices
from kvtier.history import Namespaces, Sessions, records
from kvtier.policy.index import Chunk, ancestry
from kvtier.remote.fleet.directory import PREFIX_SECONDS, SESSION_SECONDS, Directory
from kvtier.transfer import Target
from kvtier.transfer.keys import common_tokens, prompt_keys
from kvtier.transfer.reach import position
from kvtier.wire.deadline import Deadline

# The loop packs and parses a batch, and restores wait meanwhile.
_BATCH = 64
_PAUSE_SECONDS = 0.01
_RETRY_SECONDS = 0.1
_REPEAT_SECONDS = 60.0
_MAX_REMEMBERED = 2**16
_MAX_QUEUED = 2**16
# After a loss all nodes announce all at once, so each keeps the directory busy only this much.
_REBUILD_SHARE = 0.2


def announced_at(chunks: int, is_bare: bool) -> set[int]:
    """The lengths, in chunks, at which a prefix is announced.

    Powers of two find a shared head. A prefix without a session has no other hint, so it also
    names its own length, rounded down in every binary place.
    """
    places = [1 << bit for bit in range(chunks.bit_length())]
    return {*places, *(chunks - chunks % place for place in places if is_bare)}


def sought_at(held: int, chunks: int) -> set[int]:
    """Where to look for more than `held` chunks: the next length, rounded up in every place."""
    places = (1 << bit for bit in range(chunks.bit_length()))
    return {length for place in places if (length := held + place - held % place) <= chunks}


def _snapshot_keys(whole_keys: Sequence[bytes], is_bare: bool) -> list[bytes]:
    """Under which a snapshot after these chunks is announced: those of snapshots on its way."""
    return [snapshot_key(whole_keys[at - 1]) for at in announced_at(len(whole_keys), is_bare)]


def _chain_keys(
    chain: Sequence[Chunk], chunk_tokens: int, *, is_bare: bool, with_tail: bool
) -> list[bytes]:
    """A tail goes by its first block and its last."""
    whole = len(chain)
    while whole and chain[whole - 1].info.tokens < chunk_tokens:
        whole -= 1
    tail = chain[whole:] if is_bare and with_tail else ()
    announced = [chain[at - 1] for at in announced_at(whole, is_bare)]
    return [chunk.info.key for chunk in (*announced, *tail[:1], *tail[-1:])]


class Announcer:
    def __init__(
        self, sessions: Sessions, namespaces: Namespaces, cache: CacheManager, directory: Directory
    ) -> None:
        self._stored = sessions
        self._namespaces = namespaces
        self._cache = cache
        self._directory = directory
        self._sessions: dict[bytes, float] = {}
        self._chunks: set[bytes] = set()
        self._announced: OrderedDict[bytes, tuple[Hashable, float]] = OrderedDict()
        self._is_queued = asyncio.Event()
        self._sending: dict[bytes, float] = {}
        self._round_ended = asyncio.Event()
        self._is_lost = asyncio.Event()

    def used(self, target: Target, chain: Sequence[Chunk], *, is_save: bool = False) -> None:
        if not chain:
            return
        session, now = target.session, time.time()
        if session and self._has_changed(
            session.key, (session.lineage, session.history.version), now
        ):
            self._sessions[session.key] = now
        size = target.namespace.spec.chunk_tokens
        if is_snapshot_key(chain[-1].info.key):
            # After a restart, the index lacks the chunks above a snapshot.
            keys = prompt_keys(target, common_tokens(target), position(chain[-1]))
            announced = _snapshot_keys(keys, is_bare=chain[-1].info.tokens == size)
            announced += [chain[-1].info.key] * is_bare_snapshot_key(chain[-1].info.key)
        else:
            # A node that only loads a tail is about to outgrow it.
            announced = _chain_keys(chain, size, is_bare=session is None, with_tail=is_save)
        for key in announced:
            chunk = self._cache.index.get(key) if is_save else None
            if chunk is not None and not chunk.tiers & self._cache.local_tiers:
                # It is stored anew, and its hint may name a node that has erased it too.
                self._announced.pop(key, None)
            if self._has_changed(key, None, now):
                self._chunks.add(key)
        if self._sessions or self._chunks:
            self._is_queued.set()

    def add(self, key: bytes) -> None:
        """A key that stands for a prefix in another way than as a chunk's."""
        if len(self._chunks) < _MAX_QUEUED:
            self._chunks.add(key)
            self._is_queued.set()

    def _has_changed(self, key: bytes, state: Hashable, now: float) -> bool:
        before, at = self._announced.get(key, (None, 0.0))
        if before == state and 0 <= now - at < _REPEAT_SECONDS:
            return False
        if len(self._sessions) + len(self._chunks) >= _MAX_QUEUED:
            self.rebuild()
            return False
        self._announced.pop(key, None)
        self._announced[key] = state, now
        if len(self._announced) > _MAX_REMEMBERED:
            self._announced.popitem(last=False)
        return True

    async def wait(self, session: bytes, deadline: Deadline) -> None:
        """Until the directory has the session's hint, or has failed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline.at):
                while session in self._sessions or session in self._sending:
                    if self._directory.note:
                        return
                    await self._round_ended.wait()

    async def run(self) -> None:
        while True:
            await self._is_queued.wait()
            self._is_queued.clear()
            sessions = self._sending = self._sessions
            chunks, self._sessions, self._chunks = self._chunks, {}, set()
            try:
                for batch in _batches(sessions.items(), chunks):
                    await self._directory.announce(self._directory.node, *batch)
            except Unavailable:
                self._sessions, self._chunks = sessions | self._sessions, chunks | self._chunks
                self._is_queued.set()
            self._sending = {}
            self._round_ended.set()
            self._round_ended.clear()
            await asyncio.sleep(_RETRY_SECONDS if self._directory.note else _PAUSE_SECONDS)

    def rebuild(self) -> None:
        self._announced.clear()
        self._is_lost.set()

    async def run_rebuilds(self) -> None:
        while True:
            await self._is_lost.wait()
            self._is_lost.clear()
            with contextlib.suppress(Unavailable, Damaged):
                await self._stored.write_hints()
                sessions = await asyncio.to_thread(self._held_sessions)
                for batch in _batches(sessions, await self._held_prefixes()):
                    while not await self._announce_slowly(*batch):
                        await asyncio.sleep(_RETRY_SECONDS)

    async def _announce_slowly(self, sessions: dict[bytes, float], chunks: list[bytes]) -> bool:
        began_at = time.monotonic()
        try:
            await self._directory.announce(self._directory.node, sessions, chunks)
        except Unavailable:
            return False
        await asyncio.sleep((time.monotonic() - began_at) * (1 / _REBUILD_SHARE - 1))
        return True

    def _held_sessions(self) -> list[tuple[bytes, float]]:
        """Those that may have KV here, the latest first."""
        ahead_seconds = self._stored.ahead_seconds()
        oldest = self._stored.now() - SESSION_SECONDS
        found = [
            (key, record.used_at - ahead_seconds)
            for key, record in records.scan_records(self._stored.database)
            if record.used_at > oldest and any(chain.tokens for chain in record.chains)
        ]
        return sorted(found, key=lambda pair: -pair[1])

    async def _held_prefixes(self) -> set[bytes]:
        cache, oldest = self._cache, time.time() - PREFIX_SECONDS
        keys: set[bytes] = set()
        async for chunk in in_slices(cache.index):
            info, spec = chunk.info, self._namespaces.spec(chunk.info.namespace)
            is_held = chunk.tiers & cache.local_tiers and chunk.used_at > oldest
            if not is_held or spec is None:
                continue
            if info.tokens < spec.chunk_tokens:
                if info.tokens <= tail_block_tokens(spec) and not (
                    chunk.children or is_state(spec)
                ):
                    size = spec.chunk_tokens
                    keys.update(_chain_keys(ancestry(chunk), size, is_bare=True, with_tail=True))
                continue
            length = info.start // info.tokens + 1
            chain = [] if chunk.children else [one.info.key for one in ancestry(chunk)]
            if is_state(spec):
                is_whole = len(chain) == length and is_snapshot_key(info.key)
                keys.update(_snapshot_keys(chain, is_bare=True) if is_whole else [info.key])
            elif len(chain) == length:
                keys.update(chain[at - 1] for at in announced_at(length, is_bare=True))
            elif length.bit_count() == 1:
                keys.add(info.key)
        return keys


def _batches(
    sessions: Iterable[tuple[bytes, float]], chunks: Iterable[bytes]
) -> Iterator[tuple[dict[bytes, float], list[bytes]]]:
    sessions, chunks = iter(sessions), iter(chunks)
    while any(batch := (dict(islice(sessions, _BATCH)), list(islice(chunks, _BATCH)))):
        yield batch
