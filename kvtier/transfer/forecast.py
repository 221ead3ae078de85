"""What a restore should cost, and how a worker that can compute should share it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.cache.base import MIN_READ_AHEAD_CHUNKS
from kvtier.core.chunks import ChunkInfo
from kvtier.core.namespace import Namespace
from kvtier.policy.costs.restore import RestoreEstimate, plan_restore
from kvtier.transfer.base import Piece

_MEMORY_TIERS = ("gpu", "host")
_PATIENCE_SECONDS = (0.5, 5.0)
# A plan can divide a run at so many places.
_PARTS = 32


class Span(NamedTuple):
    first: int
    end: int
    tier: str
    is_slow: bool
    seconds: float


class Split(NamedTuple):
    spans: list[Span]
    patience_seconds: float
    a: float
    b: float


def _tier(cache: CacheManager, piece: Piece) -> str:
    state = cache.placement.fastest(piece.chunks[0])
    return state.name if state else ""


def forecast(
    cache: CacheManager, namespace: Namespace, pieces: Sequence[Piece], start: int, end: int
) -> RestoreEstimate:
    """The policy's plan for these pieces of the tokens `start..end`."""
    infos: list[ChunkInfo] = []
    tiers: list[str | None] = []
    at = start
    for piece in pieces:
        tier, info = _tier(cache, piece), piece.chunks[0].info
        if piece.first > at:
            infos.append(info._replace(start=at, tokens=piece.first - at))
            tiers.append(None)
        # What is in memory is loaded whole or not at all.
        parts = 1 if tier in _MEMORY_TIERS else _PARTS
        for part in piece.parts(-(-len(piece.chunks) // parts)):
            infos.append(ChunkInfo(*info[:3], part.first, part.end - part.first, part.size_bytes))
            tiers.append(tier)
        at = piece.end
    cache.note_queues()
    return plan_restore(cache.costs, namespace.key, infos, tiers, time.time(), start=start, end=end)


def split(
    cache: CacheManager, namespace: Namespace, pieces: Sequence[Piece], start: int, end: int
) -> tuple[Split, list[Piece]]:
    """Also gives the pieces in the order in which to load them."""
    costs = cache.costs
    is_measured = costs.is_measured(namespace.key)
    slower = {_tier(cache, piece) for piece in pieces}.difference(_MEMORY_TIERS)
    # A prior can be wrong many times over, so only a measured prefill takes work from a tier.
    slow: set[str] = set()
    if slower and is_measured:
        slow = slower - forecast(cache, namespace, pieces, start, end).fast_tiers

    if slower:
        # The worker computes toward the loads, which come backward a chunk at a time.
        pieces = [part for run in pieces for part in run.parts(1)]
    tiers = [_tier(cache, piece) for piece in pieces]
    spans: list[Span] = []
    gaps_before: list[int] = []
    gaps = 0
    for piece, tier in zip(pieces, tiers, strict=True):
        gaps += bool(spans) and spans[-1].end < piece.first
        gaps_before.append(gaps)
        first, seconds = piece.first, piece.size_bytes / costs.link(tier).bytes_per_second
        if spans and (spans[-1].end, spans[-1].tier) == (first, tier):
            first, seconds = spans[-1].first, seconds + spans.pop().seconds
        spans.append(Span(first, piece.end, tier, tier in slow, seconds))
    # A tier starts with its last span, which so bears the queue and the latency.
    for tier, at in {span.tier: at for at, span in enumerate(spans)}.items():
        spans[at] = spans[at]._replace(seconds=spans[at].seconds + costs.load_seconds(tier, 0))

    rank = {state.name: at for at, state in enumerate(cache.placement.tiers)}

    def turn(at: int) -> tuple[int, ...]:
        """What lies before a gap comes first, so that the gap is computed while the rest loads."""
        if tiers[at] in slow:
            return 1, -at
        return 0, 0 if tiers[at] in _MEMORY_TIERS else gaps_before[at], rank[tiers[at]], -at

    order = [pieces[at] for at in sorted(range(len(pieces)), key=turn)]
    first_bytes = MIN_READ_AHEAD_CHUNKS * namespace.size_bytes(namespace.spec.chunk_tokens)
    first_seconds = max((costs.load_seconds(tier, first_bytes) for tier in slower), default=0.0)
    least, most = _PATIENCE_SECONDS
    a, b = costs.prefill(namespace.key)[:2] if is_measured else (0.0, 0.0)
    return Split(spans, min(max(4 * first_seconds, least), most), a, b), order
