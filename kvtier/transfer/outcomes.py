"""What came of each restore and lookup: hits, misses with their reasons, and times."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvtier.cache import CacheManager
from kvtier.history.session import Chain
from kvtier.transfer.base import Piece, Target
from kvtier.transfer.grants import Grant

MATCH_REASONS = ("new", "no_history", "evicted", "unsaved", "diverged", "invalidated")
"""Why a call's tokens are not stored. Requests have reasons of their own, in server/requests."""
MISS_REASONS = (*MATCH_REASONS, "recomputed", "unread")


class RestoreOutcome(NamedTuple):
    target: Target
    requested_tokens: int
    loaded: Counter[str]
    """Tokens by tier."""
    seconds: float


class RestoreObserver(Protocol):
    def restored(self, outcome: RestoreOutcome) -> None:
        """Hears of what counters can't hold. It is called on the hot path."""


def misses(
    target: Target, pieces: list[Piece], start: int, end: int, is_live: bool
) -> Counter[str]:
    """The tokens of `start..end` that the pieces, which are in order, leave out, by reason."""
    found: Counter[str] = Counter()
    edges = [start, *(edge for piece in pieces for edge in (piece.first, piece.end)), end]
    gaps = [gap for gap in zip(edges[::2], edges[1::2], strict=True) if gap[0] < gap[1]]
    if not gaps:
        return found
    namespace, prompt, session = target
    if not is_live or session is None:
        stretches = [("no_history" if is_live else "invalidated", end)]
    else:
        history = session.history.prompt
        common = prompt.common(history)
        chain = session.chains.get(namespace.key, Chain())
        saved = min(common, chain.tokens)
        if namespace.is_state:
            saved = max((at for at, _ in chain.snapshots if at <= min(common, end)), default=0)
        stretches = [
            ("evicted", saved - saved % namespace.spec.block_tokens),
            ("unsaved", common),
            ("diverged", len(history)),
            ("new", end),
        ]
    for first, last in gaps:
        for reason, until in stretches:
            if (upto := min(last, until)) > first:
                found[reason] += upto - first
                first = upto
    return found


@dataclass(eq=False)
class RestoreStats:
    """One restore's account. Once it is closed, each token is a hit or has one reason."""

    counters: Counter[str]
    observer: RestoreObserver
    target: Target
    requested_tokens: int
    missed: Counter[str]
    began_at: float

    def __post_init__(self) -> None:
        self._ended_at = self.began_at
        self._loaded: Counter[str] = Counter()
        self._is_closed = False

    def loaded(self, piece: Piece, tier: str) -> None:
        self._loaded[tier] += piece.end - piece.first
        self.counters[f"hit_tokens.{tier}"] += piece.end - piece.first

    def unread(self, piece: Piece) -> None:
        self.missed["unread"] += piece.end - piece.first

    def progressed(self) -> None:
        self._ended_at = time.monotonic()

    def close(self, reason: str) -> None:
        """`reason` is for what was stored, and is not yet accounted for. Harmless if repeated."""
        if self._is_closed:
            return
        self._is_closed = True
        missed, loaded = self.missed, self._loaded
        missed[reason] += self.requested_tokens - loaded.total() - missed.total()
        for name, tokens in missed.items():
            if tokens > 0:
                self.counters[f"miss_tokens.{name}"] += tokens
        seconds = self._ended_at - self.began_at
        self.observer.restored(RestoreOutcome(self.target, self.requested_tokens, loaded, seconds))


class ReadMeter:
    """Times a restore as its worker feels it, copies included, for the cost model."""

    def __init__(self, cache: CacheManager) -> None:
        cache.note_queues()
        self._costs = cache.costs
        self._tiers = [state.name for state in cache.placement.tiers]
        self._queued_seconds = {tier: cache.costs.queue_seconds(tier) for tier in self._tiers}
        self._began_at = self._last_at = time.monotonic()
        self._bytes: defaultdict[str, int] = defaultdict(int)

    def copied(self, window: Sequence[Grant]) -> None:
        for grant in window:
            self._bytes[grant.tier] += grant.piece.size_bytes
        if window:
            self._last_at = time.monotonic()

    def finish(self) -> None:
        """The slowest tier gets the time that the others do not explain, if that is most of it."""
        if not self._bytes:
            return
        *faster, slowest = sorted(self._bytes, key=self._tiers.index)
        seconds = self._last_at - self._began_at
        others = sum(self._bytes[tier] / self._costs.link(tier).bytes_per_second for tier in faster)
        if (explained := others + self._queued_seconds[slowest]) < seconds / 2:
            self._costs.observe_read(slowest, self._bytes[slowest], seconds - explained)
        self._bytes.clear()
