"""Finds chunks in the bucket, and keeps the bucket's KV within its lifetime and quota."""

import asyncio
import contextlib
import math
import random
import time
from dataclasses import dataclass, field

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Error, Unavailable
from kvtier.core.limits import MAX_CHUNKS
from kvtier.core.page_keys import is_page_key
from kvtier.core.tails import Tail
from kvtier.eventloop.slices import in_slices
from kvtier.history import Namespaces
from kvtier.remote.s3.backend import MAX_PROBES, S3Backend
from kvtier.remote.s3.calls import BucketCalls
from kvtier.remote.s3.epochs import EpochSync
from kvtier.remote.s3.state import BucketState
from kvtier.remote.snapshots import sought_snapshots
from kvtier.remote.tails import SoughtTail, sought_tail
from kvtier.tiers.base import TierError
from kvtier.transfer import ChunkLocator, Target
from kvtier.transfer.keys import common_tokens, own_chunks, prompt_keys, whole_chunks
from kvtier.transfer.matching import enter
from kvtier.transfer.snapshots import candidates
from kvtier.transfer.tails import block_infos, has_tails, stub_info, tail_at
from kvtier.wire.deadline import Deadline

_LISTING_SECONDS = 900.0
_LEDGER_SECONDS = 60.0
# As many as the tier asks for at once.
_GUESSES = 16


def listing_seconds(kv_ttl_seconds: float | None) -> float:
    """How often some daemon lists each range of the bucket's KV."""
    return min(_LISTING_SECONDS, (kv_ttl_seconds or math.inf) / 4)


