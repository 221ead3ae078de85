"""Asks the daemon how much of a prompt every rank can load, on threads of its own."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from kvtier import Cache, ModelSpec
from kvtier.client.arguments import check_prompt
from kvtier.client.connectors.outcomes import Contact
from kvtier.client.connectors.ranks import Awaited, Hit, Share, prefetch, shortest_hit
from kvtier.client.connectors.serving import is_sure_miss
from kvtier.engines.vllm.daemon import Caches, DaemonClient
from kvtier.engines.vllm.geometry import KvCacheGeometry, Part
from kvtier.engines.vllm.messages import TokenSequence
from kvtier.engines.vllm.scheduler.requests import Found

_THREADS = 4
# A decoder's lookup holds a thread while it waits, and must not hold up the others.
_WAITING_THREADS = 256
# In a larger burst, the other requests are looked up when their turn comes.
MAX_PENDING = 4096


class Lookups:
    def __init__(
        self, daemon: DaemonClient, geometry: KvCacheGeometry, shares: list[tuple[int, Share]]
    ) -> None:
        """`shares` are those of all workers, each with the number of its part."""
        self._daemon = daemon
        self._block_tokens = geometry.block_tokens
        self._dropped_tokens = geometry.dropped_tokens
        specs: list[ModelSpec] = []
        self._parts: list[tuple[Part, slice]] = []
        """Each with its caches: one, unless some ranks keep their chunks apart."""
        for number, part in enumerate(geometry.parts):
            if own := dict.fromkeys(share.spec for at, share in shares if at == number):
                self._parts.append((part, slice(len(specs), len(specs) + len(own))))
                specs += own
        states = dict.fromkeys(share.spec for at, share in shares if at == len(geometry.parts))
        self._has_state = bool(states)
        specs += states
        windowed = [ranks for part, ranks in self._parts if part.window.window_tokens]
        self._unwindowed = [
            at for at in range(len(specs)) if not any(it.start <= at < it.stop for it in windowed)
        ]
        """The caches to prefetch. That would fetch all that has left a window, too."""
        self._caches = Caches(daemon, specs)
        nodes = {share.spec: share.numa_nodes for _, share in shares}
        self._numa_nodes = [nodes[spec] for spec in specs]
        self._threads = ThreadPoolExecutor(_THREADS, "kvtier-lookup")
        self._waiting_threads = ThreadPoolExecutor(_WAITING_THREADS, "kvtier-handoff")
        self._pending: set[Future[Found]] = set()

    @property
    def is_up(self) -> bool:
        return self._daemon.is_up

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= MAX_PENDING

    def start(
        self, sequence: TokenSequence, limit: int, timeout_seconds: float, wait_seconds: float
    ) -> Future[Found]:
        """The future never raises. It may be cancelled.

        For up to `wait_seconds`, the daemon first waits for all of `limit` to be stored.
        """
        if wait_seconds:
            job = functools.partial(self._find, limit, time.monotonic() + wait_seconds)
            return self._submit(job, sequence, timeout_seconds, self._waiting_threads)
        # Even on a miss, the daemon says where to take snapshots.
        if self._has_state or not self._is_sure_miss(sequence):
            return self._submit(
                functools.partial(self._find, limit, None), sequence, timeout_seconds
            )
        miss: Future[Found] = Future()
        miss.set_result(Found(contact=Contact.NEEDLESS))
        return miss

    def _is_sure_miss(self, sequence: TokenSequence) -> bool:
        """Such a request costs no thread, no call and no step. A hit needs every cache."""
        session, tokens, media, weights, tenant, *_ = sequence
        with self._daemon.trying("a lookup"):
            if caches := self._caches.at_hand(weights, tenant):
                return is_sure_miss(caches[0], session, check_prompt(tokens, media))
        return False

    def prefetch(self, sequence: TokenSequence, timeout_seconds: float) -> None:
        if len(self._pending) < _THREADS:
            self._submit(self._prefetch, sequence, timeout_seconds)

    def _submit(
        self,
        job: Callable[[TokenSequence, float], Found],
        sequence: TokenSequence,
        timeout_seconds: float,
        threads: ThreadPoolExecutor | None = None,
    ) -> Future[Found]:
        future = (threads or self._threads).submit(job, sequence, timeout_seconds)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _find(
        self, limit: int, until: float | None, sequence: TokenSequence, timeout_seconds: float
    ) -> Found:
        with self._daemon.trying("a lookup"):
            if self._daemon.is_up:
                give_up_at = max(time.monotonic(), until or 0) + timeout_seconds
                find = self._latest_snapshot if self._has_state else self._shortest_hit
                job = functools.partial(find, sequence, limit, until, give_up_at)
                tokens, snapshot_at, _ = self._caches.run(sequence.weights, sequence.tenant, job)
                return Found(max(tokens - self._dropped_tokens, 0), snapshot_at, Contact.ANSWERED)
        return Found()

    def _latest_snapshot(
        self,
        sequence: TokenSequence,
        limit: int,
        until: float | None,
        give_up_at: float,
        caches: list[Cache],
    ) -> Found:
        session, tokens, media, *_ = sequence
        prompt = check_prompt(tokens, media)
        whole = [caches[at] for at in self._unwindowed]

        def has_window(part: Part, ranks: slice, position: int) -> bool:
            # The snapshot holds the block of its last token.
            start, end = (
                at - at % part.block_tokens
                for at in (part.window.first_token(position), position - 1)
            )
            plan = functools.partial(
                shortest_hit, caches[ranks], session, prompt, start, give_up_at
            )
            return start >= end or plan(awaited=_awaited(end, until)).stored >= end

        while True:
            hit = shortest_hit(whole, session, prompt, 0, give_up_at, limit, _awaited(limit, until))
            windowed = (one for one in self._parts if one[0].window.window_tokens)
            if not hit.prefix or all(has_window(*one, hit.prefix) for one in windowed):
                return Found(hit.prefix, hit.snapshot_at)
            limit, until = hit.prefix - 1, None

    def _shortest_hit(
        self,
        sequence: TokenSequence,
        limit: int,
        until: float | None,
        give_up_at: float,
        caches: list[Cache],
    ) -> Found:
        session, tokens, media, *_ = sequence
        prompt = check_prompt(tokens, media)

        def plan(ranks: slice, start: int) -> Hit:
            awaited = _awaited(hit, until)
            return shortest_hit(caches[ranks], session, prompt, start, give_up_at, None, awaited)

        def aligned(count: int) -> int:
            return count - count % self._block_tokens

        hit = aligned(limit)
        windowed = []
        for part, ranks in self._parts:
            if part.window.window_tokens:
                windowed.append((part, ranks))
            elif not (hit := min(hit, aligned(plan(ranks, 0).prefix))):
                return Found()

        def has_window(part: Part, ranks: slice) -> bool:
            first = part.window.first_token(max(hit - self._dropped_tokens, 0))
            return plan(ranks, first - first % part.span_tokens).stored >= hit

        if all(has_window(*shard) for shard in windowed):
            return Found(hit)
        # Any length within an unbroken head has its window.
        return Found(min(hit, *(aligned(plan(ranks, 0).stored) for _, ranks in windowed)))

    def _prefetch(self, sequence: TokenSequence, timeout_seconds: float) -> Found:
        session, tokens, media, weights, tenant, *_ = sequence
        with self._daemon.trying("a prefetch"):
            caches, prompt = self._caches.of(weights, tenant), check_prompt(tokens, media)
            for at in self._unwindowed:
                if self._daemon.is_up:
                    prefetch(caches[at], session, prompt, self._numa_nodes[at], timeout_seconds)
        return Found()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._waiting_threads.shutdown(cancel_futures=True)


def _awaited(tokens: int, until: float | None) -> Awaited | None:
    return None if until is None else Awaited(tokens, until)
