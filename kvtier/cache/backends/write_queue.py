"""Each chunk's state in one backend, and the order in which those that wait are written. No I/O.

             offer            begin              stored
    ABSENT ────────► QUEUED ────────► WRITING ────────► STORED
                      ▲  ▲   failure   │  │               │ evicted
                      │  └─────────────┘  ▼ decline       │
                      └──────────────── DECLINED ◄────────┘
                         offer

`cancel` leads from any but STORED back to ABSENT.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from itertools import islice

from kvtier.cache.backends.delete_queue import DeleteQueue
from kvtier.eventloop.wait_queue import PATIENCE_SECONDS
from kvtier.policy.index import Chunk, TierState
from kvtier.threads.breaker import Breaker

BATCH_CHUNKS = 1024
_RETRY_SECONDS = 1.0
_AT_ONCE = 0.0
_MAX_STEP_SECONDS = 0.25
# How long a write gives way to reads, so that endless restores can't starve it.
_COURTESY_SECONDS = 5.0


class ChunkState(Enum):
    ABSENT = auto()
    QUEUED = auto()
    WRITING = auto()
    STORED = auto()
    DECLINED = auto()


class Demand(IntEnum):
    """Who may turn a write down."""

    POLICY = auto()
    BUDGET = auto()
    NOBODY = auto()


@dataclass(slots=True)
class Write:
    """A chunk that is queued, being written or declined."""

    state: ChunkState = ChunkState.ABSENT
    demand: Demand = Demand.POLICY
    due_at: float = _AT_ONCE
    prospects: tuple[float, bool] = (0.0, False)
    """When it was declined: its last use, and whether there was ample room."""
    is_over_budget: bool = False
    is_known_absent: bool = False
    """A tier that others write to has been asked for it since it was queued."""


class WriteQueue:
    """Anyone may queue and cancel. Only the tier's `WriteBack` begins and ends writes."""

    def __init__(
        self,
        tier: TierState,
        deletes: DeleteQueue,
        has_work: asyncio.Event,
        delay_seconds: float,
        batch_bytes: int,
    ) -> None:
        """A new chunk waits `delay_seconds`. One that is replaced meanwhile is never written."""
        self.tier = tier
        self.deletes = deletes
        self.has_work = has_work
        self.batch_bytes = batch_bytes
        self.breaker = Breaker(1, _RETRY_SECONDS)
        """Of the changes to the tier."""
        self.busy_since: float | None = None
        self.is_urgent = False
        """Whether someone waits for pages that the next write will free."""
        self._delay_seconds = delay_seconds
        self._writes: dict[Chunk, Write] = {}
        # Views of `_writes` by state.
        self.queued: OrderedDict[Chunk, Write] = OrderedDict()
        self.writing: dict[Chunk, Write] = {}

    def __len__(self) -> int:
        return len(self.queued) + len(self.writing)

    def state(self, chunk: Chunk) -> ChunkState:
        if (write := self._writes.get(chunk)) is not None:
            return write.state
        return ChunkState.STORED if self.tier.holds(chunk) else ChunkState.ABSENT

    def is_pending(self, chunk: Chunk) -> bool:
        return chunk in self.queued or chunk in self.writing

    def _set(self, chunk: Chunk, state: ChunkState) -> Write:
        write = self._writes.pop(chunk, None) or Write()
        if write.state is ChunkState.QUEUED:
            del self.queued[chunk]
        elif write.state is ChunkState.WRITING:
            del self.writing[chunk]
        write.state = state
        if state is ChunkState.QUEUED:
            self.queued[chunk] = write
        elif state is ChunkState.WRITING:
            self.writing[chunk] = write
        if state is not ChunkState.ABSENT and state is not ChunkState.STORED:
            self._writes[chunk] = write
        return write

    def offer(self, chunk: Chunk) -> None:
        """Write the chunk behind, if the policy wants it by then."""
        # Ancestors that were declined get another try first: it is of no use without them.
        run, was_empty = [chunk], not self.queued
        while parent := self.declined_parent(run[-1]):
            run.append(parent)
        for node in reversed(run):
            if not self.tier.holds(node) and not self.is_pending(node):
                self._set(node, ChunkState.QUEUED).due_at = self._next_due_at()
        if was_empty and self.queued:
            self.has_work.set()

    def offer_run(self, run: Sequence[Chunk]) -> None:
        """As `offer`, for chunks of which each is the parent of the next."""
        self.offer(run[0])
        writes, queued, bit = self._writes, self.queued, self.tier.bit
        fields = ChunkState.QUEUED, Demand.POLICY, self._next_due_at()
        for chunk in run[1:]:
            if chunk in writes or chunk.tiers & bit or not queued:
                self.offer(chunk)
            else:
                writes[chunk] = queued[chunk] = Write(*fields)

    def _next_due_at(self) -> float:
        """On a grid, so that a trickle of saves makes a few batches and not one each."""
        due_at = time.monotonic() + self._delay_seconds
        step_seconds = min(self._delay_seconds / 2, _MAX_STEP_SECONDS)
        return due_at + -due_at % step_seconds if step_seconds else due_at

    def put_last(self, chunk: Chunk) -> None:
        """Make it due at once, behind the others."""
        self._set(chunk, ChunkState.QUEUED).due_at = _AT_ONCE

    def put_first(self, chunk: Chunk) -> None:
        self.put_last(chunk)
        self.queued.move_to_end(chunk, last=False)

    def expedite(self, chunk: Chunk) -> bool:
        """Write the chunk next, if that is worth waiting for. Says whether it is."""
        now = time.monotonic()
        is_stalled = now - (self.busy_since or now) > PATIENCE_SECONDS / 2
        is_paused = self.breaker.wait_seconds > 0
        if self.tier.holds(chunk) or self._stays_declined(chunk) or is_stalled or is_paused:
            return False
        # Its ancestors leave next, and go better in the same batch.
        node: Chunk | None = chunk
        size_bytes = 0
        while node and size_bytes < self.batch_bytes and (node is chunk or node in self.queued):
            if node not in self.writing:
                self.put_first(node)
            size_bytes += max(node.info.size_bytes, self.batch_bytes // BATCH_CHUNKS)
            node = node.parent
        self.is_urgent = True
        self.has_work.set()
        return True

    def begin(self, chunk: Chunk) -> Write:
        write = self._set(chunk, ChunkState.WRITING)
        write.is_known_absent = False
        return write

    def begin_followers(self, leader: Chunk, limit: int) -> list[Chunk]:
        """Begin the chunks that are next, continue `leader`, and to the policy are just like it."""
        run, last, ours = list[Chunk](), leader, self.writing[leader]
        likeness = leader.state, leader.tiers, leader.info.tokens, ours.demand
        latest_at = max(time.monotonic(), ours.due_at)
        for chunk, write in islice(self.queued.items(), limit):
            if chunk.parent is not last or write.due_at > latest_at or write.is_over_budget:
                break
            if (chunk.state, chunk.tiers, chunk.info.tokens, write.demand) != likeness:
                break
            run.append(last := chunk)
        for chunk in run:
            write = self.writing[chunk] = self.queued.pop(chunk)
            write.state = ChunkState.WRITING
        return run

    def stored(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if self._writes.pop(chunk, None) and not self.writing.pop(chunk, None):
                self.queued.pop(chunk, None)

    def decline(self, chunk: Chunk) -> None:
        write = self._set(chunk, ChunkState.DECLINED)
        write.demand, write.prospects = Demand.POLICY, self._prospects(chunk)

    def evicted(self, chunk: Chunk) -> None:
        self._set(chunk, ChunkState.DECLINED).prospects = chunk.used_at, False

    def cancel(self, chunks: Sequence[Chunk]) -> None:
        """Do not write the chunks, or undo the writes that are under way."""
        for chunk in filter(self._writes.__contains__, chunks):
            if chunk in self.writing:
                self.deletes.add(chunk.info.key)
            self._set(chunk, ChunkState.ABSENT)

    def declined_parent(self, chunk: Chunk) -> Chunk | None:
        """Its parent, if this tier has declined that, and no slower one has it."""
        parent = chunk.parent
        if parent is None or parent.tiers >= self.tier.bit:
            return None
        return parent if self.state(parent) is ChunkState.DECLINED else None

    def is_over_budget(self, chunk: Chunk) -> bool:
        return chunk in self._writes and self._writes[chunk].is_over_budget

    def due_at(self, *, is_reading: bool) -> float:
        """When the first in the queue is to be written."""
        if (head := next(iter(self.queued.values()), None)) is None:
            return math.inf
        gives_way = is_reading and head.due_at != _AT_ONCE
        return head.due_at + _COURTESY_SECONDS * gives_way

    @property
    def overdue_bytes(self) -> int:
        """An estimate, from the head of the queue."""
        if not _AT_ONCE < self.due_at(is_reading=False) < time.monotonic():
            return 0
        return len(self.queued) * next(iter(self.queued)).info.size_bytes

    @property
    def waited_seconds(self) -> float:
        """How long ago the oldest in the queue was offered, or infinity if that is not known."""
        if (due_at := self.due_at(is_reading=False)) == _AT_ONCE:
            return math.inf
        return max(0.0, time.monotonic() - due_at + self._delay_seconds + _MAX_STEP_SECONDS)

    def _stays_declined(self, chunk: Chunk) -> bool:
        """A declined chunk gets another try after a later use, or once there is ample room."""
        if self.state(chunk) is not ChunkState.DECLINED:
            return False
        return self._writes[chunk].prospects in ((chunk.used_at, True), self._prospects(chunk))

    def _prospects(self, chunk: Chunk) -> tuple[float, bool]:
        free_bytes = self.tier.capacity_bytes - self.tier.used_bytes
        return chunk.used_at, free_bytes >= self.batch_bytes + chunk.info.size_bytes
