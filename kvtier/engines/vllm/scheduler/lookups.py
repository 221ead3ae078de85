"""Asks the daemon how much of a prompt every rank can load, on threads of its own."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from kvtier import Cache, RestorePlan
from kvtier.engines.vllm.daemon import DaemonClient
from kvtier.engines.vllm.geometry import KvCacheGeometry, Part
from kvtier.engines.vllm.messages import TokenSequence

_THREADS = 4
# In a larger burst, the other requests are looked up when their turn comes.
_MAX_PENDING = 4096


class Lookups:
    def __init__(self, daemon: DaemonClient, geometry: KvCacheGeometry, parts: list[Part]) -> None:
        """`parts` has the part of each of the daemon's specs."""
        self._daemon = daemon
        self._block_tokens = geometry.block_tokens
        self._dropped_tokens = geometry.dropped_tokens
        self._parts = parts
        self._threads = ThreadPoolExecutor(_THREADS, "kvtier-lookup")
        self._pending: set[Future[int]] = set()

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= _MAX_PENDING

    def start(self, sequence: TokenSequence, timeout_seconds: float) -> Future[int]:
        """The future never raises. It may be cancelled."""
        return self._submit(self._find, sequence, timeout_seconds)

    def prefetch(self, sequence: TokenSequence, timeout_seconds: float) -> None:
        if len(self._pending) < _THREADS:
            self._submit(self._prefetch, sequence, timeout_seconds)

    def _submit(
        self,
        job: Callable[[TokenSequence, float], int],
        sequence: TokenSequence,
        timeout_seconds: float,
    ) -> Future[int]:
        future = self._threads.submit(job, sequence, timeout_seconds)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _find(self, sequence: TokenSequence, timeout_seconds: float) -> int:
        with self._daemon.trying("a lookup"):
            if self._daemon.is_up:
                give_up_at = time.monotonic() + timeout_seconds
                job = functools.partial(self._shortest_hit, sequence, give_up_at)
                return max(self._daemon.run(sequence.weights, job) - self._dropped_tokens, 0)
        return 0

    def _shortest_hit(self, sequence: TokenSequence, give_up_at: float, caches: list[Cache]) -> int:
        session, tokens, media, _ = sequence

        def plan(cache: Cache, start: int) -> RestorePlan:
            left_seconds = max(give_up_at - time.monotonic(), 0.001)
            return cache.plan(session, tokens, start=start, media=media, timeout=left_seconds)

        def aligned(count: int) -> int:
            return count - count % self._block_tokens

        # The last token is left to the engine, which needs its logits.
        hit = aligned(len(tokens) - 1)
        windowed = []
        for part, cache in zip(self._parts, caches, strict=True):
            if part.window.window_tokens:
                windowed.append((part, cache))
            elif not (hit := min(hit, aligned(plan(cache, 0).prefix))):
                return 0

        def has_window(part: Part, cache: Cache) -> bool:
            first = part.window.first_token(max(hit - self._dropped_tokens, 0))
            return plan(cache, first - first % part.block_tokens).stored >= hit

        if all(has_window(*shard) for shard in windowed):
            return hit
        # Any length within an unbroken head has its window.
        return min(hit, *(aligned(plan(cache, 0).stored) for _, cache in windowed))

    def _prefetch(self, sequence: TokenSequence, timeout_seconds: float) -> int:
        session, tokens, media, weights = sequence
        with self._daemon.trying("a prefetch"):
            for part, cache in zip(self._parts, self._daemon.caches(weights), strict=True):
                # It would fetch all that has left a window, too.
                if not part.window.window_tokens and self._daemon.is_up:
                    cache.prefetch(session, tokens, media=media, timeout=timeout_seconds)
        return 0

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
