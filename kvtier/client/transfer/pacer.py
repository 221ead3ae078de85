"""How far a worker should compute in its next step, judged by the live speeds. No I/O."""

from bisect import bisect_right
from dataclasses import dataclass

from kvtier.core.spec import ModelSpec
from kvtier.wire.v1 import cache_pb2 as pb

_TRIAL_TOKENS = 64
# A step must not overshoot even if the speeds are off by this factor: as predicted, and as seen.
_UNMEASURED_MARGIN, _MARGIN = 4.0, 2.0
# A shorter call of a model is mostly overhead.
_SHORT_SECONDS = 0.02
_BURST_CHUNKS = 4


@dataclass
class _PendingSpan:
    """What has yet to come of a span. It loads backward, so `end` falls."""

    first: int
    end: int
    is_slow: bool
    token_seconds: float


class SplitPacer:
    """Work on either side is counted in predicted seconds, and scaled by how long it has taken."""

    def __init__(self, split: pb.Split, spec: ModelSpec, now: float) -> None:
        self.patience_seconds = split.patience_seconds
        self._spans = [
            _PendingSpan(span.first, span.end, span.is_slow, span.seconds / (span.end - span.first))
            for span in split.spans
        ]
        self._firsts = [span.first for span in self._spans]
        self._chunk_tokens = spec.chunk_tokens
        self._trial_tokens = _TRIAL_TOKENS + -_TRIAL_TOKENS % spec.block_tokens
        self._is_measured = bool(split.a or split.b)
        self._a, self._b = (split.a, split.b) if self._is_measured else (1.0, 0.0)
        self._began_at = self._window_at = now
        self._load_work = self._compute_work = self._compute_seconds = 0.0
        self._chunks = 0

    def loaded(self, first: int, end: int, now: float) -> None:
        span = self._spans[bisect_right(self._firsts, first) - 1]
        span.end = min(span.end, first)
        self._load_work += (end - first) * span.token_seconds
        self._chunks += 1
        self._window_at = now

    def computed(self, start: int, end: int, seconds: float) -> None:
        self._is_measured = True
        self._compute_work += self._work(start, end)
        self._compute_seconds += seconds

    def step(self, start: int, limit: int, now: float) -> int:
        """Where to compute to from `start`, up to `limit`. `start` itself means: wait."""
        spans = [span for span in self._spans if span.end > max(start, span.first)]
        if not spans or spans[0].first > start:
            return min(limit, spans[0].first) if spans else limit
        span = spans[0]
        if not span.is_slow and now - self._began_at < self.patience_seconds:
            return start
        limit = min(limit, span.end)
        if not self._is_measured:
            return min(limit, start + self._trial_tokens)

        silent_seconds = now - self._window_at
        is_stalled = silent_seconds >= self.patience_seconds
        scale = self._load_scale(spans[-1], now)
        later_work = sum((other.end - other.first) * other.token_seconds for other in spans[1:])

        def load_seconds(after: int) -> float:
            work = later_work + (span.end - after) * span.token_seconds
            return work * scale + (silent_seconds if is_stalled else 0.0)

        # A chunk is read whole, so computing a part of one spares the loader nothing.
        size = self._chunk_tokens
        ends = [*range(start - start % size + size, limit, size), limit]

        def reach(margin: float) -> int:
            count = bisect_right(
                ends, 0.0, key=lambda end: margin * self._seconds(start, end) - load_seconds(end)
            )
            return ends[max(count - 1, 0)]

        if not is_stalled and self._seconds(start, ends[0]) >= load_seconds(start):
            return start
        if self._seconds(start, meeting := reach(1.0)) <= _SHORT_SECONDS:
            return meeting
        return reach(_MARGIN if self._load_work and self._compute_work else _UNMEASURED_MARGIN)

    def _load_scale(self, loading: _PendingSpan, now: float) -> float:
        """Seconds for each predicted second. A chunk that is overdue counts as if it came now."""
        # Parallel reads come late and then all at once, so a slow start is no proof of a slow tier.
        grace_seconds = self.patience_seconds / 4
        with_next = self._load_work + self._chunk_tokens * loading.token_seconds
        overdue = (now - self._began_at - grace_seconds) / with_next
        if not self._load_work:
            return max(1.0, overdue)
        seconds = self._window_at - self._began_at
        grace_seconds = min(grace_seconds, seconds * _BURST_CHUNKS / (_BURST_CHUNKS + self._chunks))
        seen = max(min(seconds, self._load_work), seconds - grace_seconds) / self._load_work
        return max(seen, overdue)

    def _work(self, start: int, end: int) -> float:
        return (end - start) * (self._a + self._b * (end + start))

    def _seconds(self, start: int, end: int) -> float:
        scale = self._compute_seconds / self._compute_work if self._compute_work else 1.0
        return self._work(start, end) * scale