@dataclass
class BucketLocator(ChunkLocator):
    is_shared = True

    calls: BucketCalls
    state: BucketState
    epochs: EpochSync
    backend: S3Backend
    namespaces: Namespaces
    cache: CacheManager
    kv_ttl_seconds: float | None
    _collect_at: float = 0.0
    _retired: set[bytes] = field(default_factory=set)

    @property
    def may_serve_kv(self) -> bool:
        return self.state.may_serve_kv

    def may_search(self, target: Target) -> bool:
        return self.epochs.is_current and self.namespaces.is_live(target.namespace)

    async def discover(self, target: Target, start: int, end: int, deadline: Deadline) -> None:
        if not self.may_search(target) or self.calls.problem:
            return
        if target.namespace.is_state:
            await self._discover_snapshot(target, start, end, deadline)
            return
        # Most searches end at their first chunk, and then wait for only one round trip.
        tail = sought_tail(self.cache, target, start, end)
        await asyncio.gather(
            self._discover_chunks(target, start, end, deadline),
            self._discover_tail(target, start, end, tail, deadline),
        )
        later = sought_tail(self.cache, target, start, end)
        if later and not (tail and tail.first_key == later.first_key):
            await self._discover_tail(target, start, end, later, deadline)

    async def _discover_tail(
        self, target: Target, start: int, end: int, tail: SoughtTail | None, deadline: Deadline
    ) -> None:
        """Each request costs more time than a few tokens do, so only likely ones are made."""
        if tail is None or tail.is_served_here or not tail.blocks:
            return
        if await self._probe(target, tail.blocks[:1], deadline):
            await self._probe(target, tail.blocks[1:], deadline)
            if rest := sought_tail(self.cache, target, start, end):
                await self._probe(target, rest.stubs, deadline)

    async def _discover_chunks(
        self, target: Target, start: int, end: int, deadline: Deadline
    ) -> None:
        # Past what a session is known to have, a hit is unlikely and not worth a wait.
        own, stored = own_chunks(target), self.cache.index.stored
        wanted = [
            info
            for info in own or whole_chunks(target, end)
            if start < info.start + info.tokens and info.start < end and not stored(info.key)
        ]
        count = MAX_PROBES if own else 1
        while wanted:
            found = await self._probe(target, wanted[:count], deadline)
            wanted = wanted[count:] if wanted[:count][-1] in found else []
            count = min(MAX_PROBES, 8 * count)

    async def _discover_snapshot(
        self, target: Target, start: int, end: int, deadline: Deadline
    ) -> None:
        """A miss at one position says nothing of the others, so only the likeliest are asked for.

        Those are near the end, where an earlier turn ended or the attention KV does, and near the
        start, after a system prompt.
        """
        own, guessed, _, is_own_held = sought_snapshots(target, start, end, self.cache.index.stored)
        rounds = [own[:1], own[1:]]
        if guessed and is_page_key(guessed[0].key):
            # SGLang keeps a state only where a prefill or a reply ends, which may be far back.
            later = range(_GUESSES, len(guessed), MAX_PROBES)
            rounds = [guessed[:_GUESSES], *(guessed[at : at + MAX_PROBES] for at in later)]
        elif not own and not is_own_held:
            rounds = [guessed[:_GUESSES], guessed[_GUESSES:][-_GUESSES:]]
        for infos in filter(None, rounds):
            if await self._probe(target, infos, deadline):
                return

    async def survey(self, target: Target, deadline: Deadline) -> None:
        end = len(target.prompt)
        if target.namespace.is_state:
            infos = list(candidates(target, 0, end))
        else:
            infos = list(dict.fromkeys(whole_chunks(target, end) + own_chunks(target)))
        await self._probe_all(target, infos, deadline)

    async def survey_tails(self, target: Target, deadline: Deadline) -> None:
        """One probe for each chunk. It misses a tail that is only a stub, which would take 15."""
        namespace, size = target.namespace, target.namespace.spec.chunk_tokens
        end = min(len(target.prompt), MAX_CHUNKS * size) if has_tails(namespace) else 0
        keys, tails = prompt_keys(target, common_tokens(target), end), dict[ChunkInfo, Tail]()
        async for start in in_slices(range(0, end, size)):
            tail = tail_at(target, keys, start)
            tails |= dict.fromkeys(block_infos(namespace, tail, 1), tail)
        for first in await self._probe_all(target, [*tails], deadline):
            tail = tails[first]
            blocks = await self._probe(target, block_infos(namespace, tail, size)[1:], deadline)
            stubs = [stub_info(namespace, tail, at) for at, _ in tail.stubs(1 + len(blocks))]
            await self._probe_all(target, stubs, deadline)

    async def _probe_all(
        self, target: Target, infos: list[ChunkInfo], deadline: Deadline
    ) -> set[ChunkInfo]:
        found: set[ChunkInfo] = set()
        for at in range(0, len(infos) if self.epochs.is_current else 0, MAX_PROBES):
            found |= await self._probe(target, infos[at : at + MAX_PROBES], deadline)
        return found

    async def _probe(
        self, target: Target, infos: list[ChunkInfo], deadline: Deadline
    ) -> set[ChunkInfo]:
        """Bring the index in line with the bucket. Gives those that the bucket has."""
        if not infos:
            return set()
        found, index = await self.backend.probe(infos, deadline), self.cache.index
        if not self.namespaces.is_live(target.namespace):
            return set()
        for info, is_there in found.items():
            if is_there:
                self.backend.assume_present(enter(index, target, info))
            elif (chunk := index.stored(info.key)) is not None:
                self.backend.drop(chunk)
        if any(found.values()):
            with contextlib.suppress(Unavailable):
                await self.namespaces.register(target.namespace)
        return set(filter(found.get, found))

    async def sync_epochs(self, deadline: Deadline) -> bool:
        async def sync() -> bool:
            await self.epochs.sync()
            return True

        with contextlib.suppress(Error):
            return bool(await self.calls.try_for(sync(), deadline))
        return False

    async def collect(self) -> None:
        try:
            await self.backend.purge(self.namespaces.retired())
            await self.backend.collect()
        except TierError as error:
            raise Unavailable(f"KV could not be removed from S3: {error}") from None

    async def collect_if_due(self) -> None:
        began_at = time.monotonic()
        await self.backend.expire_assumed()
        retired, is_full = self.namespaces.retired(), self.backend.s3.wants_collection
        is_due = began_at >= self._collect_at or is_full or retired != self._retired
        if not is_due or self.calls.problem:
            return
        await self.cache.uses.write()
        has_collected = await self.backend.collect()
        self._retired = retired
        # At random, so that daemons which started together share the ranges that fall due.
        seconds = min(_LEDGER_SECONDS, listing_seconds(self.kv_ttl_seconds)) * random.uniform(
            0.5, 1
        )
        self._collect_at = began_at + (0.0 if has_collected else seconds)
        # A listing is dear, so however full the bucket is, most of the time goes without one.
        await asyncio.sleep(4 * (time.monotonic() - began_at))
