"""The chunks that wait to be written to one tier, and those that it has turned down. No I/O."""

import math
import time
from collections import OrderedDict

from kvtier.policy.index import Chunk, TierState

_AT_ONCE = 0.0
# How long a write gives way to reads, so that endless restores can't starve it.
_COURTESY_SECONDS = 5.0


class Backlog:
    def __init__(self, tier: TierState, batch_bytes: int) -> None:
        self.queue: OrderedDict[Chunk, float] = OrderedDict()
        """Chunks to write, each with the time at which it is due."""
        self.writing: set[Chunk] = set()
        self.ordered: set[Chunk] = set()
        """Queued by an operator, so the policy is not asked."""
        self.refused: dict[Chunk, tuple[float, bool]] = {}
        """Turned down or evicted, each with its `_prospects` then."""
        self._state = tier
        self._batch_bytes = batch_bytes

    def __len__(self) -> int:
        return len(self.queue) + len(self.writing)

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self.queue or chunk in self.writing

    @property
    def overdue_bytes(self) -> int:
        """An estimate, from the head of the queue."""
        head = next(iter(self.queue), None)
        if head is None or not _AT_ONCE < self.queue[head] < time.monotonic():
            return 0
        return len(self.queue) * head.info.size_bytes

    def offer(self, chunk: Chunk, delay_seconds: float) -> None:
        # Ancestors that were turned down get another try first: it is of no use without them.
        run = [chunk]
        while parent := self.refused_parent(run[-1]):
            run.append(parent)
        for node in reversed(run):
            self.refused.pop(node, None)
            if not self._state.holds(node) and node not in self:
                self.queue[node] = time.monotonic() + delay_seconds

    def put_first(self, chunk: Chunk) -> None:
        self.queue[chunk] = _AT_ONCE
        self.queue.move_to_end(chunk, last=False)

    def put_last(self, chunk: Chunk) -> None:
        """For a chunk that has waited since before this run."""
        self.queue[chunk] = _AT_ONCE

    def waited_seconds(self, delay_seconds: float) -> float:
        """How long ago the oldest in the queue was offered, or infinity if that is not known."""
        due_at = next(iter(self.queue.values()), None)
        if due_at is None:
            return 0.0
        return math.inf if due_at == _AT_ONCE else time.monotonic() - due_at + delay_seconds

    def due_at(self, chunk: Chunk, is_reading: bool) -> float:
        due_at = self.queue[chunk]
        return due_at + _COURTESY_SECONDS if is_reading and due_at != _AT_ONCE else due_at

    def refuse(self, chunk: Chunk) -> None:
        self.ordered.discard(chunk)
        self.refused[chunk] = self._prospects(chunk)

    def note_evicted(self, chunk: Chunk) -> None:
        self.refused[chunk] = chunk.used_at, False

    def is_hopeless(self, chunk: Chunk) -> bool:
        """Whether it was refused, and its prospects have not improved since."""
        return self.refused.get(chunk) in ((chunk.used_at, True), self._prospects(chunk))

    def refused_parent(self, chunk: Chunk) -> Chunk | None:
        """Its parent, if this tier has turned that down, and no slower one has it."""
        parent = chunk.parent
        is_refused = parent and parent in self.refused and parent.tiers < self._state.bit
        return parent if is_refused else None

    def _prospects(self, chunk: Chunk) -> tuple[float, bool]:
        """A refused chunk gets another try after a later use, or once there is ample room."""
        free_bytes = self._state.capacity_bytes - self._state.used_bytes
        return chunk.used_at, free_bytes >= self._batch_bytes + chunk.info.size_bytes
