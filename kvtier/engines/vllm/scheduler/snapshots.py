"""Follows each request's recurrent state, and keeps it from the steps that would overwrite it.

After a step, the block of its last token holds the state after the step's tokens, less its drafts.
The next step overwrites that in place, and may be scheduled before this one has run. So a snapshot
is taken as its step is scheduled: the workers copy the state to spare blocks right after the pass.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvtier.engines.vllm.geometry import KvCacheGeometry
from kvtier.engines.vllm.messages import BlockCopy
from kvtier.engines.vllm.scheduler.requests import RequestState

# While blocks are scarce, a reply's state is saved this often, and none is held back.
_RESCUE_TOKENS = 1024


@dataclass
class _Pass:
    earlier_tokens: int
    """Those of the request's earlier passes, rejected drafts included."""
    sure_tokens: int
    """Its own that are no drafts."""
    is_in_one_place: bool
    """If not, drafts may have taken it over a block's edge, where vLLM moves the state."""
    position: int = 0
    """That of the state which it leaves. 0 while earlier drafts may still be rejected."""


@dataclass
class HeldState:
    """It has a reference to each block, and no later step writes them."""

    after: _Pass
    blocks: dict[int, Any]
    """By KV cache group."""

    @property
    def position(self) -> int:
        return self.after.position


@dataclass
class _Run:
    """A request from when it gets its blocks until it ends or is preempted."""

    preemptions: int
    saved_at: int
    taken_at: int
    scheduled_tokens: int = 0
    has_drafted: bool = False
    last: _Pass | None = None
    unplaced: deque[_Pass] = field(default_factory=deque)
    reserve: HeldState | None = None
    """The reply's latest snapshot. It is saved only if the turn's end gives none."""


