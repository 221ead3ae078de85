"""Follows the snapshots of a trace's conversations, as a daemon takes and thins them.

A trace has hashes of whole blocks, and none of a reply. So a turn's two snapshots both stand at its
prompt's last whole block: one at that block's end, and one a token before.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kvtier.core.chunks import ChunkInfo
from kvtier.core.snapshots import snapshot_key
from kvtier.planning.inputs.trace import TraceRequest
from kvtier.planning.simulator.replay import Replay
from kvtier.policy.costs.model import Costs
from kvtier.policy.index import Chunk
from kvtier.policy.snapshots import payback_tokens, thin, wanted_positions

STATE_NAMESPACE = b"state"


class Turn(NamedTuple):
    """What is known of a request's snapshots when it arrives."""

    found: Chunk | None
    wanted: list[int]


class SnapshotReplay:
    def __init__(self, attention: Replay, costs: Costs, size_bytes: int) -> None:
        self._size = attention.block_tokens
        self._size_bytes = size_bytes
        self._placement = attention.placement
        self._replay = Replay(self._placement, self._size, size_bytes, STATE_NAMESPACE)
        self._payback = payback_tokens(costs, STATE_NAMESPACE, size_bytes)
        self._conversations: dict[int | None, list[int]] = {}
        """The positions that each keeps, by the block at which its last turn ended."""
        self._shared: set[bytes] = set()

    def restore(self, request: TraceRequest, reach: int, session: bytes) -> Turn:
        """Finds the latest snapshot that is within `reach` tokens."""
        size, known = self._size, self._replay.known(request)
        end = min(request.input_tokens // size, len(request.blocks)) * size
        edges = range(min(reach, end) // size * size, 0, -size)
        positions = (edge - back for edge in edges for back in range(min(size, 2)))
        stored = self._placement.index.stored
        found = next(filter(None, (stored(self._key(request, at)) for at in positions)), None)
        chain = [*known[: found.info.start // size], found] if found else known
        self._replay.restore(request, chain, session)
        hit = position_of(found)
        if found and hit not in self._conversations.get(self._last_turn(request), ()):
            self._shared.add(found.info.key)
        branch = max(len(known) * size, reach if reach < request.input_tokens else 0)
        if end - hit < max(self._payback, 2):
            return Turn(found, [end] * (end > hit))
        wanted = wanted_positions(hit, min(branch, end), end, self._payback, size)
        return Turn(found, sorted({*wanted, end - 1}))

    def save(
        self, request: TraceRequest, wanted: list[int], session: bytes, now: float
    ) -> Iterator[Chunk]:
        """Gives each new snapshot, for the caller to place. Then erases those that are thinned."""
        if not wanted:
            return
        for position in wanted:
            yield self._insert(request, position, session, now)
        positions = sorted({*self._conversations.pop(self._last_turn(request), ()), *wanted})
        shared = {at for at in positions if self._key(request, at) in self._shared}
        kept = thin(positions, self._payback, shared)
        self._conversations[request.blocks[wanted[-1] // self._size - 1]] = kept
        for position in set(positions) - set(kept):
            if snapshot := self._placement.index.stored(self._key(request, position)):
                for tier in self._placement.tiers:
                    if snapshot.tiers & tier.bit:
                        self._placement.remove(snapshot, tier, self._size_bytes)

    def _insert(self, request: TraceRequest, position: int, session: bytes, now: float) -> Chunk:
        before = (position - 1) // self._size
        start, index = before * self._size, self._placement.index
        head = request._replace(input_tokens=position, blocks=request.blocks[:before])
        chain = self._replay.extend(head, self._replay.known(head), now)
        key, parent = self._key(request, position), chain[-1].info.key if chain else STATE_NAMESPACE
        info = ChunkInfo(key, parent, STATE_NAMESPACE, start, position - start, self._size_bytes)
        snapshot = index.get(key) or index.insert(info, now)
        self._replay.note_save(head, [*chain, snapshot], session, now)
        return snapshot

    def _last_turn(self, request: TraceRequest) -> int | None:
        """The block at which the conversation's last turn ended."""
        return next(filter(self._conversations.__contains__, reversed(request.blocks)), None)

    def _key(self, request: TraceRequest, position: int) -> bytes:
        block = request.blocks[(position - 1) // self._size]
        return snapshot_key(f"{block} {position % self._size}".encode().ljust(32))


def position_of(snapshot: Chunk | None) -> int:
    return snapshot.info.start + snapshot.info.tokens if snapshot else 0
