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
from itertools import islice, repeat, takewhile
from operator import attrgetter
from statistics import median_low

from kvtier.cache.backends.delete_queue import DeleteQueue
from kvtier.eventloop.wait_queue import PATIENCE_SECONDS
from kvtier.policy.index import Chunk, TierState, runs_of
from kvtier.threads.breaker import Breaker

BATCH_CHUNKS = 1024
_SAMPLED_CHUNKS = 16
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
    """Of a chunk that is queued, being written or declined. Those of one run share theirs."""

    demand: Demand = Demand.POLICY
    due_at: float = _AT_ONCE
    prospects: tuple[float, bool] = (0.0, False)
    """When it was declined: its last use, and whether there was ample room."""
    is_over_budget: bool = False
    is_known_absent: bool = False
    """A tier that others write to has been asked for it since it was queued."""


_NEW = Write()
_fields = attrgetter(*Write.__slots__)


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
        # A chunk is in at most one of these.
        self._declined: dict[Chunk, Write] = {}
        self.queued: OrderedDict[Chunk, Write] = OrderedDict()
        self.writing: dict[Chunk, Write] = {}

    def __len__(self) -> int:
        return len(self.queued) + len(self.writing)

    def state(self, chunk: Chunk) -> ChunkState:
        if chunk in self.queued:
            return ChunkState.QUEUED
        if chunk in self.writing:
            return ChunkState.WRITING
        if chunk in self._declined:
            return ChunkState.DECLINED
        return ChunkState.STORED if self.tier.holds(chunk) else ChunkState.ABSENT

    def is_pending(self, chunk: Chunk) -> bool:
        return chunk in self.queued or chunk in self.writing

    def own_write(self, chunk: Chunk) -> Write:
        """A queued chunk's, which may be changed."""
        write = self.queued[chunk] = Write(*_fields(self.queued[chunk]))
        return write

    def _move(self, chunk: Chunk, into: dict[Chunk, Write]) -> Write:
        """Gives its write, which may be changed."""
        old = self.queued.pop(chunk, None) or self.writing.pop(chunk, None)
        old = old or self._declined.pop(chunk, None) or _NEW
        write = into[chunk] = Write(*_fields(old))
        return write

    def offer(self, chunk: Chunk) -> None:
        """Write the chunk behind, if the policy wants it by then."""
        # Ancestors that were declined get another try first: it is of no use without them.
        run, was_empty = [chunk], not self.queued
        while parent := self.declined_parent(run[-1]):
            run.append(parent)
        for node in reversed(run):
            if not self.tier.holds(node) and not self.is_pending(node):
                self._move(node, self.queued).due_at = self._next_due_at()
        if was_empty and self.queued:
            self.has_work.set()

    def offer_run(self, run: Sequence[Chunk]) -> None:
        """As `offer`, for chunks of which each is the parent of the next."""
        head, *rest = run
        self.offer(head)
        if not rest:
            return
        known = (self.queued, self.writing, self._declined)
        is_new = all(not some or some.keys().isdisjoint(rest) for some in known)
        if is_new and head in self.queued and len(runs_of(run)) == 1:
            self.queued.update(zip(rest, repeat(Write(due_at=self._next_due_at()))))
        else:
            for chunk in rest:
                self.offer(chunk)

    def _next_due_at(self) -> float:
        """On a grid, so that a trickle of saves makes a few batches and not one each."""
        due_at = time.monotonic() + self._delay_seconds
        step_seconds = min(self._delay_seconds / 2, _MAX_STEP_SECONDS)
        return due_at + -due_at % step_seconds if step_seconds else due_at

    def put_last(self, chunk: Chunk) -> None:
        """Make it due at once, behind the others."""
        self._move(chunk, self.queued).due_at = _AT_ONCE

    def put_first(self, chunk: Chunk) -> None:
        self.put_last(chunk)
        self.queued.move_to_end(chunk, last=False)

    def hurry(self, chunks: Sequence[Chunk]) -> None:
        """`put_first` those that are queued, in order. The rest of their runs fall due too."""
        queued = self.queued
        for chunk in filter(queued.__contains__, reversed(chunks)):
            queued[chunk].due_at = _AT_ONCE
            queued.move_to_end(chunk, False)
        self.has_work.set()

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
        """Gives its own write. The queued one is its run's too, and must not be changed."""
        write = self._move(chunk, self.writing)
        write.is_known_absent = False
        return write

    def begin_followers(self, leader: Chunk, limit: int) -> list[Chunk]:
        """Begin the chunks that are next, continue `leader`, and to the policy are just like it."""
        ours, queued = self.writing[leader], self.queued
        chunk, write = next(iter(queued.items()), (None, _NEW))
        is_alike = write.demand == ours.demand and not write.is_over_budget
        if not (chunk and chunk.parent is leader and is_alike and write.due_at <= time.monotonic()):
            return []
        _, *run = runs_of([leader, *islice(queued, limit)])[0]
        run = [*takewhile(lambda one: one.state is leader.state and queued[one] is write, run)]
        self.writing.update(zip(run, map(queued.pop, run), strict=True))
        return run

    def stored(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            if self.writing.pop(chunk, None) is None and self.queued.pop(chunk, None) is None:
                self._declined.pop(chunk, None)

    def decline(self, chunk: Chunk) -> None:
        write = self._move(chunk, self._declined)
        write.demand, write.prospects = Demand.POLICY, self._prospects(chunk)

    def evicted(self, chunk: Chunk) -> None:
        self._move(chunk, self._declined).prospects = chunk.used_at, False

    def cancel(self, chunks: Sequence[Chunk]) -> None:
        """Do not write the chunks, or undo the writes that are under way."""
        for chunk in filter(self.writing.__contains__, chunks) if self.writing else ():
            self.deletes.add(chunk.info.key)
        for some in filter(None, (self.queued, self.writing, self._declined)):
            for chunk in filter(some.__contains__, chunks):
                del some[chunk]

    def declined_parent(self, chunk: Chunk) -> Chunk | None:
        """Its parent, if this tier has declined that, and no slower one has it."""
        parent = chunk.parent
        if parent is None or parent.tiers >= self.tier.bit:
            return None
        return parent if parent in self._declined else None

    def is_over_budget(self, chunk: Chunk) -> bool:
        return self._declined.get(chunk, _NEW).is_over_budget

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
        # One snapshot can be as large as a hundred chunks.
        sizes = [chunk.info.size_bytes for chunk in islice(self.queued, _SAMPLED_CHUNKS)]
        return sum(sizes) + (len(self.queued) - len(sizes)) * median_low(sizes)

    @property
    def waited_seconds(self) -> float:
        """How long ago the oldest in the queue was offered, or infinity if that is not known."""
        if (due_at := self.due_at(is_reading=False)) == _AT_ONCE:
            return math.inf
        return max(0.0, time.monotonic() - due_at + self._delay_seconds + _MAX_STEP_SECONDS)

    def _stays_declined(self, chunk: Chunk) -> bool:
        """A declined chunk gets another try after a later use, or once there is ample room."""
        if (write := self._declined.get(chunk)) is None:
            return False
        return write.prospects in ((chunk.used_at, True), self._prospects(chunk))

    def _prospects(self, chunk: Chunk) -> tuple[float, bool]:
        free_bytes = self.tier.capacity_bytes - self.tier.used_bytes
        return chunk.used_at, free_bytes >= self.batch_bytes + chunk.info.size_bytes
