"""The saves that the workers have not finished, and the engine's blocks that those read."""

import itertools
from array import array
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.vllm.messages import BlockTransfer, SaveJob, TokenSequence
from kvtier.engines.vllm.scheduler.handoffs import bare_tokens, turn_began_at
from kvtier.engines.vllm.scheduler.origins import KvOrigin, Origins
from kvtier.engines.vllm.scheduler.requests import RequestState

_MAX_PENDING = 4096
_NOTHING = BlockTransfer(TokenSequence(None, array("q"), [], ""), (), (), 0)

OnStored = Callable[[Any, KvOrigin, TokenSequence, int], None]
"""Is told of a request, and how many of its tokens the daemon should now have."""


@dataclass
class _Pending:
    request: Any
    save: SaveJob
    origin: KvOrigin
    queue_key: object
    blocks: list[Any]
    workers_left: int


class PendingSaves:
    """Each holds a reference to its blocks, so a request may end or be preempted meanwhile.

    A session's saves go out one at a time. Each replaces the history, so an earlier one that
    lagged would cut the history back, and the later one's KV with it.
    """

    def __init__(self, block_pool: Any, workers: int, origins: Origins) -> None:
        self._pool = block_pool
        self._workers = workers
        self._origins = origins
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._queues: dict[object, deque[SaveJob]] = {}
        self._ready: list[SaveJob] = []
        self._sent: set[int] = set()
        self.on_saved: OnStored | None = None

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(
        self, tracked: RequestState, transfer: BlockTransfer, held: list[int], stop: str | None
    ) -> None:
        if len(self._pending) >= _MAX_PENDING:
            warn_rarely("kvtier drops saves, since %d are pending", _MAX_PENDING)
            return
        # The pass that is about to run may load the adapter anew. Behind an empty save, this one
        # goes out only after every worker has said whether it did. A turn's last snapshot may be
        # that of a pass in flight.
        if tracked.origin.adapter and (stop is None or transfer.snapshot is not None):
            self._add(tracked, _NOTHING, [], None)
        self._add(tracked, transfer, held, stop)

    def _add(
        self, tracked: RequestState, transfer: BlockTransfer, held: list[int], stop: str | None
    ) -> None:
        request, queue_key = tracked.request, tracked.queue_key
        number = next(self._numbers)
        save = SaveJob(number, transfer, stop, request.num_output_tokens, turn_began_at(request))
        bare = 0 if stop is None else bare_tokens(request)
        save = save._replace(is_handoff=tracked.is_prefiller, bare_tokens=bare)
        blocks = [self._pool.blocks[block] for block in held]
        self._pool.touch(blocks)
        self._pending[number] = _Pending(
            request, save, tracked.origin, queue_key, blocks, self._workers
        )
        if queue_key not in self._queues:
            self._ready.append(save)
        self._queues.setdefault(queue_key, deque()).append(save)

    def last(self, queue_key: object) -> SaveJob | None:
        return saves[-1] if (saves := self._queues.get(queue_key)) else None

    def will_free_blocks(self) -> bool:
        """Whether some block is held by saves alone."""
        blocks = self._pool.blocks
        references = Counter(
            block.block_id for one in self._pending.values() for block in one.blocks
        )
        return any(blocks[block].ref_cnt == count for block, count in references.items())

    def take_ready(self) -> list[SaveJob]:
        ready, self._ready = self._ready, []
        for at, save in enumerate(ready):
            self._sent.add(save.number)
            if self._origins.is_revoked(self._pending[save.number].origin):
                ready[at] = save._replace(transfer=save.transfer._replace(end=0, snapshot=None))
        return ready

    def complete(self, finished: Counter[int]) -> None:
        for number, workers in finished.items():
            # `complete_all_but` may have come first.
            if (pending := self._pending.get(number)) is not None:
                pending.workers_left -= workers
                if not pending.workers_left:
                    self._end(number)

    def complete_all_but(self, running: set[int]) -> None:
        """For when the workers were asked outside of a step."""
        for number in self._sent - running:
            self._end(number)

    def _end(self, number: int) -> None:
        pending = self._pending.pop(number)
        self._sent.remove(number)
        if self.on_saved is not None:
            transfer = pending.save.transfer
            self.on_saved(pending.request, pending.origin, transfer.sequence, transfer.end)
        # vLLM evicts in this order, and a tail is of no use without its head.
        self._pool.free_blocks(reversed(pending.blocks))
        queue_key = self._queues[pending.queue_key]
        queue_key.popleft()
        if queue_key:
            self._ready.append(queue_key[0])
        else:
            del self._queues[pending.queue_key]
