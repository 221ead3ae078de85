"""The saves that the workers have not finished, and the engine's blocks that those read."""

import itertools
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from kvtier.engines.vllm.log import warn_rarely
from kvtier.engines.vllm.messages import Save, Sequence, Transfer
from kvtier.engines.vllm.origins import Origin, Origins
from kvtier.engines.vllm.requests import Tracked

_MAX_PENDING = 4096
_NOTHING = Transfer(Sequence(None, [], [], ""), (), (), 0)


@dataclass
class _Pending:
    save: Save
    origin: Origin
    line: object
    blocks: list[Any]
    workers_left: int


class Saves:
    """Each holds a reference to its blocks, so a request may end or be preempted meanwhile.

    A session's saves go out one at a time. Each replaces the history, so a rank that lagged
    behind another would cut the history back, and the other's KV with it.
    """

    def __init__(self, block_pool: Any, workers: int, origins: Origins) -> None:
        self._pool = block_pool
        self._workers = workers
        self._origins = origins
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._lines: dict[object, deque[Save]] = {}
        self._ready: list[Save] = []
        self._sent: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, tracked: Tracked, transfer: Transfer, held: list[int], stop: str | None) -> None:
        if len(self._pending) >= _MAX_PENDING:
            warn_rarely("kvtier drops saves, since %d are pending", _MAX_PENDING)
            return
        # The pass that is about to run may load the adapter anew. Behind an empty save, this one
        # goes out only after every worker has said whether it did.
        if stop is None and tracked.origin.adapter:
            self._add(tracked, _NOTHING, [], None)
        self._add(tracked, transfer, held, stop)

    def _add(self, tracked: Tracked, transfer: Transfer, held: list[int], stop: str | None) -> None:
        request, line = tracked.request, tracked.line
        number = next(self._numbers)
        save = Save(number, transfer, stop, request.num_output_tokens, request.arrival_time)
        blocks = [self._pool.blocks[block] for block in held]
        self._pool.touch(blocks)
        self._pending[number] = _Pending(save, tracked.origin, line, blocks, self._workers)
        if line not in self._lines:
            self._ready.append(save)
        self._lines.setdefault(line, deque()).append(save)

    def last(self, line: object) -> Save | None:
        return saves[-1] if (saves := self._lines.get(line)) else None

    def will_free_blocks(self) -> bool:
        """Whether some block is held by saves alone."""
        blocks = self._pool.blocks
        holds = Counter(block.block_id for one in self._pending.values() for block in one.blocks)
        return any(blocks[block].ref_cnt == count for block, count in holds.items())

    def take_ready(self) -> list[Save]:
        ready, self._ready = self._ready, []
        for at, save in enumerate(ready):
            self._sent.add(save.number)
            if self._origins.is_revoked(self._pending[save.number].origin):
                ready[at] = save._replace(transfer=save.transfer._replace(end=0))
        return ready

    def settle(self, receipts: Counter[int]) -> None:
        for number, workers in receipts.items():
            # `settle_all_but` may have come first.
            if (pending := self._pending.get(number)) is not None:
                pending.workers_left -= workers
                if not pending.workers_left:
                    self._end(number)

    def settle_all_but(self, running: set[int]) -> None:
        """For when the workers were asked outside of a step."""
        for number in self._sent - running:
            self._end(number)

    def _end(self, number: int) -> None:
        pending = self._pending.pop(number)
        self._sent.remove(number)
        # vLLM evicts in this order, and a tail is of no use without its head.
        self._pool.free_blocks(reversed(pending.blocks))
        line = self._lines[pending.line]
        line.popleft()
        if line:
            self._ready.append(line[0])
        else:
            del self._lines[pending.line]
