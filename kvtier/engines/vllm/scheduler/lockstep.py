"""Keeps the schedulers of an `external_launcher` engine in agreement.

vLLM counts on each rank's scheduler to decide alike, and the ranks hang in a pass if they don't.
So nothing that depends on time reaches a scheduler by itself. The answer to a lookup, and the end
of a load or a save, wait for one exchange in each step, and then reach all schedulers at once.
"""

import functools
import itertools
from collections import Counter
from concurrent.futures import Future
from typing import Any

from kvtier.engines.vllm.messages import LoadJob, TokenSequence, WorkerMetadata
from kvtier.engines.vllm.outcomes import RequestOutcomes
from kvtier.engines.vllm.scheduler.hooks import WorkerRpc
from kvtier.engines.vllm.scheduler.lookups import MAX_PENDING, Lookups
from kvtier.engines.vllm.scheduler.origins import Origins
from kvtier.engines.vllm.scheduler.saves import PendingSaves
from kvtier.engines.vllm.worker.transfers import LoadResult


class SharedLookups:
    """As `Lookups`. The first rank asks for all, and each of its calls has a deadline."""

    is_up = True
    """In an outage, the first rank answers with a miss."""

    def __init__(self, lookups: Lookups, *, is_first: bool) -> None:
        self._lookups = lookups
        self._is_first = is_first
        self._numbers = itertools.count()
        self._asked: dict[int, Future[Any]] = {}
        self._shared: dict[int, Future[Any]] = {}

    @property
    def is_full(self) -> bool:
        return len(self._shared) >= MAX_PENDING

    @property
    def is_waiting(self) -> bool:
        return bool(self._shared)

    def start(
        self, sequence: TokenSequence, limit: int, timeout_seconds: float, wait_seconds: float
    ) -> Future[Any]:
        number = next(self._numbers)
        if self._is_first:
            self._asked[number] = self._lookups.start(
                sequence, limit, timeout_seconds, wait_seconds
            )
        self._shared[number] = Future()
        return self._shared[number]

    def prefetch(self, sequence: TokenSequence, timeout_seconds: float) -> None:
        if self._is_first:
            self._lookups.prefetch(sequence, timeout_seconds)

    def take_answers(self) -> dict[int, Any]:
        done = [number for number, asked in self._asked.items() if asked.done()]
        return {number: self._asked.pop(number).result() for number in done}

    def publish(self, answers: dict[int, Any]) -> None:
        for number, answer in answers.items():
            if not (shared := self._shared.pop(number)).cancelled():
                shared.set_result(answer)

    def close(self) -> None:
        self._lookups.close()


class Lockstep:
    def __init__(
        self,
        vllm_config: Any,
        workers: WorkerRpc,
        lookups: SharedLookups,
        origins: Origins,
        saves: PendingSaves,
        outcomes: RequestOutcomes,
    ) -> None:
        self._workers = workers
        self._lookups = lookups
        self._origins = origins
        self._saves = saves
        self._outcomes = outcomes
        # Any pass may load an adapter anew.
        self._has_adapters = vllm_config.lora_config is not None
        # A load goes by its number, since each rank gives a request an id of its own.
        self._requests: dict[int, str] = {}
        self._ranks_done: Counter[int] = Counter()
        self._failed: set[int] = set()

    def follow(self, loads: list[LoadJob]) -> None:
        self._requests |= {load.number: load.request for load in loads}

    def exchange(self) -> list[tuple[str, bool]]:
        """Gives the requests whose loads have ended on all ranks, and whether any rank's failed."""
        if not (self._requests or self._saves or self._lookups.is_waiting or self._has_adapters):
            return []
        loaded, worker_metadata = self._workers.local_connector().take_results()
        ours = self._by_number(loaded), worker_metadata, self._lookups.take_answers()
        loads, reports, answers = zip(*self._workers.peers.gather("a step", ours), strict=True)
        self._lookups.publish(answers[0])
        report = functools.reduce(WorkerMetadata.aggregate, filter(None, reports), WorkerMetadata())
        self._origins.refresh(report)
        self._saves.complete(report.saves)
        self._outcomes.loaded(report)
        ended = []
        for number, is_short in itertools.chain(*loads):
            self._ranks_done[number] += 1
            if is_short:
                self._failed.add(number)
            if self._ranks_done[number] == len(loads):
                ended.append((self._requests.pop(number), number in self._failed))
                self._failed.discard(number)
                del self._ranks_done[number]
        return ended

    def _by_number(self, loaded: list[LoadResult]) -> list[tuple[int, bool]]:
        numbers = {request: number for number, request in self._requests.items()} if loaded else {}
        return [(numbers[one.request], one.has_failed or bool(one.failed_blocks)) for one in loaded]