class Snapshots:
    """The caller passes each `HeldState` that it gets to `release`."""

    def __init__(self, manager: Any, geometry: KvCacheGeometry) -> None:
        assert geometry.state is not None
        self._manager = manager
        self._pool = manager.block_pool
        self._state = geometry.state
        self._chunk_tokens = geometry.chunk_tokens
        self._runs: dict[RequestState, _Run] = {}
        self._copies: dict[int, BlockCopy] = {}
        """By target. A spare may be taken twice in a step, and a step's copies run at once."""

    def begin_step(self, is_roomy: bool) -> Iterator[tuple[RequestState, HeldState]]:
        """Gives the snapshots to save now, since a preemption may come."""
        for tracked, run in list(self._runs.items()):
            if _is_over(tracked, run):
                self.forget(tracked)
                continue
            if run.unplaced:
                _place(tracked.request, run)
            if is_roomy or (held := run.reserve) is None or not _is_known(tracked, held.after):
                continue
            run.reserve = None
            if held.position - run.saved_at >= _RESCUE_TOKENS and self._fits(held.after):
                run.saved_at = held.position
                yield tracked, held
            else:
                self.release(held)

    def follow(
        self, tracked: RequestState, tokens: int, drafts: int, is_roomy: bool
    ) -> HeldState | None:
        """Takes a pass that is being scheduled. Gives a snapshot if its prefill pauses for one."""
        request, size = tracked.request, self._state.block_tokens
        start = request.num_computed_tokens
        if (run := self._runs.get(tracked)) is None:
            run = self._runs[tracked] = _Run(request.num_preemptions, start, start)
        earliest = start - _in_flight(request) if run.has_drafted else start
        end = start + tokens - drafts
        is_plain = earliest == start and not drafts
        is_in_one_place = is_plain or earliest // size == (start + tokens) // size
        run.last = one = _Pass(run.scheduled_tokens, tokens - drafts, is_in_one_place)
        run.scheduled_tokens += tokens
        run.has_drafted |= bool(drafts)
        if earliest == start:
            one.position = end
        else:
            run.unplaced.append(one)
        if end < request.num_prompt_tokens:
            if end not in tracked.pauses or (held := self._take(tracked, one, end)) is None:
                return None
            run.saved_at = run.taken_at = end
            return held
        if is_plain and not end % self._chunk_tokens:
            is_due = True
        else:
            # A reply that is drafted seldom ends a step with a chunk.
            is_due = not is_plain and is_in_one_place
            is_due = is_due and end - run.taken_at >= self._chunk_tokens
        is_due = is_due and (is_roomy or end - run.saved_at >= _RESCUE_TOKENS)
        if is_due and (held := self._take(tracked, one, end)) is not None:
            self._drop_reserve(run)
            run.reserve, run.taken_at = held, end
        return None

    def finish(self, tracked: RequestState) -> HeldState | None:
        """The latest snapshot within the request's tokens, unless that is saved already.

        A pass that is still in flight counts, since it ends before any later save begins. One that
        follows drafts does not: it may go on from tokens past the stop, which vLLM has cut off, and
        some releases take those out of `num_computed_tokens` too.
        """
        run, held = self._runs.get(tracked), None
        if run is not None and not _is_over(tracked, run):
            if (last := run.last) is not None and self._is_new(tracked, run, last):
                held = self._pin(tracked, last, last.position)
            elif run.reserve is not None and self._is_new(tracked, run, run.reserve.after):
                held, run.reserve = run.reserve, None
        self.forget(tracked)
        return held

    def forget(self, tracked: RequestState) -> None:
        if (run := self._runs.pop(tracked, None)) is not None:
            self._drop_reserve(run)

    def drop_reserves(self) -> None:
        for run in self._runs.values():
            self._drop_reserve(run)

    def release(self, held: HeldState) -> None:
        self._pool.free_blocks(held.blocks.values())

    def take_copies(self) -> list[BlockCopy]:
        copies, self._copies = self._copies, {}
        return list(copies.values())

    def _drop_reserve(self, run: _Run) -> None:
        if run.reserve is not None:
            self.release(run.reserve)
            run.reserve = None

    def _is_new(self, tracked: RequestState, run: _Run, one: _Pass) -> bool:
        return _is_known(tracked, one) and one.position > run.saved_at and self._fits(one)

    def _fits(self, one: _Pass) -> bool:
        return one.is_in_one_place and not one.position % self._state.unit_tokens

    def _take(self, tracked: RequestState, one: _Pass, end: int) -> HeldState | None:
        """None if there are no blocks to spare."""
        # The next step goes on in another block.
        if not end % self._state.block_tokens:
            return self._pin(tracked, one, end)
        sources = self._blocks(tracked, end)
        if self._pool.get_num_free_blocks() < len(sources):
            return None
        spares = dict(zip(sources, self._pool.get_new_blocks(len(sources)), strict=True))
        for group, spare in spares.items():
            self._copies[spare.block_id] = BlockCopy(group, sources[group].block_id, spare.block_id)
        return HeldState(one, spares)

    def _pin(self, tracked: RequestState, one: _Pass, end: int) -> HeldState:
        blocks = self._blocks(tracked, end)
        self._pool.touch(list(blocks.values()))
        return HeldState(one, blocks)

    def _blocks(self, tracked: RequestState, end: int) -> dict[int, Any]:
        tables = self._manager.get_blocks(tracked.request.request_id).blocks
        at = (end - 1) // self._state.block_tokens
        return {group: tables[group][at] for group in self._state.groups}


def _is_over(tracked: RequestState, run: _Run) -> bool:
    return tracked.is_mixed or bool(run.preemptions != tracked.request.num_preemptions)


def _is_known(tracked: RequestState, one: _Pass) -> bool:
    """Whether the scheduler has all the tokens that have gone into this state."""
    return bool(0 < one.position <= tracked.request.num_tokens)


def _in_flight(request: Any) -> int:
    """Leaves out the passes from before a preemption."""
    return int(request.num_in_flight_tokens - request.num_stale_output_tokens)


def _place(request: Any, run: _Run) -> None:
    """The oldest pass in flight starts where the finished ones have ended."""
    in_flight = _in_flight(request)
    finished = run.scheduled_tokens - in_flight
    while run.unplaced and run.unplaced[0].earlier_tokens <= finished:
        if (one := run.unplaced.popleft()).earlier_tokens == finished:
            one.position = request.num_computed_tokens - in_flight + one.sure_tokens
